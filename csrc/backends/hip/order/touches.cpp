#include "backends/hip/order/touches.h"

#include <algorithm>
#include <map>

#include "passes/layouts/gemm_plans.h"

namespace tlt {
namespace {

bool share_bytes(const Buffer& a, const Buffer& b) {
  if (a.space != Space::Shared || b.space != Space::Shared) return may_overlap(a, b);
  return a.offset < b.offset + b.bytes() && b.offset < a.offset + a.bytes();
}

class TouchFinder {
 public:
  TouchFinder(const Kernel& kernel, const Target& target) : kernel_(kernel), target_(target) {}

  void visit(const Block& block, bool is_certain) {
    for (const Stmt& stmt : unrolled(block)) {
      for (const Op op : {Op::Load, Op::Call}) {  // A call's arguments are read before it writes.
        for (const Expr* expr : exprs_of(stmt)) {
          walk(*expr, [&](const Expr& node) {
            if (node->op == op) visit(node, is_certain);
          });
        }
      }
      if (const auto* store = stmt.as<Store>())
        touch(store->buffer, store->indices[0], 1, !is_certain, true);
      if (stmt.as<Print>() != nullptr) add({{kOutput}, true, true, true});
      for (const Block* inner : blocks_of(stmt)) visit(*inner, false);
    }
  }

  [[nodiscard]] std::vector<Touch> found() const {
    std::vector<Touch> touches;
    for (const auto& [cell, touch] : touches_) touches.push_back(touch);
    return touches;
  }

 private:
  void visit(const Expr& node, bool is_certain) {
    if (node->op == Op::Load) touch(node->name, node.operand(0), 1, true, false);
    if (node->op != Op::Call) return;
    const std::string& wrapper = node->name;
    const bool multiplies = is_matrix_call(node);
    const bool fills =
        wrapper.starts_with("load_") || wrapper == "convert_pair" || wrapper == "join_halves";
    for (size_t i = 0; i < node->operands.size(); ++i) {
      const Expr& operand = node.operand(i);
      if (operand->op != Op::Address) continue;
      const bool writes = kernel_.buffer(operand->name).space == Space::Local
                              ? i == 0 && (fills || multiplies)
                              : !fills && !wrapper.starts_with("read_");
      touch(operand->name, operand.operand(0), width_of(node, i),
            !writes || multiplies || !is_certain, writes);
    }
  }

  [[nodiscard]] int64_t width_of(const Expr& call, size_t operand) const {
    if (call->name == "convert_pair") return 2;
    if (call->name == "join_halves") return call->template_arguments[0] * (operand == 0 ? 2 : 1);
    if (!is_matrix_call(call))
      return call->template_arguments.empty() ? 1 : call->template_arguments[0];
    const MatrixInstruction& row = instruction_of(call, target_);
    const Layout& input = (operand == 1) != row.swapped ? row.a : row.b;
    return (operand == 0 ? row.c : as_issued(input, row)).size(Axis::Register);
  }

  void touch(const std::string& name, const Expr& first, int64_t count, bool reads, bool writes) {
    const Buffer& buffer = kernel_.buffer(name);
    if (buffer.space != Space::Local) return touch_memory(buffer, reads, writes);
    const bool is_known = first.constant().has_value();
    const int64_t start = first.constant().value_or(0);
    for (int64_t i = 0; i < (is_known ? count : buffer.elements()); ++i)
      add({{name, start + i}, reads || !is_known, writes});
  }

  void touch_memory(const Buffer& buffer, bool reads, bool writes) {
    add({{buffer.name}, reads, writes, true});
    if (buffer.space == Space::Global) add({{kOutput}, true, false, true});
    const auto write_shared_bytes = [&](const auto& others) {
      for (const Buffer& other : others) {
        if (writes && share_bytes(buffer, other)) add({{other.name}, false, true, true});
      }
    };
    write_shared_bytes(kernel_.buffers);
    write_shared_bytes(kernel_.signature->tensors);
  }

  /// A read after the block's own write needs nothing from before the block.
  void add(const Touch& touch) {
    Touch& known = touches_.try_emplace(touch.cell, touch).first->second;
    known.reads |= touch.reads && (touch.is_memory || !known.writes);
    known.writes |= touch.writes;
  }

  const Kernel& kernel_;
  const Target& target_;
  std::map<Cell, Touch> touches_;
};

}  // namespace

std::vector<Touch> touches_of(const Block& block, const Kernel& kernel, const Target& target) {
  TouchFinder finder(kernel, target);
  finder.visit(block, true);
  return finder.found();
}

bool conflict(const std::vector<Touch>& first, const std::vector<Touch>& second) {
  return std::ranges::any_of(first, [&](const Touch& a) {
    return std::ranges::any_of(
        second, [&](const Touch& b) { return (a.writes || b.writes) && a.cell == b.cell; });
  });
}

bool is_harmless(const Expr& value, const Kernel& kernel) {
  bool harmless = true;
  walk(value, [&](const Expr& node) {
    const bool divides = node->op == Op::FloorDivide || node->op == Op::Modulo;
    const bool may_stray = node->op == Op::Load &&
                           (node.operand(0)->facts.min < 0 ||
                            node.operand(0)->facts.max >= kernel.buffer(node->name).elements());
    harmless &= node->op != Op::Address && !(divides && !node.operand(1).constant()) && !may_stray;
  });
  return harmless;
}

Expr call_of(const Stmt& stmt) {
  const auto* evaluation = stmt.as<Evaluate>();
  return evaluation != nullptr ? evaluation->call : Expr();
}

bool is_matrix_call(const Expr& call) {
  return call->name.starts_with("mfma_") || call->name.starts_with("wmma_");
}

bool is_mfma(const Stmt& stmt) { return call_of(stmt) && is_matrix_call(call_of(stmt)); }

bool is_barrier(const Stmt& stmt) { return call_of(stmt) && call_of(stmt)->name == "sync_block"; }

const MatrixInstruction& instruction_of(const Expr& mfma, const Target& target) {
  return instruction_of(Gemm::Plan{mfma->name}, target);
}

Block unrolled(const Block& block) {
  Block result;
  for (const Stmt& stmt : block) {
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->kind != For::Kind::Unrolled || loop->condition ||
        !loop->start.constant() || !loop->end.constant()) {
      result.push_back(stmt);
      continue;
    }
    for (int64_t i = loop->start->integer; i < loop->end->integer; ++i) {
      const Expr index = integer(i, loop->variable()->type);
      for (Stmt& inner : unrolled(substitute(loop->body, {{loop->name, index}}))) {
        if (inner.location.file.empty()) inner.location = stmt.location;
        result.push_back(std::move(inner));
      }
    }
  }
  return result;
}

}  // namespace tlt
