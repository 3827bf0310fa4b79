#include <cmath>
#include <utility>

#include "analysis/effects.h"
#include "analysis/shifts.h"
#include "passes/forms/passes.h"
#include "passes/forms/pieces.h"

namespace tlt {
namespace {

constexpr int kSlack = 8;  // In powers of two. A float16 weight has room for 15.

void relax(Block& body, size_t position, const Buffer& maximum, const Leeway& leeway,
           Kernel& kernel) {
  const Location location = body[position].location;
  Reduce reduce = *body[position].as<Reduce>();
  const Index row{kernel.fresh_name("row"), maximum.sizes[0]};
  const auto element = [&](const std::string& name) {
    return load(name, DType::Float32, {row.variable()});
  };
  const auto add_rows = [&](const char* suffix) {
    return kernel.add_buffer_like(maximum.whole(), suffix, Space::Fragment).whole();
  };
  const auto set = [&](const Expr& target, const Expr& value, const Expr& where = boolean(true)) {
    return Stmt{Assignment{{row}, target, value}.loop(where).node, location};
  };
  const Expr result = element(reduce.result.buffer);
  const Expr limit = element(add_rows("_limit").buffer);
  reduce.result = add_rows("_peak");
  const Expr peak = element(reduce.result.buffer);

  Block block;
  if (!std::exchange(reduce.accumulate, false)) block.push_back(set(result, real(-INFINITY)));
  append(block,
         {{reduce, location}, set(result, apply(Op::Max, {result, peak}), less(limit, peak))});
  body.insert(body.erase(body.begin() + static_cast<ptrdiff_t>(position)), block.begin(),
              block.end());
  const Expr slack = apply(Op::Divide, {real(kSlack), leeway.gain});
  const Expr reach = (element(maximum.name) + slack) * apply(Op::Divide, {real(1), leeway.scale});
  body.insert(body.begin(), set(limit, select(less(0, leeway.scale), reach, real(-INFINITY))));
}

/// A loop's first running maximum only, since a second one's proof could lean on the first.
void relax_in(For& loop, Kernel& kernel, Context& context) {
  for (size_t position = 0; position < loop.body.size(); ++position) {
    const auto* reduce = loop.body[position].as<Reduce>();
    if (reduce == nullptr || reduce->kind != Reduce::Kind::Max) continue;
    for (const std::string& name : effects_of(loop.body).writes) {
      const std::optional<Leeway> leeway = leeway_of(name, *reduce, loop, kernel);
      if (!leeway) continue;
      const Location location = loop.body[position].location;
      if (leeway->objection) {
        context.note(location, "declined to let `", name, "` lag behind the maximum. ",
                     *leeway->objection, "this needs its exact value");
        return;
      }
      context.note(location, "`", name, "` moves only when a weight would pass 2^", kSlack);
      return relax(loop.body, position, kernel.buffer(name), *leeway, kernel);
    }
  }
}

}  // namespace

void relax_maxima(Kernel& kernel, Context& context) {
  update(kernel.body, [&](Stmt& stmt) {
    if (auto* loop = stmt.as<For>()) relax_in(*loop, kernel, context);
  });
}

}  // namespace tlt
