#include "analysis/bounds.h"

#include <algorithm>
#include <numeric>

#include "ir/gathers.h"
#include "ir/linear.h"
#include "ir/visit.h"

namespace tlt {
namespace {

bool varies(const Expr& expr, const std::vector<Index>& indices) {
  const Names names = names_in(expr);
  return std::ranges::any_of(indices,
                             [&](const Index& index) { return names.contains(index.name); });
}

/// An upper or a lower bound of a signed integer, or no expression.
Expr bound(const Expr& expr, const std::vector<Index>& indices, bool upper) {
  if (!varies(expr, indices)) return expr;
  if (expr->op == Op::Variable)
    return integer(upper ? expr->facts.max : expr->facts.min, expr->type);
  const bool monotonic =
      expr->op == Op::Min || expr->op == Op::Max ||
      (expr->op == Op::FloorDivide && expr.operand(1).constant() > 0) ||
      (expr->op == Op::Cast && expr->type == DType::Int64 && expr.operand(0)->type == DType::Int32);
  if (monotonic) {
    Exprs operands = expr->operands;
    for (Expr& operand : operands) {
      operand = bound(operand, indices, upper);
      if (!operand) return {};
    }
    return with_operands(expr, operands);
  }
  const Linear sum = Linear::of(expr);
  Expr total = integer(sum.constant, sum.type);
  for (const auto& [atom, coefficient] : sum.terms) {
    const Expr part = atom == expr ? Expr() : bound(atom, indices, upper == (coefficient > 0));
    if (!part) return {};
    total = total + part * coefficient;
  }
  return total;
}

}  // namespace

Expr holds_somewhere(const Expr& condition, const std::vector<Index>& indices) {
  if (!varies(condition, indices)) return condition;
  const Op op = condition->op;
  if (op == Op::And || op == Op::Or) {
    return apply(op, {holds_somewhere(condition.operand(0), indices),
                      holds_somewhere(condition.operand(1), indices)});
  }
  if (op == Op::Not &&
      (condition.operand(0)->op == Op::And || condition.operand(0)->op == Op::Or)) {
    const Expr& inner = condition.operand(0);
    return holds_somewhere(apply(inner->op == Op::And ? Op::Or : Op::And,
                                 {negation(inner.operand(0)), negation(inner.operand(1))}),
                           indices);
  }
  if (op == Op::Less || op == Op::LessEqual) {
    const DType type = condition.operand(0)->type;
    if (type != DType::Int32 && type != DType::Int64) return boolean(true);
    const Expr low = bound(condition.operand(0), indices, false);
    const Expr high = bound(condition.operand(1), indices, true);
    if (low && high) return apply(op, {low, high});
  }
  return boolean(true);
}

Expr in_range(const Buffer& buffer, const Exprs& indices) {
  Expr inside = boolean(true);
  for (size_t i = 0; i < indices.size(); ++i) {
    inside = both(inside, both(at_most(0, indices[i]), less(indices[i], buffer.sizes[i])));
  }
  return inside;
}

Buffer cut_at_ends(Buffer buffer, const Region& region) {
  for (int i = 0; i < buffer.rank(); ++i) {
    Expr& size = buffer.sizes[i];
    if (const Expr& end = region.ranges[i].end)
      size = cast(minimum(size, maximum(end, 0)), size->type);
  }
  return buffer;
}

Expr tensor_offset(const Buffer& tensor, const Exprs& indices) {
  Expr offset = zero(DType::Int64);
  for (size_t i = 0; i < indices.size(); ++i) {
    offset = offset + cast(indices[i], DType::Int64) * tensor.strides[i];
  }
  return offset;
}

int contiguous_dimension(const Buffer& tensor, const Region& region) {
  const std::vector<int> dimensions = region.dimensions();
  const int first = is_gathered(region) ? 1 : 0;
  for (int i = static_cast<int>(dimensions.size()) - 1; i >= first; --i) {
    if (tensor.strides[dimensions[i]].is(1)) return i;
  }
  return -1;
}

std::optional<std::vector<int>> folded_dimensions(const Buffer& tensor, const Region& region,
                                                  int rank) {
  std::vector<int> folded;
  for (int i = 0; tensor.rank() - std::ssize(folded) > rank; ++i) {
    if (i + 1 == tensor.rank()) return std::nullopt;
    const auto is_inside = [&](int dimension) {
      const auto& [start, extent, end] = region.ranges[dimension];
      return !end && at_most(0, start).is(1) &&
             at_most(start + (extent ? extent : 1), tensor.sizes[dimension]).is(1);
    };
    // An index outside its own dimension would reach a neighbour's elements.
    const Expr span = cast(tensor.sizes[i], DType::Int64) * tensor.strides[i];
    if (!region.ranges[i].extent && is_inside(i) && is_inside(i + 1) && span.constant() &&
        (tensor.strides[i] - tensor.strides[i + 1] * tensor.sizes[i + 1]).is(0) &&
        span->integer / std::max<int64_t>(tensor.strides[i + 1]->facts.min, 1) <= INT32_MAX &&
        tensor.strides[i + 1]->facts.min > 1 && (folded.empty() || folded.back() + 1 < i))
      folded.push_back(i);
  }
  return folded;
}

int row_alignment(const Buffer& tensor, const Region& region) {
  const int element = size_in_bytes(tensor.dtype());
  const int contiguous = contiguous_dimension(tensor, region);
  if (contiguous < 0) return element;
  const int inner = region.dimensions()[contiguous];
  int64_t bytes = std::gcd(16, std::max(tensor.alignment, element));
  for (int i = 0; i < tensor.rank(); ++i) {
    const Expr step = i == inner ? region.ranges[i].start : tensor.strides[i];
    bytes = std::gcd(bytes, step->facts.multiple * element);
  }
  return static_cast<int>(bytes);
}

}  // namespace tlt
