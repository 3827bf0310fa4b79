#include "backends/compile.h"

#include <utility>

#include "analysis/effects.h"
#include "backends/pipeline.h"
#include "ir/parser.h"
#include "ir/printer.h"
#include "passes/forms/find_gathers.h"
#include "passes/forms/passes.h"
#include "passes/meaning/bind.h"
#include "passes/meaning/passes.h"
#include "passes/savings/passes.h"

namespace tlt {
namespace {

KernelPlan compile_kernel(Pipeline& pipeline) {
  pipeline.run("merge_roles", merge_roles);
  pipeline.run("accept_layouts", accept_layouts);
  pipeline.run("hoist_conditions", hoist_conditions);
  pipeline.run("read_first", read_first);
  pipeline.run("converge_threads", converge_threads);
  pipeline.converges = pipeline.context.target.platform != Platform::Cpu;
  pipeline.run("spread_threads", spread_threads);
  pipeline.run("settle_atomics", settle_atomics);
  pipeline.run("order_steps", order_steps);
  pipeline.optimize("hoist_loads", hoist_loads);
  pipeline.optimize("start_sums", start_sums);
  pipeline.optimize("split_masks", split_masks);
  pipeline.optimize("find_gathers", find_gathers);
  pipeline.written = effects_of(pipeline.kernel.body).writes;
  switch (pipeline.context.target.platform) {
    case Platform::Cuda:
      return compile_for_cuda(pipeline);
    case Platform::Hip:
      return compile_for_hip(pipeline);
    default:
      return compile_for_cpu(pipeline);
  }
}

}  // namespace

ProgramPlan compile_program(std::string_view ir, const Specialization& specialization,
                            const Target& target, const PassObserver& observer) {
  ProgramPlan plan{.target = target.name, .kernels = {}, .report = {}};
  for (Kernel& kernel : bind(parse_program(ir, specialization.functions), specialization).kernels) {
    verify(kernel, Level::Tile);
    if (observer) observer(kernel.name, "bind", to_text(kernel));
    Pipeline pipeline{std::move(kernel), {target, specialization.options}, observer};
    const KernelPlan& compiled = plan.kernels.emplace_back(compile_kernel(pipeline));
    plan.report +=
        cat("kernel ", compiled.name, " for ", target.name, ": ", compiled.threads, " threads, ",
            compiled.shared_bytes, " bytes of shared memory\n", pipeline.context.report);
  }
  return plan;
}

}  // namespace tlt
