#include "lowering/gathered_rows.h"

#include <utility>

#include "ir/gathers.h"
#include "ir/visit.h"

namespace tlt {

GatheredRows::GatheredRows(const Region& source, int64_t count,
                           const std::function<Expr(const Expr&)>& row_of, Threads& threads)
    : source_(source) {
  const Exprs row = source.indices({tile_row(), 0});
  for (size_t i = 0; i < row.size(); ++i) {
    if (!varies_by_row(row[i])) continue;
    const Buffer& places = threads.add_registers(source.buffer + "_places", row[i]->type, count);
    places_[i] = &places;
    const bool is_fixed =
        !threads.loops.empty() && !mentions(row[i], threads.loops.back().variables);
    append(is_fixed ? threads.loops.back().before : look_ups_,
           threads.unrolled("number", count, [&](const Expr& number) -> Block {
             return {{Store{places.name, {number}, at_row(row[i], row_of(number))}}};
           }));
  }
}

Exprs GatheredRows::indices(const Expr& number, const Expr& column) const {
  Exprs result = source_.indices({0, column});
  for (const auto& [dimension, places] : places_)
    result[dimension] = load(places->name, places->dtype(), {number});
  return result;
}

}  // namespace tlt
