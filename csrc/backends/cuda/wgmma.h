// Asynchronous gemms, as warpgroup instructions.
#pragma once

#include <string>

#include "lowering/threads.h"

namespace tlt {

/// Issues one group of wgmma instructions. The gemm's shared operands lie in panels.
Block lower_wgmma(const std::vector<const Gemm*>& gemms, Threads& threads);
Block lower_await(const Await& await, Threads& threads);

/// The inline PTX of each wgmma and `keep_operand` that a thread-level kernel calls.
std::string define_wgmma_wrappers(const Kernel& kernel);

}  // namespace tlt
