#include <algorithm>
#include <numeric>

#include "analysis/bounds.h"
#include "analysis/dataflow.h"
#include "ir/addressed.h"
#include "ir/gathers.h"
#include "layout/standard.h"
#include "passes/placement/passes.h"
#include "schedule/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// The columns of which a tile's panels must be a divisor. Warpgroups that outnumber a gemm's runs
/// of 64 rows divide its columns, and each must then start on a panel.
int64_t panel_span(const Buffer& tile, int contiguous, const Kernel& kernel) {
  int64_t span = tile.shape()[contiguous];
  const int64_t groups = kernel.thread_count() / 128;
  for (const Gemm* gemm : find_all<Gemm>(kernel.body)) {
    if (gemm->b.buffer != tile.name || gemm->k_of_b() == contiguous || gemm->m() % 64 != 0)
      continue;
    const int64_t across = groups / std::gcd(groups, gemm->m() / 64);
    const int64_t share = gemm->n() / across;
    if (gemm->n() % (16 * across) == 0 && 64 % share != 0) span = std::gcd(span, share);
  }
  return span;
}

/// A layout that TMA can write: swizzled panels, or plain rows for a tile of fewer than 8.
std::optional<Layout> ring_layout(const Buffer& tile, int contiguous, const Kernel& kernel) {
  const std::vector<int64_t> shape = tile.shape();
  const int element = size_in_bytes(tile.dtype());
  const int64_t rows = shape[1 - contiguous];
  const int64_t row_bytes = shape[contiguous] * element;
  if (rows % 8 == 0 && rows <= 256 && widest_panel(row_bytes) > 0) {
    const int64_t span = is_half(tile.dtype()) ? panel_span(tile, contiguous, kernel) : 0;
    return panel_layout(shape, contiguous, widest_panel(std::gcd(row_bytes, span * element)),
                        element);
  }
  if (rows < 8 && shape[contiguous] <= 256 && row_bytes % 64 == 0 && rows * row_bytes % 128 == 0)
    return Layout::dense(shape, {contiguous, 1 - contiguous});
  return std::nullopt;
}

/// Whether a region is number `piece` of a tile's equal pieces, each a multiple of 8 rows.
bool is_piece(const Region& region, const Buffer& tile, size_t piece, size_t pieces) {
  if (pieces == 1) return region == tile.whole();
  const int64_t rows = tile.shape()[0] / static_cast<int64_t>(pieces);
  return rows % 8 == 0 && rows * static_cast<int64_t>(pieces) == tile.shape()[0] &&
         region == tile.whole().slice(0, rows * static_cast<int64_t>(piece), rows);
}

class RingAssigner {
 public:
  RingAssigner(Kernel& kernel, Context& context)
      : kernel_(kernel),
        context_(context),
        unstable_(unstable_variables(kernel)),
        written_(changing_buffers(kernel)) {}

  /// `predictable` says whether the producer can follow the control flow around the block.
  void assign(Block& block, int depth, bool predictable) {
    for (Stmt& stmt : block) {
      const auto* loop = stmt.as<For>();
      const int stages = loop != nullptr && loop->stages
                             ? static_cast<int>(loop->stages.constant().value_or(1))
                             : depth;
      for (Block* inner : blocks_of(stmt)) {
        assign(*inner, std::max(stages, 1),
               predictable && has_stable_operands(stmt, kernel_, unstable_));
      }
    }
    // From the end, so that a copy that moves down is not met again.
    for (size_t position = block.size(); position-- > 0;) {
      const Copy* copy = kernel_.copy_between(block[position], Space::Global, Space::Shared);
      if (copy == nullptr || kernel_.buffer(copy->target.buffer).ring > 0) continue;
      const std::vector<size_t> fills = fills_of(block, copy->target.buffer);
      std::string why_not = predictable ? "" : "it runs under a condition on computed data";
      for (size_t piece = 0; piece < fills.size() && why_not.empty(); ++piece)
        why_not = objection(block, fills, piece);
      if (why_not.empty()) {
        make_ring(block, fills, depth);
      } else {
        context_.note(block[position].location, "declined TMA for `", copy->target.buffer,
                      "`: ", why_not);
      }
    }
  }

