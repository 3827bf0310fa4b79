#include "backends/hip/order/step_graph.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "backends/hip/order/touches.h"
#include "backends/hip/passes.h"

namespace tlt {
namespace {

using Kind = Instruction::Kind;

constexpr size_t kFurthestJoin = 24;  // In statements.

/// A statement, or those that become one instruction together.
struct Piece {
  Block body;
  std::vector<Touch> touches;
  int barriers = 0;  ///< That come before it.
  int saved = 0;     ///< The instructions that joining saves.
};

bool is_extreme(const Store& store) {
  return (store.value->op == Op::Max || store.value->op == Op::Min) && is_float(store.value->type);
}

/// The halves of a register, two maxima that become one of three values, two constants, or
/// neighbours that leave the AGPRs.
bool belong_together(const Piece& earlier, const Store& second, bool has_agprs) {
  const auto* first = earlier.body.back().as<Store>();
  if (first == nullptr || !first->indices[0].constant() || !second.indices[0].constant())
    return false;
  const Expr result = load(first->buffer, first->value->type, first->indices);
  if (is_extreme(second) && first->value->op == second.value->op)
    return earlier.body.size() == 1 && std::ranges::count(second.value->operands, result) > 0;
  if (first->buffer != second.buffer) return false;
  if (first->value->op == Op::Load && second.value->op == Op::Load &&
      second.value->type == DType::Float32) {
    const int64_t element = second.indices[0]->integer;
    return has_agprs && first->value->name == second.value->name && element % kLargeResult != 0 &&
           first->indices[0].is(element - 1);
  }
  if (first->value->op <= Op::Real) return first->value == second.value;
  const int bytes = size_in_bytes(second.value->type);
  return is_narrow_float(second.value->type) &&
         first->indices[0]->integer * bytes / 4 == second.indices[0]->integer * bytes / 4;
}

class GraphBuilder {
 public:
  GraphBuilder(const Surroundings& around, const Kernel& kernel, const Target& target,
               WorkCounter& counter)
      : around_(around),
        kernel_(kernel),
        target_(target),
        counter_(counter),
        timings_(unit_timings(target)) {}

  StepGraph build(const Block& body, bool has_agprs) {
    for (const Stmt& stmt : body) add_piece(stmt, has_agprs);
    for (int number = 0; number < std::ssize(pieces_); ++number) {
      for (const Touch& touch : pieces_[number].touches)
        uses_[touch.cell].push_back({number, touch});
    }
    for (const Piece& piece : pieces_) add_operation(piece, has_agprs);
    for (const auto& [cell, uses] : uses_) order(uses);

    for (const auto& [ends, edge] : edges_) {
      const auto [from, to, steps] = ends;
      operation(from).after.push_back({to, steps, edge.is_fenced, edge.latency});
      operation(to).before.push_back({from, steps, edge.is_fenced, edge.latency});
    }
    for (const auto& [users, registers] : values_) {
      Value& value = graph_.values.emplace_back(Value{users.first, registers});
      value.is_accumulator = operation(value.source).multiplies();
      for (const auto& [user, steps] : users.second) {
        value.users.push_back({user, steps});
        value.is_accumulator |= operation(user).multiplies() && registers >= kLargeResult &&
                                !blocks_of(operation(value.source).body[0]).empty();
      }
    }
    graph_.constant_registers = static_cast<int>(constants_) + counter_.invariant_registers();
    return std::move(graph_);
  }

 private:
  struct Use {
    int user;
    Touch touch;
  };
  using Users = std::vector<std::pair<int, int>>;

  Operation& operation(int number) { return graph_.operations[number]; }

