// Prototypes and numbers are those of cuda.h in CUDA 12 and 13. Handles are void*, enums are int.
#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "runtime/driver_function.h"
#include "runtime/launcher.h"
#include "runtime/parameters.h"
#include "runtime/staging.h"
#include "support/error.h"

namespace tlt::runtime {
namespace {

struct alignas(8) LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

/// The kernel may start before the one ahead of it has ended, and itself waits for that end.
constexpr LaunchAttribute kMayStartEarly{6, {1}};
constexpr int kFirstToCaptureEarlyStarts = 12030;  // Of the driver's versions.
constexpr int kFirstToStartEarly = 9;              // Of the major numbers of compute capability.

struct Cuda {
  template <class... Parameters>
  using Function = DriverFunction<Cuda, Parameters...>;

  Library library;
  Function<unsigned> initialize{library, "cuInit"};
  Function<int*> get_version{library, "cuDriverGetVersion"};
  Function<int*, int> get_device{library, "cuDeviceGet"};
  Function<char*, int, int> get_name{library, "cuDeviceGetName"};
  Function<int*, int, int> get_attribute{library, "cuDeviceGetAttribute"};
  Function<void**, int> retain_primary_context{library, "cuDevicePrimaryCtxRetain"};
  Function<void**> get_context{library, "cuCtxGetCurrent"};
  Function<void*> push_context{library, "cuCtxPushCurrent_v2"};
  Function<void**> pop_context{library, "cuCtxPopCurrent_v2"};
  Function<int*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  Function<void**, size_t, unsigned> allocate_pinned{library, "cuMemHostAlloc"};
  Function<uint64_t*, size_t> allocate{library, "cuMemAlloc_v2"};
  Function<uint64_t> release{library, "cuMemFree_v2"};
  Function<uint64_t, const void*, size_t> upload{library, "cuMemcpyHtoD_v2"};
  Function<void*, uint64_t, size_t> download{library, "cuMemcpyDtoH_v2"};
  Function<void*> synchronize{library, "cuStreamSynchronize"};
  Function<void**, const void*> load_module{library, "cuModuleLoadData"};
  Function<void**, void*, const char*> get_function{library, "cuModuleGetFunction"};
  Function<void*, int, int> set_function_attribute{library, "cuFuncSetAttribute"};
  Function<TensorMap*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
           const uint32_t*, int, int, int, int>
      encode_tensor_map{library, "cuTensorMapEncodeTiled"};
  Function<const LaunchConfig*, void*, void**, void**> launch{library, "cuLaunchKernelEx"};

  static const Cuda& get() {
    static const Cuda cuda{find_library()};
    return cuda;
  }

  static Library find_library() {
    const std::optional<Library> found = Library::find({.variable = "TILELANG_TORCH_CUDA_DRIVER",
                                                        .stem = "libcuda",
                                                        .releases = {1},
                                                        .function = "cuInit"});
    if (!found) {
      fail("libcuda.so.1 was not found. Install NVIDIA's driver, or set ",
           "TILELANG_TORCH_CUDA_DRIVER to the library's path.");
    }
    return *found;
  }

  [[noreturn]] static void failed(const char* function, int status) {
    const char* text = nullptr;
    get().library.function<int(int, const char**)>("cuGetErrorString")(status, &text);
    fail(function, " failed with CUDA error ", status, ": ", text == nullptr ? "unknown" : text,
         remedy_for(status));
  }
};

/// Makes a context current. A new thread has none, even after PyTorch has set its device.
class ContextScope {
 public:
  explicit ContextScope(void* context) {
    void* current = nullptr;
    Cuda::get().get_context(&current);
    pushed_ = current != context;
    if (pushed_) Cuda::get().push_context(context);
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    void* popped = nullptr;
    if (pushed_) Cuda::get().pop_context.unchecked(&popped);
  }

