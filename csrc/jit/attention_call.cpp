#include "jit/attention_call.h"

#include "jit/tensor_class.h"
#include "support/embedded.h"

namespace tlt::jit {
namespace {

constexpr int8_t kLengthDimension = 2;

/// Lengths change from call to call, so whether one is a multiple of a vector stays out of the key.
TensorClass classify_sequence(TensorArgument& tensor) {
  TensorClass tensor_class = classify(tensor);
  if (tensor_class.unit_dimension == kLengthDimension) tensor_class.whole_vectors = false;
  return tensor_class;
}

}  // namespace

Call attention_call(AttentionOperands operands, const Device& device) {
  static const Program program{"flash_attn", embedded_program("flash_attn.tile")};
  auto& [q, k, v, out, maxima, sums, scale, causal] = operands;
  Call call(program);

  bool aligned = true;
  for (TensorArgument* input : {&q, &k, &v}) {
    const TensorClass input_class = classify_sequence(*input);
    aligned &= is_vectorizable(input_class);
    call.add_tensor(*input, input_class);
  }
  const TensorClass out_class = classify_row_major(out);
  call.add_tensor(out, out_class);
  call.add_tensor(maxima, {.unit_dimension = kLengthDimension});
  call.add_tensor(sums, {.unit_dimension = kLengthDimension});
  call.add_scalar({.real = scale});

  const AttentionProblem problem{.dtype = q.dtype,
                                 .heads = q.sizes[0] * q.sizes[1],
                                 .query_length = q.sizes[2],
                                 .head_size = q.sizes[3],
                                 .causal = causal,
                                 .aligned = aligned};
  call.bind("dtype", problem.dtype);
  call.bind("causal", causal);
  call.bind("positive_scale", static_cast<float>(scale) > 0);  // As the kernel will see it.
  call.bind("head_size", problem.head_size);
  call.bind(configure(problem, *device.target, device.processors));
  return call;
}

}  // namespace tlt::jit
