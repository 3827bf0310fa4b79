#include <algorithm>
#include <utility>

#include "analysis/dataflow.h"
#include "passes/layouts/gemm_plans.h"
#include "passes/layouts/passes.h"

namespace tlt {
namespace {

/// What holding a tile may cost each thread.
constexpr int64_t kMostRegisters = 64;
constexpr int64_t kFewestRows = 16;  ///< Of a warp's share of a gemm.

bool fits_registers(int64_t bytes, const Kernel& kernel) {
  return bytes <= 4 * kMostRegisters * kernel.thread_count();
}

struct Use {
  Gemm* gemm;
  Region* operand;
};

std::vector<Use> uses_along(Kernel& kernel, const Buffer& tile, int dimension) {
  std::vector<Use> uses;
  update(kernel.body, [&](Stmt& stmt) {
    auto* gemm = stmt.as<Gemm>();
    if (gemm == nullptr) return;
    if (gemm->a == tile.whole() && gemm->k_of_a() == dimension) uses.push_back({gemm, &gemm->a});
    if (gemm->b == tile.whole() && gemm->k_of_b() == dimension) uses.push_back({gemm, &gemm->b});
  });
  return uses;
}

bool loads_whole(const Stmt& stmt, const Buffer& tile, const Kernel& kernel) {
  const auto* copy = stmt.as<Copy>();
  return copy != nullptr && copy->target == tile.whole() &&
         kernel.space(copy->source) == Space::Global;
}

bool can_be_held(const Buffer& tile, const Kernel& kernel, const Target& target) {
  return fits_registers(tile.bytes(), kernel) && !repeats_operands(tile.dtype(), target) &&
         std::ranges::any_of(kernel.body,
                             [&](const Stmt& stmt) { return loads_whole(stmt, tile, kernel); });
}

/// The shared memory in use, without the tiles that will probably move to registers.
int64_t bytes_filled_in_loops(const Kernel& kernel, const Target& target) {
  int64_t bytes = 0;
  for (const Buffer& tile : kernel.buffers) {
    if (tile.space == Space::Shared && !can_be_held(tile, kernel, target)) bytes += tile.bytes();
  }
  return bytes;
}

void separate(Kernel& kernel, const Buffer& tile, Context& context) {
  const std::vector<Use> uses = uses_along(kernel, tile, 0);
  bool is_loaded = false;
  walk(kernel.body, [&](const Stmt& stmt) { is_loaded |= loads_whole(stmt, tile, kernel); });
  if (!is_loaded || uses.empty() || uses_along(kernel, tile, 1).empty() ||
      count_writers(kernel.body, tile.name) != 1) {
    return;
  }
  const auto is_flat = [&](const Use& use) {
    return use.operand == &use.gemm->b && use.gemm->split == Gemm::Split::Any &&
           use.gemm->m() * context.warps(kernel) <= use.gemm->n() * 4;
  };
  const bool held = can_be_held(tile, kernel, context.target) && std::ranges::all_of(uses, is_flat);
  if (!held &&
      bytes_filled_in_loops(kernel, context.target) + tile.bytes() > context.target.shared_bytes) {
    context.note(tile.location, "declined to keep a transposed copy of `", tile.name,
                 "`: shared memory is full");
    return;
  }

  Buffer& second =
      kernel.add_buffer_like(tile.whole(), "_transposed", held ? Space::Fragment : Space::Shared);
  second.location = tile.location;
  for (const Use& use : uses) {
    use.operand->buffer = second.name;
    if (!held) continue;
    // Warps that split the rows each hold all of this tile, but read less of the other operand.
    // That pays where a warp's columns would be too few for the larger matrix instruction.
    const int64_t replicas = std::min<int64_t>(context.warps(kernel), use.gemm->m() / kFewestRows);
    const bool is_narrow = use.gemm->n() < 2 * kFewestRows * context.warps(kernel);
    const bool by_rows = is_narrow && fits_registers(replicas * tile.bytes(), kernel);
    use.gemm->split = by_rows ? Gemm::Split::Rows : Gemm::Split::Columns;
  }
  rewrite(kernel.body, [&](Stmt stmt) -> Block {
    if (!loads_whole(stmt, tile, kernel)) return {std::move(stmt)};
    const Copy again{stmt.as<Copy>()->source, second.whole()};
    return {std::move(stmt), {again}};
  });
  context.note(tile.location, "gemms read `", tile.name, "` both ways, so `", second.name,
               "` is a second copy", held ? " in registers" : "");
}

}  // namespace

void separate_operands(Kernel& kernel, Context& context) {
  for (size_t i = 0, count = kernel.buffers.size(); i < count; ++i) {
    const Buffer& tile = kernel.buffers[i];
    if (tile.space == Space::Shared && tile.rank() == 2 && !tile.layout)
      separate(kernel, tile, context);
  }
}

}  // namespace tlt