 private:
  bool pushed_ = false;
};

int device_handle(int device) {
  int handle = 0;
  Cuda::get().initialize(0);
  Cuda::get().get_device(&handle, device);
  return handle;
}

constexpr int kProcessorCount = 16;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;

int attribute_of(int device, int which) {
  int value = 0;
  Cuda::get().get_attribute(&value, which, device_handle(device));
  return value;
}

/// The one that PyTorch uses too. It is never released, so loaded kernels stay.
void* primary_context(int device) {
  void* context = nullptr;
  Cuda::get().retain_primary_context(&context, device_handle(device));
  return context;
}

int driver_version() {
  int version = 0;
  Cuda::get().get_version(&version);
  return version;
}

// ---- Tensor maps ----

/// The type's CUtensorMapDataType. Narrow integers are only moved, so their sign does not matter.
int tensor_map_type(DType type) {
  using enum DType;
  constexpr DType kFloat64 = Unknown;
  constexpr std::array kInOrder{UInt8, UInt16,  UInt32,  Int32,    UInt64,
                                Int64, Float16, Float32, kFloat64, BFloat16};
  const auto* found = std::ranges::find(kInOrder, type == Int16 ? UInt16 : type);
  return found == kInOrder.end() ? 0 : static_cast<int>(found - kInOrder.begin());
}

/// A map cannot be empty, so an empty tensor becomes one element here: a zero for loads, and
/// another place for stores. Pinned host memory needs no stream to clear it.
void* element_for_empty_tensor(bool written) {
  constexpr size_t kPlaceBytes = 128;
  static std::byte* const places = [] {
    constexpr unsigned kPortableAndMapped = 3;
    const RelaxedCapture<Cuda> relaxed;
    void* memory = nullptr;
    Cuda::get().allocate_pinned(&memory, 2 * kPlaceBytes, kPortableAndMapped);
    return static_cast<std::byte*>(std::memset(memory, 0, 2 * kPlaceBytes));
  }();
  return written ? places + kPlaceBytes : places;
}

void encode_tensor_map(TensorMap& map, const ParameterPlan& parameter, const Arguments& arguments) {
  constexpr uint32_t kRank = 4;
  constexpr std::array<uint32_t, kRank> kEveryElement{1, 1, 1, 1};
  constexpr int kNoInterleave = 0;
  constexpr int kPromote128Bytes = 2;
  constexpr int kFillWithZeros = 0;

  const TensorMapPlan& plan = parameter.map;
  void* data = arguments.tensors[parameter.index].data;
  std::array<uint64_t, kRank> sizes{};
  std::array<uint64_t, kRank - 1> byte_strides{};
  std::array<uint32_t, kRank> box{};
  for (size_t i = 0; i < kRank; ++i) {
    sizes[i] = plan.sizes[i].evaluate(arguments);
    box[i] = plan.box[i];
    if (i > 0) byte_strides[i - 1] = plan.byte_strides[i - 1].evaluate(arguments);
  }
  if (std::ranges::count(sizes, 0) > 0) {
    data = element_for_empty_tensor(parameter.written);
    sizes.fill(1);
    byte_strides.fill(16);
  }
  // CUtensorMapSwizzle counts 0 for none, then 1, 2 and 3 for 32, 64 and 128 bytes.
  const auto swizzle = static_cast<int>(std::bit_width(plan.swizzle_bytes / 32U));
  Cuda::get().encode_tensor_map(&map, tensor_map_type(parameter.dtype), kRank, data, sizes.data(),
                                byte_strides.data(), box.data(), kEveryElement.data(),
                                kNoInterleave, swizzle, kPromote128Bytes, kFillWithZeros);
}

}  // namespace

GpuMemory cuda_memory(int device) {
  const Cuda& cuda = Cuda::get();
  return {.scope = std::make_shared<ContextScope>(primary_context(device)),
          .allocate = cuda.allocate,
          .release = [&cuda](uint64_t address) { cuda.release.unchecked(address); },
          .upload = cuda.upload,
          .download = cuda.download,
          .synchronize = [&cuda] { cuda.synchronize(nullptr); }};
}

Gpu describe_cuda_gpu(int device) {
  std::array<char, 256> name{};
  Cuda::get().get_name(name.data(), name.size() - 1, device_handle(device));
  const int major = attribute_of(device, kCapabilityMajor);
  const int version = driver_version();
  // From Hopper on, the suffix unlocks the instructions that only this architecture has.
  return {name.data(),
          cat("sm_", major, attribute_of(device, kCapabilityMinor), major >= 9 ? "a" : ""),
          attribute_of(device, kProcessorCount),
          cat("CUDA ", version / 1000, ".", version % 1000 / 10, " (", Cuda::get().library.path(),
              ")")};
}

Launcher load_cuda_kernel(const KernelPlan& kernel, const std::string& code, int device) {
  constexpr int kMaxDynamicSharedBytes = 8;
  const Cuda& cuda = Cuda::get();
  void* context = primary_context(device);

  const ContextScope loading(context);
  const RelaxedCapture<Cuda> relaxed;
  void* module = nullptr;
  void* function = nullptr;
  cuda.load_module(&module, code.data());
  cuda.get_function(&function, module, kernel.symbol().c_str());
  cuda.set_function_attribute(function, kMaxDynamicSharedBytes, kernel.shared_bytes);

  const bool starts_early = driver_version() >= kFirstToCaptureEarlyStarts &&
                            attribute_of(device, kCapabilityMajor) >= kFirstToStartEarly;
  const unsigned attributes = starts_early ? 1 : 0;

  return [&kernel, context, function, attributes](int64_t blocks, const Arguments& arguments,
                                                  const Queue& queue) {
    constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();
    require(blocks <= kMaxBlocks, kernel.name, " needs ", blocks, " blocks; a launch can have ",
            kMaxBlocks, ". Split the call.");
    const ContextScope launching(context);
    Parameters parameters(kernel, arguments, encode_tensor_map);
    const LaunchConfig config{{static_cast<unsigned>(blocks), 1, 1},
                              {static_cast<unsigned>(kernel.threads), 1, 1},
                              static_cast<unsigned>(kernel.shared_bytes),
                              queue.stream,
                              &kMayStartEarly,
                              attributes};
    Cuda::get().launch(&config, function, parameters.addresses(), nullptr);
  };
}

}  // namespace tlt::runtime
