#include "backends/cuda/staging.h"

#include <algorithm>
#include <tuple>

#include "analysis/bounds.h"
#include "analysis/dataflow.h"
#include "analysis/steps.h"
#include "analysis/vectors.h"
#include "backends/cuda/matrices.h"
#include "ir/gathers.h"
#include "layout/standard.h"
#include "passes/placement/passes.h"
#include "schedule/passes.h"

namespace tlt {
namespace {

class StoreStager {
 public:
  StoreStager(Kernel& kernel, Context& context, bool takes_sums)
      : kernel_(kernel), context_(context), takes_sums_(takes_sums) {}

  void stage(Block& block) {
    for (Stmt& stmt : block) {
      if (const auto* loop = stmt.as<For>()) loops_.emplace_back(*loop, kernel_);
      for (Block* inner : blocks_of(stmt)) stage(*inner);
      if (stmt.as<For>() != nullptr) loops_.pop_back();
      auto* copy = stmt.as<Copy>();
      if (copy != nullptr && kernel_.space(copy->target) == Space::Global &&
          takes_sums_ == (copy->atomic && !loops_.empty()))
        stage(*copy, stmt.location);
    }
  }

 private:
  void stage(Copy& copy, const Location& location) {
    const Buffer& tensor = kernel_.buffer(copy.target.buffer);
    const int64_t columns =
        columns_of_warp(kernel_.buffer(copy.source.buffer), context_.warps(kernel_));
    if (columns == 0 || is_gathered(copy.target)) return;  // No accumulator, or no box.
    const int64_t panel = panel_columns(copy, kernel_);

    const auto decline = [&](std::string_view why) {
      context_.note(location, "declined TMA for `", tensor.name, "`: ", why);
    };
    if (panel == 0 || !is_float(tensor.dtype()) || contiguous_dimension(copy, kernel_) < 0)
      return decline("a warp's part of each row must be contiguous floats, in steps of 32 bytes");
    const bool is_transposed = transposes(copy, kernel_);
    if (is_transposed && !is_half(tensor.dtype()))
      return decline("only elements of 16 bits are transposed on their way");
    // TMA stores complete out of order, so nothing else may touch their elements.
    const auto moves_on = [&](const Steps& loop) { return loop.move_on(copy.target.ranges); };
    if (is_revisited(tensor, kernel_) || !(copy.atomic || std::ranges::all_of(loops_, moves_on))) {
      return decline("the kernel may touch the same elements again");
    }
    if (copy.atomic && !is_before_ends(copy.target).is(1)) return decline("its rows end early");
    const std::string objection = tma_objection(copy, kernel_);
    if (!objection.empty()) decline(objection);
    if (!objection.empty() && (copy.atomic || !is_half(tensor.dtype()))) return;
    const int64_t in_256_bytes = 256 / size_in_bytes(tensor.dtype()) / panel;
    const bool adds_thrice = takes_sums_ && columns == 3 * panel;
    const int64_t slots = adds_thrice ? 3 : std::clamp<int64_t>(columns / panel, 2, in_256_bytes);
    copy.staging = is_transposed ? staging_for(tensor.dtype(), panel, kWarpRows, slots)
                                 : staging_for(tensor.dtype(), kWarpRows, panel, slots);
    if (copy.staging.empty()) return decline("no shared memory is left");
    context_.note(location, objection.empty() ? "TMA stores" : "lanes store whole rows", " to `",
                  tensor.name, "`");
  }

  /// A warp fills half of its slots while TMA reads the others. A sum that a loop adds to in every
  /// step wants a slot for each of three panels, so that it never waits for itself.
  std::string staging_for(DType dtype, int64_t height, int64_t width, int64_t wanted) {
    std::string& name = staging_[{dtype, height, width}];
    const int element = size_in_bytes(dtype);
    const int64_t rows = height * context_.warps(kernel_);
    const int64_t room = spare_shared_bytes(kernel_, context_) / (rows * width * element);
    if (!name.empty() || room < 1) return name;
    const std::vector<int64_t> shape{std::min(wanted, room) * rows, width};
    name = kernel_
               .add_buffer("outgoing", Space::Shared, dtype, shape,
                           panel_layout(shape, 1, width * element, element))
               .name;
    return name;
  }

  Kernel& kernel_;
  Context& context_;
  bool takes_sums_;           ///< Those that a loop adds to, or else all other stores.
  std::vector<Steps> loops_;  ///< Around the present statement.
  std::map<std::tuple<DType, int64_t, int64_t>, std::string> staging_;
};

}  // namespace

int contiguous_dimension(const Copy& copy, const Kernel& kernel) {
  return contiguous_dimension(kernel.buffer(copy.target.buffer), copy.target);
}

bool transposes(const Copy& copy, const Kernel& kernel) {
  return contiguous_dimension(copy, kernel) != column_dimension(kernel.buffer(copy.source.buffer));
}

int64_t panel_columns(const Copy& copy, const Kernel& kernel) {
  const int element = size_in_bytes(kernel.dtype(copy.target));
  const int64_t columns =
      columns_of_warp(kernel.buffer(copy.source.buffer), kernel.thread_count() / 32);
  return widest_panel(columns * element) / element;
}

std::string tma_objection(const Copy& copy, const Kernel& kernel) {
  const Buffer& tensor = kernel.buffer(copy.target.buffer);
  if (std::string why = tensor_map_objection(tensor, copy.target); !why.empty()) return why;
  const std::vector<int> dimensions = copy.target.dimensions();
  const Expr& length = tensor.sizes[dimensions[contiguous_dimension(copy, kernel)]];
  if (!length.is_multiple_of(16 / size_in_bytes(tensor.dtype()))) {
    return "its rows must be whole runs of 16 bytes";
  }
  const auto may_be_negative = [&](int i) { return copy.target.ranges[i].start->facts.min < 0; };
  return std::ranges::any_of(dimensions, may_be_negative) ? "the tile may start before the tensor"
                                                          : "";
}

Expr is_before_ends(const Region& region) {
  Expr holds = boolean(true);
  for (const auto& [start, extent, end] : region.ranges) {
    if (end) holds = both(holds, at_most(start + (extent ? extent : 1), end));
  }
  return holds;
}

void stage_sums(Kernel& kernel, Context& context) {
  StoreStager(kernel, context, true).stage(kernel.body);
}

void stage_stores(Kernel& kernel, Context& context) {
  StoreStager(kernel, context, false).stage(kernel.body);
}

}  // namespace tlt
