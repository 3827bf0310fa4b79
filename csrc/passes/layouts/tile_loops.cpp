#include "passes/layouts/tile_loops.h"

#include <utility>

namespace tlt {
namespace {

constexpr int64_t kMostUnrolled = 256;

Expr is_before_ends(const Region& region, const Exprs& at) {
  const Exprs indices = region.indices(at);
  Expr holds = boolean(true);
  for (size_t i = 0; i < indices.size(); ++i) {
    if (const Expr& end = region.ranges[i].end) holds = both(holds, less(indices[i], end));
  }
  return holds;
}

}  // namespace

Expr element_of(const Kernel& kernel, const Region& region, const Exprs& within) {
  return load(region.buffer, kernel.dtype(region), region.indices(within));
}

Stmt loop_over(Kernel& kernel, const std::vector<int64_t>& shape, Spread spread,
               const std::function<Block(const Exprs&)>& body) {
  std::vector<Index> indices;
  Exprs variables;
  for (const int64_t extent : shape) {
    variables.push_back(indices.emplace_back(Index{kernel.fresh_name("e"), extent}).variable());
  }
  Block block = body(variables);
  if (spread == Spread::Parallel && !indices.empty())
    return {Parallel{std::move(indices), std::move(block)}};
  for (int64_t count = 1; !indices.empty(); indices.pop_back()) {
    const auto& [name, extent] = indices.back();
    count *= extent->integer;
    block = {{For{name, 0, extent, count <= kMostUnrolled ? For::Kind::Unrolled : For::Kind::Serial,
                  std::move(block)}}};
  }
  return block.size() == 1 ? std::move(block[0]) : Stmt{If{boolean(true), std::move(block)}};
}

Stmt loop_of(Kernel& kernel, const Copy& copy, Spread spread) {
  return loop_over(kernel, copy.target.shape(), spread, [&](const Exprs& at) {
    const Expr value = select(is_before_ends(copy.source, at), element_of(kernel, copy.source, at),
                              zero(kernel.dtype(copy.source)));
    return when(is_before_ends(copy.target, at),
                {{Store{copy.target.buffer, copy.target.indices(at),
                        cast(value, kernel.dtype(copy.target)), copy.atomic}}});
  });
}

Stmt loop_of(Kernel& kernel, const Fill& fill, Spread spread) {
  return loop_over(kernel, fill.target.shape(), spread, [&](const Exprs& at) -> Block {
    return {{Store{fill.target.buffer, fill.target.indices(at), fill.value}}};
  });
}

Stmt loop_of(Kernel& kernel, const Gemm& gemm) {
  const DType type = kernel.dtype(gemm.c);
  return loop_over(kernel, gemm.c.shape(), Spread::Parallel, [&](const Exprs& at) {
    For loop{kernel.fresh_name("k"), 0, gemm.k()};
    const auto operand = [&](const Region& region, int k_dimension, const Expr& other) {
      Exprs index{other, other};
      index[k_dimension] = loop.variable();
      return cast(element_of(kernel, region, index), type);
    };
    const Expr product =
        operand(gemm.a, gemm.k_of_a(), at[0]) * operand(gemm.b, gemm.k_of_b(), at[1]);
    loop.body = {
        {Store{gemm.c.buffer, gemm.c.indices(at), element_of(kernel, gemm.c, at) + product}}};
    Block block =
        when(boolean(gemm.clear), {{Store{gemm.c.buffer, gemm.c.indices(at), zero(type)}}});
    block.push_back({std::move(loop)});
    return block;
  });
}

}  // namespace tlt
