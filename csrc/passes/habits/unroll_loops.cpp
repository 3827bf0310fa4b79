#include <algorithm>
#include <utility>

#include "ir/visit.h"
#include "passes/habits/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr int64_t kMostInstances = 512;  ///< Of statements, in one thread.
constexpr int64_t kLoadWeight = 4;       ///< Of an element, which waits in a register.
constexpr int64_t kMostWrittenOut = 8;   ///< Steps.

/// Zero unless the loop's bounds are numbers.
int64_t steps_of(const For& loop) {
  const bool is_counted = !loop.condition && loop.start.constant() && loop.end.constant();
  return is_counted ? std::max<int64_t>(loop.end->integer - loop.start->integer, 0) : 0;
}

class Unroller {
 public:
  explicit Unroller(const Kernel& kernel) : kernel_(kernel), threads_(kernel.thread_count()) {}

  /// A thread has `copies` of the block.
  void unroll(Block& block, int64_t copies, bool is_threads_own) const {
    Block result;
    for (Stmt& stmt : block) {
      const auto* parallel = stmt.as<Parallel>();
      for (Block* inner : blocks_of(stmt)) {
        unroll(*inner, parallel != nullptr ? repeats(stmt) : copies,
               parallel != nullptr ? parallel->layout.has_value() : is_threads_own);
      }
      auto* loop = stmt.as<For>();
      if (loop != nullptr && loop->kind == For::Kind::Serial && steps_of(*loop) > 0 &&
          copies * steps_of(*loop) <= kMostInstances / instances(loop->body)) {
        loop->kind = For::Kind::Unrolled;
        if (!is_threads_own && steps_of(*loop) <= kMostWrittenOut && only_stores(*loop)) {
          for (int64_t step = loop->start->integer; step < loop->end->integer; ++step)
            append(result, substitute(loop->body, {{loop->name, integer(step, loop->end->type)}}));
          continue;
        }
      }
      result.push_back(std::move(stmt));
    }
    block = std::move(result);
  }

 private:
  static bool only_stores(const For& loop) {
    return std::ranges::all_of(loop.body, [](const Stmt& stmt) { return stmt.as<Store>(); });
  }

  [[nodiscard]] int64_t repeats(const Stmt& stmt) const {
    if (const auto* loop = stmt.as<Parallel>()) return ceil_div(product(loop->shape()), threads_);
    const auto* loop = stmt.as<For>();
    return loop != nullptr && loop->kind == For::Kind::Unrolled ? steps_of(*loop) : 1;
  }

  /// At least 1. Any other tile operation than a load, or a rolled loop, alone has too many.
  [[nodiscard]] int64_t instances(const Block& block) const {
    int64_t count = 0;
    for (const Stmt& stmt : block) {
      const auto* loop = stmt.as<For>();
      if (const Copy* load = kernel_.copy_between(stmt, Space::Global, Space::Fragment)) {
        count += ceil_div(product(load->source.shape()), threads_) * kLoadWeight;
        continue;
      }
      if (stmt.as<Parallel>() == nullptr &&
          (!is_scalar(stmt) || (loop != nullptr && loop->kind != For::Kind::Unrolled)))
        return kMostInstances;
      int64_t inside = blocks_of(stmt).empty() ? 1 : 0;
      for (const Block* inner : blocks_of(stmt)) inside += instances(*inner);
      count += std::min(repeats(stmt), kMostInstances) * inside;
    }
    return std::clamp<int64_t>(count, 1, kMostInstances);
  }

  const Kernel& kernel_;
  int64_t threads_;
};

}  // namespace

void unroll_loops(Kernel& kernel, Context& /*context*/) {
  Unroller(kernel).unroll(kernel.body, 1, false);
}

}  // namespace tlt
