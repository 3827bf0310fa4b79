#include "passes/layouts/reshapes.h"

#include <algorithm>
#include <utility>

#include "analysis/accesses.h"
#include "ir/linear.h"
#include "passes/layouts/tile_loops.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

Expr row_major(const Exprs& indices, const std::vector<int64_t>& shape) {
  Expr position = 0;
  for (size_t i = 0; i < shape.size(); ++i) position = position * shape[i] + indices[i];
  return position;
}

/// The loop's indices that count through the fragment in row-major order, slowest first.
std::vector<Index> counters_of(const Parallel& loop, const Buffer& fragment, const Exprs& indices) {
  const Expr position = row_major(indices, fragment.shape());
  if (position->type != DType::Int32) return {};
  Linear sum = Linear::of(position);
  std::ranges::sort(sum.terms, {}, &Linear::Term::coefficient);
  std::vector<Index> counters;
  int64_t reach = 1;
  for (const auto& [atom, coefficient] : sum.terms) {
    const auto index = std::ranges::find(loop.indices, atom, &Index::variable);
    if (index == loop.indices.end() || coefficient != reach) return {};
    counters.insert(counters.begin(), *index);
    reach *= index->extent->integer;
  }
  return sum.constant == 0 && reach == fragment.elements() ? counters : std::vector<Index>();
}

}  // namespace

Block reshape_operands(Stmt stmt, Kernel& kernel) {
  auto* loop = stmt.as<Parallel>();
  if (loop == nullptr) return {std::move(stmt)};
  Block before;
  Block after;
  for (const auto& [name, use] : fragment_uses(*loop, kernel)) {
    const Buffer& fragment = kernel.buffer(name);
    if (use.dimensions || (use.written && fragment.elements() != product(loop->shape()))) continue;
    std::vector<ElementAccess> accesses = element_accesses(loop->body);
    std::erase_if(accesses,
                  [&](const ElementAccess& each) { return each.buffer != fragment.name; });
    const Exprs& indices = accesses.at(0).indices;
    const std::vector<Index> counters = counters_of(*loop, fragment, indices);
    std::vector<int64_t> shape;
    Exprs at;
    for (const Index& counter : counters) {
      shape.push_back(counter.extent->integer);
      at.push_back(counter.variable());
    }
    if (counters.empty() || shape == fragment.shape() ||
        std::ranges::count(accesses, indices, &ElementAccess::indices) != std::ssize(accesses))
      continue;
    Buffer& other = kernel.add_buffer(name + "_reshaped", Space::Fragment, fragment.dtype(), shape);
    other.transient = true;
    rewrite_exprs(loop->body, [&](const Expr& expr) {
      return expr->op == Op::Load && expr->name == fragment.name ? load(other.name, expr->type, at)
                                                                 : expr;
    });
    update(loop->body, [&](Stmt& inner) {
      if (auto* store = inner.as<Store>(); store != nullptr && store->buffer == fragment.name)
        std::tie(store->buffer, store->indices) = std::tie(other.name, at);
    });
    before.push_back({Copy{fragment.whole(), other.whole()}});
    if (use.written) after.push_back({Copy{other.whole(), fragment.whole()}});
  }
  return joined({before, {stmt}, after});
}

std::optional<Layout> reshaped_layout(const Buffer& from, const Buffer& to) {
  if (!from.layout) return std::nullopt;
  Digits rest;  // The least significant comes last.
  for (int i = 0; i < from.rank(); ++i) {
    if (from.layout->extent(i) != from.shape()[i]) return std::nullopt;
    rest.insert(rest.end(), from.layout->digits(i).rbegin(), from.layout->digits(i).rend());
  }
  std::vector<Digits> dimensions(to.rank());
  for (int i = to.rank() - 1; i >= 0; --i) {
    for (int64_t wanted = to.shape()[i]; wanted > 1;) {
      Digit& digit = rest.back();
      const int64_t taken = std::min(wanted, digit.extent);
      if (std::max(wanted, digit.extent) % taken != 0) return std::nullopt;
      dimensions[i].push_back({digit.axis, taken, digit.stride});
      wanted /= taken;
      digit = {digit.axis, digit.extent / taken, digit.stride * taken};
      if (digit.extent == 1) rest.pop_back();
    }
  }
  return Layout(std::move(dimensions));
}

Block reshape_through_shared(const Buffer& from, const Buffer& to, Kernel& kernel) {
  Buffer& tile =
      kernel.add_buffer(from.name + "_exchange", Space::Shared, from.dtype(), {from.elements()});
  tile.transient = true;
  Block block;
  for (const Buffer* side : {&from, &to}) {
    block.push_back(loop_over(kernel, side->shape(), Spread::Parallel, [&](const Exprs& at) {
      const Exprs place{row_major(at, side->shape())};
      return Block{{side == &from ? Store{tile.name, place, load(from.name, from.dtype(), at)}
                                  : Store{to.name, at, load(tile.name, from.dtype(), place)}}};
    }));
    block.back().as<Parallel>()->layout = side->layout;
  }
  return block;
}

}  // namespace tlt
