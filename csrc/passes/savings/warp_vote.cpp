#include "passes/savings/warp_vote.h"

#include <utility>

namespace tlt {

Stmt for_each_element(const Buffer& fragment, Kernel& kernel,
                      const std::function<Store(const Exprs&)>& store) {
  Parallel loop{{}, {}, fragment.layout};
  Exprs indices;
  for (const Expr& size : fragment.sizes) {
    indices.push_back(loop.indices.emplace_back(Index{kernel.fresh_name("e"), size}).variable());
  }
  loop.body = {{store(indices)}};
  return {std::move(loop)};
}

Expr either_eagerly(const Expr& a, const Expr& b) {
  return apply(Op::NotEqual, {either(cast(a, DType::Int32), cast(b, DType::Int32)), 0});
}

Block if_any_in_warp(const Buffer& fragment, const std::function<Expr(const Exprs&)>& holds,
                     Block body, Kernel& kernel) {
  const std::string flag =
      kernel.add_buffer(fragment.name + "_matters", Space::Local, DType::Bool, {1}).name;
  const Expr matters = load(flag, DType::Bool, {0});
  const auto test = [&](const Exprs& at) {
    return Store{flag, {0}, either_eagerly(matters, holds(at))};
  };
  return {{Store{flag, {0}, boolean(false)}},
          for_each_element(fragment, kernel, test),
          {If{call("warp_any", {matters}, {}, DType::Bool), std::move(body)}}};
}

}  // namespace tlt
