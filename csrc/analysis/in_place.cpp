#include "analysis/in_place.h"

#include <algorithm>

#include "analysis/accesses.h"
#include "analysis/effects.h"

namespace tlt {
namespace {

class WriteFollower {
 public:
  explicit WriteFollower(const std::string& input) : input_(input) {}

  Names before_reads;

  void follow(const Block& block, Names& written) {
    for (const Stmt& stmt : block) {
      const auto* loop = stmt.as<For>();
      Names all = effects_of(stmt).writes;
      // Later steps follow all of a loop's writes, and so do later tests of its condition.
      if (loop != nullptr && loop->condition) written.insert(all.begin(), all.end());
      if (own_effects(stmt).reads.contains(input_))
        before_reads.insert(written.begin(), written.end());
      if (stmt.as<Parallel>() != nullptr) {
        follow_iteration(stmt, written);
      } else {
        if (loop != nullptr && loop->kind != For::Kind::Independent)
          written.insert(all.begin(), all.end());
        for (const Block* inner : blocks_of(stmt)) {
          Names inside = written;
          follow(*inner, inside);
        }
      }
      written.merge(all);
    }
  }

 private:
  /// Iterations are independent, so one can only mean to read back an element that it has stored.
  void follow_iteration(const Stmt& loop, const Names& written) {
    std::vector<const Store*> stores;
    walk(loop, [&](const Stmt& stmt) {
      for (const Expr* root : exprs_of(stmt)) {
        walk(*root, [&](const Expr& expr) {
          if (expr->op != Op::Load || expr->name != input_) return;
          before_reads.insert(written.begin(), written.end());
          for (const Store* store : stores) {
            if (store->indices == expr->operands) before_reads.insert(store->buffer);
          }
        });
      }
      if (const auto* store = stmt.as<Store>()) stores.push_back(store);
    });
  }

  const std::string& input_;
};

}  // namespace

Names written_before(const Program& program, const std::string& input) {
  WriteFollower follower(input);
  Names written;
  for (const Kernel& kernel : program.kernels) follower.follow(kernel.body, written);
  return follower.before_reads;
}

bool are_accessed_alike(const Program& program, const std::string& a, const std::string& b) {
  std::vector<std::vector<Range>> accesses;
  bool are_stable = true;  // Or the same text could name other elements.
  for (const Kernel& kernel : program.kernels) {
    const auto add = [&](const std::string& buffer, const auto& indices) {
      if (buffer != a && buffer != b) return;
      std::vector<Range>& ranges = accesses.emplace_back();
      for (const auto& index : indices)
        are_stable = is_stable(ranges.emplace_back(Range{index}).start, kernel) && are_stable;
    };
    walk(kernel.body, [&](const Stmt& stmt) {
      for (const Region* region : regions_of(stmt)) add(region->buffer, region->ranges);
    });
    for (const ElementAccess& access : element_accesses(kernel.body))
      add(access.buffer, access.indices);
  }
  return are_stable && std::ranges::adjacent_find(accesses, std::not_equal_to()) == accesses.end();
}

}  // namespace tlt
