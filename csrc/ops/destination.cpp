#include "ops/destination.h"

#include "jit/launch.h"
#include "runtime/library.h"
#include "support/error.h"

namespace tlt::ops {
namespace {

/// What a CUDA or ROCm build of PyTorch adds. It is looked up, not linked, so that one binary of
/// ours serves every build.
struct GpuSupport {
  Platform platform;
  int32_t (*current_stream)(int32_t device, void** stream);
};

GpuSupport find_gpu_support() {
  const auto rocm = runtime::Library::mapped("libtorch_hip");
  const auto library = rocm ? rocm : runtime::Library::mapped("libtorch_cuda");
  if (!library) internal_error("PyTorch has GPU tensors, but no library for CUDA or ROCm");
  // ROCm builds keep the function's name.
  return {rocm ? Platform::Hip : Platform::Cuda,
          library->function<int32_t(int32_t, void**)>("aoti_torch_get_current_cuda_stream")};
}

void run_on_torch_threads(int workers, void (*work)(void*), void* context) {
  struct Task {
    void (*work)(void*);
    void* context;
  } task{work, context};
  const auto run_range = [](int64_t begin, int64_t end, void* shared) {
    const Task& task = *static_cast<Task*>(shared);
    for (int64_t worker = begin; worker < end; ++worker) task.work(task.context);
  };
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, workers, 1, run_range, &task));
}

}  // namespace

DeviceExecutor::DeviceExecutor(const Place& place) : place_(place) {
  if (place.is_gpu) {
    static const GpuSupport gpus = find_gpu_support();
    device_ = jit::gpu_device(gpus.platform, place.index);
    TORCH_ERROR_CODE_CHECK(gpus.current_stream(place.index, &queue_.stream));
  } else {
    uint32_t threads = 1;
    TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
    device_ = jit::host_device(static_cast<int>(threads));
    queue_.run_on_threads = run_on_torch_threads;
  }
}

void DeviceExecutor::allocate(TensorArgument& workspace) {
  workspaces_.push_back(ops::allocate(workspace, place_));
}

void DeviceExecutor::launch(const jit::Call& call) { jit::launch(call, device_, queue_); }

}  // namespace tlt::ops
