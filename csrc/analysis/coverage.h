// Which tensors a program sets whole, so that they need not start as zeros. A store does so if its
// indices count through each dimension, as a number's digits do. A quotient and a remainder of one
// index are two digits:
//
//     kernel grid [tile < 64, both < 4 * 8] {
//       copy f -> out[both // 8, tile * 64 +: 64, both % 8]
//     }
#pragma once

#include "ir/program.h"

namespace tlt {

/// Whether the first kernel that uses the tensor only stores to it, and reaches every element.
/// Requires a bound program.
bool is_overwritten(const Buffer& tensor, const Program& program);

}  // namespace tlt