  void add_piece(const Stmt& stmt, bool has_agprs) {
    if (is_barrier(stmt)) return graph_.barriers.push_back(products_);
    products_ += static_cast<int>(is_mfma(stmt));
    Piece piece{
        {stmt}, touches_of({stmt}, kernel_, target_), static_cast<int>(graph_.barriers.size())};
    const auto* store = stmt.as<Store>();
    for (size_t back = 1; store != nullptr && back <= std::min(pieces_.size(), kFurthestJoin);
         ++back) {
      const auto earlier = pieces_.end() - static_cast<ptrdiff_t>(back);
      const auto is_passed = [&](const Piece& other) {
        return !conflict(earlier->touches, other.touches);
      };
      if (earlier->barriers != piece.barriers || !belong_together(*earlier, *store, has_agprs) ||
          !std::all_of(earlier + 1, pieces_.end(), is_passed))
        continue;
      piece.body = joined({earlier->body, piece.body});
      piece.touches = touches_of(piece.body, kernel_, target_);
      piece.saved = static_cast<int>(is_extreme(*store));
      pieces_.erase(earlier);
      break;
    }
    pieces_.push_back(std::move(piece));
  }

  void add_operation(const Piece& piece, bool has_agprs) {
    const int number = static_cast<int>(graph_.operations.size());
    Operation added{piece.body, counter_.work_of(piece.body)};
    if (piece.saved > 0 && !added.work.empty()) added.work.pop_back();
    const auto* store = piece.body.back().as<Store>();
    if (store != nullptr && store->value->op == Op::Load && has_agprs && added.work.empty() &&
        comes_from_mfma({store->value->name, store->value.operand(0)->integer}, number))
      added.work.assign(piece.body.size(), {Kind::Vector});
    if (auto* branch = added.body[0].as<If>();
        branch != nullptr && added.work.back().kind == Kind::Scalar &&
        std::ranges::none_of(piece.touches,
                             [](const Touch& touch) { return touch.is_memory && touch.writes; }) &&
        branch->otherwise.empty())
      branch->condition = call("schedule_rarely", {branch->condition}, {}, DType::Bool);
    if (count_of(added.work, Kind::Vector) + count_of(added.work, Kind::Transcendental) > 0)
      added.pins = pins_of(piece);
    if (piece.body[0].as<If>() != nullptr) added.pins = whole_results(piece);
    added.is_speculative = !added.multiplies() && is_speculative(piece);
    added.can_idle = !added.multiplies() && can_idle(piece);
    for (const Touch& touch : piece.touches) {
      if (touch.reads && is_fresh(touch)) added.inputs.push_back(touch.cell);
    }
    if (added.multiplies()) {
      note_constant_operands(piece);
      if (has_agprs) note_accumulator(number);
      const auto result = [](const Operation& mfma) {
        return call_of(mfma.body[0]).operand(0)->name;
      };
      if (graph_.gemms.empty() || result(operation(graph_.gemms.back().back())) != result(added))
        graph_.gemms.emplace_back();
      graph_.gemms.back().push_back(number);
    }
    graph_.operations.push_back(std::move(added));
  }

  [[nodiscard]] bool comes_from_mfma(const Cell& cell, int user) const {
    bool found = false;
    for (const auto& [other, touch] : uses_.at(cell)) {
      if (other < user && touch.writes) found = is_mfma(pieces_[other].body[0]);
    }
    return found;
  }

  /// Pins the results of large MFMAs that a piece changes or copies.
  [[nodiscard]] Block whole_results(const Piece& changer) const {
    int64_t width = 0;
    for (const Piece& piece : pieces_) {
      if (!is_mfma(piece.body[0])) continue;
      width =
          std::max(width, instruction_of(call_of(piece.body[0]), target_).c.size(Axis::Register));
    }
    if (width < kLargeResult) return {};
    std::map<Cell, int> runs;
    for (const auto& [cell, reads, writes, is_memory] : changer.touches) {
      if (writes && !is_memory && kernel_.buffer(cell.buffer).dtype() == DType::Float32)
        ++runs[{cell.buffer, cell.element / width * width}];
    }
    Block pins;
    for (const auto& [first, count] : runs) {
      if (count != width) continue;
      pins.push_back(
          evaluate("schedule_whole_result", {address(first.buffer, first.element)}, {width}));
    }
    return pins;
  }

