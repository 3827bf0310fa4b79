#include <algorithm>
#include <map>

#include "analysis/accesses.h"
#include "analysis/effects.h"
#include "ir/gathers.h"
#include "ir/visit.h"
#include "passes/habits/passes.h"

namespace tlt {
namespace {

/// For each fragment that still holds what a copy gave it, that copy's source.
using Sources = std::map<std::string, Region>;

class SourceReader {
 public:
  SourceReader(const Kernel& kernel, Context& context) : kernel_(kernel), context_(context) {}

  void read_in(Block& block, Sources sources) const {
    for (Stmt& stmt : block) {
      const Names written = with_aliases(effects_of(stmt), kernel_).writes;
      std::erase_if(sources, [&](const auto& each) {
        return written.contains(each.first) || written.contains(each.second.buffer);
      });
      if (stmt.as<Parallel>() != nullptr) {
        redirect(stmt, sources);
        continue;
      }
      for (Block* inner : blocks_of(stmt)) read_in(*inner, sources);
      if (const auto* copy = stmt.as<Copy>(); copy != nullptr && is_plain(*copy))
        sources[copy->target.buffer] = copy->source;
    }
  }

 private:
  [[nodiscard]] bool is_plain(const Copy& copy) const {
    const Buffer& target = kernel_.buffer(copy.target.buffer);
    const auto is_fixed = [&](const Range& range) {
      return !range.end && is_stable(range.start, kernel_);
    };
    return target.space == Space::Fragment && copy.target == target.whole() && !copy.atomic &&
           copy.source.buffer != target.name && copy.source.shape() == target.shape() &&
           !is_gathered(copy.source) && std::ranges::all_of(copy.source.ranges, is_fixed);
  }

  /// An element as memory has it, or nothing.
  [[nodiscard]] Expr from_memory(const Expr& element, const Sources& sources) const {
    if (kernel_.buffer(element->name).space <= Space::Shared) return element;
    const auto source = sources.find(element->name);
    if (source == sources.end()) return {};
    const Region& region = source->second;
    const Expr earlier = from_memory(
        load(region.buffer, kernel_.dtype(region), region.indices(element->operands)), sources);
    return earlier ? cast(earlier, element->type) : earlier;
  }

  void redirect(Stmt& stmt, const Sources& sources) const {
    Parallel& loop = *stmt.as<Parallel>();
    const std::map<std::string, FragmentUse> uses = fragment_uses(loop, kernel_);
    rewrite_exprs(loop.body, [&](const Expr& expr) {
      if (expr->op != Op::Load || !uses.contains(expr->name) || uses.at(expr->name).dimensions)
        return expr;
      const Expr element = from_memory(expr, sources);
      if (element) context_.note(stmt.location, "this loop reads `", expr->name, "` at its source");
      return element ? element : expr;
    });
  }

  const Kernel& kernel_;
  Context& context_;
};

}  // namespace

void read_sources(Kernel& kernel, Context& context) {
  SourceReader(kernel, context).read_in(kernel.body, {});
}

}  // namespace tlt
