// A fault of ptxas for Hopper and Blackwell. It joins an integer's clamp at zero, another bound and
// a test of the result into one instruction, VIMNMX.RELU with a predicate. It then emits the same
// code for `c != x` as for `c != 64`, where c = max(0, min(64, x)), at every level but -O0.
//
// NVVM finds such clamps in selections, branches and loops' bounds too, so the source cannot rule
// them out. The machine code is searched instead.
#pragma once

#include <string_view>

namespace tlt::runtime {

/// Whether a cubin for sm_90 or later takes a predicate from a clamp.
bool tests_a_clamp(std::string_view cubin);

/// Source to put before a kernel's. It hides the results of the prelude's integer `minimum` and
/// `maximum` from ptxas, for one instruction each.
extern const char* const kSeparateClamps;

}  // namespace tlt::runtime
