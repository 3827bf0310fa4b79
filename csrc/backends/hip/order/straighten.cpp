#include "backends/hip/order/straighten.h"

#include <algorithm>
#include <map>
#include <utility>

#include "analysis/dataflow.h"
#include "backends/hip/order/flatten.h"
#include "backends/hip/order/touches.h"
#include "ir/printer.h"

namespace tlt {
namespace {

constexpr int kLongestStatement = 3;  // In instructions.
constexpr int kSmallestLet = 8;       // In nodes. A smaller one is substituted.
constexpr size_t kMostLifted = 8;     // Loads, which every step then pays for.
constexpr int64_t kWidestRead = 16;   // In bytes.

int size_of(const Expr& value) {
  int nodes = 0;
  walk(value, [&](const Expr&) { ++nodes; });
  return nodes;
}

bool calls(const Expr& value, std::string_view prefix) {
  bool found = false;
  walk(value,
       [&](const Expr& node) { found |= node->op == Op::Call && node->name.starts_with(prefix); });
  return found;
}

Exprs conjuncts_of(const Expr& condition) {
  if (condition->op != Op::And) return {condition};
  Exprs all = conjuncts_of(condition.operand(0));
  std::ranges::copy(conjuncts_of(condition.operand(1)), std::back_inserter(all));
  return all;
}

class Straightener {
 public:
  Straightener(Kernel& kernel, const Target& target, WorkCounter& counter, bool has_agprs)
      : kernel_(kernel), target_(target), counter_(counter), has_agprs_(has_agprs) {}

  StraightCode run(const Block& body) {
    add(body, {});
    join_reads();
    return std::move(code_);
  }

 private:
  void add(const Block& block, const Location& outer) {
    for (Stmt& stmt : unrolled(block)) {
      location_ = stmt.location.file.empty() ? outer : stmt.location;
      stmt = std::move(substitute({std::move(stmt)}, lets_)[0]);
      if (auto* branch = stmt.as<If>(); branch != nullptr && branch->condition.constant()) {
        add(branch->condition.is(0) ? branch->otherwise : branch->then, Location(location_));
        continue;
      }
      if (has_agprs_) copy_results(stmt);
      if (const auto* let = stmt.as<Let>()) {
        lets_[let->name] = bound(*let);
        continue;
      }
      if (auto* branch = stmt.as<If>()) {
        branch->condition = split(branch->condition);
        lift_loads(*branch);
        if (calls(branch->condition, "warp_any")) flatten_branches(branch->then, kernel_);
      } else if (blocks_of(stmt).empty()) {
        for (Expr* expr : exprs_of(stmt)) *expr = with_split_operands(*expr);
      }
      emit(std::move(stmt));
    }
  }

  void emit(Stmt stmt) {
    stmt.location = location_;
    for (const Touch& touch : touches_of({stmt}, kernel_, target_)) {
      if (!touch.writes) continue;
      if (touch.is_memory) {
        ++memory_writes_;
      } else {
        ++writes_[touch.cell];
      }
      // An accumulator that lives through the loop stays where it is.
      if (is_mfma(stmt) && writes_[touch.cell] > products_[touch.cell] + 1)
        in_agprs_[touch.cell] = {call_of(stmt).operand(0).operand(0)->integer,
                                 instruction_of(call_of(stmt), target_).c.size(Axis::Register)};
      products_[touch.cell] += static_cast<int>(is_mfma(stmt));
    }
    code_.body.push_back(std::move(stmt));
  }

  /// Arithmetic cannot read an AGPR, and LLVM copies all of an MFMA's result at its first use. An
  /// assignment to itself becomes that copy, once it is renamed.
  void copy_results(const Stmt& user) {
    if (user.as<Evaluate>() != nullptr && call_of(user)->name != "convert_pair") return;
    for (const Touch& touch : touches_of({user}, kernel_, target_)) {
      const auto result = in_agprs_.find(touch.cell);
      if (result == in_agprs_.end()) continue;
      const auto [first, width] = result->second;
      const std::string& buffer = touch.cell.buffer;
      for (int64_t i = first; i < first + width; ++i) {
        if (!touch.reads && i != touch.cell.element) continue;
        if (in_agprs_.erase({buffer, i}) > 0 && touch.reads)
          emit({Store{buffer, {i}, load(buffer, kernel_.buffer(buffer).dtype(), {i})}});
      }
    }
  }

