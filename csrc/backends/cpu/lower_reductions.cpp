#include <algorithm>
#include <utility>

#include "backends/cpu/passes.h"
#include "backends/cpu/tiles.h"
#include "ir/printer.h"

namespace tlt::cpu {
namespace {

/// A partial result is loaded and stored once for this many rows, at most.
constexpr int64_t kRowsAtOnce = 8;

/// Like `combine`, but a minimum or a maximum relies on `so_far` being no NaN.
Expr take_in(Reduce::Kind kind, const Expr& so_far, const Expr& value) {
  if (kind == Reduce::Kind::Sum || so_far->type != DType::Float32) {
    return combine(kind, so_far, value);
  }
  const Expr operand = kind == Reduce::Kind::AbsMax ? apply(Op::Abs, {value}) : value;
  return call(kind == Reduce::Kind::Min ? "reduce_min" : "reduce_max", {so_far, operand}, {},
              DType::Float32);
}

Block lower(Kernel& kernel, const Reduce& reduce) {
  const Region& source = reduce.source;
  const int along = reduce.dimension;
  const DType type = widened(std::max(kernel.dtype(source), kernel.dtype(reduce.result)));
  std::vector<int64_t> kept = source.shape();
  const int64_t count = std::exchange(kept[along], 1);

  // Writes the result, given its value at each index of `kept`.
  const auto finish = [&](const std::function<Expr(const Exprs&)>& value_at) {
    return for_each_element(kernel, kept, [&](Exprs indices) {
      Expr value = value_at(indices);
      if (reduce.result.shape().size() < kept.size()) indices.erase(indices.begin() + along);
      if (reduce.accumulate) {
        value = combine(reduce.kind, element_of(kernel, reduce.result, indices), value);
      }
      return store_to(kernel, reduce.result, indices, value);
    });
  };

  const Buffer& buffer = kernel.buffer(source.buffer);
  const int inner = inner_dimension(kernel, source);
  if (inner == along && buffer.space != Space::Global && buffer.dtype() == DType::Float32) {
    return {finish([&](const Exprs& indices) {
      const Expr row = address(buffer.name, offset_of(buffer, source.indices(indices)));
      const std::string_view kind = kReductions.at(static_cast<size_t>(reduce.kind));
      return call(cat("reduce_row_", kind), {row}, {count}, DType::Float32);
    })};
  }

  Buffer& partial_tile = kernel.add_buffer("partial", Space::Shared, type, kept);
  if (inner >= 0 && inner != along) lay_out(partial_tile, inner);
  const Region partial = partial_tile.whole();
  int64_t rows = std::min(count, kRowsAtOnce);
  while (count % rows != 0) --rows;
  Block block{{Fill{partial, identity(reduce.kind, type)}}};
  append(block, for_each_step(kernel, "group", 0, count / rows, [&](const Expr& group) {
           return Block{for_each_element(kernel, kept, [&](const Exprs& indices) {
             Expr value = element_of(kernel, partial, indices);
             Exprs place = indices;
             for (int64_t row = 0; row < rows; ++row) {
               place[along] = group * rows + row;
               value = take_in(reduce.kind, value, cast(element_of(kernel, source, place), type));
             }
             return store_to(kernel, partial, indices, value);
           })};
         }));
  block.push_back(
      finish([&](const Exprs& indices) { return element_of(kernel, partial, indices); }));
  return block;
}

}  // namespace

void lower_reductions(Kernel& kernel, Context& /*context*/) {
  replace_all<Reduce>(kernel.body, [&](Stmt stmt) { return lower(kernel, *stmt.as<Reduce>()); });
}

}  // namespace tlt::cpu
