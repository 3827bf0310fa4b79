#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "backends/cuda/passes.h"

namespace tlt {
namespace {

/// The tiles that threads fill, and that asynchronous gemms read.
struct Operands {
  Names tiles;
  bool are_awaited = false;  ///< Whether cp.async fills any. Those are stored at its wait.

  [[nodiscard]] bool are_stored_by(const Stmt& stmt) const {
    return intersect(own_effects(stmt).writes, tiles) ||
           (are_awaited && is_call(stmt, "copy_async_wait"));
  }
};

/// One fence serves all the stores since the last barrier, so it goes just before the next.
/// `unfenced` says whether there may be such stores, before the block and after it.
void fence_before_barriers(Block& block, const Operands& operands, bool& unfenced) {
  Block result;
  for (Stmt& stmt : block) {
    if (stmt.as<Barrier>() != nullptr && std::exchange(unfenced, false)) {
      result.push_back(evaluate("fence_async"));
    }
    const bool before = unfenced;
    for (Block* inner : blocks_of(stmt)) {
      bool inside = before;
      if (stmt.as<For>() != nullptr) {  // An iteration also starts where the last one ended.
        Block trial = *inner;
        fence_before_barriers(trial, operands, inside);
        inside = inside || before;
      }
      fence_before_barriers(*inner, operands, inside);
      unfenced = unfenced || inside;
    }
    unfenced = unfenced || operands.are_stored_by(stmt);
    result.push_back(std::move(stmt));
  }
  block = std::move(result);
}

bool is_fence(const Stmt& stmt) { return is_call(stmt, "fence_async"); }

/// Whether a fence comes before anything that could wait for another warp, or take long.
bool reaches_fence(Block::const_iterator from, Block::const_iterator end) {
  const auto stop = std::find_if(from, end, [](const Stmt& stmt) {
    return is_fence(stmt) || is_handoff(stmt, Handoff::Kind::Acquire) ||
           stmt.as<Barrier>() != nullptr || stmt.as<For>() != nullptr || stmt.as<If>() != nullptr;
  });
  return stop != end && is_fence(*stop);
}

/// Puts a fence before each release of one of `tiles`, or delays the release to a nearby fence.
void fence_before_releases(Block& block, const Names& tiles) {
  Block result;
  Block waiting;
  for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
    for (Block* inner : blocks_of(*stmt)) fence_before_releases(*inner, tiles);
    const bool waits =
        is_handoff(*stmt, Handoff::Kind::Release) && tiles.contains(stmt->as<Handoff>()->buffer);
    (waits ? waiting : result).push_back(*stmt);
    if (waiting.empty()) continue;
    if (!is_fence(*stmt)) {
      const auto next = stmt + 1;
      const bool goes_on = next != block.end() && is_handoff(*next, Handoff::Kind::Release);
      if (goes_on || reaches_fence(next, block.end())) continue;
      result.push_back(evaluate("fence_async"));
    }
    append(result, std::exchange(waiting, {}));
  }
  block = std::move(result);
}

/// A fence waits for all of the thread's accesses, which behind a gemm's start costs nothing. This
/// puts a release there if little lies between, and returns whether it did.
bool place_behind_gemm(Block& block, Block::iterator from, const Stmt& release) {
  const auto is_gemm = [](const Stmt& stmt) { return asynchronous_gemm(stmt) != nullptr; };
  const auto stop = std::find_if(from, block.end(), [&](const Stmt& stmt) {
    return contains<Gemm>(stmt) || contains<Barrier>(stmt) || stmt.as<For>() != nullptr ||
           stmt.as<If>() != nullptr || effects_of(stmt).touches(release.as<Handoff>()->buffer);
  });
  if (stop == block.end()) return false;
  if (is_gemm(*stop)) {
    block.insert(std::find_if_not(stop, block.end(), is_gemm), release);
    return true;
  }
  auto* branch = stop->as<If>();
  if (branch == nullptr || !place_behind_gemm(branch->then, branch->then.begin(), release))
    return false;
  branch->otherwise.insert(branch->otherwise.begin(), release);
  return true;
}

/// In a pipelined loop, the scheduler has chosen the releases' places.
void delay_releases(Block& block, const Names& tiles) {
  for (auto position = std::ssize(block); position-- > 0;) {
    const Stmt stmt = block[position];
    const auto* loop = stmt.as<For>();
    if (loop != nullptr && loop->kind != For::Kind::Pipelined)
      delay_releases(block[position].as<For>()->body, tiles);
    if (is_handoff(stmt, Handoff::Kind::Release) && tiles.contains(stmt.as<Handoff>()->buffer) &&
        place_behind_gemm(block, block.begin() + position + 1, stmt))
      block.erase(block.begin() + position);
  }
}

}  // namespace

void insert_fences(Kernel& kernel, Context& /*context*/) {
  Operands operands;
  Names read_by_threads;
  walk(kernel.body, [&](const Stmt& stmt) {
    const Gemm* gemm = asynchronous_gemm(stmt);
    if (gemm == nullptr) {
      read_by_threads.merge(own_effects(stmt).reads);
      return;
    }
    for (const Region* operand : {&gemm->a, &gemm->b}) {
      const Buffer& tile = kernel.buffer(operand->buffer);
      if (tile.space == Space::Shared && tile.ring == 0) operands.tiles.insert(tile.name);
    }
  });
  for (const Copy* copy : find_all<Copy>(kernel.body))
    operands.are_awaited |= !copy->staging.empty() && operands.tiles.contains(copy->target.buffer);
  bool unfenced = false;
  fence_before_barriers(kernel.body, operands, unfenced);
  // Threads also release the tiles that they copy for themselves, which TMA never touches.
  std::erase_if(read_by_threads, [&](const auto& name) { return kernel.buffer(name).ring == 0; });
  delay_releases(kernel.body, read_by_threads);
  fence_before_releases(kernel.body, read_by_threads);
}

}  // namespace tlt
