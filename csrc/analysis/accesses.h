// How a parallel loop uses fragments.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ir/program.h"

namespace tlt {

struct ElementAccess {
  std::string buffer;
  Exprs indices;
  bool is_store = false;
};

/// The loads and stores of single elements.
std::vector<ElementAccess> element_accesses(const Block& block);

/// A use is regular if each iteration finds its element in its own thread's registers, given the
/// right layout: every index is one of the loop's, over the fragment's whole extent.
struct FragmentUse {
  /// The loop's index for each dimension of the fragment, or -1 where its size is 1.
  /// Absent if the use is irregular.
  std::optional<std::vector<int>> dimensions;
  bool written = false;
  /// Each iteration has an element of its own, so the loop and the fragment can share a layout.
  bool spans_loop = false;
};

std::map<std::string, FragmentUse> fragment_uses(const Parallel& loop, const Kernel& kernel);

/// The only statement of a parallel loop, if that is a store.
const Store* sole_store(const Stmt& stmt);

}  // namespace tlt
