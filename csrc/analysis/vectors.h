// Vectorisation: the widest access with which a thread can move its part of a fragment to or from
// a region of memory. A width is a power of two, and 16 bytes at most.
#pragma once

#include "ir/program.h"
#include "layout/standard.h"

namespace tlt {

/// The widest run that a region of a global tensor allows, whatever the fragment.
Run global_run(const Buffer& tensor, const Region& region);

/// The same for a region of a shared tile, were it laid out as `layout`.
Run shared_run(const Layout& layout, DType dtype, const Region& region);

/// The part of such a run that stays in one thread.
Run held_by_thread(Run run, const Layout& fragment);

/// If each of a fragment's registers is a lane's part of a matrix of 8 rows of 16 bytes, as
/// ldmatrix loads them: the dimension along which a register's elements lie. Otherwise -1.
int matrix_dimension(const Layout& fragment, DType dtype);

}  // namespace tlt
