// Layouts that the memory system, not a matrix instruction, asks for.
#pragma once

#include "layout/layout.h"

namespace tlt {

/// Consecutive indices of one dimension that a thread moves as one access.
struct Run {
  int dimension = -1;
  int64_t width = 1;
};

/// Spreads a tile over threads so that each holds runs like `along`, and neighbouring lanes hold
/// neighbouring runs. Runs shrink to keep every thread busy, and odd extents are padded.
/// With `across`, each thread holds small boxes, which it can transpose in its registers.
Layout coalesced_layout(const std::vector<int64_t>& shape, int64_t lanes, int64_t warps, Run along,
                        Run across = {});

/// A two-dimensional shared tile as TMA writes it and wgmma reads it: cut along `contiguous` into
/// panels of `panel_bytes` (32, 64 or 128), whose 16-byte chunks are swizzled by the row.
Layout panel_layout(const std::vector<int64_t>& shape, int contiguous, int64_t panel_bytes,
                    int element_bytes);

/// Two-dimensional shared tiles in which every row's first 16 bytes `along` a dimension come first,
/// then their second 16 bytes, and so on. They differ in their padding, and in the order of each 16
/// rows. Some of them usually have no bank conflict, without a swizzle.
std::vector<Layout> planar_layouts(const std::vector<int64_t>& shape, int along, int element_bytes);

/// The widest panel that divides a row of `bytes`, or 0.
int64_t widest_panel(int64_t bytes);

/// Whether a tile's layout is one of those.
bool lies_in_panels(const Layout& layout, const std::vector<int64_t>& shape, int element_bytes);

/// Of a panel layout: its contiguous dimension, and its panels' width in elements.
Run panel_of(const Layout& layout);

}  // namespace tlt
