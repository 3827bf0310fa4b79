#include "lowering/gathered_rows.h"

#include <algorithm>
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

bool is_look_up(const Expr& part) {
  return part->op == Op::Call && part->name == "read_global" && varies_by_row(part);
}

bool has_look_up(const Expr& value) {
  return is_look_up(value) || std::ranges::any_of(value->operands, has_look_up);
}

/// Whether an index has a condition on what was looked up for its row.
bool chooses(const Expr& index) {
  return (index->op == Op::Select && has_look_up(index.operand(0))) ||
         std::ranges::any_of(index->operands, chooses);
}

}  // namespace

GatheredRows::GatheredRows(const Region& source, int64_t count,
                           std::function<Expr(const Expr&)> row_of, Threads& threads)
    : count_(count), row_of_(std::move(row_of)), source_(source) {
  const Exprs row = source.indices({tile_row(), 0});
  for (size_t i = 0; i < row.size(); ++i) {
    if (!varies_by_row(row[i])) continue;
    places_[i] = chooses(row[i]) ? &choose(row[i], threads) : &look_up(row[i], threads);
  }
}

const Buffer& GatheredRows::choose(const Expr& index, Threads& threads) {
  std::vector<std::pair<Expr, const Buffer*>> loaded;
  const std::function<Expr(const Expr&, const Expr&)> value = [&](const Expr& part,
                                                                  const Expr& number) {
    if (!varies_by_row(part) || part->operands.empty()) return at_row(part, row_of_(number));
    if (is_look_up(part)) {
      auto found = std::ranges::find(loaded, part, &std::pair<Expr, const Buffer*>::first);
      if (found == loaded.end()) found = loaded.emplace(found, part, &look_up(part, threads));
      return load(found->second->name, part->type, {number});
    }
    Exprs operands = part->operands;
    for (Expr& operand : operands) operand = value(operand, number);
    return with_operands(part, operands);
  };
  const Buffer& places = threads.add_registers(source_.buffer + "_chosen", index->type, count_);
  const Block choice = threads.unrolled("number", count_, [&](const Expr& number) -> Block {
    return {{Store{places.name, {number}, value(index, number)}}};
  });
  append(look_ups_, choice);
  return places;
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

bool GatheredRows::has_choice() const {
  return std::ranges::any_of(source_.ranges, chooses, &Range::start);
}

Exprs GatheredRows::indices(const Expr& number, const Expr& column) const {
  Exprs result = source_.indices({0, column});
  for (const auto& [dimension, places] : places_)
    result[dimension] = load(places->name, places->dtype(), {number});
  return result;
}

}  // namespace tlt
