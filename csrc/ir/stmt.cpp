#include "ir/stmt.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "ir/foreign.h"
#include "ir/gathers.h"
#include "support/error.h"

namespace tlt {
namespace {

int64_t known_extent(const Expr& extent) {
  invariant(extent->op == Op::Integer, "a tile's extent is not bound");
  return extent->integer;
}

}  // namespace

std::vector<int> Region::dimensions() const {
  std::vector<int> kept;
  for (size_t i = 0; i < ranges.size(); ++i) {
    if (ranges[i].extent) kept.push_back(static_cast<int>(i));
  }
  return kept;
}

std::vector<int64_t> Region::shape() const {
  std::vector<int64_t> extents;
  for (const Range& range : ranges) {
    if (range.extent) extents.push_back(known_extent(range.extent));
  }
  return extents;
}

Exprs Region::indices(const Exprs& within) const {
  Exprs result;
  size_t next = 0;
  for (const Range& range : ranges) {
    result.push_back(range.extent ? range.start + within.at(next++) : range.start);
  }
  return result;
}

Region Region::slice(int dimension, const Expr& start, int64_t extent) const {
  Region part = *this;
  if (dimension == 0 && is_gathered(part)) {
    for (Range& range : part.ranges) range.start = at_row(range.start, start + tile_row());
  }
  Range& range = part.ranges[dimensions().at(dimension)];
  range = {range.start + start, extent, range.end};
  return part;
}

Expr Index::variable() const { return For{name, 0, extent}.variable(); }

Expr Let::variable() const { return tlt::variable(name, value->type, value->facts); }

Expr For::variable() const {
  const int64_t first = start->facts.min;
  const int64_t last = end->facts.max > first ? end->facts.max - 1 : first;
  return tlt::variable(name, std::max({start->type, end->type, DType::Int32}), {first, last, 1});
}

std::vector<int64_t> Parallel::shape() const {
  std::vector<int64_t> extents;
  for (const Index& index : indices) extents.push_back(known_extent(index.extent));
  return extents;
}

std::string to_text(const Location& location) {
  return location.file.empty() ? "" : cat(location.file, ":", location.line, ": ");
}

void append(Block& block, Block more) { std::ranges::move(more, std::back_inserter(block)); }

Block joined(std::initializer_list<Block> parts) {
  Block block;
  for (const Block& part : parts) append(block, part);
  return block;
}

bool is_call(const Stmt& stmt, std::string_view name) {
  return stmt.as<Evaluate>() != nullptr && stmt.as<Evaluate>()->call->name == name;
}

bool is_handoff(const Stmt& stmt, Handoff::Kind kind) {
  return stmt.as<Handoff>() != nullptr && stmt.as<Handoff>()->kind == kind;
}

const Gemm* asynchronous_gemm(const Stmt& stmt) {
  const auto* gemm = stmt.as<Gemm>();
  return gemm != nullptr && gemm->plan->asynchronous ? gemm : nullptr;
}

bool is_scalar(const Stmt& stmt) {
  if (const auto* evaluation = stmt.as<Evaluate>()) return foreign_of(evaluation->call).has_value();
  return stmt.as<Let>() || stmt.as<Store>() || stmt.as<If>() || stmt.as<For>() || stmt.as<Print>();
}

Block when(const Expr& condition, Block body) {
  if (condition.is(1)) return body;
  if (condition.is(0) || body.empty()) return {};
  return {{If{condition, std::move(body)}}};
}

Stmt evaluate(std::string name, Exprs arguments, std::vector<int64_t> template_arguments) {
  return {Evaluate{call(std::move(name), std::move(arguments), std::move(template_arguments))}};
}

Expr identity(Reduce::Kind kind, DType type) {
  if (kind == Reduce::Kind::Sum || kind == Reduce::Kind::AbsMax) return zero(type);
  const bool from_below = kind == Reduce::Kind::Max;
  if (!is_float(type)) return apply(from_below ? Op::Lowest : Op::Highest, {type_name(type)});
  const double infinity = std::numeric_limits<double>::infinity();
  return cast(real(from_below ? -infinity : infinity), type);
}

Expr combine(Reduce::Kind kind, const Expr& so_far, const Expr& value) {
  if (kind == Reduce::Kind::Sum) return so_far + value;
  if (kind == Reduce::Kind::Min) return minimum(so_far, value);
  return maximum(so_far, kind == Reduce::Kind::AbsMax ? apply(Op::Abs, {value}) : value);
}

}  // namespace tlt
