#include "ir/merges.h"

#include <array>

namespace tlt {
namespace {

struct Row {
  std::string_view wrapper;
  Op op;
};
constexpr std::array<Row, 3> kMerges{
    {{"atomic_max", Op::Max}, {"atomic_min", Op::Min}, {"atomic_or", Op::Or}}};

}  // namespace

std::optional<Merge> merge_of(const Expr& value) {
  if (value->op != Op::Call || value->operands.size() != 1) return std::nullopt;
  for (size_t i = 0; i < kMerges.size(); ++i) {
    if (value->name == kMerges.at(i).wrapper) return static_cast<Merge>(i);
  }
  return std::nullopt;
}

Expr after_atomic(const Store& store, const Expr& before) {
  const std::optional<Merge> merge = merge_of(store.value);
  const Expr result =
      merge ? apply(kMerges.at(static_cast<size_t>(*merge)).op, {before, store.value.operand(0)})
            : before + store.value;
  return cast(result, before->type);
}

}  // namespace tlt
