#include "analysis/registers.h"

#include <algorithm>
#include <ranges>

#include "analysis/dataflow.h"
#include "ir/visit.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr int64_t kAllowance = 36;

class Liveness {
 public:
  explicit Liveness(const Kernel& kernel) : kernel_(kernel) {
    walk(kernel.body, [&](const Stmt& stmt) {
      for (const Block* inner : blocks_of(stmt)) note_passing(*inner);
    });
    note_passing(kernel.body);
  }

  int64_t most = 0;

  /// Turns the buffers that are live after a block into those that are live before it.
  void go_back(const Block& block, Names& live, int depth) {
    for (const Stmt& stmt : std::views::reverse(block)) {
      if (stmt.as<For>() != nullptr || stmt.as<If>() != nullptr) {
        go_around(stmt, live, depth);
      } else {
        Effects effects = effects_of(stmt);
        if (!contains<If>(stmt))
          std::erase_if(live,
                        [&](const std::string& name) { return effects.writes.contains(name); });
        live.merge(effects.reads);
      }
      int64_t sum = 0;
      for (const std::string& name : live) sum += registers_of(kernel_.buffer(name));
      most = std::max(most, sum);
    }
  }

 private:
  void note_passing(const Block& block) {
    for (size_t i = 0; i + 1 < block.size(); ++i) {
      if (is_fetch(block, i, kernel_)) passing_.insert(block[i].as<Copy>()->target.buffer);
    }
  }

  void go_around(const Stmt& stmt, Names& live, int depth) {
    constexpr int kDeepest = 4;  // Each loop doubles the work.
    const Names after = live;
    for (const Block* inner : blocks_of(stmt)) {
      Names inside = after;
      go_back(*inner, inside, depth + 1);
      if (stmt.as<For>() != nullptr && depth < kDeepest) {
        inside.insert(after.begin(), after.end());
        go_back(*inner, inside, depth + 1);
      }
      live.merge(inside);
    }
  }

  [[nodiscard]] int64_t registers_of(const Buffer& buffer) const {
    if (buffer.space <= Space::Shared) return 0;
    if (passing_.contains(buffer.name)) return 0;
    const int64_t values = buffer.space == Space::Local ? buffer.elements()
                           : buffer.layout ? buffer.layout->size(Axis::Register)
                                           : ceil_div(buffer.elements(), kernel_.thread_count());
    return ceil_div(values * size_in_bytes(buffer.dtype()), 4);
  }

  const Kernel& kernel_;
  Names passing_;  ///< Fragments that only carry a load on, which needs few registers at a time.
};

}  // namespace

int64_t needed_registers(const Kernel& kernel) {
  Liveness liveness(kernel);
  Names live;
  liveness.go_back(kernel.body, live, 0);
  return liveness.most + kAllowance;
}

}  // namespace tlt
