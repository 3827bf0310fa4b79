#include "ir/gathers.h"

#include <algorithm>

#include "ir/visit.h"

namespace tlt {
namespace {

bool is_tile_row(const Expr& expr) { return expr->op == Op::Call && expr->name == "tile_row"; }

}  // namespace

Expr tile_row() { return call("tile_row", {}, {}, DType::Int32, Facts::below(1 << 20)); }

bool varies_by_row(const Expr& start) {
  return is_tile_row(start) || std::ranges::any_of(start->operands, varies_by_row);
}

bool is_gathered(const Region& region) {
  return std::ranges::any_of(region.ranges, varies_by_row, &Range::start);
}

Expr at_row(const Expr& start, const Expr& row) {
  return rewrite(start, [&](const Expr& part) { return is_tile_row(part) ? row : part; });
}

}  // namespace tlt
