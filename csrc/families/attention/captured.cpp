#include "families/attention/captured.h"

#include "jit/warming.h"
#include "kernels/captured.h"

namespace tlt::jit {

void check_captured(const AttentionOperands& operands, Executor& executor) {
  using namespace kernels::captured;
  const Flex* flex = operands.flex;
  if (flex == nullptr || flex->captures.tensors.empty()) return;
  const UserFunctions& functions = *flex->functions;
  // A bundle must serve other sizes too.
  if (!fills_bundle(executor.device()) &&
      functions.stay_in_range(flex->captures, operands.scores_shape()))
    return;
  const Planner planner(operands, false, executor);
  CheckCaptured{.sums = operands.sums,
                .route = planner.route({kChecked, kChecked}).stops,
                .kinds = planner.kinds(),
                .captures = flex->declared(),
                .keeps = {{&functions.keeps}},
                .score_strays = {{&functions.score_strays}},
                .mask_strays = {{&functions.mask_strays}},
                .keys = operands.k.sizes[kLength],
                .kind_rows = flex->lists ? flex->lists->rows : 1,
                .kind_columns = flex->lists ? flex->lists->columns : 1}
      .launch(executor);
}

void add_captured_gradients(const kernels::attention_backward::FlashAttnBackward& backward,
                            const AttentionOperands& operands, const AttentionGradients& gradients,
                            const Planner& planner, Executor& executor) {
  if (gradients.d_captured.empty()) return;
  const auto side = static_cast<int>(backward.block_m);
  const Walk walk{side, side};
  kernels::captured::CapturedGradient call{.q = backward.q,
                                           .k = backward.k,
                                           .v = backward.v,
                                           .d_out = backward.d_out,
                                           .statistics = backward.statistics,
                                           .route = planner.route(walk).stops,
                                           .captures = backward.captures,
                                           .change_score = backward.change_score,
                                           .keeps = backward.keeps,
                                           .scale = backward.scale,
                                           .fuses_shift = backward.fuses_shift,
                                           .block_k = backward.block_k,
                                           .block_v = backward.block_v,
                                           .block_m = side,
                                           .threads = backward.threads};
  planner.add_kinds(call, {walk});
  for (const UserFunctions::LoadGroup& group : operands.flex->functions->load_groups) {
    call.slope = {{&group.slope}};
    call.place = {{&group.place}};
    call.by_query = group.by_query;
    call.by_key = group.by_key;
    for (size_t which = 0; which < group.tensors.size(); ++which) {
      const auto& gradient = gradients.d_captured.at(group.tensors[which]);
      if (!gradient) continue;
      call.gradient = *gradient;
      call.which = static_cast<int64_t>(which);
      call.launch(executor);
    }
  }
}

}  // namespace tlt::jit
