// Launches as an operator does for a ROCm PyTorch's tensors: in place, on a device and a stream.
#include <exception>
#include <string>

#include "families/gemm/calls.h"
#include "jit/launch.h"

namespace {

struct OnStream final : tlt::jit::Executor {
  OnStream(int index, void* stream)
      : gpu(tlt::jit::gpu_device(tlt::Platform::Hip, index)), stream(stream) {}

  [[nodiscard]] const tlt::jit::Device& device() const override { return gpu; }
  void allocate(tlt::TensorArgument& /*workspace*/) override { throw std::bad_alloc(); }
  void launch(const tlt::jit::Call& call) override {
    tlt::jit::launch(call, gpu, {.stream = stream});
  }

  tlt::jit::Device gpu;
  void* stream;
};

}  // namespace

/// Multiplies two bfloat16 matrices of 64 by 64, `batch` times over. Returns any error's message.
extern "C" const char* launch_gemm(int index, void* stream, void* a, void* b, void* out,
                                   int batch) {
  using namespace tlt;
  const auto matrices = [&](void* data) {
    return TensorArgument{data, DType::BFloat16, 3, {batch, 64, 64}, {64 * 64, 64, 1}};
  };
  static std::string message;
  try {
    OnStream executor(index, stream);
    const TensorArgument left = matrices(a), right = matrices(b), result = matrices(out);
    jit::launch_gemm({.tensors = {&left, &right, nullptr, &result}}, executor);
    message.clear();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}