  Expr bound(const Let& let) {
    const bool is_small = size_of(let.value) < kSmallestLet;
    if (!counter_.changes(let.value)) {
      if (is_small) return let.value;
      const auto [known, is_new] = values_.try_emplace(key_of(let.value));
      if (is_new) {
        const Let invariant{kernel_.fresh_name(let.name), let.value};
        code_.invariants.push_back({invariant, location_});
        known->second = invariant.variable();
        counter_.note_invariant(invariant);
      }
      return known->second;
    }
    const bool is_index = is_small && own_effects({let}).reads.empty();
    return is_index && !counter_.is_vector(let.value) ? let.value : named_once(split(let.value));
  }

  /// What `value` becomes as an operand.
  Expr split(const Expr& value) {
    if (value->op <= Op::Load || !counter_.changes(value)) return value;
    Expr rest = with_split_operands(value);
    if (rest->op <= Op::Address) return rest;
    // LLVM would wait for such a load at once, to move it to a scalar register.
    if (counter_.is_read_for_all(rest)) {
      const Expr fetched = named(call("read_for_all", window_for(rest), {}, rest->type));
      Node first = *call("first_lane", {fetched}, {}, rest->type);
      first.facts = rest->facts;
      return named(Expr(std::move(first)));
    }
    const bool waits =
        rest->op == Op::Call && (rest->name.starts_with("read_") || rest->name == "shuffle_xor");
    const bool is_long =
        count_of(counter_.work_of(rest), Instruction::Kind::Vector) > kLongestStatement &&
        rest->type != DType::Bool;
    return waits || is_transcendental(rest) || is_long ? named(rest) : rest;
  }

  /// The base, the size and the offset, in bytes, for a `read_global` of an int32. Where the steps
  /// only move along a row, that row is the window. The hardware then checks the index, and a step
  /// computes nothing else.
  [[nodiscard]] Exprs window_for(const Expr& read) const {
    constexpr int64_t kBytes = 4;
    constexpr int64_t kLongestRow = int64_t{1} << 28;
    const Expr& place = read.operand(0);
    Expr fixed = boolean(true);
    Exprs changing;
    for (const Expr& condition : conjuncts_of(read.operand(1))) {
      if (counter_.changes(condition)) {
        changing.push_back(condition);
      } else {
        fixed = both(fixed, condition);
      }
    }
    if (changing.size() == 1 && changing[0]->op == Op::Less) {
      const Expr& index = changing[0].operand(0);
      const Expr& size = changing[0].operand(1);
      const Expr row = place.operand(0) - cast(index, place.operand(0)->type);
      if (index->facts.min >= 0 && index->facts.max < kLongestRow && size->facts.min >= 0 &&
          !counter_.changes(row) && !counter_.changes(size)) {
        return {address(place->name, row), select(fixed, minimum(size, kLongestRow) * kBytes, 0),
                index * kBytes};
      }
    }
    return {place, kBytes, select(read.operand(1), 0, kBytes)};
  }

  Expr with_split_operands(const Expr& value) {
    if (value->op <= Op::Load || calls(value, "atomic_")) return value;
    const bool chooses = value->op == Op::Select || value->op == Op::And || value->op == Op::Or;
    Exprs operands = value->operands;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (i > 0 && chooses && !is_harmless(operands[i], kernel_)) continue;
      operands[i] = split(operands[i]);
      if (is_transcendental(value) && !counter_.work_of(operands[i]).empty())
        operands[i] = named(operands[i]);
    }
    return with_operands(value, std::move(operands));
  }

  /// Text that is equal only for equal values.
  std::string key_of(const Expr& value) {
    std::string key = cat(value->type, " ", value);
    for (const Touch& touch : touches_of({{Evaluate{value}}}, kernel_, target_))
      key += cat(" ", touch.is_memory ? memory_writes_ : writes_[touch.cell]);
    return key;
  }

  Expr named_once(const Expr& value) {
    return value->op == Op::Load && is_own(value) ? value : named(value);
  }

  [[nodiscard]] bool is_own(const Expr& element) const {
    return std::ranges::any_of(runs_, [&](const auto& run) { return run.second == element->name; });
  }

  /// A register that holds the value.
  Expr named(const Expr& value) {
    const std::string key = key_of(value);
    if (const auto known = values_.find(key); known != values_.end()) return known->second;
    const Cell cell = cell_for(value);
    emit({Store{cell.buffer, {cell.element}, value}});
    Node held = *load(cell.buffer, value->type, {cell.element});
    held.facts = value->facts;
    return values_[key] = Expr(std::move(held));
  }

