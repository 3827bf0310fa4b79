#include "analysis/coverage.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <ranges>
#include <utility>

#include "analysis/dataflow.h"
#include "analysis/effects.h"
#include "ir/linear.h"
#include "ir/parts.h"
#include "ir/visit.h"
#include "support/text.h"

namespace tlt {
namespace {

constexpr int kLongestValue = 64;  // Nodes. A longer let keeps its name, which proves nothing.

/// Instances of a statement that surely run: one for each value of some counters.
class Instances {
 public:
  /// Returns false if the number of steps is not the same wherever the loop runs.
  bool add_loop(const std::string& name, const Expr& start, const Expr& end) {
    const Expr count = value_of(end - start);
    Names names = names_in(count);
    std::erase_if(names, [&](const std::string& each) { return symbols_.contains(each); });
    if (!names.empty()) return false;
    values_[name] = value_of(start) + counter(count);
    return true;
  }

  void add_let(const Let& let) {
    const Expr value = value_of(let.value);
    if (!is_longer(value, kLongestValue)) values_[let.name] = value;
  }

  /// Keeps those in which a condition holds. Returns false unless it is `counter < number`.
  bool add_condition(const Expr& condition) {
    const Expr test = value_of(condition);
    if (test.is(1) || is_role(test)) return true;
    if (test->op != Op::Less || !is_counter(test.operand(0)) || !test.operand(1).constant())
      return false;
    Expr& count = counts_.at(test.operand(0)->name);
    count = minimum(count, test.operand(1));
    return true;
  }

  void add_threads(const Kernel& kernel) {
    if (!kernel.thread.empty()) thread_ = values_[kernel.thread] = counter(kernel.threads);
  }

  void add_symbol(const Symbol& symbol) { symbols_.insert(symbol.name); }

  bool cover(const std::vector<Range>& ranges, const Buffer& tensor) {
    Exprs positions;
    for (const auto& [start, extent, end] : ranges) {
      if (end) return false;
      positions.push_back(value_of(start) + (extent ? counter(extent) : 0));
    }
    while (split_counter(positions)) {
    }
    for (int i = 0; i < tensor.rank(); ++i) {
      if (!counts_through(positions[i], tensor.sizes[i])) return false;
    }
    return std::ranges::all_of(counts_,
                               [](const auto& each) { return each.second->facts.min > 0; });
  }

 private:
  [[nodiscard]] Expr value_of(const Expr& expr) const { return substitute(expr, values_); }

  [[nodiscard]] bool is_counter(const Expr& expr) const {
    return expr->op == Op::Variable && counts_.contains(expr->name);
  }

  /// Whether some threads pass a test of their index alone. A store must then not depend on which.
  bool is_role(const Expr& test) {
    if (!thread_ || !is_counter(thread_) || names_in(test) != Names{thread_->name}) return false;
    if (test->op == Op::Less && test.operand(0) == thread_) return false;
    const int64_t threads = counts_.extract(thread_->name).mapped()->integer;
    return std::ranges::any_of(std::views::iota(int64_t{0}, threads), [&](int64_t thread) {
      return substitute(test, {{thread_->name, thread}}).is(1);
    });
  }

  Expr counter(const Expr& count) {
    if (count.is(1)) return 0;
    const Index index{cat("#", next_++), count};
    counts_[index.name] = count;
    return index.variable();
  }

  /// Replaces one counter that is divided by a number with its quotient and its remainder.
  bool split_counter(Exprs& positions) {
    Expr division;
    for (const Expr& position : positions) {
      walk(position, [&](const Expr& part) {
        if ((part->op == Op::FloorDivide || part->op == Op::Modulo) &&
            is_counter(part.operand(0)) && part.operand(1).constant() > 1)
          division = part;
      });
    }
    constexpr int kMostCounters = 64;
    if (!division || next_ > kMostCounters) return false;
    const std::string name = division.operand(0)->name;
    const Expr divisor = division.operand(1);
    const Expr count = counts_.extract(name).mapped();
    const Expr quotient = counter(count / divisor);
    const Substitution digits{{name, quotient * divisor + counter(divisor)}};
    for (Expr& position : positions) position = substitute(position, digits);
    return true;
  }

