#include "backends/cuda/tma_stores.h"

#include <algorithm>
#include <utility>

#include "analysis/bounds.h"
#include "analysis/dataflow.h"
#include "backends/cuda/tensor_maps.h"
#include "layout/standard.h"
#include "lowering/lower.h"
#include "passes/plan_shared.h"
#include "schedule/assign_rings.h"

namespace tlt {
namespace {

constexpr int64_t kRows = 16;  ///< That a warp holds together.

/// The columns of one run of a warp's rows, if the fragment lies as an accumulator does, or 0.
int64_t columns_of_warp(const Buffer& fragment, int warps) {
  const Layout& layout = *fragment.layout;
  if (layout.rank() != 2 || layout.digits(0).size() < 2 || layout.digits(1).size() < 3) return 0;
  const Digits& rows = layout.digits(0);
  const Digits& columns = layout.digits(1);
  const bool is_accumulator =
      rows[0] == Digit{Axis::Lane, 8, 4} && rows[1] == Digit{Axis::Register, 2, 2} &&
      columns[0] == Digit{Axis::Register, 2, 1} && columns[1] == Digit{Axis::Lane, 4, 1} &&
      columns[2].axis == Axis::Register && columns[2].stride == 4;
  const bool exact = layout.size(Axis::Register) * 32 * warps == fragment.elements();
  return is_accumulator && exact ? 8 * columns[2].extent : 0;
}

class StoreStager {
 public:
  StoreStager(Kernel& kernel, Context& context) : kernel_(kernel), context_(context) {}

  void stage(Block& block, bool in_loop) {
    for (Stmt& stmt : block) {
      for (Block* inner : blocks_of(stmt)) stage(*inner, in_loop || stmt.as<For>() != nullptr);
      auto* copy = stmt.as<Copy>();
      if (copy == nullptr || kernel_.space(copy->target) != Space::Global) continue;
      const int64_t columns =
          columns_of_warp(kernel_.buffer(copy->source.buffer), context_.warps(kernel_));
      if (columns == 0) continue;
      const DType dtype = kernel_.dtype(copy->target);
      std::string why_not = objection(*copy, columns, in_loop);
      if (why_not.empty()) {
        copy->staging = staging_for(dtype, widest_panel(columns * size_in_bytes(dtype)));
        if (copy->staging.empty()) why_not = "no shared memory is left";
      }
      context_.note(stmt.location, why_not.empty() ? "TMA stores to `" : "declined TMA for `",
                    copy->target.buffer, why_not.empty() ? "`" : "`: ", why_not);
    }
  }

 private:
  [[nodiscard]] std::string objection(const Copy& copy, int64_t columns, bool in_loop) const {
    const Buffer& tensor = kernel_.buffer(copy.target.buffer);
    const int element = size_in_bytes(tensor.dtype());
    if (std::string why = tensor_map_objection(tensor, copy.target); !why.empty()) return why;
    if (contiguous_dimension(tensor, copy.target) != 1 || !is_float(tensor.dtype()) ||
        widest_panel(columns * element) == 0 ||
        !tensor.sizes[copy.target.dimensions()[1]].is_multiple_of(16 / element)) {
      return "its rows must be floats, in whole runs of 16 bytes";
    }
    if (copy.target.ranges[copy.target.dimensions()[0]].start->facts.min < 0 ||
        copy.target.ranges[copy.target.dimensions()[1]].start->facts.min < 0) {
      return "the tile may start before the tensor does";
    }
    // Such stores finish in no particular order.
    if (count_readers(kernel_.body, tensor.name) > 0 ||
        count_writers(kernel_.body, tensor.name) > 1 || (in_loop && !copy.atomic)) {
      return "the kernel may touch the same elements again";
    }
    return "";
  }

