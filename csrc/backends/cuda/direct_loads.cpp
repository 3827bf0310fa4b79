#include "backends/cuda/direct_loads.h"

#include <algorithm>
#include <utility>

#include "analysis/ahead.h"
#include "analysis/dataflow.h"

#include "passes/placement/passes.h"
#include "schedule/passes.h"

namespace tlt {
namespace {

constexpr int64_t kMostEarlyRegisters = 4;

bool is_direct(const Stmt& stmt, const Kernel& kernel) {
  const Copy* copy = kernel.copy_between(stmt, Space::Global, Space::Shared);
  return copy != nullptr && !copy->staging.empty() && kernel.buffer(copy->target.buffer).ahead == 0;
}

void skip_in(Block& block, const Kernel& kernel, Context& context) {
  for (size_t i = 0; i < block.size(); ++i) {
    for (Block* inner : blocks_of(block[i])) skip_in(*inner, kernel, context);
    if (i + 1 == block.size() || !is_fetch(block, i, kernel)) continue;
    Copy& fetch = *block[i].as<Copy>();
    const Copy& commit = *block[i + 1].as<Copy>();
    if (kernel.space(commit.target) != Space::Shared ||
        !async_copy_objection(fetch, commit, kernel).empty())
      continue;
    context.note(block[i].location, "cp.async fills `", commit.target.buffer, "`");
    fetch.staging = std::exchange(fetch.target, commit.target).buffer;
    block.erase(block.begin() + static_cast<ptrdiff_t>(i) + 1);
  }
}

class Hoister {
 public:
  Hoister(const Kernel& kernel, const Context& context)
      : kernel_(kernel),
        changing_(changing_buffers(kernel)),
        has_room_(spare_shared_bytes(kernel, context) >= 0) {}

  void hoist_in(Block& block, bool is_scheduled) const {
    auto after_last = block.begin();  // Loads keep their order, which is that of their uses.
    for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
      const auto* loop = stmt->as<For>();
      for (Block* inner : blocks_of(*stmt))
        hoist_in(*inner, loop != nullptr && loop->overlaps_steps());
      if (is_scheduled || !may_start_early(*stmt)) continue;
      const Names names = names_in(*stmt);
      auto place = stmt;
      while (place != after_last && !stands_in_the_way(*(place - 1), *stmt, names)) --place;
      std::rotate(place, stmt, stmt + 1);
      after_last = place + 1;
    }
  }

 private:
  [[nodiscard]] bool may_start_early(const Stmt& stmt) const {
    const Effects effects = own_effects(stmt);
    const auto is_fixed_tensor = [&](const std::string& name) {
      return kernel_.buffer(name).space == Space::Global && !changing_.contains(name);
    };
    if (effects.reads.empty() || !std::ranges::all_of(effects.reads, is_fixed_tensor)) return false;
    if (const Copy* copy = kernel_.copy_between(stmt, Space::Global, Space::Fragment))
      return kernel_.buffer(copy->target.buffer).layout->size(Axis::Register) <=
             kMostEarlyRegisters;
    if (const auto* let = stmt.as<Let>()) return may_run_ahead(let->value, kernel_);
    const Copy* copy = kernel_.copy_between(stmt, Space::Global, Space::Shared);
    return has_room_ && copy != nullptr && !copy->staging.empty();
  }

  static bool stands_in_the_way(const Stmt& earlier, const Stmt& load, const Names& names) {
    const auto* let = earlier.as<Let>();
    const auto* copy = load.as<Copy>();
    return (let != nullptr && names.contains(let->name)) ||
           (copy != nullptr && names_in(earlier).contains(copy->target.buffer));
  }

  const Kernel& kernel_;
  Names changing_;
  bool has_room_;  ///< So that longer lives cannot make the tiles overflow.
};

void await_in(Block& block, const Kernel& kernel) {
  for (auto position = std::ssize(block); position-- > 0;) {
    for (Block* inner : blocks_of(block[position])) await_in(*inner, kernel);
    if (!is_direct(block[position], kernel)) continue;
    const std::string tile = block[position].as<Copy>()->target.buffer;
    const auto next = block.begin() + position + 1;
    const auto user = std::find_if(
        next, block.end(), [&](const Stmt& stmt) { return effects_of(stmt).touches(tile); });
    auto place = user;
    for (auto stmt = next; stmt != user; ++stmt) {
      if (stmt->as<Barrier>() != nullptr) place = stmt;
    }
    const int64_t newer =
        std::count_if(next, place, [&](const Stmt& stmt) { return is_direct(stmt, kernel); });
    block.insert(place, evaluate("copy_async_wait", {}, {newer}));
  }
}

}  // namespace

void skip_registers(Kernel& kernel, Context& context) { skip_in(kernel.body, kernel, context); }

void load_early(Kernel& kernel, Context& context) {
  Hoister(kernel, context).hoist_in(kernel.body, false);
}

void await_loads(Kernel& kernel, Context& /*context*/) { await_in(kernel.body, kernel); }

}  // namespace tlt
