// The vendors' matrix instructions, as rows for the table of targets.
#pragma once

#include "target/target.h"

namespace tlt {

std::vector<DType> halves();

MatrixInstruction mfma(int size, int k, std::vector<DType> inputs);
std::vector<MatrixInstruction> byte_mfmas(DType float8);
/// The instructions of every CDNA generation, and then a generation's own.
std::vector<MatrixInstruction> mfma_instructions(const std::vector<MatrixInstruction>& own);

/// Those of RDNA3, or of RDNA4.
std::vector<MatrixInstruction> wmma_instructions(bool is_rdna4);

/// The PTX manual, "Matrix Fragments for mma". Each warp of a wgmma holds the same a and c.
std::vector<MatrixInstruction> mma_instructions();
/// The same for 8-bit operands, of which a register holds four.
MatrixInstruction byte_mma(DType input);

/// Each lane of vdpbf16ps adds the products of two pairs of bfloat16 to a float32.
MatrixInstruction bfloat16_dot_product();

}  // namespace tlt
