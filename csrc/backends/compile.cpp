#include "backends/compile.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "analysis/effects.h"
#include "backends/pipeline.h"
#include "ir/foreign.h"
#include "ir/parser.h"
#include "ir/printer.h"
#include "passes/forms/find_gathers.h"
#include "passes/forms/passes.h"
#include "passes/forms/split_tiles.h"
#include "passes/meaning/bind.h"
#include "passes/meaning/library_math.h"
#include "passes/meaning/passes.h"
#include "passes/placement/passes.h"
#include "passes/placement/vacate_tiles.h"
#include "passes/savings/passes.h"
#include "support/error.h"

namespace tlt {
namespace {

void run_common_passes(Pipeline& pipeline) {
  pipeline.run("localize_fragments", localize_fragments);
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
}

KernelPlan run_back_end(Pipeline& pipeline) {
  const Platform platform = pipeline.context.target.platform;
  if (platform == Platform::Cpu) return compile_for_cpu(pipeline);
  pipeline.optimize("split_tiles", split_tiles);
  return platform == Platform::Cuda ? compile_for_cuda(pipeline) : compile_for_hip(pipeline);
}

/// Nothing if the kernel is not to be adapted, or its tiles then do not fit. The pipeline is left
/// to compile it as it was written.
std::optional<KernelPlan> run_adapted(Pipeline& pipeline) {
  Options& options = pipeline.context.options;
  if (!std::exchange(options.adapts, false) || !options.optimizes ||
      pipeline.context.target.platform != Platform::Cuda)
    return std::nullopt;
  Pipeline adapted = pipeline;
  adapted.context.options.adapts = true;
  try {
    KernelPlan plan = run_back_end(adapted);
    pipeline.context.report = adapted.context.report;
    return plan;
  } catch (const SharedOverflow&) {
    return std::nullopt;
  } catch (const Unadaptable& cause) {
    pipeline.context.note({}, cause.what());
    return std::nullopt;
  }
}

/// For a program whose tiles no tuner can shrink.
KernelPlan run_back_end_to_fit(Pipeline& pipeline) {
  const Kernel kernel = pipeline.kernel;
  const std::string report = pipeline.context.report;
  const auto attempt = [&](const std::vector<std::string>& tiles, const PassObserver& observer) {
    Pipeline again{kernel,
                   {pipeline.context.target, pipeline.context.options, report},
                   observer,
                   Level::Tile,
                   pipeline.converges,
                   pipeline.written,
                   pipeline.wants_library_math};
    for (const std::string& tile : tiles) vacate_tile(tile, again.kernel, again.context);
    KernelPlan plan = run_back_end(again);
    pipeline.context.report = again.context.report;
    return plan;
  };
  const auto excess = [&](const std::vector<std::string>& tiles) -> int64_t {
    try {
      attempt(tiles, {});
      return 0;
    } catch (const SharedOverflow& overflow) {
      return overflow.bytes;
    }
  };
  try {
    return run_back_end(pipeline);
  } catch (const SharedOverflow& overflow) {
    const std::vector<std::string> tiles = tiles_to_vacate(kernel, overflow.bytes, excess);
    if (tiles.empty()) throw;
    return attempt(tiles, pipeline.observer);
  }
}

}  // namespace

ProgramPlan compile_program(std::string_view ir, const Specialization& specialization,
                            const Target& target, const PassObserver& observer) {
  ProgramPlan plan{.target = target.name, .kernels = {}, .report = {}};
  const Program program = parse_program(ir, specialization.functions);
  const bool is_fixed =
      std::ranges::count(program.signature->symbols, Symbol::Kind::Constant, &Symbol::kind) == 0;
  for (Kernel& kernel : bind(program, specialization).kernels) {
    verify(kernel, Level::Tile);
    for (const auto& [source, location] : foreign_sources(kernel)) {
      require(target.platform == Platform::Cuda, location, "this calls CUDA source, which ",
              target.name, " cannot run. Write the function as a @T.macro.");
    }
    require(target.tensor_copies || !takes_tickets(kernel), kernel.location, target.name,
            " cannot order atomic adds by tickets");
    if (observer) observer(kernel.name, "bind", to_text(kernel));
    Pipeline pipeline{std::move(kernel), {target, specialization.options}, observer};
    pipeline.wants_library_math = take_library_math(pipeline.kernel);
    run_common_passes(pipeline);
    std::optional<KernelPlan> best = run_adapted(pipeline);
    if (!best) best = is_fixed ? run_back_end_to_fit(pipeline) : run_back_end(pipeline);
    const KernelPlan& compiled = plan.kernels.emplace_back(*std::move(best));
    plan.report +=
        cat("kernel ", compiled.name, " for ", target.name, ": ", compiled.threads, " threads, ",
            compiled.shared_bytes, " bytes of shared memory\n", pipeline.context.report);
  }
  return plan;
}

}  // namespace tlt