  /// Gives each large load into registers a ring to pass through. `depth` is 0 outside a loop.
  void reroute(Block& block, int depth) {
    for (size_t position = block.size(); position-- > 0;) {
      Stmt& stmt = block[position];
      if (!has_stable_operands(stmt, kernel_, unstable_)) continue;
      const auto* loop = stmt.as<For>();
      const bool starts = loop != nullptr && loop->kind == For::Kind::Pipelined;
      for (Block* inner : blocks_of(stmt)) reroute(*inner, starts ? 2 : depth);
      if (depth > 0 && kernel_.copy_between(stmt, Space::Global, Space::Fragment) != nullptr)
        reroute(block, position, depth);
    }
  }

 private:
  void reroute(Block& block, size_t position, int depth) {
    constexpr int64_t kFewestBytes = 16;  // Of each thread. Less can wait in registers.
    const Stmt load = block[position];
    const Copy& copy = *load.as<Copy>();
    const Buffer& tensor = kernel_.buffer(copy.source.buffer);
    const int64_t bytes = product(copy.source.shape()) * size_in_bytes(tensor.dtype());
    if (bytes < kFewestBytes * kernel_.thread_count() || copy.source.shape().size() != 2) return;
    const int64_t slots =
        std::min<int64_t>(depth, spare_shared_bytes(kernel_, context_) / round_up(bytes, 1024));
    const Region tile = kernel_.add_buffer_like(copy.source, "_ring", Space::Shared).whole();
    const auto place = block.begin() + static_cast<ptrdiff_t>(position);
    *place = {Copy{tile, copy.target}, load.location};
    block.insert(place, {Copy{copy.source, tile}, load.location});
    const std::string why_not =
        slots < 1 ? "no shared memory is left" : objection(block, {position}, 0);
    if (why_not.empty()) return make_ring(block, {position}, static_cast<int>(slots));

    context_.note(load.location, "declined TMA for `", copy.target.buffer, "`: ", why_not);
    block.erase(block.begin() + static_cast<ptrdiff_t>(position));
    block[position] = load;
    kernel_.buffers.pop_back();
  }

  [[nodiscard]] std::vector<size_t> fills_of(const Block& block, const std::string& tile) const {
    std::vector<size_t> positions;
    for (size_t position = 0; position < block.size(); ++position) {
      const Copy* copy = kernel_.copy_between(block[position], Space::Global, Space::Shared);
      if (copy != nullptr && copy->target.buffer == tile) positions.push_back(position);
    }
    return positions;
  }

  [[nodiscard]] std::string objection(const Block& block, const std::vector<size_t>& fills,
                                      size_t piece) const {
    const size_t position = fills[piece];
    const Copy& copy = *block[position].as<Copy>();
    const Buffer& tensor = kernel_.buffer(copy.source.buffer);
    const Buffer& tile = kernel_.buffer(copy.target.buffer);
    if (kernel_.thread_count() % 128 != 0 ||
        kernel_.thread_count() + 128 > context_.target.max_threads) {
      return "the threads are not whole warpgroups, with room for a producer";
    }
    if (std::string why = tensor_map_objection(tensor, copy.source); !why.empty()) return why;
    if (tensor.dtype() != tile.dtype() || !is_piece(copy.target, tile, piece, fills.size()) ||
        tile.layout) {
      return "it converts, or fills part of a tile, or a tile with a given layout";
    }
    const std::vector<int> dimensions = copy.source.dimensions();
    const int element = size_in_bytes(tensor.dtype());
    const auto has_end = [](const Range& range) { return static_cast<bool>(range.end); };
    const auto ends = std::ranges::count_if(copy.source.ranges, has_end);
    if ((ends > 0 || fills.size() > 1) &&
        (contiguous_dimension(tensor, copy.source) != 1 ||
         ends != (copy.source.ranges[dimensions[0]].end ? 1 : 0))) {
      return "only whole contiguous rows can come in pieces, or end early";
    }
    if (!ring_layout(tile, contiguous_dimension(tensor, copy.source), kernel_)) {
      return "the tile must have 8 to 256 rows in steps of 8, each a multiple of 32 bytes";
    }
    if (is_gathered(copy.source) &&
        (tile.shape()[0] < 8 || !tensor.sizes[dimensions[1]].is_multiple_of(16 / element))) {
      return "a gather needs 8 rows or more, of a tensor whose rows are whole runs of 16 bytes";
    }
    if (written_.contains(tensor.name)) return "the kernel also writes its source";
    if (!has_stable_operands(block[position], kernel_, unstable_))
      return "its position depends on computed data";
    const Block after(block.begin() + static_cast<ptrdiff_t>(fills.back()), block.end());
    const int readers = count_readers(after, tile.name);
    if (count_writers(kernel_.body, tile.name) != std::ssize(fills) ||
        readers != count_readers(kernel_.body, tile.name) || readers == 0) {
      return "the tile is written elsewhere too, or not read just after the copy";
    }
    return "";
  }

