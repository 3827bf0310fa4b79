#include "backends/pipeline.h"

#include "analysis/divergence.h"
#include "ir/printer.h"
#include "passes/forms/passes.h"
#include "passes/layouts/passes.h"
#include "passes/savings/guarded_rows.h"
#include "passes/savings/passes.h"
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

void Pipeline::adapt(const std::string& name, Pass pass) {
  if (context.options.adapts) optimize(name, pass);
}

void Pipeline::lower(const std::string& name, Pass pass) {
  level = Level::Thread;
  run(name, pass);
}

void settle_forms(Pipeline& pipeline) {
  pipeline.optimize("load_rows_in_runs", load_rows_in_runs);
  pipeline.optimize("split_rescales", split_rescales);
  pipeline.run("widen_operands", widen_operands);
  pipeline.run("regularize", regularize);
  pipeline.optimize("relax_maxima", relax_maxima);
}

void distribute_fragments(Pipeline& pipeline) {
  pipeline.run("infer_layouts", infer_layouts);
  pipeline.run("convert_layouts", convert_layouts);
  pipeline.optimize("defer_sums", defer_sums);  // After conversions, which would need whole sums.
  pipeline.optimize("guard_masks", guard_masks);
  pipeline.optimize("guard_maxima", guard_maxima);
  pipeline.optimize("skip_identities", skip_identities);
  pipeline.optimize("hoist_sides", hoist_sides);
  pipeline.optimize("share_loads", share_loads);
  pipeline.optimize("divide_by_arguments", divide_by_arguments);
}

}  // namespace tlt
