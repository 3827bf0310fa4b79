#include <algorithm>
#include <deque>
#include <ranges>
#include <tuple>
#include <utility>

#include "analysis/dataflow.h"
#include "layout/standard.h"
#include "schedule/passes.h"

namespace tlt {
namespace {

struct InFlight {
  Gemm gemm;
  bool joins_last = false;  ///< It may share the instructions of the gemm before it.
  Block releases{};         ///< What to do once it has finished.
};

using Queue = std::deque<InFlight>;

bool reads(const InFlight& flight, const std::string& buffer) {
  return flight.gemm.a.buffer == buffer || flight.gemm.b.buffer == buffer;
}

/// The groups that the gemms after the first `finished` are sure to make. Those that share their
/// instructions are committed as one.
int groups_after(const Queue& queue, size_t finished) {
  return static_cast<int>(
      std::ranges::count(queue | std::views::drop(finished), false, &InFlight::joins_last));
}

class AwaitPlacer {
 public:
  AwaitPlacer(const Kernel& kernel, bool crosses_steps)
      : kernel_(kernel), crosses_steps_(crosses_steps) {
    for (const Gemm* gemm : find_all<Gemm>(kernel.body)) {
      if (gemm->plan->a_behind) behind_.insert(gemm->a.buffer);
      if (gemm->plan->b_behind) behind_.insert(gemm->b.buffer);
    }
  }

  /// Places the waits in a block that starts with nothing in flight, and returns what it leaves.
  Queue place(Block& block) {
    Queue queue;
    Block result;
    for (Stmt& stmt : block) {
      if (is_handoff(stmt, Handoff::Kind::Release)) {
        const auto reader = std::find_if(queue.rbegin(), queue.rend(), [&](const InFlight& flight) {
          return reads(flight, stmt.as<Handoff>()->buffer);
        });
        (reader != queue.rend() ? reader->releases : result).push_back(std::move(stmt));
        continue;
      }
      size_t finished = has_a_slot(stmt, queue) ? 0 : queue.size();
      while (finished > 0 && !must_wait(stmt, queue[finished - 1])) --finished;
      if (finished > 0) finish_arithmetic(result);
      retire(queue, finished, result);
      if (const Gemm* gemm = asynchronous_gemm(stmt))
        queue.push_back(
            {*gemm, !queue.empty() && share_instructions({queue.back().gemm}, stmt, kernel_)});
      Queue left = place_inside(stmt);
      if (asynchronous_gemm(stmt) != nullptr) join_gemms(result, stmt);
      result.push_back(std::move(stmt));
      if (!left.empty()) queue = std::move(left);
      free_single_slots(queue, result);
    }
    block = std::move(result);
    return queue;
  }

  void retire(Queue& queue, size_t count, Block& block) const {
    if (count == 0) return;
    while (count < queue.size() && queue[count].joins_last) ++count;
    Await await{groups_after(queue, count)};
    Block releases;
    for (; count > 0; --count, queue.pop_front()) {
      for (const Region* operand : {&queue.front().gemm.a, &queue.front().gemm.c}) {
        if (kernel_.space(*operand) == Space::Fragment) await.fragments.push_back(operand->buffer);
      }
      append(releases, std::move(queue.front().releases));
    }
    std::erase_if(await.fragments, [&](const std::string& name) {
      return std::ranges::any_of(
          queue, [&](const InFlight& flight) { return flight.gemm.c.buffer == name; });
    });
    block.push_back(evaluate("end_overlap"));
    block.push_back({std::move(await)});
    append(block, std::move(releases));
  }

 private:
  /// A tile with one slot cannot be refilled while it is held. So where a product comes in pieces,
  /// each is waited for once the next has started.
  void free_single_slots(Queue& queue, Block& block) const {
    if (queue.size() < 2 || asynchronous_gemm(block.back()) == nullptr) return;
    const InFlight& before = queue[queue.size() - 2];
    const auto is_single = [&](const Stmt& release) {
      return release.as<Handoff>() != nullptr &&
             kernel_.buffer(release.as<Handoff>()->buffer).ring == 1;
    };
    if (before.gemm.a == queue.back().gemm.a && !queue.back().joins_last &&
        std::ranges::any_of(before.releases, is_single))
      retire(queue, queue.size() - 1, block);
  }

  /// Two gemms on one accumulator, or two that share their instructions, are issued as one if the
  /// second's acquires come before the first.
  void join_gemms(Block& block, const Stmt& second) const {
    const auto first = std::find_if_not(block.rbegin(), block.rend(), [&](const Stmt& stmt) {
      return is_handoff(stmt, Handoff::Kind::Acquire);
    });
    const Gemm* gemm = first != block.rend() ? asynchronous_gemm(*first) : nullptr;
    if (gemm == nullptr ||
        (gemm->c != second.as<Gemm>()->c && !share_instructions(*first, second, kernel_)) ||
        own_effects(*first).conflicts_with(effects_of(Block(first.base(), block.end()))))
      return;
    if (gemm->c == second.as<Gemm>()->c && is_read_behind(*second.as<Gemm>())) return;
    std::rotate(first.base() - 1, first.base(), block.end());
  }

