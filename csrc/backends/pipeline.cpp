#include "backends/pipeline.h"

#include "analysis/divergence.h"
#include "ir/printer.h"
#include "support/error.h"

namespace tlt {

void Pipeline::run(const std::string& name, Pass pass) {
  pass(kernel, context);
  if (observer) observer(kernel.name, name, to_text(kernel));
  try {
    verify(kernel, level);
    if (converges && level == Level::Tile) verify_convergence(kernel);
  } catch (const UserError& error) {
    internal_error("after ", name, ": ", error.what());
  }
}

void Pipeline::optimize(const std::string& name, Pass pass) {
  if (context.options.optimizes) run(name, pass);
}

void Pipeline::lower(const std::string& name, Pass pass) {
  level = Level::Thread;
  run(name, pass);
}

}  // namespace tlt
