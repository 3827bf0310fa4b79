#include "passes/warp_vote.h"

#include <utility>

namespace tlt {

Block if_any_in_warp(const Buffer& fragment, const std::function<Expr(const Exprs&)>& holds,
                     Block body, Kernel& kernel) {
  const std::string flag =
      kernel.add_buffer(fragment.name + "_matters", Space::Local, DType::Bool, {1}).name;
  const Expr matters = load(flag, DType::Bool, {0});
  Parallel test{{}, {}, fragment.layout};
  Exprs indices;
  for (const Expr& size : fragment.sizes) {
    indices.push_back(test.indices.emplace_back(Index{kernel.fresh_name("e"), size}).variable());
  }
  test.body = {{Store{flag, {0}, either(matters, holds(indices))}}};
  return {{Store{flag, {0}, boolean(false)}},
          {std::move(test)},
          {If{call("warp_any", {matters}, {}, DType::Bool), std::move(body)}}};
}

}  // namespace tlt