  /// Whether a late gemm holds the other slot of an operand. Its load then starts late too, and
  /// needs the time of the gemm before: 10% of sparse MLA's on an H100.
  [[nodiscard]] bool is_read_behind(const Gemm& gemm) const {
    return behind_.contains(gemm.a.buffer) || behind_.contains(gemm.b.buffer);
  }

  /// A compiler would put a reduction off until its result is used, which may be after the wait
  /// that comes next. Pinning the result keeps it beside the gemm.
  void finish_arithmetic(Block& block) const {
    Names results;
    for (auto stmt = block.rbegin(); stmt != block.rend() && stmt->as<Await>() == nullptr; ++stmt) {
      const auto* reduce = stmt->as<Reduce>();
      if (reduce != nullptr && kernel_.dtype(reduce->result) == DType::Float32 &&
          reduce->kind == Reduce::Kind::Sum)
        results.insert(reduce->result.buffer);
    }
    for (const std::string& name : results)
      block.push_back(
          evaluate("pin", {address(name, 0)}, {kernel_.buffer(name).layout->size(Axis::Register)}));
  }

  /// Whether the statement acquires a slot that the producer can fill although the gemms in flight
  /// still hold theirs.
  [[nodiscard]] bool has_a_slot(const Stmt& stmt, const Queue& queue) const {
    if (!is_handoff(stmt, Handoff::Kind::Acquire)) return false;
    const std::string& tile = stmt.as<Handoff>()->buffer;
    int held = 0;
    for (const InFlight& flight : queue) held += count_writers(flight.releases, tile);
    return held < kernel_.buffer(tile).ring;
  }

  [[nodiscard]] bool must_wait(const Stmt& stmt, const InFlight& flight) const {
    const Gemm& earlier = flight.gemm;
    if (const Gemm* gemm = asynchronous_gemm(stmt); gemm != nullptr && gemm->c == earlier.c) {
      return gemm->clear;  // The hardware orders wgmmas that add to one accumulator.
    }
    const auto is_plain_shared = [&](const Region& operand) {
      return kernel_.space(operand) == Space::Shared && kernel_.buffer(operand.buffer).ring == 0;
    };
    if (contains<Barrier>(stmt) && (is_plain_shared(earlier.a) || is_plain_shared(earlier.b)))
      return true;
    if (!blocks_of(stmt).empty() && (contains<Gemm>(stmt) || contains<Handoff>(stmt))) return true;
    return effects_of(stmt).conflicts_with(own_effects({earlier}));
  }

  /// Returns what is in flight after the statement.
  Queue place_inside(Stmt& stmt) {
    auto* loop = stmt.as<For>();
    const bool overlaps = loop != nullptr && crosses_steps_ && only_accumulates(*loop, kernel_);
    for (Block* inner : blocks_of(stmt)) {
      Queue queue = place(*inner);
      if (!overlaps || queue.empty() ||
          std::ranges::any_of(*inner, [](const Stmt& s) { return s.as<Await>(); })) {
        retire(queue, queue.size(), *inner);
        continue;
      }
      // Each iteration waits for the one before, and releases that one's slots.
      inner->push_back({Await{groups_after(queue, 0)}});
      for (InFlight& flight : queue) {
        append(*inner, when(less(loop->start, loop->variable()), flight.releases));
        flight.releases = when(less(loop->start, loop->end), std::move(flight.releases));
      }
      return queue;
    }
    return {};
  }

  const Kernel& kernel_;
  bool crosses_steps_;
  Names behind_;
};

}  // namespace

bool share_instructions(const Stmt& first, const Stmt& second, const Kernel& kernel) {
  const Gemm* left = asynchronous_gemm(first);
  const Gemm* right = asynchronous_gemm(second);
  if (left == nullptr || right == nullptr) return false;
  const auto is_narrow = [&](const Gemm& gemm) {
    const Buffer& tile = kernel.buffer(gemm.b.buffer);
    const Run panel = panel_of(*tile.layout);
    return panel.dimension != gemm.k_of_b() && panel.width == gemm.n() && gemm.b == tile.whole() &&
           gemm.a.buffer != tile.name && gemm.plan->warps_n == 1 &&
           gemm.m() == 16 * int64_t{gemm.plan->warps_m};
  };
  const auto form = [](const Gemm& gemm) {
    return std::tuple(gemm.a, gemm.transpose_a, gemm.plan->a_behind, gemm.n(), gemm.clear);
  };
  return is_narrow(*left) && is_narrow(*right) && form(*left) == form(*right) &&
         left->b.buffer != right->b.buffer && left->c.buffer != right->c.buffer;
}

bool only_accumulates(const For& loop, const Kernel& kernel) {
  return std::ranges::all_of(loop.body, [&](const Stmt& stmt) {
    if (const auto* handoff = stmt.as<Handoff>()) return kernel.buffer(handoff->buffer).ring > 1;
    const Gemm* gemm = asynchronous_gemm(stmt);
    return gemm != nullptr ? !gemm->clear && kernel.space(gemm->a) == Space::Shared
                           : kernel.fills_ring(stmt) ||
                                 (stmt.as<Let>() != nullptr && own_effects(stmt).reads.empty());
  });
}

void insert_awaits(Kernel& kernel, Context& context) {
  AwaitPlacer placer(kernel, context.options.schedule != Options::kAsWritten);
  Queue left = placer.place(kernel.body);
  placer.retire(left, left.size(), kernel.body);
}

}  // namespace tlt
