#include "ir/foreign.h"

#include <utility>

#include "ir/visit.h"

namespace tlt {

// A wrapper's name is one word, so a line break tells a function with its source from one.
Expr foreign_call(const Foreign& foreign, Exprs arguments, DType result) {
  return call(foreign.function + "\n" + foreign.source, std::move(arguments), {}, result);
}

std::optional<Foreign> foreign_of(const Expr& expr) {
  const size_t end = expr->op == Op::Call ? expr->name.find('\n') : std::string::npos;
  if (end == std::string::npos) return std::nullopt;
  return Foreign{expr->name.substr(0, end), expr->name.substr(end + 1)};
}

std::vector<std::pair<std::string, Location>> foreign_sources(const Kernel& kernel) {
  std::vector<std::pair<std::string, Location>> sources;
  Names seen;
  walk(kernel.body, [&](const Stmt& stmt) {
    for (const Expr* root : exprs_of(stmt)) {
      walk(*root, [&](const Expr& expr) {
        const auto foreign = foreign_of(expr);
        if (foreign && seen.insert(foreign->source).second)
          sources.emplace_back(foreign->source, stmt.location);
      });
    }
  });
  return sources;
}

}  // namespace tlt
