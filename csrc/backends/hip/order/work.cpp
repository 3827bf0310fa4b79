#include "backends/hip/order/work.h"

#include <algorithm>

#include "analysis/effects.h"
#include "backends/hip/order/touches.h"
#include "ir/printer.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

using Kind = Instruction::Kind;

/// LLVM turns a branch around so little arithmetic into selects.
constexpr size_t kLongestSelect = 4;

void repeat(Work& work, Kind kind, int times) { work.insert(work.end(), times, {kind}); }

bool reads_memory(const Expr& node) {
  return node->op == Op::Call && std::ranges::any_of(node->operands, [](const Expr& operand) {
           return operand->op == Op::Address;
         });
}

bool any_node(const Expr& value, const auto& holds) {
  return holds(value) || std::ranges::any_of(value->operands, [&](const Expr& operand) {
           return any_node(operand, holds);
         });
}

/// Those of an operator, beside its transcendental ones.
int plain_instructions(const Expr& node, const Target& target) {
  const bool is_wide = size_in_bytes(node->type) == 8;
  switch (node->op) {
    case Op::Negate:
    case Op::Abs:
    case Op::Not:
    case Op::Reinterpret:
    case Op::Exp2:
      return 0;
    case Op::Cast:
      if (node->type == DType::BFloat16 && !target.rounds_bfloat16) return 4;
      return static_cast<int>(is_float(node->type) || is_float(node.operand(0)->type));
    case Op::Add:
    case Op::Subtract: {
      const auto multiplies = [](const Expr& term) { return term->op == Op::Multiply; };
      const bool fuses = is_float(node->type) && std::ranges::any_of(node->operands, multiplies);
      return fuses ? 0 : is_wide ? 2 : 1;
    }
    case Op::Or:
      return static_cast<int>(node->type == DType::Bool || node.operand(1)->op != Op::And);
    case Op::Multiply:
      return is_wide ? 3 : 1;
    case Op::Divide:
      return 9;
    default:
      return !is_transcendental(node) || node->op == Op::Exp ? 1 : 8;
  }
}

/// An instruction's own offset takes the constant.
Expr without_constant(const Expr& index) {
  const bool has_constant = index->op == Op::Add && index.operand(1).constant();
  return has_constant ? index.operand(0) : index;
}

}  // namespace

WorkCounter::WorkCounter(const For& loop, const Kernel& kernel, const Target& target)
    : kernel_(kernel), target_(target), changing_(declared_names({{loop}})) {
  for (const Touch& touch : touches_of(loop.body, kernel, target)) {
    if (touch.writes && !touch.is_memory) changing_.insert(touch.cell.buffer);
  }
  for (const Buffer& buffer : kernel.buffers) {
    if (buffer.space == Space::Local) vectors_.insert(buffer.name);
  }
  for (const Let* let : find_all<Let>(kernel.body)) {
    if (let->value->name == "lane_index" || is_vector(let->value)) vectors_.insert(let->name);
  }
  walk_exprs({loop}, [&](const Expr& node) {
    follows_list_ |= is_read_for_all(node) && mentions(node, {loop.name});
  });
}

bool WorkCounter::changes(const Expr& value) const {
  return any_node(value, [&](const Expr& node) {
    return reads_memory(node) || (node->op != Op::Call && changing_.contains(node->name));
  });
}

bool WorkCounter::is_vector(const Expr& value) const {
  if (value->op == Op::Call && value->name == "first_lane") return false;
  return is_float(value->type) ||
         (value->op == Op::Call ? value->name == "read_for_all" : vectors_.contains(value->name)) ||
         std::ranges::any_of(value->operands, [&](const Expr& part) { return is_vector(part); });
}

bool WorkCounter::is_read_for_all(const Expr& value) const {
  return value->op == Op::Call && value->name == "read_global" && value->type == DType::Int32 &&
         !is_vector(value);
}

void WorkCounter::note_local(const std::string& buffer, bool is_vector) {
  changing_.insert(buffer);
  if (is_vector) vectors_.insert(buffer);
}

void WorkCounter::note_invariant(const Let& let) {
  if (is_vector(let.value)) vectors_.insert(let.name);
}

Work WorkCounter::work_of(const Expr& value) const {
  Work work;
  count(value, work, false);
  return work;
}

Work WorkCounter::work_of(const Block& statements) {
  Work work;
  for (const Stmt& stmt : statements) count(stmt, work);
  return work;
}

