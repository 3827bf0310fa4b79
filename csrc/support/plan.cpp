#include "support/plan.h"

#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {
namespace {

using Kind = Formula::Kind;

int64_t leaf(const Formula::Step& step, const Arguments& arguments) {
  const auto element = [&](const auto& items) -> const auto& {
    invariant(static_cast<size_t>(step.value) < items.size(), "a call has too few arguments");
    return items[step.value];
  };
  switch (step.kind) {
    case Kind::Size:
      return element(arguments.tensors).sizes.at(step.dimension);
    case Kind::Stride:
      return element(arguments.tensors).strides.at(step.dimension);
    case Kind::Scalar:
      return element(arguments.scalars).integer;
    case Kind::FirstBlock:
      return arguments.first_block;
    case Kind::Processors:
      return arguments.processors;
    default:
      return step.value;
  }
}

int64_t combine(Kind kind, int64_t a, int64_t b) {
  switch (kind) {
    case Kind::Add:
      return a + b;
    case Kind::Subtract:
      return a - b;
    case Kind::Multiply:
      require(!__builtin_mul_overflow(a, b, &a), "the kernel's grid is too large. Split the call.");
      return a;
    case Kind::Min:
      return std::min(a, b);
    case Kind::Max:
      return std::max(a, b);
    case Kind::Limit:
      require(a <= b, "the kernel's grid counts to ", a, "; the limit is ", b, ". Split the call.");
      return a;
    default:
      require(b != 0, "the kernel's grid divides by zero for these arguments; check their sizes");
      return kind == Kind::Divide ? floor_div(a, b) : floor_mod(a, b);
  }
}

}  // namespace

int64_t Formula::evaluate(const Arguments& arguments) const {
  if (steps.size() == 1) return leaf(steps[0], arguments);  // As most are.
  std::array<int64_t, 32> stack;
  size_t depth = 0;
  for (const Step& step : steps) {
    if (step.kind <= Kind::Processors) {
      stack.at(depth++) = leaf(step, arguments);
    } else {
      --depth;
      stack.at(depth - 1) = combine(step.kind, stack.at(depth - 1), stack.at(depth));
    }
  }
  invariant(depth == 1, "a launch formula is malformed");
  return stack[0];
}

TensorArgument TensorArgument::transposed_if(bool transposes) const {
  TensorArgument result = *this;
  if (!transposes) return result;
  std::swap(result.sizes.at(rank - 2), result.sizes.at(rank - 1));
  std::swap(result.strides.at(rank - 2), result.strides.at(rank - 1));
  return result;
}

}  // namespace tlt
