#include "analysis/costs.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "analysis/unpacking.h"
#include "ir/visit.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr double kRare = 1.0 / 16;  // How often a guarded statement runs.
constexpr double kUnknownTrips = 4;

/// The instructions of one operator, on the vector and on the special unit.
std::pair<double, double> instructions_of(const Node& node, const Target& target) {
  switch (node.op) {
    case Op::Negate:
    case Op::Abs:
    case Op::Reinterpret:
      return {0, 0};
    case Op::Cast:  // Narrow floats are made in pairs.
      if (node.type == DType::BFloat16 && !target.rounds_bfloat16) return {2.5, 0};
      return {is_narrow_float(node.type) ? 0.5 : 1, 0};
    case Op::Exp2:
    case Op::Log2:
    case Op::Rsqrt:
      return {1, 1};
    case Op::Exp:
    case Op::Log:
    case Op::Sqrt:
    case Op::Divide:
      return {2, 1};
    case Op::Tanh:
    case Op::Sigmoid:
    case Op::Erf:
    case Op::Sin:
    case Op::Cos:
    case Op::Pow:
      return {6, 2};
    default:
      return {1, 0};
  }
}

class Counter {
 public:
  Counter(const Kernel& kernel, const Target& target)
      : kernel_(kernel), target_(target), rates_(target.rates), threads_(kernel.thread_count()) {}

  Cost of(const Stmt& stmt) {
    return std::visit([&](const auto& node) { return of(node); }, stmt.node);
  }

 private:
  Cost of(const Block& block) {
    Cost total;
    for (const Stmt& stmt : block) total.add(of(stmt));
    return total;
  }

  Cost of(const Let& let) {
    Cost cost;
    varies_[let.name] = count(let.value, cost);
    return cost;
  }

  Cost of(const Store& store) {
    Cost cost;
    count(store.value, cost);
    access(store.buffer, store.indices, cost);
    return cost;
  }

  Cost of(const If& branch) {
    Cost cost;
    const bool is_select = count(branch.condition, cost) != 0;
    if (!is_select) cost.stall += rates_.branch;
    const Cost then = of(branch.then);
    const bool is_rare = !is_select && then.cycles[kMatrix] == 0;
    cost.add(then, is_rare ? kRare : 1);
    cost.add(of(branch.otherwise), is_rare || is_select ? 1 : 0);
    return cost;
  }

  Cost of(const For& loop) {
    const auto trips = (loop.end - loop.start).constant();
    Cost cost;
    cost.add(of(loop.body), trips ? static_cast<double>(*trips) : kUnknownTrips);
    return cost;
  }

  Cost of(const Parallel& loop) {
    held_.clear();
    for (const Index& index : loop.indices) {
      varies_[index.name] = 1U << held_.size();
      held_.push_back(along(Axis::Register, *loop.layout, static_cast<int>(held_.size())));
    }
    Cost cost = unpacked_value(loop, kernel_, target_) ? of_unpacking(loop) : of(loop.body);
    cost.stall += rates_.chain;
    return cost;
  }

  /// A pair takes a shift, a mask, an offset and a scale, and a word that is read holds four pairs.
  [[nodiscard]] Cost of_unpacking(const Parallel& loop) const {
    const double pairs = static_cast<double>(loop.layout->size(Axis::Register)) / 2;
    Cost cost{.stall = rates_.shared_latency};
    issue(4.5 * pairs, cost);
    cost.cycles[kShared] += pairs / 4 * threads_ / target_.lanes;
    return cost;
  }

  Cost of(const Reduce& reduce) {
    const Layout& layout = *kernel_.buffer(reduce.source.buffer).layout;
    const auto elements = static_cast<double>(layout.size(Axis::Register));
    const double results = elements / along(Axis::Register, layout, reduce.dimension);
    Cost cost{.stall = rates_.chain};
    const bool in_threes = target_.integer_max3 && kernel_.dtype(reduce.source) == DType::Int32;
    if (reduce.scope != Reduce::Scope::Across) issue(in_threes ? elements / 2 : elements, cost);
    if (reduce.scope == Reduce::Scope::Within) return cost;
    const double shuffles = std::log2(along(Axis::Lane, layout, reduce.dimension));
    issue(2 * results * shuffles, cost);
    cost.stall += shuffles * rates_.shared_latency;
    if (!reduce.scratch.empty()) cost.stall += rates_.handoff + 2 * rates_.shared_latency;
    return cost;
  }

  Cost of(const Gemm& gemm) {
    const DType type = kernel_.dtype(gemm.a);
    const auto bytes = static_cast<double>(size_in_bytes(type));
    const auto products = static_cast<double>(gemm.m() * gemm.n() * gemm.k());
    Cost cost{.latency = rates_.matrix_latency};
    cost.cycles[kMatrix] =
        products / (type == DType::Float32 ? rates_.float32_products : rates_.products * 2 / bytes);
    if (!gemm.plan->asynchronous) return cost;
    // Each instruction multiplies 64 rows, and reads all of its operands again.
    const int64_t of_a = kernel_.space(gemm.a) == Space::Shared ? gemm.plan->warps_n * gemm.m() : 0;
    cost.cycles[kShared] =
        (products / 64 + static_cast<double>(of_a * gemm.k())) * bytes / rates_.shared_bytes;
    return cost;
  }

