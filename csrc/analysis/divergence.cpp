#include "analysis/divergence.h"

#include "analysis/effects.h"
#include "ir/printer.h"
#include "support/error.h"

namespace tlt {
namespace {

/// The buffers that one iteration may read as an earlier one left them.
Names carried_by(const Stmt& loop) {
  Names written;
  Names read_first;
  walk(loop, [&](const Stmt& stmt) {
    const Effects effects = own_effects(stmt);
    if (const auto* store = stmt.as<Store>()) written.insert(store->previous);
    for (const std::string& name : effects.reads) {
      if (!written.contains(name)) read_first.insert(name);
    }
    written.insert(effects.writes.begin(), effects.writes.end());
  });
  std::erase_if(read_first, [&](const std::string& name) { return !written.contains(name); });
  return read_first;
}

void separate_effects(const Block& block, Effects& in_parallel, Effects& outside) {
  for (const Stmt& stmt : block) {
    if (stmt.as<Parallel>() != nullptr) {
      in_parallel.include(effects_of(stmt));
      outside.reads.merge(carried_by(stmt));
      continue;
    }
    outside.include(own_effects(stmt));
    for (const Block* inner : blocks_of(stmt)) separate_effects(*inner, in_parallel, outside);
  }
}

void include_locals(const Names& buffers, const Kernel& kernel, Names& divergent) {
  for (const std::string& name : buffers) {
    if (kernel.buffer(name).space == Space::Local) divergent.insert(name);
  }
}

void spread(const Block& block, const Kernel& kernel, Names& divergent) {
  for (const Stmt& stmt : block) {
    if (!diverges(stmt, divergent)) {
      for (const Block* inner : blocks_of(stmt)) spread(*inner, kernel, divergent);
    } else if (const auto* let = stmt.as<Let>()) {
      divergent.insert(let->name);
    } else {
      include_locals(effects_of(stmt).writes, kernel, divergent);
    }
  }
}

}  // namespace

Names divergent_names(const Kernel& kernel) {
  Effects in_parallel;
  Effects outside;
  separate_effects(kernel.body, in_parallel, outside);
  std::erase_if(in_parallel.writes,
                [&](const std::string& name) { return !outside.reads.contains(name); });
  Names divergent;
  include_locals(in_parallel.writes, kernel, divergent);
  if (!kernel.thread.empty()) divergent.insert(kernel.thread);
  for (size_t before = 0; before != divergent.size();) {
    before = divergent.size();
    spread(kernel.body, kernel, divergent);
  }
  return divergent;
}

bool diverges(const Stmt& stmt, const Names& divergent) {
  return stmt.as<If>() || stmt.as<For>() ? operands_mention(stmt, divergent)
                                         : mentions(stmt, divergent);
}

void verify_convergence(const Kernel& kernel) {
  const Names divergent = divergent_names(kernel);
  if (divergent.empty()) return;
  walk(kernel.body, [&](const Stmt& outer) {
    if (blocks_of(outer).empty() || !diverges(outer, divergent)) return;
    walk(outer, [&](const Stmt& stmt) {
      const auto* reduce = stmt.as<Reduce>();
      if (is_scalar(stmt) || stmt.as<Parallel>() || (reduce != nullptr && reduce->scratch.empty()))
        return;
      fail(stmt.location, "`", headline(kernel, stmt), "` needs the whole block, but warps can ",
           "differ on `", headline(kernel, outer), "`");
    });
  });
}

}  // namespace tlt