  /// Neighbours in shared memory get neighbouring registers, for `join_reads`.
  Cell cell_for(const Expr& value) {
    const bool is_vector = counter_.is_vector(value);
    const int64_t width = kWidestRead / size_in_bytes(value->type);
    if (value->op == Op::Call && value->name == "read_shared") {
      const Expr& place = value.operand(0);
      if (const auto part = (place.operand(0) % width).constant()) {
        const Expr first = address(place->name, place.operand(0) - *part);
        std::string& buffer = runs_[key_of(call("read_shared", {first}, {}, value->type))];
        if (buffer.empty()) {
          buffer = add_local(place->name + "_run", value->type, width, is_vector);
          run_starts_[buffer] = first;
        }
        return {buffer, *part};
      }
    }
    const std::string hint = source_name(value->type) + (is_vector ? "_vectors" : "_scalars");
    std::string& buffer = runs_[hint];
    if (buffer.empty()) return {buffer = add_local(hint, value->type, 1, is_vector), 0};
    Expr& size = kernel_.own_buffer(buffer).sizes[0];
    return {buffer, std::exchange(size, size + 1)->integer};
  }

  std::string add_local(const std::string& hint, DType type, int64_t size, bool is_vector) {
    const std::string& name = kernel_.add_buffer(hint, Space::Local, type, {size}).name;
    counter_.note_local(name, is_vector);
    return name;
  }

  /// Reads that fill a run become one, where the first of them stood.
  void join_reads() {
    for (const auto& [buffer, first] : run_starts_) {
      const auto fills = [&](const Stmt& stmt) {
        return stmt.as<Store>() != nullptr && stmt.as<Store>()->buffer == buffer;
      };
      const int64_t width = kernel_.buffer(buffer).elements();
      if (std::ranges::count_if(code_.body, fills) != width) continue;
      std::ranges::find_if(code_.body, fills)->node =
          evaluate("load_shared", {address(buffer, 0), first}, {width}).node;
      std::erase_if(code_.body, fills);
    }
  }

  /// A branch's first loads can start long before it. Where it is not taken, their offsets lie
  /// beyond the window, so they fetch nothing.
  void lift_loads(If& branch) {
    const Block whole = branch.then;
    while (!branch.then.empty()) {
      Block loads = unrolled({branch.then.front()});
      const auto may_lift = [&](const Stmt& stmt) {
        const Expr load = call_of(stmt);
        if (!load || load->name != "load_buffer") return false;
        const std::string& registers = load.operand(0)->name;
        return count_uses(whole, registers) == count_uses(kernel_.body, registers) &&
               is_harmless(load.operand(1).operand(0), kernel_) &&
               is_harmless(load.operand(3), kernel_);
      };
      if (loads.size() > kMostLifted || !is_harmless(branch.condition, kernel_) ||
          !std::ranges::all_of(loads, may_lift))
        return;
      for (Stmt& stmt : loads) {
        Exprs operands = call_of(stmt)->operands;
        const Expr beyond = select(branch.condition, cast(0, operands[2]->type), operands[2]);
        operands[3] = apply(Op::Or, {operands[3], beyond});
        emit({Evaluate{with_operands(call_of(stmt), std::move(operands))}});
      }
      branch.then.erase(branch.then.begin());
    }
  }

  Kernel& kernel_;
  const Target& target_;
  WorkCounter& counter_;
  bool has_agprs_;
  StraightCode code_;
  Location location_;
  Substitution lets_;
  std::map<std::string, Expr> values_;       ///< By `key_of`.
  std::map<std::string, std::string> runs_;  ///< The buffers that hold them.
  std::map<std::string, Expr> run_starts_;
  std::map<Cell, int> writes_;
  std::map<Cell, int> products_;  ///< The writes of MFMAs alone.
  int memory_writes_ = 0;
  std::map<Cell, std::pair<int64_t, int64_t>> in_agprs_;  ///< With its result's start and size.
};

}  // namespace

StraightCode straighten(const For& loop, Kernel& kernel, const Target& target, WorkCounter& counter,
                        bool has_agprs) {
  return Straightener(kernel, target, counter, has_agprs).run(loop.body);
}

}  // namespace tlt
