// The back end for NVIDIA. On Hopper it uses wgmma, TMA and a producer warp where they fit.
#include <algorithm>

#include "backends/cuda/direct_loads.h"
#include "backends/cuda/kept_rows.h"
#include "backends/cuda/occupancy.h"
#include "backends/cuda/passes.h"
#include "backends/cuda/staging.h"
#include "backends/cuda/wgmma.h"
#include "backends/pipeline.h"
#include "emit/gpu_kernel.h"
#include "ir/visit.h"
#include "passes/forms/split_tiles.h"
#include "passes/habits/passes.h"
#include "passes/layouts/passes.h"
#include "passes/meaning/library_math.h"
#include "passes/placement/passes.h"
#include "passes/savings/passes.h"
#include "schedule/passes.h"
#include "support/embedded.h"

namespace tlt {
namespace {

void undo_habits(Pipeline& pipeline) {
  pipeline.adapt("unroll_loops", unroll_loops);
  pipeline.adapt("name_scalars", name_scalars);
  pipeline.adapt("read_sources", read_sources);
  pipeline.adapt("drop_unread", drop_unread);
  pipeline.adapt("join_slot_loops", join_slot_loops);
  if (pipeline.context.target.tensor_copies) pipeline.adapt("keep_rows", keep_rows);
  pipeline.adapt("find_copies", find_copies);
  pipeline.adapt("drop_slots", drop_slots);
  pipeline.adapt("split_tiles", split_tiles);  // Those that had slots.
  if (pipeline.context.target.warpgroup_gemm) pipeline.adapt("stack_slots", stack_slots);
  pipeline.adapt("split_lives", split_lives);
  pipeline.adapt("drop_unread", drop_unread);
  if (pipeline.context.target.tensor_copies) pipeline.adapt("load_as_rows", load_as_rows);
  pipeline.adapt("hold_tiles", hold_tiles);
  pipeline.adapt("narrow_tiles", narrow_tiles);
  pipeline.adapt("drop_unread", drop_unread);
  pipeline.adapt("merge_steps", merge_steps);
  pipeline.adapt("pipeline_loops", pipeline_loops);
  pipeline.adapt("fit_threads", fit_threads);
}

std::string helpers_for(const Kernel& kernel) {
  const auto if_calls = [&](std::string_view name, const char* prelude) {
    const bool calls = std::ranges::any_of(find_all<Evaluate>(kernel.body), [&](const auto* each) {
      return each->call->name == name;
    });
    return calls ? embedded_prelude(prelude) : "";
  };
  return cat(embedded_prelude("backends/cuda/prelude/helpers.h"),
             if_calls("atomic_add_vector", "backends/cuda/prelude/atomics.h"),
             if_calls("transpose_quad", "backends/cuda/prelude/quads.h"));
}

}  // namespace

KernelPlan compile_for_cuda(Pipeline& pipeline) {
  const Options& options = pipeline.context.options;
  const bool has_tma = pipeline.context.target.tensor_copies;
  if (has_tma) pipeline.optimize("forward_stores", forward_stores);
  undo_habits(pipeline);
  settle_forms(pipeline);
  if (options.holds_operands) pipeline.optimize("hold_operands", hold_operands);
  if (has_tma && (!options.adapts || wants_producer(pipeline.kernel)))
    pipeline.optimize("assign_rings", assign_rings);
  pipeline.run("stage_copies", stage_copies);  // Those that TMA declined.
  distribute_fragments(pipeline);
  pipeline.optimize("share_divisors", share_divisors);
  pipeline.run("slice_gemms", slice_gemms);
  pipeline.run("lay_out_shared", lay_out_shared);  // Now that every access is a copy.
  pipeline.adapt("choose_occupancy", choose_occupancy);
  pipeline.adapt("lengthen_streams", lengthen_streams);
  pipeline.optimize("stream_tiles", stream_tiles);  // These spend the spare shared memory.
  const bool stores_first = options.adapts && options.occupancy > 1;
  if (has_tma && stores_first) pipeline.optimize("stage_stores", stage_stores);
  pipeline.optimize("alternate_tiles", alternate_tiles);
  if (has_tma) pipeline.optimize("stage_sums", stage_sums);
  pipeline.optimize("spare_slots", spare_slots);
  if (has_tma && !stores_first) pipeline.optimize("stage_stores", stage_stores);
  pipeline.optimize("stream_fragments", stream_fragments);
  pipeline.optimize("deepen_rings", deepen_rings);
  pipeline.adapt("pin_slots", pin_slots);
  pipeline.adapt("band_products", band_products);
  pipeline.optimize("schedule_loops", schedule_loops);
  pipeline.adapt("lengthen_rings", lengthen_rings);
  pipeline.adapt("pin_slots", pin_slots);
  pipeline.adapt("skip_registers", skip_registers);
  pipeline.adapt("load_early", load_early);
  pipeline.run("plan_shared", plan_shared);
  pipeline.optimize("form_clusters", form_clusters);
  pipeline.run("order_blocks", order_blocks);
  pipeline.run("split_roles", split_roles);  // Last, so that both roles have the same loops.
  pipeline.run("insert_barriers", insert_barriers);
  pipeline.adapt("await_loads", await_loads);
  pipeline.run("insert_awaits", insert_awaits);
  pipeline.run("insert_fences", insert_fences);
  pipeline.optimize("stagger_groups", stagger_groups);
  pipeline.optimize("rotate_steps", rotate_steps);
  pipeline.optimize("alternate_groups", alternate_groups);
  pipeline.run("keep_operands", keep_operands);
  pipeline.lower("lower_roles", lower_roles);
  pipeline.run("remove_unused", remove_unused);
  if (pipeline.wants_library_math) pipeline.run("call_library_math", call_library_math);

  const Kernel& kernel = pipeline.kernel;
  const std::string cluster =
      kernel.cluster > 1 ? cat(" __cluster_dims__(", kernel.cluster, ")") : "";
  KernelPlan plan = emit_gpu_kernel(
      kernel, pipeline.written, planned_shared_bytes(kernel),
      cat("#define IS_LONE_HOPPER_BLOCK ", has_tma && kernel.cluster == 1,
          "\n#define KERNEL(threads) extern \"C\" __global__ __launch_bounds__(threads, ",
          options.occupancy, ")", cluster, " void\n",
          embedded_prelude("backends/cuda/prelude/instructions.h"), define_wgmma_wrappers(kernel)),
      helpers_for(kernel));
  plan.cluster = kernel.cluster;
  plan.occupancy = options.occupancy;
  return plan;
}

}  // namespace tlt