void WorkCounter::count(const Expr& value, Work& work, bool shares) const {
  if (value->op == Op::Address) return count(without_constant(value.operand(0)), work, shares);
  if (value->op <= Op::Load) return;
  if (value->type != DType::Handle && !changes(value)) {
    if (shares && value->type != DType::Bool && is_vector(value))
      invariants_.insert(to_text(value));
    return;
  }
  const auto loads = [](const Expr& node) { return node->op == Op::Load || reads_memory(node); };
  // A scalar register is set once in a step, so there too equal text has an equal value. Only a
  // loop that follows a list gains by knowing: on gfx942, plain attention fell from 96% to 92%.
  const bool is_pure = !any_node(value, loads) ||
                       (follows_list_ && !is_vector(value) && !any_node(value, reads_memory));
  if (shares && is_pure && !computed_.insert(to_text(value)).second) return;

  for (const Expr& operand : value->operands) count(operand, work, shares);
  if (value->op == Op::Call) return count_call(value, work);
  const bool joins_masks = value->type == DType::Bool && value->op <= Op::Xor;
  repeat(work, is_vector(value) && !joins_masks ? Kind::Vector : Kind::Scalar,
         plain_instructions(value, target_));
  if (is_transcendental(value))
    repeat(work, Kind::Transcendental, value->op == Op::Tanh || value->op == Op::Sigmoid ? 2 : 1);
}

void WorkCounter::count_call(const Expr& call, Work& work) const {
  const std::string& wrapper = call->name;
  if (is_matrix_call(call)) {
    work.push_back({Kind::Matrix, instruction_of(call, target_).cycles});
  } else if (wrapper == "join_halves") {
    const int element = size_in_bytes(kernel_.buffer(call.operand(0)->name).dtype());
    repeat(work, Kind::Vector, static_cast<int>(call->template_arguments[0]) * element / 4 * 3);
  } else if (wrapper == "convert_pair") {
    const bool is_brain = kernel_.buffer(call.operand(0)->name).dtype() == DType::BFloat16;
    repeat(work, Kind::Vector, is_brain && !target_.rounds_bfloat16 ? 9 : 3);
  } else if (reads_memory(call)) {
    const auto is_memory = [&](const Expr& operand) {
      return operand->op == Op::Address && kernel_.buffer(operand->name).space != Space::Local;
    };
    const Buffer& memory = kernel_.buffer((*std::ranges::find_if(call->operands, is_memory))->name);
    const bool reads = wrapper.starts_with("load_") || wrapper.starts_with("read_");
    const Kind kind = memory.space == Space::Shared ? (reads ? Kind::SharedRead : Kind::SharedWrite)
                      : reads                       ? Kind::Load
                      : wrapper.starts_with("atomic_") ? Kind::Atomic
                                                       : Kind::Store;
    const int64_t elements = call->template_arguments.empty() ? 1 : call->template_arguments[0];
    // A plain access has a branch around it, on its bounds.
    if (wrapper.find("_global") != std::string::npos) repeat(work, Kind::Scalar, 3);
    work.push_back({kind, static_cast<int>(ceil_div(elements * size_in_bytes(memory.dtype()), 4))});
  } else if (wrapper == "shuffle_xor") {
    work.push_back({Kind::Permute, 1});
  } else {
    repeat(work, wrapper == "to_bf16_operand" ? Kind::Vector : Kind::Scalar,
           wrapper == "to_bf16_operand" ? 2 : 1);
  }
}

/// A long branch counts as not taken, unless it writes memory.
void WorkCounter::count(const Stmt& stmt, Work& work) {
  for (const Expr* expr : exprs_of(stmt)) count(*expr, work, true);
  // The last part of a register packs it.
  if (const auto* store = stmt.as<Store>();
      store != nullptr && is_narrow_float(store->value->type) &&
      ((store->indices[0] + 1) * size_in_bytes(store->value->type)).is_multiple_of(4))
    repeat(work, Kind::Vector, 1);
  if (blocks_of(stmt).empty()) return;

  WorkCounter inside = *this;
  Work body;
  for (const Block* block : blocks_of(stmt)) {
    for (const Stmt& inner : unrolled(*block)) inside.count(inner, body);
  }
  const auto writes = [](const Instruction& each) {
    return each.kind == Kind::SharedWrite || each.kind == Kind::Store || each.kind == Kind::Atomic;
  };
  const bool is_select = body.size() <= kLongestSelect && unrolled(*blocks_of(stmt)[0]).size() <= 2;
  const bool has_writes = std::ranges::any_of(body, writes);
  if (is_select || has_writes) work.insert(work.end(), body.begin(), body.end());
  repeat(work, is_select && !has_writes ? Kind::Vector : Kind::Scalar, has_writes ? 3 : 1);
}

int count_of(const Work& work, Kind kind) {
  return static_cast<int>(std::ranges::count(work, kind, &Instruction::kind));
}

bool is_transcendental(const Expr& value) {
  return value->op == Op::Divide || (value->op >= Op::Exp && value->op <= Op::Pow);
}

}  // namespace tlt
