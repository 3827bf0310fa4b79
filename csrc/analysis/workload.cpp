#include "analysis/workload.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "ir/simplify.h"
#include "ir/visit.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// An integer, unless it depends on data or on a thread.
struct Value {
  std::optional<int64_t> number;
  unsigned grid_indices = 0;  ///< A bit for each one that it depends on.
};

std::optional<int64_t> fold(Op op, int64_t a, int64_t b) {
  if (op == Op::Cast) return a;
  if (b == 0 && (op == Op::FloorDivide || op == Op::CeilDivide || op == Op::Modulo)) return 0;
  return op == Op::CeilDivide ? ceil_div(a, b) : fold_integers(op, a, b);
}

class Tracker {
 public:
  Tracker(const Kernel& kernel, const std::map<std::string, int64_t>& values)
      : kernel_(kernel), given_(values) {}

  [[nodiscard]] bool is_wanted() const {
    return !kernel_.condition || number(kernel_.condition) != 0;
  }

  Workload follow(bool last_block) {
    for (size_t i = 0; i < kernel_.grid.size(); ++i) {
      counts_.grid.at(i) = number(kernel_.grid[i].extent);
      values_[kernel_.grid[i].name] = {last_block && i == 0 ? counts_.grid[0] - 1 : 0, 1U << i};
    }
    count(kernel_.body, counts_.once, 1);
    add_up_buffers();
    return counts_;
  }

 private:
  /// The first and the last of a step's operations that touch a buffer.
  struct Use {
    int first = -1;
    int last = -1;
    bool outside_loop = false;
    bool loaded = false;
  };

  [[nodiscard]] Value value_of(const Expr& expr) const {
    if (expr->op == Op::Integer || expr->op == Op::TypeName) return {expr->integer};
    if (expr->op == Op::Variable) {
      if (const auto own = values_.find(expr->name); own != values_.end()) return own->second;
      const auto given = given_.find(expr->name);
      return {given == given_.end() ? 0 : given->second};
    }
    if (expr->op < Op::Add) return {};
    const Value a = value_of(expr.operand(0));
    if (expr->op == Op::Select)
      return a.number ? value_of(expr.operand(*a.number != 0 ? 1 : 2)) : Value{};
    const Value b = expr->operands.size() > 1 ? value_of(expr.operand(1)) : Value{0};
    return {a.number && b.number ? fold(expr->op, *a.number, *b.number) : std::nullopt,
            a.grid_indices | b.grid_indices};
  }

  [[nodiscard]] int64_t number(const Expr& expr) const { return value_of(expr).number.value_or(0); }

  [[nodiscard]] double bytes_of(const Buffer& buffer, double elements) const {
    return elements * size_in_bytes(static_cast<DType>(number(buffer.element)));
  }

  [[nodiscard]] std::vector<double> shape_of(const Region& region) const {
    std::vector<double> shape;
    for (const Range& range : region.ranges) {
      if (range.extent) shape.push_back(static_cast<double>(number(range.extent)));
    }
    return shape;
  }

  [[nodiscard]] double elements_of(const Region& region) const {
    double elements = 1;
    for (const double extent : shape_of(region)) elements *= extent;
    return elements;
  }

  Use& touch(const std::string& buffer) {
    Use& use = uses_[buffer];
    use.outside_loop |= !in_loop_;
    if (in_loop_ && use.first < 0) use.first = position_;
    if (in_loop_) use.last = position_;
    return use;
  }

  /// `times` is how many elements the enclosing parallel loop has.
  void count(const Block& block, Work& work, double times) {
    for (const Stmt& stmt : block) {
      position_ += static_cast<int>(times == 1);
      for (const Region* region : regions_of(stmt)) touch(region->buffer);
      std::visit([&](const auto& node) { count(node, work, times); }, stmt.node);
    }
  }

  void count(const Let& let, Work& /*work*/, double /*times*/) {
    values_[let.name] = value_of(let.value);
  }

  /// A condition on data guards the rare case, such as a mask at the edge.
  void count(const If& branch, Work& work, double times) {
    count(number(branch.condition) != 0 ? branch.then : branch.otherwise, work, times);
  }

  void count(const For& loop, Work& work, double times) {
    values_[loop.name] = value_of(loop.start);
    if (loop.kind != For::Kind::Pipelined) return count(loop.body, work, times);
    counts_.most_steps = std::max(0.0, static_cast<double>(number(loop.end) - number(loop.start)));
    in_loop_ = true;
    count(loop.body, counts_.step, times);
    in_loop_ = false;
  }

