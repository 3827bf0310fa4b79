#include "schedule/expand.h"

#include <algorithm>
#include <utility>

#include "analysis/effects.h"

namespace tlt {
namespace {

class Expander {
 public:
  Expander(For loop, const LoopGraph& graph, const Schedule& schedule, Kernel& kernel)
      : loop_(std::move(loop)), graph_(graph), schedule_(schedule), kernel_(kernel) {}

  Block expand() {
    const bool has_late = std::ranges::count(schedule_, 1, &Row::lag) > 0;
    const Expr runs = has_late || is_clamped() ? less(loop_.start, loop_.end) : boolean(true);
    // The epilogue runs only after a step. Saying so keeps what is known of the index's range.
    const Expr last = maximum(loop_.end - 1, loop_.start);
    int earliest = 0;
    for (const Row& row : schedule_) earliest = std::min(earliest, row.lag);
    Block block;
    for (int lag = earliest; lag < 0; ++lag)
      append(block, step(loop_.start + lag, earliest, lag, "_first"));
    if (has_late) {
      append(block, step(loop_.start, earliest, 0, "_first"));
      loop_.start = loop_.start + 1;
    }
    loop_.body = step(loop_.variable(), earliest, 1, "");
    block.push_back({loop_});
    append(block, step(last + 1, 1, 1, "_last"));
    return when(runs, std::move(block));
  }

 private:
  /// Whether a prefetch may get its address from a tensor, such as a page table. Entries past the
  /// last step may be garbage, so such a prefetch is clamped to the loop's range.
  [[nodiscard]] bool is_clamped() const {
    bool fetches = false;
    bool loads = graph_.clamps_fetches || !effects_of(graph_.lets).reads.empty();
    for (const auto [task, lag] : schedule_) {
      if (lag >= 0) continue;
      fetches = true;
      walk_exprs(graph_.tasks[task].stmt,
                 [&](const Expr& expr) { loads = loads || expr->op == Op::Load; });
    }
    return fetches && loads;
  }

  /// The rows with a lag from `least` to `most`, as they run in step `index`.
  Block step(const Expr& index, int least, int most, const std::string& suffix) {
    Block block;
    std::map<int, Substitution> values;
    std::map<std::string, int> acquired;  // The lag of each ring's newest slot.
    for (const auto [task, lag] : schedule_) {
      if (lag < least || lag > most) continue;
      if (!values.contains(lag)) {
        Expr own = lag < 0 && is_clamped() ? minimum(index - lag, loop_.end - 1) : index - lag;
        if (lag < 0 && graph_.clamps_fetches) own = maximum(own, loop_.start);
        const char* const relation = lag > 0 ? "_before" : lag < 0 ? "_next" : "";
        values[lag] = define_lets(own, suffix.empty() ? relation : suffix, block);
      }
      Block instance = substitute({graph_.tasks[task].stmt}, values[lag]);
      // An unstable let is a row. Its copies in the prologue and epilogue need fresh names.
      if (auto* let = instance[0].as<Let>(); let != nullptr && !suffix.empty()) {
        const std::string name = std::exchange(let->name, kernel_.fresh_name(let->name + suffix));
        values[lag][name] = let->variable();
      }
      if (kernel_.fills_ring(instance[0])) acquired[instance[0].as<Copy>()->target.buffer] = lag;
      if (auto* gemm = instance[0].as<Gemm>()) {
        const auto is_behind = [&](const Region& operand) {
          return acquired.contains(operand.buffer) && acquired[operand.buffer] < lag;
        };
        gemm->plan->a_behind = is_behind(gemm->a);
        gemm->plan->b_behind = is_behind(gemm->b);
      }
      append(block, std::move(instance));
    }
    return block;
  }

  Substitution define_lets(const Expr& index, const std::string& suffix, Block& block) {
    Substitution values{{loop_.name, index}};
    for (const Stmt& stmt : graph_.lets) {
      const Let& original = *stmt.as<Let>();
      const Let let{suffix.empty() ? original.name : kernel_.fresh_name(original.name + suffix),
                    substitute(original.value, values)};
      values[original.name] = let.value->op == Op::Integer ? let.value : let.variable();
      block.push_back({let, stmt.location});
    }
    return values;
  }

  For loop_;
  const LoopGraph& graph_;
  const Schedule& schedule_;
  Kernel& kernel_;
};

}  // namespace

Block expand(For loop, const LoopGraph& graph, const Schedule& schedule, Kernel& kernel) {
  return Expander(std::move(loop), graph, schedule, kernel).expand();
}

}  // namespace tlt
