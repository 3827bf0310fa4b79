#include <map>
#include <utility>

#include "backends/cpu/passes.h"
#include "backends/cpu/tiles.h"

namespace tlt::cpu {
namespace {

class Widener {
 public:
  explicit Widener(Kernel& kernel) : kernel_(kernel) {}

  void run() {
    for (Buffer& tile : kernel_.buffers) {
      if (widened(tile.dtype()) == tile.dtype() || holds_pairs(tile)) continue;
      narrow_types_[tile.name] = tile.dtype();
      tile.element = type_name(widened(tile.dtype()));
    }
    Block body = kernel_.body;
    rewrite_exprs(body, [&](const Expr& node) {
      if (node->op != Op::Load || !narrow_types_.contains(node->name))
        return without_round_trip(node);
      return cast(load(node->name, widened(node->type), node->operands), node->type);
    });
    rewrite(body, [&](Stmt stmt) { return widen_write(std::move(stmt)); });
    kernel_.body = std::move(body);
  }

 private:
  [[nodiscard]] DType declared_type(const std::string& buffer) const {
    const auto narrow = narrow_types_.find(buffer);
    return narrow == narrow_types_.end() ? kernel_.buffer(buffer).dtype() : narrow->second;
  }

  /// What a widened tile holds is rounded already, so narrowing and widening it does nothing.
  [[nodiscard]] Expr without_round_trip(const Expr& node) const {
    if (node->op != Op::Cast || node.operand(0)->op != Op::Cast) return node;
    const Expr& narrowed = node.operand(0);
    const Expr& held = narrowed.operand(0);
    const bool is_exact = held->op == Op::Load && declared_type(held->name) == narrowed->type;
    return is_exact ? cast(held, node->type) : node;
  }

  Stmt round_into(const Region& target, const Region& source) {
    return for_each_element(kernel_, target.shape(), [&](const Exprs& indices) {
      const Expr value = cast(element_of(kernel_, source, indices), declared_type(target.buffer));
      return store_to(kernel_, target, indices, value);
    });
  }

  Block widen_write(Stmt stmt) {
    const auto widen = [&](const std::string& buffer, Expr& value) {
      value = without_round_trip(cast(value, kernel_.buffer(buffer).dtype()));
    };
    if (auto* store = stmt.as<Store>()) widen(store->buffer, store->value);
    if (auto* fill = stmt.as<Fill>()) widen(fill->target.buffer, fill->value);
    if (auto* reduce = stmt.as<Reduce>(); reduce && narrow_types_.contains(reduce->result.buffer)) {
      return {stmt, round_into(reduce->result, reduce->result)};
    }
    const auto* copy = stmt.as<Copy>();
    if (copy == nullptr || !narrow_types_.contains(copy->target.buffer) ||
        declared_type(copy->source.buffer) == declared_type(copy->target.buffer)) {
      return {std::move(stmt)};
    }
    const Region& source = copy->source;
    if (kernel_.space(source) != Space::Global) return {round_into(copy->target, source)};
    if (source.shape().empty()) return {round_into(copy->target, source)};
    const DType type = widened(kernel_.dtype(source));
    const Region unrounded =
        kernel_.add_buffer(source.buffer + "_tile", Space::Shared, type, source.shape()).whole();
    return {{Copy{source, unrounded}}, round_into(copy->target, unrounded)};
  }

  Kernel& kernel_;
  std::map<std::string, DType> narrow_types_;
};

}  // namespace

void widen_tiles(Kernel& kernel, Context& /*context*/) { Widener(kernel).run(); }

}  // namespace tlt::cpu