  void count(const Parallel& loop, Work& work, double times) {
    for (const Index& index : loop.indices) {
      values_[index.name] = {};
      times *= static_cast<double>(number(index.extent));
    }
    count(loop.body, work, times);
  }

  void count(const Store& store, Work& work, double times) {
    touch(store.buffer);
    count_operations(store.value, work, times);
  }

  void count_operations(const Expr& expr, Work& work, double times) {
    if (expr->op == Op::Load) touch(expr->name);
    if (expr->op < Op::Add) return;
    // A multiplication joins the addition that follows it.
    if (expr->op != Op::Multiply && expr->op != Op::Select)
      (expr->op == Op::Exp2 || expr->op == Op::Exp ? work.exponentials : work.operations) += times;
    for (const Expr& operand : expr->operands) count_operations(operand, work, times);
  }

  void count(const Copy& copy, Work& work, double /*times*/) {
    const Buffer& source = kernel_.buffer(copy.source.buffer);
    const Buffer& target = kernel_.buffer(copy.target.buffer);
    const double elements = elements_of(copy.target);
    if (target.space == Space::Global) work.stored_bytes += bytes_of(target, elements);
    if (target.space == Space::Global && copy.atomic)
      work.added_bytes += bytes_of(target, elements);
    if (source.space == Space::Fragment) work.operations += elements / 2;
    if (source.space == Space::Fragment && target.space == Space::Fragment)
      work.conversions += elements;
    if (source.space != Space::Global) return;
    touch(target.name).loaded = true;
    work.loaded_bytes += bytes_of(source, elements);
    unsigned grid_indices = 0;
    for (const Range& range : copy.source.ranges)
      grid_indices |= value_of(range.start).grid_indices;
    for (size_t i = 0; i < work.common_bytes.size(); ++i) {
      if ((grid_indices >> i & 1) == 0) work.common_bytes.at(i) += bytes_of(source, elements);
    }
  }

  void count(const Gemm& gemm, Work& work, double /*times*/) {
    const std::vector<double> result = shape_of(gemm.c);
    const Use& a = uses_[gemm.a.buffer];
    work.products.push_back({result.at(0), result.at(1), shape_of(gemm.a).at(gemm.k_of_a()),
                             kernel_.space(gemm.a) == Space::Fragment, a.loaded && a.outside_loop});
  }

  void count(const Reduce& reduce, Work& work, double /*times*/) {
    work.operations += elements_of(reduce.source);
    work.reduces = true;
  }

  void count(const auto& /*other*/, Work& /*work*/, double /*times*/) {}

  void add_up_buffers() {
    std::vector<double> live(position_ + 1);  // After each operation.
    for (const auto& [name, use] : uses_) {
      const Buffer& buffer = kernel_.buffer(name);
      const double bytes = bytes_of(buffer, elements_of(buffer.whole()));
      if (buffer.space == Space::Global) counts_.tensor_bytes += bytes;
      if (use.first < 0) continue;
      if (buffer.space == Space::Shared) {
        (!use.loaded        ? counts_.exchanged_bytes
         : use.outside_loop ? counts_.resident_bytes
                            : counts_.streamed_bytes) += bytes;
      } else if (buffer.space == Space::Fragment && use.outside_loop) {
        counts_.carried_bytes += bytes;
      } else if (buffer.space == Space::Fragment) {
        for (int position = use.first; position < use.last; ++position) live[position] += bytes;
      }
    }
    counts_.passing_bytes = std::ranges::max(live);
  }

  const Kernel& kernel_;
  const std::map<std::string, int64_t>& given_;
  std::unordered_map<std::string, Value> values_;
  std::map<std::string, Use> uses_;
  int position_ = 0;
  bool in_loop_ = false;
  Workload counts_;
};

}  // namespace

Workload measure_workload(const Program& program, const std::map<std::string, int64_t>& values) {
  Workload workload;
  int other_kernels = 0;
  double other_bytes = 0;
  for (const Kernel& kernel : program.kernels) {
    Tracker tracker(kernel, values);
    if (!tracker.is_wanted()) continue;
    const Workload first = tracker.follow(false);
    if (first.step.products.empty() || !workload.step.products.empty()) {
      ++other_kernels;
      other_bytes += first.tensor_bytes;
      continue;
    }
    const double last_steps = Tracker(kernel, values).follow(true).most_steps;
    workload = first;
    workload.mean_steps = (first.most_steps + last_steps) / 2;
    workload.most_steps = std::max(first.most_steps, last_steps);
  }
  workload.other_kernels = other_kernels;
  workload.other_tensor_bytes = other_bytes;
  return workload;
}

}  // namespace tlt
