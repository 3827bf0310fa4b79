// From a layer of experts to its programs. T tokens of size H each choose k of E experts, whose
// width is I. Sorted by expert, those choices are R = T k rows.
//
//   forward    sort_choices                        the rows' tokens, and the experts' runs
//              grouped_gemm, gathering x           (R, I), through the gate
//              grouped_gemm                        (R, H)
//              sum_choices                         (T, H)
//
//   backward   sort_choices
//              grouped_gemm, gathering d_out       (R, I)
//              gate_gradients                      (R, 2 I), and the weights' gradients
//              grouped_sums, gathering d_out; x    the gradients of down; of up
//              grouped_gemm, sum_choices           the gradient of x
#pragma once

#include "jit/executor.h"

namespace tlt::jit {

/// A tensor of rank 0 is absent.
struct ExpertTensors {
  TensorArgument x;          ///< (T, H)
  TensorArgument weights;    ///< (T, k)
  TensorArgument up;         ///< (E, H, 2 I), or (E, H, I) without a gate
  TensorArgument down;       ///< (E, I, H)
  TensorArgument up_bias;    ///< (E, 2 I) or (E, I)
  TensorArgument down_bias;  ///< (E, H)
};

struct ExpertLayer : ExpertTensors {
  TensorArgument index;      ///< (T, k)
  bool interleaved = false;  ///< The gate has the even columns of `up`, and not the first half.
  Functions activation;      ///< Of kernels/gates.py.
  Functions change_up;

  [[nodiscard]] int64_t rows() const { return index.sizes[0] * index.sizes[1]; }
  [[nodiscard]] int64_t width() const { return down.sizes[1]; }
  [[nodiscard]] bool is_gated() const { return up.sizes[2] != width(); }
};

/// `out` is contiguous. So is `products`, if given, which gets the first product for the backward.
void experts_forward(const ExpertLayer& layer, const TensorArgument& out,
                     const TensorArgument& products, Executor& executor);

/// Fills those of `gradients` that are given. One of `up` or `down` may lie by columns.
void experts_backward(const ExpertLayer& layer, const TensorArgument& products,
                      const TensorArgument& d_out, const ExpertTensors& gradients,
                      Executor& executor);

}  // namespace tlt::jit
