#include "backends/hip/order/write_out.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "backends/hip/order/touches.h"

namespace tlt {
namespace {

using Kind = Instruction::Kind;

bool accesses_memory(const Operation& operation) {
  return std::ranges::any_of(operation.work, [](const Instruction& each) {
    return each.kind >= Kind::Load && each.kind <= Kind::Atomic;
  });
}

/// Follows a block's reads from LDS, and has a wait for one of them cover all that are ripe.
class Reads {
 public:
  explicit Reads(int ripe_after) : ripe_after_(ripe_after), issued_before_(ripe_after) {}

  /// What must stand before the next operation.
  Block before(int number, const StepGraph& graph) {
    const Operation& operation = graph.operations[number];
    size_t needed = 0;
    for (const Dependence& edge : operation.before) {
      if (edge.latency > 0 && edge.steps == 0) needed = std::max(needed, places_[edge.other]);
    }
    const size_t ripe = *(issued_before_.end() - ripe_after_);
    Block block;
    if (needed > finished_) {
      finished_ = std::max(needed, ripe);
      if (ripe > needed) block.push_back(evaluate("schedule_use", {registers_[ripe - 1]}));
    }
    if (operation.multiplies()) issued_before_.push_back(registers_.size());
    const Expr call = call_of(operation.body[0]);
    if (call && call->name == "load_shared" && operation.work.back().size == 4) {
      registers_.push_back(call.operand(0));
      places_[number] = registers_.size();
    }
    return block;
  }

 private:
  int ripe_after_;
  Exprs registers_;
  std::map<int, size_t> places_;       ///< Of each operation among those, from 1.
  std::vector<size_t> issued_before_;  ///< At each MFMA.
  size_t finished_ = 0;
};

class Writer {
 public:
  Writer(For loop, const StepGraph& graph, const Placement& placement, const Limits& limits,
         Kernel& kernel)
      : loop_(std::move(loop)),
        graph_(graph),
        placement_(placement),
        limits_(limits),
        kernel_(kernel) {}

  Block write(const Block& invariants) {
    int earliest = 0;
    bool has_late = false;
    bool has_late_access = false;
    for (int i = 0; i < std::ssize(graph_.operations); ++i) {
      earliest = std::min(earliest, placement_.lag_of(i));
      has_late |= placement_.lag_of(i) > 0;
      has_late_access |= placement_.lag_of(i) > 0 && accesses_memory(graph_.operations[i]);
    }
    // The code around the loop counts on barriers that have moved.
    const Block barrier = graph_.barriers.empty() ? Block{} : Block{evaluate("sync_block")};
    Block block = joined({invariants, barrier});
    for (int lag = earliest; lag < 0; ++lag) append(block, step(loop_.start + lag, earliest, lag));
    const bool copies = placement_.needs_copy(graph_);
    append(block, copies ? step(loop_.start, earliest, 0) : idle_inputs());
    // LLVM's waits must hold in the first step too, which has fewer accesses to leave in flight.
    if (has_late_access && limits_.timings.counts_stores)
      block.push_back(evaluate("schedule_memory_wait"));
    For steady = loop_;
    steady.start = loop_.start + static_cast<int>(copies);
    steady.body = step(steady.variable(), earliest, 1, !copies);
    // Older LLVMs would put them in VGPRs where a path passes the loop by, and copy in each step.
    const Block& pins = graph_.accumulators;
    append(block, joined({pins, {{std::move(steady)}}, pins}));
    if (has_late) append(block, with_own_inputs(step(loop_.end, 1, 1), invariants));
    return when(less(loop_.start, loop_.end), joined({block, barrier}));
  }

 private:
  /// LLVM would share the epilogue's addresses with the loop's, and compute them in a new block for
  /// when the loop does not run. All that passes through that block then lives through the loop. So
  /// the epilogue starts from copies of the kernel's arguments and of the lane's number.
  Block with_own_inputs(Block epilogue, const Block& invariants) {
    Names derived = declared_names(joined({kernel_.body, epilogue, invariants}));
    std::string lane;
    for (const Let* let : find_all<Let>(kernel_.body)) {
      if (let->value->name == "lane_index") derived.erase(lane = let->name);
    }
    Block copies;
    Substitution inputs;
    rewrite_exprs(epilogue, [&](const Expr& node) {
      if (node->op != Op::Variable || derived.contains(node->name)) return node;
      if (!inputs.contains(node->name)) {
        const char* wrapper = node->name == lane ? "schedule_vector_copy" : "schedule_scalar_copy";
        const Let copy{kernel_.fresh_name(node->name), call(wrapper, {node}, {}, node->type)};
        copies.push_back({copy});
        inputs[node->name] = variable(copy.name, node->type, node->facts);
      }
      return inputs[node->name];
    });
    return joined({copies, epilogue});
  }