  /// Uses up the position's counters, since no other dimension may have them.
  bool counts_through(const Expr& position, const Expr& size) {
    if (position->type != DType::Int32 && position->type != DType::Int64) return false;
    Linear sum = Linear::of(position);
    std::ranges::sort(sum.terms, {}, [](const auto& term) { return std::abs(term.coefficient); });
    Expr first = sum.constant;
    Expr reach = integer(1, DType::Int64);
    for (const auto& [atom, coefficient] : sum.terms) {
      if (!is_counter(atom) || !at_most(std::abs(coefficient), reach).is(1)) return false;
      const Expr last = cast(counts_.extract(atom->name).mapped() - 1, DType::Int64);
      // With no steps nothing is stored, which will do only if the tensor is then empty.
      if (last->facts.min < 0) {
        return &atom == &sum.terms.back().atom && first.is(0) && coefficient > 0 &&
               cast((size + (coefficient - 1)) / coefficient - 1, DType::Int64) == last;
      }
      if (coefficient < 0) first = first + last * coefficient;
      reach = reach + last * std::abs(coefficient);
    }
    return first.is(0) && at_most(size, reach).is(1);
  }

  Names symbols_;
  Expr thread_;
  Substitution values_;
  std::map<std::string, Expr> counts_;
  int next_ = 0;
};

bool covers(const Block& block, Instances instances, const Buffer& tensor);

bool covers(const Stmt& stmt, Instances instances, const Buffer& tensor) {
  if (const auto* copy = stmt.as<Copy>()) return instances.cover(copy->target.ranges, tensor);
  if (const auto* fill = stmt.as<Fill>()) return instances.cover(fill->target.ranges, tensor);
  if (const auto* store = stmt.as<Store>()) {
    std::vector<Range> ranges;
    for (const Expr& index : store->indices) ranges.push_back({index});
    return instances.cover(ranges, tensor);
  }
  if (const auto* branch = stmt.as<If>())
    return instances.add_condition(branch->condition) && covers(branch->then, instances, tensor);
  if (const auto* loop = stmt.as<For>()) {
    return !loop->condition && instances.add_loop(loop->name, loop->start, loop->end) &&
           covers(loop->body, instances, tensor);
  }
  const auto* loop = stmt.as<Parallel>();
  const auto add = [&](const Index& index) {
    return instances.add_loop(index.name, 0, index.extent);
  };
  return loop != nullptr && std::ranges::all_of(loop->indices, add) &&
         covers(loop->body, instances, tensor);
}

bool covers(const Block& block, Instances instances, const Buffer& tensor) {
  return std::ranges::any_of(block, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) instances.add_let(*let);
    return effects_of(stmt).writes.contains(tensor.name) && covers(stmt, instances, tensor);
  });
}

}  // namespace

bool is_overwritten(const Buffer& tensor, const Program& program) {
  const auto first = std::ranges::find_if(
      program.kernels, [&](const Kernel& kernel) { return count_uses(kernel.body, tensor.name); });
  if (first == program.kernels.end() || count_readers(first->body, tensor.name) > 0) return false;
  if (first->condition && !first->condition.is(1)) return false;
  const auto adds = [&](const Store* each) { return each->atomic && each->buffer == tensor.name; };
  const auto adds_tile = [&](const Copy* each) {
    return each->atomic && each->target.buffer == tensor.name;
  };
  if (std::ranges::any_of(find_all<Store>(first->body), adds) ||
      std::ranges::any_of(find_all<Copy>(first->body), adds_tile))
    return false;

  Instances instances;
  for (const Symbol& symbol : program.signature->symbols) instances.add_symbol(symbol);
  instances.add_threads(*first);
  const auto add = [&](const Index& index) {
    return instances.add_loop(index.name, 0, index.extent);
  };
  return std::ranges::all_of(first->grid, add) && covers(first->body, instances, tensor);
}

}  // namespace tlt
