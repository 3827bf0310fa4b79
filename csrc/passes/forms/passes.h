// The passes that give a mask, a rescale and a running maximum one form each, however they were
// spelt, so that the savings need to know only that form. In the order in which they run.
#pragma once

#include "passes/context.h"

namespace tlt {

/// TileLang's users write a mask as a gemm's initial accumulator. Added afterwards, it does not
/// delay the gemm:
///
///     parallel i, j {                      =>  gemm q, k -> s clear
///       s[i, j] = select(seen, 0.0, -1e30)     parallel i, j {
///     }                                          s[i, j] = s[i, j] + select(seen, 0.0, -1e30)
///     gemm q, k -> s                           }
///
/// Ensures: a gemm clears its accumulator if that was set to zero, or by conditions on the indices
/// to zero and other numbers. Those follow the last of the gemms that add to it in a row.
void start_sums(Kernel& kernel, Context& context);

/// A mask becomes a loop of its own, which changes only what it hides, so `guard_masks` can skip
/// it:
///
///     parallel i, j {                     =>  parallel i, j { s[i, j] = s[i, j] * c }
///       s[i, j] = s[i, j] * c +               parallel i, j {
///         select(j < n, 0.0, -inf)              if n <= j { s[i, j] = s[i, j] + -inf }
///     }                                       }
///
/// The mask may be a select, an `if` with an `else`, arithmetic on a comparison, or a fragment that
/// was filled by one of those.
void split_masks(Kernel& kernel, Context& context);

/// A rescale becomes a loop of its own with one factor a row, so `skip_identities` can skip it:
///
///     gemm p, v -> part clear                   =>  parallel i { f[i] = exp2(a[i]) }
///     parallel i, j {                               parallel i, j { o[i, j] = o[i, j] * f[i] }
///       o[i, j] = o[i, j] * exp2(a[i]) + part[i, j] gemm p, v -> o
///     }
void split_rescales(Kernel& kernel, Context& context);

/// A softmax may subtract any number near its row's maximum. So a running maximum need not move
/// until a score passes it by a factor of 2^8 in the weights, and most steps rescale nothing:
///
///     reduce max s -> top accumulate  =>  parallel i { limit[i] = top[i] + 8 / c }
///                                         reduce max s -> peak
///                                         parallel i {
///                                           if limit[i] < peak[i] { top[i] = max(top[i], peak[i])
///                                           }
///                                         }
///
/// Requires: `regularize`.
/// Ensures: this is done only where analysis/shifts.h proves that nothing but rounding changes.
void relax_maxima(Kernel& kernel, Context& context);

}  // namespace tlt
