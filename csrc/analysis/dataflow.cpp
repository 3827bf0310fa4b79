#include "analysis/dataflow.h"

#include <algorithm>

namespace tlt {
namespace {

int count_with(Names Effects::* kind, const Block& block, const std::string& buffer) {
  int count = 0;
  walk(block, [&](const Stmt& stmt) {
    count += static_cast<int>((own_effects(stmt).*kind).count(buffer));
  });
  return count;
}

/// The variables that differ between two runs of a statement which could see each other's stores.
Names variables_of_steps(const Kernel& kernel) {
  Names stepping;
  walk(kernel.body, [&](const Stmt& stmt) {
    const auto* let = stmt.as<Let>();
    const auto* loop = stmt.as<For>();
    if (let != nullptr && (mentions(let->value, stepping) || !own_effects(stmt).reads.empty()))
      stepping.insert(let->name);
    if (loop != nullptr && loop->kind != For::Kind::Independent) stepping.insert(loop->name);
  });
  return stepping;
}

/// The copies into a tensor, if positions that are fixed for a tile of the grid keep every two of
/// them apart. Otherwise 0.
int count_apart(const Buffer& tensor, const Kernel& kernel) {
  const Names stepping = variables_of_steps(kernel);
  const auto is_fixed = [&](const Expr& start) {
    bool loads = false;
    walk(start, [&](const Expr& part) { loads |= part->op == Op::Load; });
    return !loads && !mentions(start, stepping);
  };
  std::vector<const Region*> boxes;
  for (const Copy* copy : find_all<Copy>(kernel.body)) {
    if (copy->target.buffer != tensor.name) continue;
    for (const Region* other : boxes) {
      const auto may_meet = [&](const Range& a, const Range& b) {
        const auto ends_before = [](const Range& first, const Range& second) {
          return at_most(first.start + (first.extent ? first.extent : 1), second.start).is(1);
        };
        return !is_fixed(a.start) || !is_fixed(b.start) ||
               !(ends_before(a, b) || ends_before(b, a));
      };
      if (std::ranges::equal(copy->target.ranges, other->ranges, may_meet)) return 0;
    }
    boxes.push_back(&copy->target);
  }
  return static_cast<int>(boxes.size());
}

}  // namespace

bool has_stable_operands(const Stmt& stmt, const Kernel& kernel, const Names& unstable) {
  return !operands_mention(stmt, unstable) &&
         std::ranges::all_of(exprs_of(stmt),
                             [&](const Expr* expr) { return is_stable(*expr, kernel); });
}

Names unstable_variables(const Kernel& kernel) {
  Names unstable;
  walk(kernel.body, [&](const Stmt& stmt) {
    const auto* let = stmt.as<Let>();
    const auto* loop = stmt.as<For>();
    if ((let != nullptr || loop != nullptr) && !has_stable_operands(stmt, kernel, unstable)) {
      unstable.insert(let != nullptr ? let->name : loop->name);
    }
  });
  return unstable;
}

Names variables_following(const Block& block, const std::string& name) {
  Names following{name};
  walk(block, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>(); let != nullptr && mentions(let->value, following))
      following.insert(let->name);
    if (const auto* loop = stmt.as<For>(); loop != nullptr && mentions(loop->start, following))
      following.insert(loop->name);
  });
  return following;
}

bool is_revisited(const Buffer& tensor, const Kernel& kernel) {
  int writers = 0;
  int readers = 0;
  for (const Buffer& other : kernel.signature->tensors) {
    if (!may_overlap(tensor, other)) continue;
    writers += count_writers(kernel.body, other.name);
    readers += count_readers(kernel.body, other.name);
  }
  return writers > 0 && writers + readers > 1 && writers + readers != count_apart(tensor, kernel);
}

bool is_fetch(const Block& body, size_t position, const Kernel& kernel) {
  const Copy* fetch = kernel.copy_between(body[position], Space::Global, Space::Fragment);
  const auto* commit = body[position + 1].as<Copy>();
  return fetch != nullptr && commit != nullptr && commit->source == fetch->target &&
         count_readers(kernel.body, fetch->target.buffer) == 1;
}

int count_uses(const Block& block, const std::string& buffer) {
  int count = 0;
  walk(block, [&](const Stmt& stmt) { count += own_effects(stmt).touches(buffer) ? 1 : 0; });
  return count;
}

int count_writers(const Block& block, const std::string& buffer) {
  return count_with(&Effects::writes, block, buffer);
}

int count_readers(const Block& block, const std::string& buffer) {
  return count_with(&Effects::reads, block, buffer);
}

}  // namespace tlt
