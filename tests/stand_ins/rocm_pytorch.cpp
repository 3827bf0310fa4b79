// Launches as an operator does for a ROCm PyTorch's tensors: in place, on a device and a stream.
#include <exception>
#include <string>

#include "jit/gemm_calls.h"
#include "jit/launch.h"

/// Multiplies two bfloat16 matrices of 64 by 64, `batch` times over. Returns any error's message.
extern "C" const char* launch_gemm(int index, void* stream, void* a, void* b, void* out,
                                   int batch) {
  using namespace tlt;
  const auto matrices = [&](void* data) {
    return TensorArgument{data, DType::BFloat16, 3, {batch, 64, 64}, {64 * 64, 64, 1}};
  };
  static std::string message;
  try {
    const jit::Device device = jit::gpu_device(Platform::Hip, index);
    const jit::GemmCalls calls(matrices(a), matrices(b), std::nullopt, matrices(out));
    jit::launch(calls.call(0, device), device, {.stream = stream});
    message.clear();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}