  /// Only whole registers can be pinned.
  [[nodiscard]] Block pins_of(const Piece& piece) const {
    const Stmt& last = piece.body.back();
    if (call_of(last) && call_of(last)->name == "convert_pair")
      return {evaluate("schedule_result", {call_of(last).operand(0)})};
    const auto* store = last.as<Store>();
    if (std::ssize(piece.body) == kLargeResult && store->value->op == Op::Load)
      return whole_results(piece);
    if (store == nullptr || store->value->type == DType::Bool || !store->indices[0].constant())
      return {};
    const int64_t parts = std::max(4 / size_in_bytes(store->value->type), 1);
    if (parts > 1 && std::ssize(piece.body) != parts) return {};
    const int64_t first = store->indices[0]->integer / parts * parts;
    return {evaluate("schedule_result", {address(store->buffer, first)})};
  }

  /// The extra step repeats the last one's index, and it sees what the last one has left. That may
  /// be a prefetched tile, but no value that the steps compute from one another.
  [[nodiscard]] bool is_speculative(const Piece& piece) const {
    return std::ranges::all_of(piece.touches, [&](const Touch& touch) {
      const std::string& name = touch.cell.buffer;
      const std::vector<Use>& uses = uses_.at(touch.cell);
      const auto writes = [](const Use& use) { return use.touch.writes; };
      if (std::ranges::none_of(uses, writes)) return true;
      if (name == kOutput) return !touch.writes;
      const bool is_carried = !touch.is_memory && uses.front().touch.reads && uses.size() > 1;
      const auto computes = [&](const Use& use) {
        const Expr call = call_of(pieces_[use.user].body[0]);
        return writes(use) && !(call && call->name.starts_with("load_"));
      };
      if (is_carried && std::ranges::any_of(uses, computes)) return false;
      if (!touch.writes) return true;
      if (touch.is_memory && !is_in(piece, name))
        return kernel_.buffer(name).space == Space::Shared;
      return !around_.read.contains(name) && (is_fresh(touch) || around_.reset.contains(name));
    });
  }

  /// Whether each step sets a register before it reads it.
  [[nodiscard]] bool is_fresh(const Touch& touch) const {
    return !touch.is_memory && !uses_.at(touch.cell).front().touch.reads;
  }

  [[nodiscard]] bool can_idle(const Piece& piece) const {
    const Expr call = call_of(piece.body[0]);
    if (call && (call->name == "atomic_add_buffer" || call->name == "store_buffer")) return true;
    bool divides = false;
    for (const Stmt& stmt : piece.body) {
      walk_exprs(stmt, [&](const Expr& node) {
        divides |= !is_harmless(node, kernel_) && node->op != Op::Address;
      });
    }
    return !divides && blocks_of(piece.body[0]).empty() &&
           std::ranges::all_of(piece.touches, [&](const Touch& touch) {
             return !touch.is_memory && (!touch.writes || is_fresh(touch));
           });
  }

  void note_accumulator(int mfma) {
    const Expr product = call_of(pieces_[mfma].body[0]);
    const Expr& result = product.operand(0);
    const std::vector<Use>& uses = uses_.at({result->name, result.operand(0)->integer});
    const auto multiplies = [&](const Use& use) { return is_mfma(pieces_[use.user].body[0]); };
    if (uses.front().user == mfma && std::ranges::all_of(uses, multiplies) &&
        instruction_of(product, target_).c.size(Axis::Register) == kLargeResult)
      graph_.accumulators.push_back(evaluate("schedule_agpr_result", {result}));
  }

  void note_constant_operands(const Piece& mfma) {
    const Expr product = call_of(mfma.body[0]);
    const int64_t elements = instruction_of(product, target_).a.size(Axis::Register);
    for (const Expr& operand : {product.operand(1), product.operand(2)}) {
      const auto writes = [](const Use& use) { return use.touch.writes; };
      const Expr pin = call("schedule_agpr_operand", {operand}, {elements});
      const bool is_constant = std::ranges::none_of(mfma.touches, [&](const Touch& touch) {
        return touch.cell.buffer == operand->name &&
               std::ranges::any_of(uses_.at(touch.cell), writes);
      });
      if (is_constant && std::ranges::count(graph_.constant_operands, pin) == 0)
        graph_.constant_operands.push_back(pin);
    }
  }

