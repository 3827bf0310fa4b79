// Proves that a kernel's results do not depend on the exact value of a running maximum.
//
// It follows how each value would change if the maximum were another number: `m` before a step's
// update, and `n` after it.
//
//     s * c - top * c              moves by   -c * n              a shift
//     p = exp2(that)               scales by  2^(-c * n)          a weight
//     decay = exp2(old - top ..)   scales by  2^(c * m - c * n)
//     sum = sum * decay + p        scales by  2^(-c * n), if it came in at 2^(-c * m)
//     total / sum                  does not change
//
// Only values that do not change may be stored to a tensor, or decide a branch or an index.
#pragma once

#include <optional>
#include <string>

#include "ir/program.h"

namespace tlt {

struct Leeway {
  Expr scale;  ///< By which a step's maximum is multiplied before it meets the running one.
  Expr gain;   ///< No weight moves by more powers of two when the running maximum moves by 1.
  std::optional<Location> objection;  ///< The statement that needs the exact value, if any.
};

/// Absent unless `fragment` is the running maximum of `reduce`, a statement of `loop`.
/// Requires: `regularize`.
std::optional<Leeway> leeway_of(const std::string& fragment, const Reduce& reduce, const For& loop,
                                const Kernel& kernel);

}  // namespace tlt