  /// What the late operations read in the first step must have some value.
  [[nodiscard]] Block idle_inputs() const {
    std::set<Cell> cells;
    for (int i = 0; i < std::ssize(graph_.operations); ++i) {
      const std::vector<Cell>& inputs = graph_.operations[i].inputs;
      if (placement_.lag_of(i) > 0) cells.insert(inputs.begin(), inputs.end());
    }
    Block block;
    for (const auto& [buffer, element] : cells)
      block.push_back({Store{buffer, {element}, cast(0, kernel_.buffer(buffer).dtype())}});
    return block;
  }

  /// A late store's window is empty in the first step.
  [[nodiscard]] Block idling(Block body, const Expr& index) const {
    const Expr call = call_of(body[0]);
    if (!call || !call->name.ends_with("_buffer")) return body;
    Exprs operands = call->operands;
    // Its size is the sign bit. Older LLVMs would compute a select in vector registers.
    operands[2] = apply(Op::And, {cast(loop_.start - index, DType::UInt32), operands[2]});
    body[0].node = Evaluate{with_operands(call, std::move(operands))};
    return body;
  }

  /// The operations with a lag from `least` to `most`, as they run in step `index`. If that may be
  /// the first, the late ones `idle` in it.
  Block step(const Expr& index, int least, int most, bool idle = false) {
    Block block;
    Block pins;
    std::map<int, Expr> indices;
    Reads reads(limits_.ripe_after);
    const auto end_gap = [&] {
      append(block, std::exchange(pins, {}));
      if (!block.empty() && call_of(block.back()) != kFence) block.push_back({Evaluate{kFence}});
    };
    const auto set_priority = [&](int number) {
      const auto level = placement_.priority_after(number);
      if (level && least <= 0 && most > 0)
        block.push_back(evaluate("schedule_priority", {}, {*level}));
    };
    for (const int number : placement_.order()) {
      if (number == Placement::kBarrier) {
        end_gap();
        block.push_back(evaluate("sync_block"));
        set_priority(number);
        end_gap();
        continue;
      }
      const Operation& operation = graph_.operations[number];
      const int lag = placement_.lag_of(number);
      if (lag < least || lag > most) continue;
      const bool stands_alone = operation.multiplies() || !blocks_of(operation.body[0]).empty();
      if (limits_.joins_waits()) append(pins, reads.before(number, graph_));
      if (stands_alone) end_gap();
      if (!indices.contains(lag)) indices[lag] = index_for(index, lag, block);
      Block body = substitute(operation.body, {{loop_.name, indices[lag]}});
      append(block, idle && lag > 0 ? idling(std::move(body), index) : body);
      append(pins, operation.pins);
      set_priority(number);
      if (stands_alone) end_gap();
    }
    end_gap();
    return block;
  }

  /// An early operation repeats the last step, where it would pass it.
  Expr index_for(const Expr& index, int lag, Block& block) {
    const Expr value = lag < 0 ? minimum(index - lag, loop_.end - 1) : index - lag;
    if (value->op == Op::Variable && lag == 0 && value->name == loop_.name) return value;
    const Expr own = loop_.variable();
    const Let let{kernel_.fresh_name(loop_.name + (lag < 0 ? "_next" : "_before")),
                  cast(value, own->type)};
    block.push_back({let});
    return variable(let.name, own->type, own->facts);
  }

  const Expr kFence = call("schedule_barrier", {});
  For loop_;
  const StepGraph& graph_;
  const Placement& placement_;
  const Limits& limits_;
  Kernel& kernel_;
};

}  // namespace

Block write_out(const For& loop, const Block& invariants, const StepGraph& graph,
                const Placement& placement, const Limits& limits, Kernel& kernel) {
  return Writer(loop, graph, placement, limits, kernel).write(invariants);
}

}  // namespace tlt
