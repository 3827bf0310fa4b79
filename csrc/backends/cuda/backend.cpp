// The back end for NVIDIA. On Hopper it uses wgmma, TMA and a producer warp where they fit.
#include "backends/cuda/passes.h"
#include "backends/cuda/staging.h"
#include "backends/cuda/wgmma.h"
#include "backends/pipeline.h"
#include "emit/gpu_kernel.h"
#include "passes/layouts/passes.h"
#include "passes/placement/passes.h"
#include "passes/savings/passes.h"
#include "schedule/passes.h"
#include "support/embedded.h"

namespace tlt {

KernelPlan compile_for_cuda(Pipeline& pipeline) {
  const Options& options = pipeline.context.options;
  const bool has_tma = pipeline.context.target.tensor_copies;
  if (has_tma) pipeline.optimize("forward_stores", forward_stores);
  settle_forms(pipeline);
  if (options.holds_operands) pipeline.optimize("hold_operands", hold_operands);
  if (has_tma) pipeline.optimize("assign_rings", assign_rings);
  pipeline.run("stage_copies", stage_copies);  // Those that TMA declined.
  distribute_fragments(pipeline);
  pipeline.optimize("share_divisors", share_divisors);
  pipeline.run("slice_gemms", slice_gemms);
  pipeline.run("lay_out_shared", lay_out_shared);   // Now that every access is a copy.
  pipeline.optimize("stream_tiles", stream_tiles);  // These six spend the spare shared memory.
  pipeline.optimize("alternate_tiles", alternate_tiles);
  pipeline.optimize("spare_slots", spare_slots);
  if (has_tma) pipeline.optimize("stage_stores", stage_stores);
  pipeline.optimize("stream_fragments", stream_fragments);
  pipeline.optimize("deepen_rings", deepen_rings);
  pipeline.optimize("schedule_loops", schedule_loops);
  pipeline.run("plan_shared", plan_shared);
  pipeline.optimize("form_clusters", form_clusters);
  pipeline.run("order_blocks", order_blocks);
  pipeline.run("split_roles", split_roles);  // Last, so that both roles have the same loops.
  pipeline.run("insert_barriers", insert_barriers);
  pipeline.run("insert_awaits", insert_awaits);
  pipeline.run("insert_fences", insert_fences);
  pipeline.optimize("stagger_groups", stagger_groups);
  pipeline.optimize("rotate_steps", rotate_steps);
  pipeline.optimize("alternate_groups", alternate_groups);
  pipeline.run("keep_operands", keep_operands);
  pipeline.lower("lower_roles", lower_roles);
  pipeline.run("remove_unused", remove_unused);

  const Kernel& kernel = pipeline.kernel;
  const std::string cluster =
      kernel.cluster > 1 ? cat(" __cluster_dims__(", kernel.cluster, ")") : "";
  KernelPlan plan = emit_gpu_kernel(
      kernel, pipeline.written, planned_shared_bytes(kernel),
      cat("#define IS_LONE_HOPPER_BLOCK ", has_tma && kernel.cluster == 1,
          "\n#define KERNEL(threads) extern \"C\" __global__ __launch_bounds__(threads, ",
          options.occupancy, ")", cluster, " void\n",
          embedded_prelude("backends/cuda/prelude/instructions.h"), define_wgmma_wrappers(kernel)),
      embedded_prelude("backends/cuda/prelude/helpers.h"));
  plan.cluster = kernel.cluster;
  plan.occupancy = options.occupancy;
  return plan;
}

}  // namespace tlt
