#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "passes/forms/passes.h"
#include "passes/forms/pieces.h"

namespace tlt {
namespace {

bool is_zero(const Expr& value) { return value.is(0) || value == real(0); }

class Starter {
 public:
  Starter(const Kernel& kernel, Context& context) : kernel_(kernel), context_(context) {}

  void start_in(Block& block) {
    for (size_t position = 0; position < block.size(); ++position) {
      for (Block* inner : blocks_of(block[position])) start_in(*inner);
      const auto* gemm = block[position].as<Gemm>();
      if (gemm != nullptr && adds_to(block[position], gemm->c.buffer))
        position -= start(block, position);
    }
  }

 private:
  [[nodiscard]] bool adds_to(const Stmt& stmt, const std::string& name) const {
    const auto* gemm = stmt.as<Gemm>();
    const Buffer& sum = kernel_.buffer(name);
    return gemm != nullptr && !gemm->clear && sum.space == Space::Fragment &&
           gemm->c == sum.whole() && gemm->a.buffer != name && gemm->b.buffer != name;
  }

  /// Returns how many statements it took from before the gemm.
  size_t start(Block& block, size_t gemm) {
    const Buffer& sum = kernel_.buffer(block[gemm].as<Gemm>()->c.buffer);
    // Goes back through the statements that set the sum, until none of its old value is left.
    std::vector<size_t> setters;
    std::optional<Assignment> first;
    for (size_t at = gemm; !first || mentions(first->value, {sum.name});) {
      if (at-- == 0) return 0;
      if (!names_in(block[at]).contains(sum.name)) continue;
      setters.push_back(at);
      const auto* fill = block[at].as<Fill>();
      const std::optional<Assignment> earlier = assignment_of(block[at], kernel_);
      if (fill != nullptr && fill->target == sum.whole() && is_zero(fill->value)) {
        first = first ? after(*first, {{}, {}, zero(sum.dtype())}) : Assignment{{}, {}, 0};
      } else if (earlier && earlier->element->name == sum.name && setters.size() < 4) {
        first = first ? after(*first, *earlier) : earlier;
      } else {
        return 0;
      }
    }
    const bool is_mask = !is_zero(first->value);
    const Location location = block[setters[0]].location;
    if (is_mask && (first->value->op <= Op::TypeName || sum.dtype() != DType::Float32 ||
                    !chooses_numbers(first->value, kernel_))) {
      if (first->value->op == Op::Select) {
        context_.note(location,
                      "declined to apply this mask after the gemm: it is not a choice "
                      "among numbers by the indices");
      }
      return 0;
    }

    context_.note(location, "the gemm starts `", sum.name, "` from zero");
    block[gemm].as<Gemm>()->clear = true;
    if (is_mask) {
      size_t last = gemm;
      for (size_t at = gemm + 1; at < block.size(); ++at) {
        if (adds_to(block[at], sum.name)) {
          last = at;
        } else if (names_in(block[at]).contains(sum.name)) {
          break;
        }
      }
      first->value = first->element + first->value;
      block.insert(block.begin() + static_cast<ptrdiff_t>(last) + 1, first->loop())->location =
          location;
    }
    for (const size_t at : setters) block.erase(block.begin() + static_cast<ptrdiff_t>(at));
    return setters.size();
  }

  /// `later`, with what it reads of its own element taken from `earlier`.
  static Assignment after(Assignment later, const Assignment& earlier) {
    Substitution indices;
    for (size_t i = 0; earlier.element && i < earlier.element->operands.size(); ++i)
      indices[earlier.element.operand(i)->name] = later.element.operand(i);
    const Expr old = substitute(earlier.value, indices);
    later.value = rewrite(later.value, [&](const Expr& e) { return e == later.element ? old : e; });
    return later;
  }

  const Kernel& kernel_;
  Context& context_;
};

}  // namespace

void start_sums(Kernel& kernel, Context& context) {
  Block body = kernel.body;
  Starter(kernel, context).start_in(body);
  kernel.body = std::move(body);
}

}  // namespace tlt