  /// With two slots a warp fills one panel while TMA reads the other.
  std::string staging_for(DType dtype, int64_t panel_bytes) {
    std::string& name = staging_[{dtype, panel_bytes}];
    const int64_t rows = kRows * context_.warps(kernel_);
    const int64_t slots =
        std::min<int64_t>(2, spare_shared_bytes(kernel_, context_.target) / (rows * panel_bytes));
    if (!name.empty() || slots < 1) return name;
    const std::vector<int64_t> shape{slots * rows, panel_bytes / size_in_bytes(dtype)};
    name = kernel_
               .add_buffer("outgoing", Space::Shared, dtype, shape,
                           panel_layout(shape, 1, panel_bytes, size_in_bytes(dtype)))
               .name;
    return name;
  }

  Kernel& kernel_;
  Context& context_;
  std::map<std::pair<DType, int64_t>, std::string> staging_;
};

/// Writes the panel whose registers start at `first` to the staging rows from `top`.
Block write_panel(Threads& threads, const Buffer& fragment, const Expr& first,
                  const Buffer& staging, const Expr& top) {
  const Expr lane = threads.lane.variable();
  const int64_t columns = staging.shape()[1];
  const bool by_matrices = is_half(staging.dtype());
  const int64_t count = by_matrices ? 8 : 2;
  const Buffer& vector = threads.add_registers("vector", staging.dtype(), count);
  return threads.unrolled("v", columns / 2 / count, [&](const Expr& v) {
    Block block = assign_registers(threads, vector, 0, count, [&](const Expr& i) {
      return load(fragment.name, fragment.dtype(), {first + v * count + i});
    });
    const Exprs within = by_matrices ? Exprs{lane % 16, v * 16 + lane / 16 * 8}
                                     : Exprs{lane / 4 + v % 2 * 8, v / 2 * 8 + lane % 4 * 2};
    const Expr place =
        address(staging.name, top * columns + Threads::shared_address(staging, within).operand(0));
    block.push_back(by_matrices
                        ? evaluate("store_matrices", {place, address(vector.name, 0)})
                        : evaluate("store_shared", {place, address(vector.name, 0)}, {count}));
    return block;
  });
}

}  // namespace

void stage_stores(Kernel& kernel, Context& context) {
  StoreStager(kernel, context).stage(kernel.body, false);
}

Block lower_staged_store(const Copy& copy, Threads& threads) {
  const Buffer& fragment = threads.kernel.buffer(copy.source.buffer);
  const Buffer& staging = threads.kernel.buffer(copy.staging);
  const int64_t columns = staging.shape()[1];
  const int64_t slots = staging.shape()[0] / kRows / threads.warps;
  const int64_t registers = columns / 2;  // Of one panel.
  const int64_t panels = fragment.layout->size(Axis::Register) / registers;
  const TensorView view(threads.kernel, copy.target, staging, kRows);
  const Expr leads = equal(threads.lane.variable(), 0);

  return threads.unrolled("panel", panels, [&](const Expr& panel) {
    // Every copy ends in the last slot. One with an odd number of panels must start there too.
    const Expr top = (threads.warp.variable() * slots + (panel + panels) % slots) * kRows;
    const Expr follows_itself = both(boolean(panels % slots != 0), equal(panel, 0));
    Block block = when(both(leads, follows_itself), {evaluate("tma_wait_read", {}, {0})});
    append(block, when(both(leads, negation(follows_itself)),
                       {evaluate("tma_wait_read", {}, {slots - 1})}));
    block.push_back(evaluate("sync_warp"));
    append(block, write_panel(threads, fragment, panel * registers, staging, top));
    append(block, {evaluate("fence_async"), evaluate("sync_warp")});

    Exprs corner = threads.index_of(*fragment.layout, panel * registers).sum();
    for (Expr& each : corner) each = substitute(each, {{threads.lane.name, 0}});
    Exprs arguments = view.coordinates(corner);
    arguments.insert(arguments.begin(), {view.map(), address(staging.name, top * columns)});
    append(block, when(leads, {evaluate(copy.atomic ? "tma_add" : "tma_store", arguments),
                               evaluate("tma_commit")}));
    return block;
  });
}

}  // namespace tlt
