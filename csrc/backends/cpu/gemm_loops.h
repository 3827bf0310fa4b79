// One gemm, as loops around a micro-kernel that keeps a block of c in vector registers.
#pragma once

#include "backends/cpu/operand_facts.h"
#include "backends/cpu/sweep.h"
#include "passes/context.h"

namespace tlt::cpu {

/// Requires: the operands that span `axis` are contiguous along it, in whole vectors. a and b may
/// be regions of tensors, if all in range. The outer loop keeps one strip of the operand with the
/// vectors in the first-level cache. Products with the zeros past an operand's ends are left out.
Block gemm_loops(Kernel& kernel, const Stmt& stmt, GemmAxis axis, const OperandFacts& of_a,
                 const OperandFacts& of_b, Context& context);

}  // namespace tlt::cpu