  void make_ring(Block& block, const std::vector<size_t>& fills, int depth) {
    const size_t position = fills.front();
    const Copy copy = *block[position].as<Copy>();
    Buffer& tile = kernel_.own_buffer(copy.target.buffer);
    const int contiguous = contiguous_dimension(kernel_.buffer(copy.source.buffer), copy.source);
    tile.ring = depth;
    tile.layout = ring_layout(tile, contiguous, kernel_);
    context_.note(block[position].location, "the producer fills `", tile.name, "` by ",
                  is_gathered(copy.source) ? "cp.async" : "TMA");

    const auto is_reader = [&](const Stmt& stmt) {
      return effects_of(stmt).reads.contains(tile.name);
    };
    block.insert(std::find_if(block.rbegin(), block.rend(), is_reader).base(),
                 {Handoff{Handoff::Kind::Release, tile.name}});
    const auto first = block.begin() + static_cast<ptrdiff_t>(position);
    std::stable_partition(
        first, std::find_if(first, block.end(), is_reader), [&](const Stmt& stmt) {
          return stmt.as<Copy>() == nullptr || stmt.as<Copy>()->target.buffer != tile.name;
        });
  }

  Kernel& kernel_;
  Context& context_;
  Names unstable_;
  Names written_;
};

}  // namespace

std::string tensor_map_objection(const Buffer& tensor, const Region& region) {
  if (is_addressed(tensor)) return "only the kernel knows the tensor's address";
  if (!folded_dimensions(tensor, region, 4) || region.shape().size() != 2)
    return "it takes tiles of 2 dimensions from tensors of up to 4";
  if (contiguous_dimension(tensor, region) < 0 || row_alignment(tensor, region) < 16) {
    return cat("the rows of `", tensor.name, "` are not contiguous and aligned to 16 bytes");
  }
  return "";
}

void assign_rings(Kernel& kernel, Context& context) {
  RingAssigner(kernel, context).assign(kernel.body, 1, true);
}

void stream_fragments(Kernel& kernel, Context& context) {
  if (std::ranges::any_of(kernel.buffers, [](const Buffer& tile) { return tile.ring > 0; }))
    RingAssigner(kernel, context).reroute(kernel.body, 0);
}

void spare_slots(Kernel& kernel, Context& context) {
  std::vector<std::pair<int, Buffer*>> single;  // With the gemms through which each is held.
  for (const For* loop : find_all<For>(kernel.body)) {
    if (loop->kind != For::Kind::Pipelined) continue;
    std::map<std::string, int> held;
    for (const Stmt& stmt : loop->body) {
      if (kernel.fills_ring(stmt)) held.try_emplace(stmt.as<Copy>()->target.buffer);
      for (auto& [tile, gemms] : held) gemms += static_cast<int>(contains<Gemm>(stmt));
      const auto* release = stmt.as<Handoff>();
      if (release == nullptr || !held.contains(release->buffer)) continue;
      Buffer& tile = kernel.own_buffer(release->buffer);
      if (tile.ring == 1) single.emplace_back(held.at(tile.name), &tile);
    }
  }
  std::ranges::stable_sort(single, std::greater(), &std::pair<int, Buffer*>::first);
  for (const auto& [gemms, tile] : single) {
    if (tile->bytes() > spare_shared_bytes(kernel, context)) continue;
    tile->ring = 2;
    context.note(tile->location, "`", tile->name, "` has a second slot, in spare memory");
  }
}

void deepen_rings(Kernel& kernel, Context& context) {
  if (!suits_persistence(kernel)) return;
  const std::function<void(const Block&)> deepen = [&](const Block& block) {
    for (const Stmt& stmt : block) {
      const auto* loop = stmt.as<For>();
      if (loop != nullptr && loop->kind == For::Kind::Serial) deepen(loop->body);
      const auto* copy = stmt.as<Copy>();
      if (copy == nullptr || kernel.buffer(copy->target.buffer).ring != 1) continue;
      Buffer& tile = kernel.own_buffer(copy->target.buffer);
      if (tile.bytes() <= spare_shared_bytes(kernel, context)) tile.ring = 2;
    }
  };
  deepen(kernel.body);
}

}  // namespace tlt
