#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/bounds.h"
#include "analysis/dataflow.h"
#include "analysis/effects.h"
#include "ir/gathers.h"
#include "ir/visit.h"
#include "passes/habits/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr int64_t kWarpRows = 16;    ///< Of a gemm.
constexpr int64_t kMostBytes = 256;  ///< Of a tile, in each thread.
constexpr int64_t kMostOperandBytes = 128;
constexpr int64_t kFewestStreamed = 1024;  ///< Bytes of a tile that is worth slots of its own.

/// What decides the layout of a fragment, and of those that loops and copies tie to it.
struct Ties {
  bool to_gemm = false;
  bool transposes = false;  ///< Or is given, so that its lanes may not run along its rows.
};

Ties ties_of(const std::string& fragment, const Kernel& kernel) {
  Ties ties;
  Names group{fragment};
  const auto follow = [&](const Stmt& stmt) {
    if (const Copy* copy = kernel.copy_between(stmt, Space::Fragment, Space::Fragment)) {
      Names both{copy->source.buffer, copy->target.buffer};
      if (intersect(both, group)) group.merge(both);
    }
    if (stmt.as<Gemm>() != nullptr) ties.to_gemm |= mentions(stmt, group);
    if (stmt.as<Parallel>() == nullptr || !mentions(stmt, group)) return;
    ties.transposes |= stmt.as<Parallel>()->layout.has_value();
    for (const auto& [name, use] : fragment_uses(*stmt.as<Parallel>(), kernel)) {
      if (!use.spans_loop || !use.dimensions) continue;
      group.insert(name);
      std::vector<int> order = *use.dimensions;
      std::erase(order, -1);
      ties.transposes |= !std::ranges::is_sorted(order) || kernel.buffer(name).layout.has_value();
    }
  };
  for (size_t before = 0; before != group.size();) {
    before = group.size();
    walk(kernel.body, follow);
  }
  return ties;
}

class Holder {
 public:
  Holder(Kernel& kernel, Context& context)
      : kernel_(kernel), context_(context), gemms_(find_all<Gemm>(kernel.body).size()) {}

