#include <algorithm>
#include <utility>

#include "analysis/bounds.h"
#include "analysis/dataflow.h"
#include "analysis/vectors.h"
#include "passes/placement/passes.h"
#include "schedule/passes.h"

namespace tlt {
namespace {

constexpr int kLeastBytes = 4;  // Of one copy.

class Streamer {
 public:
  Streamer(Kernel& kernel, Context& context)
      : kernel_(kernel), context_(context), unstable_(unstable_variables(kernel)) {}

  Block stream(Stmt stmt) {
    auto* loop = stmt.as<For>();
    if (!loop->overlaps_steps()) return {std::move(stmt)};
    const std::vector<size_t> fetches = fetches_in(stmt);
    int64_t slot_bytes = 0;
    for (const size_t fetch : fetches) slot_bytes += tile_of(loop->body, fetch).bytes();
    if (fetches.empty()) return {std::move(stmt)};
    const int64_t ahead =
        std::min(loop->stages->integer - 1, spare_shared_bytes(kernel_, context_) / slot_bytes);
    if (ahead < 1) {
      context_.note(stmt.location,
                    "declined cp.async: shared memory has no room for a second step");
      return {std::move(stmt)};
    }

    Block copies;
    Block waits{evaluate("copy_async_wait", {}, {(ahead - 1) * std::ssize(fetches)}), {Barrier{}}};
    Block after{evaluate("copy_async_wait", {}, {0}), {Barrier{}}};
    for (auto fetch = fetches.rbegin(); fetch != fetches.rend(); ++fetch) {
      Buffer& tile = tile_of(loop->body, *fetch);
      tile.ahead = static_cast<int>(ahead);
      const auto at = loop->body.begin() + static_cast<ptrdiff_t>(*fetch);
      Copy& copy = *copies.insert(copies.begin(), *at)->as<Copy>();
      copy.staging = std::exchange(copy.target, tile.whole()).buffer;
      context_.note(at->location, "cp.async fills `", tile.name, "`, which has ", ahead + 1,
                    " slots");
      loop->body.erase(at, at + 2);
      waits.push_back({Handoff{Handoff::Kind::Acquire, tile.name}});
      after.push_back({Handoff{Handoff::Kind::Release, tile.name}});
    }
    append(copies, std::move(waits));
    // The copies' positions may use the loop's stable lets, which go first.
    const auto rest =
        std::stable_partition(loop->body.begin(), loop->body.end(), [&](const Stmt& inner) {
          return inner.as<Let>() != nullptr && !unstable_.contains(inner.as<Let>()->name);
        });
    loop->body.insert(rest, copies.begin(), copies.end());
    after.insert(after.begin(), std::move(stmt));
    return after;
  }

 private:
  Buffer& tile_of(const Block& body, size_t fetch) {
    return kernel_.own_buffer(body[fetch + 1].as<Copy>()->target.buffer);
  }

  /// The loads of the pairs "tensor to registers, registers to shared" that cp.async can replace.
  std::vector<size_t> fetches_in(const Stmt& loop) {
    const Block& body = loop.as<For>()->body;
    std::vector<size_t> fetches;
    for (size_t i = 0; i + 1 < body.size(); ++i) {
      const auto* commit = body[i + 1].as<Copy>();
      if (!is_fetch(body, i, kernel_) || kernel_.space(commit->target) != Space::Shared) continue;
      const bool is_stable = has_stable_operands(loop, kernel_, unstable_) &&
                             has_stable_operands(body[i], kernel_, unstable_);
      const std::string why_not =
          is_stable ? objection(body, i) : "its position depends on computed data";
      if (why_not.empty()) {
        fetches.push_back(i);
      } else {
        context_.note(body[i].location, "declined cp.async for `", commit->target.buffer,
                      "`: ", why_not);
      }
    }
    return fetches;
  }

  std::string objection(const Block& body, size_t fetch) {
    const Copy& copy = *body[fetch].as<Copy>();
    const Buffer& tile = tile_of(body, fetch);
    if (body[fetch + 1].as<Copy>()->target != tile.whole()) return "it fills part of a tile";
    if (changing_buffers(kernel_).contains(copy.source.buffer))
      return "the kernel also writes its source";
    const Block after(body.begin() + static_cast<ptrdiff_t>(fetch), body.end());
    if (count_writers(kernel_.body, tile.name) != 1 ||
        count_readers(after, tile.name) != count_readers(kernel_.body, tile.name))
      return "the tile is written elsewhere too, or not read just after the copy";
    for (const Gemm* gemm : find_all<Gemm>(after)) {
      if (gemm->plan->asynchronous && own_effects({*gemm}).reads.contains(tile.name))
        return "wgmma reads it";
    }
    return async_copy_objection(copy, *body[fetch + 1].as<Copy>(), kernel_);
  }

  Kernel& kernel_;
  Context& context_;
  Names unstable_;
};

}  // namespace

std::string async_copy_objection(const Copy& fetch, const Copy& commit, const Kernel& kernel) {
  const Buffer tensor = cut_at_ends(kernel.buffer(fetch.source.buffer), fetch.source);
  const Buffer& staged = kernel.buffer(fetch.target.buffer);
  const Buffer& tile = kernel.buffer(commit.target.buffer);
  if (tensor.dtype() != tile.dtype() || staged.dtype() != tile.dtype()) return "it converts";

  const Run from = held_by_thread(global_run(tensor, fetch.source), *staged.layout);
  const Run to = shared_run(*tile.layout, tile.dtype(), commit.target);
  const bool fits =
      from.width == 1 ||
      (to.dimension == from.dimension && to.width % from.width == 0 &&
       tensor.sizes[fetch.source.dimensions()[from.dimension]].is_multiple_of(from.width));
  return fits && from.width * size_in_bytes(tile.dtype()) >= kLeastBytes
             ? ""
             : "its rows are not whole, aligned vectors";
}

void stream_tiles(Kernel& kernel, Context& context) {
  Streamer streamer(kernel, context);
  replace_all<For>(kernel.body, [&](Stmt stmt) { return streamer.stream(std::move(stmt)); });
  // No block may end with an inner loop's copies in flight.
  const auto streams = [&](const For* loop) {
    return std::ranges::any_of(find_all<Copy>(loop->body), [&](const Copy* copy) {
      return kernel.buffer(copy->target.buffer).ahead > 0;
    });
  };
  const auto has_inner_stream = [&](const For* outer) {
    return std::ranges::any_of(find_all<For>(outer->body), streams);
  };
  if (std::ranges::any_of(find_all<For>(kernel.body), has_inner_stream))
    kernel.body.push_back(evaluate("copy_async_wait", {}, {0}));
}

}  // namespace tlt
