#include "lowering/gathered_rows.h"

#include <utility>

#include "analysis/ahead.h"
#include "ir/gathers.h"
#include "lowering/lower.h"

namespace tlt {
namespace {

/// The lets of a loop's body that any step could compute, in terms of the loop's index.
Substitution lets_of(const For& loop, Threads& threads) {
  Substitution values;
  for (const Stmt& stmt : loop.body) {
    const auto* let = stmt.as<Let>();
    if (let != nullptr && may_run_ahead(let->value, threads.kernel))
      values[let->name] = substitute(lower_uniform(let->value, threads), values);
  }
  return values;
}

}  // namespace

GatheredRows::GatheredRows(const Region& source, int64_t count,
                           std::function<Expr(const Expr&)> row_of, Threads& threads)
    : count_(count), row_of_(std::move(row_of)), source_(source) {
  const Exprs row = source.indices({tile_row(), 0});
  for (size_t i = 0; i < row.size(); ++i) {
    if (varies_by_row(row[i])) places_[i] = &look_up(row[i], threads);
  }
}

const Buffer& GatheredRows::look_up(const Expr& index, Threads& threads) {
  const auto fill = [&](const Buffer& registers, const Expr& value) {
    return threads.unrolled("number", count_, [&](const Expr& number) -> Block {
      return {{Store{registers.name, {number}, at_row(value, row_of_(number))}}};
    });
  };
  const For* loop = threads.scopes.empty() ? nullptr : threads.scopes.back().loop;
  const Expr by_step = loop != nullptr ? substitute(index, lets_of(*loop, threads)) : index;
  const auto add_places = [&]() -> const Buffer& {
    return threads.add_registers(source_.buffer + "_places", index->type, count_);
  };
  if (loop == nullptr || loop->kind != For::Kind::Pipelined || loop->condition ||
      mentions(by_step, declared_names(loop->body))) {
    const Buffer& places = add_places();
    append(look_ups_, fill(places, index));
    return places;
  }
  auto& [_, before, looked_up] = threads.scopes.back();
  Exprs wanted;
  for (int64_t number = 0; number < count_; ++number)
    wanted.push_back(at_row(by_step, row_of_(number)));
  for (const auto& [values, registers] : looked_up) {
    if (values == wanted) return *registers;
  }
  const Buffer& places = add_places();
  looked_up.emplace_back(std::move(wanted), &places);
  if (!mentions(by_step, {loop->name})) {
    append(before, fill(places, by_step));
    return places;
  }
  const Buffer& next = threads.add_registers(source_.buffer + "_next", index->type, count_);
  const auto at_step = [&](const Expr& step) { return substitute(by_step, {{loop->name, step}}); };
  append(before, when(less(loop->start, loop->end), fill(next, at_step(loop->start))));
  append(look_ups_, assign_registers(threads, places, 0, count_, [&](const Expr& number) {
           return load(next.name, next.dtype(), {number});
         }));
  append(look_ups_, fill(next, at_step(minimum(loop->variable() + 1, loop->end - 1))));
  return places;
}

Exprs GatheredRows::indices(const Expr& number, const Expr& column) const {
  Exprs result = source_.indices({0, column});
  for (const auto& [dimension, places] : places_)
    result[dimension] = load(places->name, places->dtype(), {number});
  return result;
}

}  // namespace tlt
