// Roles can hand each other a row of values only through shared memory. Once they are one sequence
// of statements, such a row is a fragment, which needs no barrier and which the savings understand:
//
//     copy decay -> handed                     copy decay -> handed_held
//     parallel i, j {                    =>    parallel i, j {
//       o[i, j] = o[i, j] * handed[i]            o[i, j] = o[i, j] * handed_held[i]
//     }                                        }
#pragma once

#include "passes/context.h"

namespace tlt {

/// Requires: `order_roles`.
/// Ensures: a shared tile goes if each of its readers is a parallel loop over the row that was
/// stored last, and those rows are flags or come from fragments.
void hold_handovers(Kernel& kernel, Context& context);

}  // namespace tlt
