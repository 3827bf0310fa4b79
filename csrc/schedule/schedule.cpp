#include "schedule/schedule.h"

#include <algorithm>
#include <utility>

#include "analysis/dataflow.h"
#include "ir/printer.h"

namespace tlt {
namespace {

/// Turns one loop into a prologue, a steady state and an epilogue. Lets with stable values are not
/// rows: each lag works on another step, so each gets its own copy of them.
class Expander {
 public:
  Expander(Stmt stmt, Kernel& kernel, Context& context, const Names& unstable)
      : location_(stmt.location),
        loop_(std::move(*stmt.as<For>())),
        kernel_(kernel),
        context_(context),
        unstable_(unstable) {
    for (Stmt& inner : loop_.body) {
      const auto* let = inner.as<Let>();
      (let != nullptr && !unstable.contains(let->name) ? lets_ : body_).push_back(std::move(inner));
    }
    for (size_t i = 0; i < body_.size(); ++i) schedule_.push_back({i, 0});
  }

  void try_policy(Policy policy) {
    Schedule proposed = schedule_;
    policy(proposed, body_, kernel_);
    const std::string objection = objection_to(proposed);
    if (objection.empty()) {
      schedule_ = std::move(proposed);
    } else {
      context_.note(location_, "declined to overlap this loop's steps: ", objection);
    }
  }

  Block expand() {
    for (const Row& row : schedule_) {
      if (row.lag == 0) continue;
      const Stmt& stmt = body_[row.statement];
      if (stmt.as<Handoff>() != nullptr || row.lag < -1) continue;
      context_.note(stmt.location, "runs one step ", row.lag > 0 ? "late" : "early");
    }
    const bool has_late = std::ranges::count(schedule_, 1, &Row::lag) > 0;
    const Expr runs = has_late || follows_data() ? less(loop_.start, loop_.end) : boolean(true);
    int earliest = -1;
    for (const Row& row : schedule_) earliest = std::min(earliest, row.lag);
    Block block;
    for (int lag = earliest; lag < 0; ++lag)
      append(block, step(loop_.start + lag, earliest, lag, "_first"));
    if (has_late) {
      append(block, step(loop_.start, earliest, 0, "_first"));
      loop_.start = loop_.start + 1;
    }
    loop_.body = step(loop_.variable(), earliest, 1, "");
    block.push_back({loop_, location_});
    append(block, step(loop_.end, 1, 1, "_last"));
    return when(runs, std::move(block));
  }

 private:
  [[nodiscard]] std::string objection_to(const Schedule& schedule) const {
    // A step's statements run in order of (lag, row), and each dependence must point forwards.
    std::vector<std::pair<int, size_t>> time(body_.size());
    for (size_t order = 0; order < schedule.size(); ++order) {
      const auto [statement, lag] = schedule[order];
      time[statement] = {lag, order};
      if (lag != 0 && mentions(body_[statement], unstable_)) {
        return cat("`", headline(kernel_, body_[statement]),
                   "` depends on a value that changes in the loop");
      }
    }
    for (const auto& [from, to, buffer, carried] : dataflow_graph(body_)) {
      // A carried dependence spans one step, or for a copy into a multi-buffered tile, one a slot.
      const int slots = 1 + (time[to].first < 0 ? kernel_.buffer(buffer).ahead : 0);
      if (time[from] < std::pair(time[to].first + (carried ? slots : 0), time[to].second)) continue;
      return cat("`", headline(kernel_, body_[to]), "` must follow `",
                 headline(kernel_, body_[from]), "`, because of `", buffer, "`");
    }
    return "";
  }

  /// Whether a prefetch may get its address from a tensor, such as a page table. Entries past the
  /// last step may be garbage, so such a prefetch is clamped to the loop's range.
  [[nodiscard]] bool follows_data() const {
    bool fetches = false;
    bool loads = !effects_of(lets_).reads.empty();
    for (const auto [statement, lag] : schedule_) {
      if (lag >= 0) continue;
      fetches = true;
      walk_exprs(body_[statement],
                 [&](const Expr& expr) { loads = loads || expr->op == Op::Load; });
    }
    return fetches && loads;
  }

  /// The rows with a lag from `least` to `most`, as they run in step `index`.
  Block step(const Expr& index, int least, int most, const std::string& suffix) {
    Block block;
    std::map<int, Substitution> values;
    for (const auto [statement, lag] : schedule_) {
      if (lag < least || lag > most) continue;
      if (!values.contains(lag)) {
        const Expr own =
            lag < 0 && follows_data() ? minimum(index - lag, loop_.end - 1) : index - lag;
        const char* const relation = lag > 0 ? "_before" : lag < 0 ? "_next" : "";
        values[lag] = define_lets(own, suffix.empty() ? relation : suffix, block);
      }
      Block instance = substitute({body_[statement]}, values[lag]);
      // An unstable let is a row. Its copies in the prologue and epilogue need fresh names.
      if (auto* let = instance[0].as<Let>(); let != nullptr && !suffix.empty()) {
        const std::string name = std::exchange(let->name, kernel_.fresh_name(let->name + suffix));
        values[lag][name] = let->variable();
      }
      append(block, std::move(instance));
    }
    return block;
  }

  Substitution define_lets(const Expr& index, const std::string& suffix, Block& block) {
    Substitution values{{loop_.name, index}};
    for (const Stmt& stmt : lets_) {
      const Let& original = *stmt.as<Let>();
      const Let let{suffix.empty() ? original.name : kernel_.fresh_name(original.name + suffix),
                    substitute(original.value, values)};
      values[original.name] = let.value->op == Op::Integer ? let.value : let.variable();
      block.push_back({let, stmt.location});
    }
    return values;
  }

  Location location_;
  For loop_;
  Kernel& kernel_;
  Context& context_;
  const Names& unstable_;
  Block lets_;
  Block body_;
  Schedule schedule_;
};

}  // namespace

void pipeline_loops(Kernel& kernel, Context& context, const std::vector<Policy>& policies) {
  const Names unstable = unstable_variables(kernel);
  replace_all<For>(kernel.body, [&](Stmt stmt) -> Block {
    if (!stmt.as<For>()->overlaps_steps()) return {std::move(stmt)};
    Expander expander(std::move(stmt), kernel, context, unstable);
    for (const Policy policy : policies) expander.try_policy(policy);
    return expander.expand();
  });
}

}  // namespace tlt
