#include <algorithm>
#include <utility>

#include "analysis/dataflow.h"
#include "backends/hip/order/describe.h"
#include "backends/hip/order/frames.h"
#include "backends/hip/order/rename.h"
#include "backends/hip/order/straighten.h"
#include "backends/hip/order/touches.h"
#include "backends/hip/order/write_out.h"
#include "backends/hip/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

// Registers for what lives inside an operation, a rare branch or the code around the loop. A wave
// that has its SIMD to itself can put some of that in AGPRs.
constexpr int kSpareAlone = 20;
constexpr int kSpareInCompany = 40;
constexpr int kFrugalSpare = 28;
constexpr int kSpareAgprs = 16;
constexpr int kRipeCycles = 32;  // Of one wave. With its neighbours', a read from LDS has arrived.
constexpr size_t kMostStatements = 4096;

bool multiplies(const Stmt& stmt) {
  bool found = false;
  walk(stmt, [&](const Stmt& inner) { found |= is_mfma(inner); });
  return found;
}

/// `steps` is the loop's body, unrolled.
std::string objection_to(const For& loop, const Block& steps) {
  if (loop.condition || !own_effects({loop}).reads.empty()) return "its end depends on data";
  if (steps.size() > kMostStatements)
    return cat("it has more than ", kMostStatements, " statements");
  for (const Stmt& stmt : steps) {
    bool is_tied = false;
    for (const Block* inner : blocks_of(stmt))
      walk(*inner, [&](const Stmt& each) { is_tied |= is_mfma(each) || is_barrier(each); });
    if (is_tied) return "a branch or an inner loop holds a gemm or a barrier";
  }
  return "";
}

/// Every buffer that statements outside `loop` mention, but for registers that they only fill.
void add_reads(const Block& block, const Stmt& loop, Names& read) {
  for (const Stmt& stmt : block) {
    if (&stmt == &loop) continue;
    Exprs parts;
    for (const Expr* expr : exprs_of(stmt)) parts.push_back(*expr);
    if (const Expr call = call_of(stmt); call && call->name.starts_with("load_"))
      parts.assign(call->operands.begin() + 1, call->operands.end());
    for (const Expr& part : parts) read.merge(names_in(part));
    for (const Block* inner : blocks_of(stmt)) add_reads(*inner, loop, read);
  }
}

class Interleaver {
 public:
  Interleaver(Kernel& kernel, Context& context) : kernel_(kernel), context_(context) {}

  /// The kernel's body stays whole meanwhile, for the analyses.
  Block rewritten(const Block& block, bool is_nested) {
    Block result;
    for (const Stmt& stmt : block) {
      const auto* loop = stmt.as<For>();
      if (loop != nullptr && loop->kind != For::Kind::Unrolled && multiplies(stmt)) {
        if (std::optional<Block> ordered = order(stmt, result, is_nested)) {
          append(result, std::move(*ordered));
          continue;
        }
      }
      Stmt copy = stmt;
      for (size_t i = 0; i < blocks_of(stmt).size(); ++i)
        *blocks_of(copy)[i] =
            rewritten(*blocks_of(stmt)[i],
                      is_nested || (loop != nullptr && !(loop->end - loop->start).is(1)));
      result.push_back(std::move(copy));
    }
    return result;
  }

 private:
  [[nodiscard]] Surroundings surroundings(const Stmt& loop, const Block& before) const {
    Surroundings around;
    add_reads(kernel_.body, loop, around.read);
    std::map<std::string, int64_t> set;
    for (const Touch& touch : touches_of(before, kernel_, context_.target))
      set[touch.cell.buffer] += static_cast<int>(touch.writes && !touch.reads && !touch.is_memory);
    for (const Buffer& buffer : kernel_.buffers) {
      if (buffer.space == Space::Shared ? buffer.transient : set[buffer.name] == buffer.elements())
        around.reset.insert(buffer.name);
    }
    return around;
  }

