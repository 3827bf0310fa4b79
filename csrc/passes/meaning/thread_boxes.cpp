#include "passes/meaning/thread_boxes.h"

#include <algorithm>
#include <map>

#include "ir/linear.h"
#include "ir/simplify.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr int64_t kMostStores = 1 << 17;  ///< That are counted, of all threads.

using Numbers = std::vector<int64_t>;
/// Each variable's value in every run of a store.
using Runs = std::map<std::string, Numbers>;

Runs runs_of(const std::vector<For>& loops, const Role& role, const Kernel& kernel) {
  Runs runs;
  for (int64_t thread = 0; thread < std::ssize(role.has); ++thread) {
    if (role.has[thread]) runs[kernel.thread].push_back(thread);
  }
  for (const For& loop : loops) {
    const int64_t before = std::ssize(runs[kernel.thread]);
    const int64_t steps = loop.end->integer - loop.start->integer;
    if (steps < 1 || steps > kMostStores / before) return {};
    for (auto& [name, values] : runs) {
      for (int64_t i = before; i < before * steps; ++i) values.push_back(values[i - before]);
    }
    Numbers& own = runs[loop.name];
    for (int64_t i = 0; i < before * steps; ++i) own.push_back(loop.start->integer + i / before);
  }
  return runs;
}

/// Empty unless the value is int32 arithmetic on those variables that never overflows.
Numbers values_of(const Expr& value, const Runs& runs) {
  if (value->type != DType::Int32) return {};
  if (value->op == Op::Integer) return Numbers(runs.begin()->second.size(), value->integer);
  if (value->op == Op::Variable)
    return runs.contains(value->name) ? runs.at(value->name) : Numbers();
  if (value->op < Op::Add || value->operands.size() != 2) return {};
  Numbers left = values_of(value.operand(0), runs);
  const Numbers right = values_of(value.operand(1), runs);
  if (right.empty()) return {};
  for (size_t i = 0; i < left.size(); ++i) {
    const std::optional<int64_t> result = fold_integers(value->op, left[i], right[i]);
    if (!result || !std::in_range<int32_t>(*result)) return {};
    left[i] = *result;
  }
  return left;
}

/// The terms of an index that differ between the runs.
Linear varying_part(const Expr& index, const Runs& runs) {
  Linear sum = Linear::of(index);
  sum.constant = 0;
  std::erase_if(sum.terms, [&](const Linear::Term& term) {
    return std::ranges::none_of(names_in(term.atom),
                                [&](auto& name) { return runs.contains(name); });
  });
  return sum;
}

}  // namespace

Exprs ThreadBox::element() const {
  Exprs within;
  for (const Index& index : indices) within.push_back(index.variable());
  return region.indices(within);
}

Expr ThreadBox::by_place(Expr value) const {
  for (const std::pair<Expr, Expr>& term : terms)
    value =
        rewrite(value, [&](const Expr& part) { return part == term.first ? term.second : part; });
  return value;
}

std::optional<ThreadBox> box_of_threads(const Store& store, const std::vector<For>& loops,
                                        const Role& role, Kernel& kernel) {
  const Runs runs = runs_of(loops, role, kernel);
  if (runs.empty()) return std::nullopt;
  const Buffer& tile = kernel.buffer(store.buffer);
  ThreadBox box{{tile.name, {}}, {}, {}};
  Numbers places(runs.begin()->second.size(), 0);  // Within the box, row by row.
  for (int i = 0; i < tile.rank(); ++i) {
    if (store.indices[i]->type != DType::Int32) return std::nullopt;
    const Linear varying = varying_part(store.indices[i], runs);
    Range& range = box.region.ranges.emplace_back(store.indices[i] - varying.expr());
    if (!varying.terms.empty()) {
      const Numbers values = values_of(varying.expr(), runs);
      const auto unit = std::ranges::find(varying.terms, 1, &Linear::Term::coefficient);
      if (values.empty() || unit == varying.terms.end()) return std::nullopt;
      const auto [first, last] = std::ranges::minmax(values);
      range = {range.start + first, last - first + 1};
      if (!at_most(range.extent, tile.sizes[i]).is(1)) return std::nullopt;
      for (size_t run = 0; run < places.size(); ++run)
        places[run] = places[run] * range.extent->integer + values[run] - first;
      const Index& index = box.indices.emplace_back(kernel.fresh_name("place"), range.extent);
      box.terms.emplace_back(unit->atom, index.variable() + first - (varying.expr() - unit->atom));
    }
    const Expr end = range.start + (range.extent ? range.extent : 1);
    if (!at_most(0, range.start).is(1) || !at_most(end, tile.sizes[i]).is(1)) return std::nullopt;
  }
  std::vector is_stored(product(box.region.shape()), false);
  for (const int64_t place : places) is_stored[place] = true;
  const bool is_full = std::ranges::count(is_stored, false) == 0;
  return is_full && !box.indices.empty() ? std::optional(box) : std::nullopt;
}

}  // namespace tlt