  /// `is_streamed` says that the block lies in a loop whose loads run ahead.
  void hold_in(Block& block, bool is_streamed) {
    for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
      const auto* loop = stmt->as<For>();
      for (Block* inner : blocks_of(*stmt))
        hold_in(*inner, is_streamed || (loop != nullptr && loop->overlaps_steps()));
      const auto* writer = stmt->as<Copy>();
      if (writer == nullptr || !is_sole_writer(*writer)) continue;
      Buffer& tile = kernel_.own_buffer(writer->target.buffer);
      const Block rest(stmt + 1, block.end());
      if (count_readers(rest, tile.name) != count_readers(kernel_.body, tile.name) ||
          is_worth_loading_early(*writer, is_streamed) ||
          !(carries_to_copy(*writer, rest) || carries_to_gemms(*writer, rest)))
        continue;
      context_.note(stmt->location, "`", tile.name, "` stays in registers");
      tile.space = Space::Fragment;
      if (skip_copy(block, stmt)) *stmt = {If{boolean(false), {}, {}}};
    }
  }

 private:
  [[nodiscard]] bool is_sole_writer(const Copy& copy) const {
    const Buffer& tile = kernel_.buffer(copy.target.buffer);
    return tile.space == Space::Shared && !tile.layout && copy.target == tile.whole() &&
           is_plain(copy.source) && count_writers(kernel_.body, tile.name) == 1;
  }

  /// Whether a copy between it and a fragment of its shape costs no more than one with a tile.
  [[nodiscard]] bool is_plain(const Region& region) const {
    const Buffer& buffer = kernel_.buffer(region.buffer);
    if (buffer.space == Space::Fragment)
      return region == buffer.whole() && !ties_of(buffer.name, kernel_).transposes;
    const int along = buffer.space == Space::Global ? contiguous_dimension(buffer, region) : -1;
    return buffer.space != Space::Local && !is_gathered(region) &&
           (along < 0 || along + 1 == std::ssize(region.shape()));
  }

  [[nodiscard]] bool follows_gemm(const Region& region) const {
    return kernel_.space(region) == Space::Fragment && ties_of(region.buffer, kernel_).to_gemm;
  }

  [[nodiscard]] int64_t bytes_a_thread(const Region& tile) const {
    return ceil_div(kernel_.buffer(tile.buffer).dense_bytes(), kernel_.thread_count());
  }

  [[nodiscard]] bool is_worth_loading_early(const Copy& copy, bool is_streamed) const {
    const Buffer& tile = kernel_.buffer(copy.target.buffer);
    return kernel_.space(copy.source) == Space::Global &&
           ((gemms_ > 0 && tile.rank() > 1) ||
            (is_streamed && tile.dense_bytes() >= kFewestStreamed));
  }

  [[nodiscard]] bool carries_to_copy(const Copy& writer, const Block& rest) const {
    const std::string& tile = writer.target.buffer;
    if (count_readers(rest, tile) != 1) return false;
    const auto next = std::ranges::find_if(rest, [&](const Stmt& stmt) {
      return effects_of(stmt).touches(tile) || contains<Barrier>(stmt) ||
             (contains<Gemm>(stmt) && writer.target.shape().size() > 1);
    });
    const auto* reader = next->as<Copy>();
    if (reader == nullptr || reader->source != writer.target || !is_plain(reader->target))
      return false;
    if (!follows_gemm(writer.source)) return bytes_a_thread(writer.target) <= kMostBytes;
    // Only these leave an accumulator's layout in whole lines.
    const DType dtype = kernel_.dtype(reader->target);
    return kernel_.space(reader->target) == Space::Global &&
           (is_half(dtype) || dtype == DType::Float32);
  }

  /// Where every gemm gives each warp whole rows, one's result lies as the next one's operand.
  [[nodiscard]] bool carries_to_gemms(const Copy& writer, const Block& rest) const {
    const auto divides_rows = [&](const Gemm* gemm) {
      return gemm->split != Gemm::Split::Columns && !gemm->plan &&
             gemm->m() % (kWarpRows * std::max(context_.warps(kernel_), 1)) == 0;
    };
    const auto takes_it = [&](const Gemm* gemm) {
      return gemm->a == writer.target && !gemm->transpose_a && gemm->b.buffer != gemm->a.buffer &&
             gemm->k() % kWarpRows == 0 && gemm->n() % kWarpRows == 0;
    };
    const int64_t uses = std::ranges::count_if(find_all<Gemm>(rest), takes_it);
    return uses > 0 && uses == count_readers(rest, writer.target.buffer) &&
           kernel_.space(writer.source) == Space::Fragment &&
           is_half(kernel_.dtype(writer.target)) &&
           bytes_a_thread(writer.target) <= kMostOperandBytes &&
           std::ranges::all_of(find_all<Gemm>(kernel_.body), divides_rows);
  }

  /// Has the statement before a copy between fragments write its target, or the copy after it read
  /// its source. Returns whether either could.
  bool skip_copy(const Block& block, Block::iterator stmt) {
    const Region source = stmt->as<Copy>()->source;
    const Region target = stmt->as<Copy>()->target;
    if (kernel_.space(source) != Space::Fragment || source.shape() != target.shape()) return false;
    const bool converts = kernel_.dtype(source) != kernel_.dtype(target);
    auto* next = (stmt + 1)->as<Copy>();
    if (next != nullptr && next->source == target && next->target.buffer != source.buffer &&
        (!converts || kernel_.dtype(next->target) == kernel_.dtype(target))) {
      next->source = source;
      return true;
    }
    if (converts || stmt == block.begin() || (stmt - 1)->as<Parallel>() == nullptr ||
        count_readers(kernel_.body, source.buffer) != 1 ||
        count_uses(kernel_.body, source.buffer) != count_uses({*(stmt - 1)}, source.buffer) + 1)
      return false;
    rename_buffer(*(stmt - 1), source.buffer, target.buffer);
    return true;
  }

  Kernel& kernel_;
  Context& context_;
  size_t gemms_;
};

}  // namespace

void hold_tiles(Kernel& kernel, Context& context) {
  Holder(kernel, context).hold_in(kernel.body, false);
}

}  // namespace tlt
