// Tile operations, written out as loops over their elements.
#pragma once

#include <functional>

#include "ir/program.h"

namespace tlt {

/// Whether each thread runs all of a loop, or the threads share it.
enum class Spread : uint8_t { Serial, Parallel };

Expr element_of(const Kernel& kernel, const Region& region, const Exprs& within);

Stmt loop_over(Kernel& kernel, const std::vector<int64_t>& shape, Spread spread,
               const std::function<Block(const Exprs&)>& body);

Stmt loop_of(Kernel& kernel, const Copy& copy, Spread spread);
Stmt loop_of(Kernel& kernel, const Fill& fill, Spread spread);
/// Each thread sums its own elements of the result, with no matrix instruction.
Stmt loop_of(Kernel& kernel, const Gemm& gemm);

}  // namespace tlt
