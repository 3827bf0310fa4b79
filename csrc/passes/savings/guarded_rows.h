// A loop that loads only some of a tile's rows is no copy, and would move single elements.
#pragma once

#include "passes/context.h"

namespace tlt {

/// The body of a parallel loop over rows and columns, if that is one store under a test of its row.
const If* guarded_row(const Stmt& stmt);

/// Gives each iteration a run of 16 bytes, which `lowering/vector_runs.h` can move as a vector:
///
///     parallel i < 64, j < 512 {    =>  parallel i < 64, run < 64 {
///       if seen(i) {                      if seen(i) {
///         tile[i, j] = x[..]                for e in 0 .. 8 unrolled { tile[i, run * 8 + e] = .. }
void load_rows_in_runs(Kernel& kernel, Context& context);

}  // namespace tlt
