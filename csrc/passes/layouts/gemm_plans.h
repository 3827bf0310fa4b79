// The ways in which a block's warps can share a gemm, and the layouts that each way implies.
//
// A layout grows from the instruction's. For c, with 4 warps along m and two instructions along n:
//
//     one mma        m: (lane 8 @4) (reg 2 @2)               n: (reg 2 @1) (lane 4 @1)
//     64 x 16 tile   m: (lane 8 @4) (reg 2 @2) (warp 4 @1)   n: (reg 2 @1) (lane 4 @1) (reg 2 @4)
//
// Each instruction's registers stay together. They are numbered n before m in c, and k first in a
// and b, which is all that lowering needs to know.
#pragma once

#include <vector>

#include "passes/context.h"

namespace tlt {

/// Each is indexed as its operand is stored, before any transposition.
struct GemmLayouts {
  Layout a;
  Layout b;
  Layout c;
  int64_t k_step = 0;  ///< The k that one load of a and of b serves.
};

const MatrixInstruction& instruction_of(const Gemm::Plan& plan, const Target& target);

/// Whether several lanes need each element of such operands, which then do not suit registers.
bool repeats_operands(DType operands, const Target& target);

/// wgmma takes only its left operand from registers. So where warps are to divide a right operand
/// that they hold, the gemm may be computed as its transpose.
bool turns_held_operand(const Gemm& gemm, const Kernel& kernel, const Target& target);

/// Why none of the target's instructions fits the gemm, or nothing if one does.
std::string matrix_objection(const Gemm& gemm, const Kernel& kernel, const Target& target);

std::vector<Gemm::Plan> gemm_plans(const Gemm& gemm, const Kernel& kernel, const Target& target);

/// An operand's layout as the hardware takes it. Where it `doubles_operands`, the digit that tells
/// the warp's halves apart becomes one of registers.
Layout as_issued(const Layout& operand, const MatrixInstruction& row);

GemmLayouts gemm_layouts(const Gemm& gemm, const Gemm::Plan& plan, const Target& target);

}  // namespace tlt