  static bool is_in(const Piece& piece, const std::string& buffer) {
    return names_in(piece.body).contains(buffer);
  }

  /// Links each use of a cell to the nearest write before it, and each read to the next write.
  void order(const std::vector<Use>& uses) {
    const Touch& any = uses[0].touch;
    const double registers = any.is_memory || kernel_.buffer(any.cell.buffer).dtype() == DType::Bool
                                 ? 0
                                 : size_in_bytes(kernel_.buffer(any.cell.buffer).dtype()) / 4.0;
    if (std::ranges::none_of(uses, [](const Use& use) { return use.touch.writes; })) {
      constants_ += registers;
      return;
    }
    // Sums may arrive in any order.
    if (any.is_memory && std::ranges::all_of(uses, [&](const Use& use) {
          const Expr call = call_of(pieces_[use.user].body[0]);
          return call && call->name == "atomic_add_buffer";
        }))
      return;

    const int count = static_cast<int>(uses.size());
    for (int writer = 0; writer < count; ++writer) {
      if (!uses[writer].touch.writes) continue;
      int next = writer + 1;
      while (!uses[next % count].touch.writes) ++next;
      Users users;
      for (int i = writer + 1; i <= next; ++i) {
        const Use& use = uses[i % count];
        link(uses[writer], use, i / count);
        if (i < next) link(use, uses[next % count], next / count - i / count);
        if (use.touch.reads) users.emplace_back(use.user, i / count);
      }
      const bool is_private = count == 1 && !around_.read.contains(any.cell.buffer);
      if (registers > 0 && !is_private && !operation(uses[writer].user).work.empty())
        values_[{uses[writer].user, users}] += registers;
    }
  }

  void link(const Use& from, const Use& to, int steps) {
    const int barriers = pieces_[to.user].barriers - pieces_[from.user].barriers +
                         steps * static_cast<int>(graph_.barriers.size());
    Dependence& edge = edges_[{from.user, to.user, steps}];
    edge.is_fenced |= from.touch.is_memory && from.touch.cell.buffer != kOutput && barriers > 0;
    if (from.touch.writes && to.touch.reads && !from.touch.is_memory)
      edge.latency = latency(operation(from.user), operation(to.user));
  }

  /// Memory's are doubled, since its figures are guesses and hold only at rest.
  [[nodiscard]] int latency(const Operation& from, const Operation& to) const {
    constexpr int kHazard = 8;  // After arithmetic whose result an MFMA takes, or a transcendental.
    int cycles = to.multiplies() && !from.multiplies() && !from.work.empty() ? kHazard : 0;
    for (const Instruction& each : from.work) {
      if (each.kind == Kind::Matrix && !to.multiplies()) cycles = each.size + 2 * kHazard;
      if (each.kind == Kind::Transcendental) cycles = std::max(cycles, kHazard);
      if (each.kind == Kind::SharedRead || each.kind == Kind::Permute)
        cycles =
            2 * timings_.shared_latency + static_cast<int>(8 * timings_.bank_cycles * each.size);
      if (each.kind == Kind::Load) cycles = 2 * timings_.load_latency + timings_.address_backlog;
    }
    return cycles;
  }

  const Surroundings& around_;
  const Kernel& kernel_;
  const Target& target_;
  WorkCounter& counter_;
  UnitTimings timings_;
  StepGraph graph_;
  int products_ = 0;
  std::vector<Piece> pieces_;
  std::map<Cell, std::vector<Use>> uses_;
  std::map<std::tuple<int, int, int>, Dependence> edges_;  ///< By its two ends and its steps.
  std::map<std::pair<int, Users>, double> values_;
  double constants_ = 0;
};

}  // namespace

StepGraph step_graph(const Block& body, const Surroundings& around, const Kernel& kernel,
                     const Target& target, WorkCounter& counter, bool has_agprs) {
  return GraphBuilder(around, kernel, target, counter).build(body, has_agprs);
}

}  // namespace tlt