  Cost of(const Copy& copy) {
    Cost cost;
    auto elements = static_cast<double>(product(copy.source.shape()));
    const double distinct = elements;
    for (const Region* side : {&copy.source, &copy.target}) {
      const Buffer& buffer = kernel_.buffer(side->buffer);
      if (buffer.space != Space::Fragment) continue;
      const auto held = static_cast<double>(buffer.layout->size(Axis::Register));
      elements = held * threads_;  // Replicas each load their own.
      issue(held / 4, cost);
    }
    for (const Region* side : {&copy.source, &copy.target}) {
      const auto bytes = static_cast<double>(size_in_bytes(kernel_.dtype(*side)));
      const Space space = kernel_.space(*side);
      if (space == Space::Global) cost.cycles[kMemory] += distinct * bytes / rates_.cache_bytes;
      if (space == Space::Shared) cost.cycles[kShared] += elements * bytes / rates_.shared_bytes;
      if (space == Space::Global && side == &copy.target && !copy.staging.empty()) {
        cost.cycles[kShared] += 2 * elements * bytes / rates_.shared_bytes;
        cost.stall += 2 * rates_.shared_latency;
      }
    }
    const bool is_load = kernel_.space(copy.source) == Space::Global;
    cost.latency = is_load ? rates_.latency : rates_.shared_latency;
    return cost;
  }

  static Cost of(const auto& /*other*/) { return {}; }

  /// Returns a bit for each index of the parallel loop with which the value varies. A thread
  /// computes it once for each combination of those that it holds.
  unsigned count(const Expr& expr, Cost& cost) {
    if (expr->op == Op::Variable) return varies_[expr->name];
    if (expr->op == Op::Load) return access(expr->name, expr->operands, cost);
    if (const auto known = seen_.find(&*expr); known != seen_.end()) return known->second;
    unsigned indices = 0;
    bool joins = false;
    for (const Expr& operand : expr->operands) {
      indices |= count(operand, cost);
      joins |= operand->op == Op::Multiply && repeats(seen_[&*operand]) == repeats(indices);
    }
    // An addition joins the multiplication before it, and unrolling folds sums of indices.
    const bool adds = expr->op == Op::Add || expr->op == Op::Subtract;
    if (expr->op >= Op::Add && !(adds && (joins || expr->type == DType::Int32))) {
      const auto [plain, special] = instructions_of(*expr, target_);
      issue(plain * repeats(indices), cost);
      cost.cycles[kSpecial] += special * repeats(indices) * threads_ / rates_.exponentials;
    }
    return seen_[&*expr] = indices;
  }

  unsigned access(const std::string& name, const Exprs& position, Cost& cost) {
    unsigned indices = 0;
    for (const Expr& index : position) indices |= count(index, cost);
    const Space space = kernel_.buffer(name).space;
    if (space > Space::Shared) return indices;
    const double accesses = repeats(indices);
    issue(accesses / 2, cost);  // Neighbours mostly go in pairs.
    cost.cycles[space == Space::Shared ? kShared : kMemory] += accesses * threads_ / target_.lanes;
    cost.stall = std::max(cost.stall, space == Space::Shared ? rates_.shared_latency
                                      : indices == 0         ? rates_.chain
                                                             : rates_.latency / 2);
    return indices;
  }

  [[nodiscard]] double repeats(unsigned indices) const {
    double total = 1;
    for (size_t i = 0; i < held_.size(); ++i) total *= (indices >> i & 1) != 0 ? held_[i] : 1;
    return total;
  }

  void issue(double instructions, Cost& cost) const {
    cost.cycles[kVector] += instructions * threads_ / rates_.instructions;
  }

  static double along(Axis axis, const Layout& layout, int dimension) {
    double extent = 1;
    for (const Digit& digit : layout.digits(dimension))
      extent *= digit.axis == axis ? static_cast<double>(digit.extent) : 1;
    return extent;
  }

  const Kernel& kernel_;
  const Target& target_;
  const Rates& rates_;
  double threads_;
  std::vector<double> held_;  ///< The values of each index that one thread runs.
  std::map<std::string, unsigned> varies_;
  std::map<const Node*, unsigned> seen_;
};

}  // namespace

void Cost::add(const Cost& other, double times) {
  for (size_t unit = 0; unit < cycles.size(); ++unit) cycles[unit] += other.cycles[unit] * times;
  stall += (other.stall + other.latency) * times;
}

Cost cost_of(const Stmt& stmt, const Kernel& kernel, const Target& target) {
  return Counter(kernel, target).of(stmt);
}

}  // namespace tlt
