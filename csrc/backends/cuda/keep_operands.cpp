#include <algorithm>

#include "analysis/effects.h"
#include "backends/cuda/passes.h"

namespace tlt {
namespace {

const std::string* register_operand(const Stmt& stmt, const Kernel& kernel) {
  const Gemm* gemm = asynchronous_gemm(stmt);
  return gemm != nullptr && kernel.space(gemm->a) == Space::Fragment ? &gemm->a.buffer : nullptr;
}

/// Finds the register operands that may hold one value across a wait for their gemm. A fragment is
/// "fresh" if it was just computed from memory, or from a gemm's result that no other operand came
/// from. No compiler can hoist such a value out of its loop, or merge it with another.
class ReuseFinder {
 public:
  explicit ReuseFinder(const Kernel& kernel) : kernel_(kernel) {}

  Names reused;

  void follow(const Block& block, Names& fresh) {
    for (const Stmt& stmt : block) {
      if (const std::string* operand = register_operand(stmt, kernel_)) {
        if (!fresh.contains(*operand)) reused.insert(*operand);
      }
      if (const auto* await = stmt.as<Await>()) {
        for (const std::string& name : await->fragments) {
          if (is_half(kernel_.buffer(name).dtype()) || is_float8(kernel_.buffer(name).dtype()))
            fresh.erase(name);
        }
      }
      if (const auto* gemm = stmt.as<Gemm>()) fresh.insert(gemm->c.buffer);
      if (const auto* copy = stmt.as<Copy>()) fresh.insert(copy->target.buffer);
      if (const auto* loop = stmt.as<Parallel>()) {
        follow_elements(*loop, fresh);
      } else {
        follow_inside(stmt, fresh);
      }
    }
  }

 private:
  /// Keeps what is fresh on every path through a branch or a loop, iterating to a fixed point.
  void follow_inside(const Stmt& stmt, Names& fresh) {
    const Names entry = fresh;
    for (const Block* inner : blocks_of(stmt)) {
      for (size_t count = 0; count != fresh.size() + 1;) {
        count = fresh.size() + 1;
        Names inside = stmt.as<For>() != nullptr ? fresh : entry;
        follow(*inner, inside);
        std::erase_if(fresh, [&](const std::string& name) { return !inside.contains(name); });
      }
    }
  }

  void follow_elements(const Parallel& loop, Names& fresh) const {
    const auto is_operand_type = [&](const std::string& name) {
      return kernel_.buffer(name).space == Space::Fragment && is_half(kernel_.buffer(name).dtype());
    };
    for (const Stmt& stmt : loop.body) {
      const Effects effects = effects_of(stmt);
      const Expr value = stmt.as<Store>() != nullptr ? stmt.as<Store>()->value : Expr();
      const auto source = std::ranges::find_if(effects.reads, [&](const std::string& name) {
        return kernel_.buffer(name).space <= Space::Shared || fresh.contains(name);
      });
      // A cast makes a new value. A move between registers may be coalesced away, and a conditional
      // store keeps old values.
      const bool is_new = value && source != effects.reads.end() &&
                          (!is_half(value->type) || value->op == Op::Cast);
      for (const std::string& name : effects.writes) {
        if (is_operand_type(name)) fresh.erase(is_new ? *source : name);
        if (is_new) fresh.insert(name);
      }
    }
  }

  const Kernel& kernel_;
};

/// Goes backwards. `kept` has the fragments whose present value is read further on.
void keep_in(Block& block, Names kept, const Names& reused, const Kernel& kernel) {
  for (size_t position = block.size(); position-- > 0;) {
    Stmt& stmt = block[position];
    const Names written = effects_of(stmt).writes;
    Names needed;  // Just after this statement, or for a wait, just before it.
    if (const auto* await = stmt.as<Await>())
      needed.insert(await->fragments.begin(), await->fragments.end());
    if (stmt.as<For>() != nullptr) {
      walk(stmt, [&](const Stmt& inner) {
        const std::string* operand = register_operand(inner, kernel);
        if (operand != nullptr && !written.contains(*operand)) needed.insert(*operand);
      });
    }
    std::erase_if(kept, [&](const std::string& name) { return written.contains(name); });
    Block reads;
    for (const std::string& name : needed) {
      if (!reused.contains(name) || !kept.insert(name).second) continue;
      reads.push_back(evaluate("keep_operand", {address(name, 0)},
                               {kernel.buffer(name).layout->size(Axis::Register)}));
    }
    for (Block* inner : blocks_of(stmt)) keep_in(*inner, kept, reused, kernel);
    const size_t place = position + (stmt.as<Await>() != nullptr ? 0 : 1);
    block.insert(block.begin() + static_cast<ptrdiff_t>(place), reads.begin(), reads.end());
  }
}

}  // namespace

void keep_operands(Kernel& kernel, Context& context) {
  ReuseFinder finder(kernel);
  Names fresh;
  finder.follow(kernel.body, fresh);
  for (const std::string& name : finder.reused)
    context.note(kernel.buffer(name).location, "`", name,
                 "` is kept in its registers between gemms");
  keep_in(kernel.body, {}, finder.reused, kernel);
}

}  // namespace tlt