  [[nodiscard]] Limits limits_for(const For& loop) const {
    const int waves =
        std::max<int>({context_.warps(kernel_) / kSimds, context_.options.waves_per_simd, 1});
    const bool overlaps = loop.overlaps_steps();
    const bool is_frugal = context_.options.schedule == Options::kFrugal;
    const Target& target = context_.target;
    const int all = target.registers_for(kSimds * target.lanes, waves);
    const int agprs = all == target.thread_registers ? target.agprs : 0;
    const int spare = (agprs > 0 ? kSpareAlone : kSpareInCompany) +
                      (is_frugal ? kFrugalSpare : context_.options.margin);
    return {.timings = unit_timings(target),
            .waves = waves,
            .registers = all - agprs - spare,
            .agprs = agprs,
            .least_lag = overlaps ? -1 : 0,
            .most_lag = overlaps && target.matrix_overlaps ? 1 : 0,
            .ripe_after =
                static_cast<int>(ceil_div(kRipeCycles, target.matrix_instructions[0].cycles))};
  }

  /// The MFMAs' results live in AGPRs. Constant operands join them there, as far as there is room.
  Block use_agprs(StepGraph& graph, const Limits& limits) const {
    Names results;
    for (const std::vector<int>& gemm : graph.gemms)
      results.insert(call_of(graph.operations[gemm[0]].body[0]).operand(0)->name);
    int64_t room = limits.agprs - kSpareAgprs;
    for (const std::string& name : results) room -= kernel_.buffer(name).elements();
    Block pins{evaluate("schedule_agprs")};
    for (const Expr& pin : graph.constant_operands) {
      const int64_t registers = pin->template_arguments[0] *
                                size_in_bytes(kernel_.buffer(pin.operand(0)->name).dtype()) / 4;
      if ((room -= registers) < 0) break;
      pins.push_back({Evaluate{pin}});
      graph.constant_registers -= static_cast<int>(registers);
    }
    return pins;
  }

  /// Has LLVM finish the operands that no step changes before it starts on the loop's first loads.
  /// Their single elements would otherwise each take a register meanwhile.
  [[nodiscard]] Block pack_operands(const Block& step) const {
    Names held;
    Names written;
    for (const Touch& touch : touches_of(step, kernel_, context_.target)) {
      if (!touch.is_memory) (touch.writes ? written : held).insert(touch.cell.buffer);
    }
    Block pins;
    for (const std::string& name : held) {
      const Buffer& buffer = kernel_.buffer(name);
      if (written.contains(name) || !is_half(buffer.dtype())) continue;
      for (int64_t first = 0; first + 8 <= buffer.elements(); first += 8)
        pins.push_back(evaluate("schedule_whole_result", {address(name, first)}, {4}));
    }
    return joined({pins, {evaluate("schedule_barrier")}});
  }

  std::optional<Block> order(const Stmt& stmt, const Block& before, bool is_nested) {
    const For& loop = *stmt.as<For>();
    const Block steps = unrolled(loop.body);
    if (std::ranges::none_of(steps, is_mfma)) return std::nullopt;
    const auto decline = [&](const auto&... reason) {
      context_.note(stmt.location, "declined to order this loop's instructions: ", reason...);
      return std::nullopt;
    };
    if (const std::string objection = objection_to(loop, steps); !objection.empty())
      return decline(objection);

    const Target& target = context_.target;
    const Limits limits = limits_for(loop);
    const Surroundings around = surroundings(stmt, before);
    WorkCounter counter(loop, kernel_, target);
    StraightCode code = straighten(loop, kernel_, target, counter, limits.agprs > 0);
    rename_registers(code.body, kernel_, target, counter);
    StepGraph graph = step_graph(code.body, around, kernel_, target, counter, limits.agprs > 0);
    if (limits.agprs > 0) append(code.invariants, use_agprs(graph, limits));
    if (target.agprs == 0) code.invariants = joined({pack_operands(code.body), code.invariants});
    if (is_nested) graph.accumulators.clear();  // They would be copied around the outer loop.
    const int wish = context_.options.schedule;
    const bool is_test = wish > Options::kFrugal;
    const std::optional<Placement> placement =
        is_test ? random_placement(graph, limits, wish) : best_placement(graph, limits);
    if (!placement) return decline("no order keeps its barriers");
    if (wish == Options::kFrugal && placement->registers > limits.registers + kFrugalSpare / 2)
      return decline("every order needs too many registers");

    for (const std::string& line : describe(graph, *placement, limits, target))
      context_.note(stmt.location, line);
    return write_out(loop, code.invariants, graph, *placement, limits, kernel_);
  }

  Kernel& kernel_;
  Context& context_;
};

}  // namespace

void interleave(Kernel& kernel, Context& context) {
  if (context.options.schedule == Options::kAsWritten) return;
  kernel.body = Interleaver(kernel, context).rewritten(kernel.body, false);
}

}  // namespace tlt
