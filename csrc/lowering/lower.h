// From the tile level to the thread level, on a GPU. With 128 threads:
//
//     parallel i < 256 { f[i] = f[i] * 2.0 }  =>  for r in 0 .. 2 unrolled { f[r] = f[r] * 2.0 }
#pragma once

#include <optional>

#include "lowering/threads.h"

namespace tlt {

/// A back end's own lowering of a statement, or nothing to leave it to the shared one.
using Extension = std::function<std::optional<Block>(const Stmt&)>;

/// Requires: layouts agree, gemms are sliced, copies are staged, and shared tiles have layouts.
/// The result uses `threads.lane` and `threads.warp`, which the caller defines.
Block lower_block(const Block& block, Threads& threads, const Extension& extension = {});

/// Once all is lowered: turns fragments into arrays of registers, and flattens local buffers.
void flatten_buffers(Kernel& kernel);

// The parts of `lower_block`, one file each.

Block lower_copy(const Copy& copy, Threads& threads);
Block lower_gemm(const Gemm& gemm, Threads& threads);
Block lower_reduce(const Reduce& reduce, Threads& threads);
Block lower_parallel(const Parallel& loop, Threads& threads);
/// Outside parallel loops, where every thread computes the same values and the first one stores
/// or prints.
Expr lower_uniform(const Expr& value, Threads& threads);
Block lower_uniform(const Stmt& effect, Threads& threads);

/// `to[at + i] = value(i)` for i < count, converted two at a time where hardware can.
Block assign_registers(Threads& threads, const Buffer& to, const Expr& at, int64_t count,
                       const std::function<Expr(const Expr&)>& value);

/// Sets all of a fragment's registers to an `unpacked_value`, two at a time.
Block assign_pairs(const Buffer& to, const std::function<Expr(const Expr&)>& value);

}  // namespace tlt
