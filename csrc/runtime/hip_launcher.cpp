// Prototypes are those of hip_runtime_api.h in ROCm 6 and 7. Handles are void*, enums are int.
#include <algorithm>
#include <bit>
#include <cstddef>
#include <limits>

#include "runtime/driver_function.h"
#include "runtime/launcher.h"
#include "runtime/parameters.h"
#include "runtime/staging.h"
#include "support/error.h"

namespace tlt::runtime {
namespace {

constexpr int kNoDevice = 100;
constexpr int kHostToDevice = 1;
constexpr int kDeviceToHost = 2;

/// The fields that we read of hipDeviceProp_tR0600, whose layout its name fixes.
struct alignas(8) DeviceProperties {
  std::array<char, 256> name;
  std::array<std::byte, 80> before_largest_grid;
  std::array<unsigned, 3> largest_grid;
  std::array<std::byte, 40> before_compute_units;
  int compute_units;
  std::array<std::byte, 768> before_architecture;
  std::array<char, 256> architecture;  ///< With features, as in "gfx942:sramecc+:xnack-".
  std::array<std::byte, 56> rest;
};
static_assert(offsetof(DeviceProperties, largest_grid) == 336);
static_assert(offsetof(DeviceProperties, compute_units) == 388);
static_assert(offsetof(DeviceProperties, architecture) == 1160);
static_assert(sizeof(DeviceProperties) == 1472);

struct Hip {
  template <class... Parameters>
  using Function = DriverFunction<Hip, Parameters...>;

  Library library;
  Function<DeviceProperties*, int> get_properties{library, "hipGetDevicePropertiesR0600"};
  Function<int*> get_version{library, "hipRuntimeGetVersion"};
  Function<int*> count_devices{library, "hipGetDeviceCount"};
  Function<int*> get_device{library, "hipGetDevice"};
  Function<int> set_device{library, "hipSetDevice"};
  Function<> clear_error{library, "hipGetLastError"};
  Function<int*> exchange_capture_mode{library, "hipThreadExchangeStreamCaptureMode"};
  Function<void**, size_t> allocate{library, "hipMalloc"};
  Function<void*> release{library, "hipFree"};
  Function<void*, const void*, size_t, int> copy{library, "hipMemcpy"};
  Function<void*> synchronize{library, "hipStreamSynchronize"};
  Function<void**, const void*> load_module{library, "hipModuleLoadData"};
  Function<void**, void*, const char*> get_function{library, "hipModuleGetFunction"};
  Function<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
           void**, void**>
      launch{library, "hipModuleLaunchKernel"};

  static const Hip& get() {
    static const Hip hip{find_library()};
    return hip;
  }

  static Library find_library() {
    std::string refusals;
    const std::optional<Library> found = Library::find({.variable = "TILELANG_TORCH_HIP_RUNTIME",
                                                        .stem = "libamdhip64",
                                                        .releases = {7, 6},
                                                        .function = "hipGetDevice",
                                                        .toolkit = kRocm},
                                                       &refusals);
    if (!found) {
      fail("no usable libamdhip64.so was found. Install ROCm 6 or later, or set ",
           "TILELANG_TORCH_HIP_RUNTIME to the library's path.", refusals);
    }
    return *found;
  }

  /// ROCm 7 renumbered the errors of a launch, so none of those is interpreted.
  [[noreturn]] static void failed(const char* function, int status) {
    get().clear_error.unchecked();  // Or PyTorch's next launch would report it again.
    const char* text = get().library.function<const char*(int)>("hipGetErrorString")(status);
    fail(function, " failed with HIP error ", status, ": ", text == nullptr ? "unknown" : text,
         remedy_for(status));
  }
};

/// Makes a device current: modules and the null stream belong to the current one.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    Hip::get().get_device(&previous_);
    if (previous_ != device_) Hip::get().set_device(device_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ != device_) Hip::get().set_device.unchecked(previous_);
  }

 private:
  int device_;
  int previous_ = 0;
};

void require_a_device() {
  const Hip& hip = Hip::get();
  int count = 0;
  const int status = hip.count_devices.unchecked(&count);
  if (status != 0 && status != kNoDevice) Hip::failed("hipGetDeviceCount", status);
  if (status == 0 && count > 0) return;
  hip.clear_error.unchecked();
  fail(hip.library.path(), " finds no AMD GPU. Check that you can open /dev/kfd and /dev/dri, and ",
       "that neither HIP_VISIBLE_DEVICES nor ROCR_VISIBLE_DEVICES hides it.");
}

DeviceProperties properties_of(int device) {
  DeviceProperties properties{};
  Hip::get().get_properties(&properties, device);
  return properties;
}

/// The hardware counts a grid in threads, in 32 bits. With a power of two, each launch deals its
/// blocks to the dies as a single one would.
int64_t most_blocks_a_launch(int device, int threads) {
  return std::bit_floor(std::clamp(properties_of(device).largest_grid[0], 1U,
                                   std::numeric_limits<unsigned>::max() / threads));
}

std::string describe_runtime() {
  int version = 0;
  Hip::get().get_version(&version);
  return cat("HIP ", version / 10'000'000, ".", version / 100'000 % 100, ".", version % 100'000,
             " (", Hip::get().library.path(), ")");
}

}  // namespace

GpuMemory hip_memory(int device) {
  static const Hip& hip = Hip::get();
  GpuMemory memory{std::make_shared<DeviceScope>(device)};
  memory.allocate = [](uint64_t* address, size_t bytes) {
    void* allocation = nullptr;
    hip.allocate(&allocation, bytes);
    *address = std::bit_cast<uint64_t>(allocation);
  };
  memory.release = [](uint64_t address) {
    if (hip.release.unchecked(std::bit_cast<void*>(address)) != 0) hip.clear_error.unchecked();
  };
  memory.upload = [](uint64_t to, const void* from, size_t bytes) {
    hip.copy(std::bit_cast<void*>(to), from, bytes, kHostToDevice);
  };
  memory.download = [](void* to, uint64_t from, size_t bytes) {
    hip.copy(to, std::bit_cast<void*>(from), bytes, kDeviceToHost);
  };
  memory.synchronize = [] { hip.synchronize(nullptr); };
  return memory;
}

Gpu describe_hip_gpu(int device) {
  require_a_device();
  const DeviceProperties properties = properties_of(device);
  const std::string architecture = properties.architecture.data();
  return {properties.name.data(), architecture.substr(0, architecture.find(':')),
          properties.compute_units, describe_runtime()};
}

Launcher load_hip_kernel(const KernelPlan& kernel, const std::string& code, int device) {
  const DeviceScope loading(device);
  const RelaxedCapture<Hip> relaxed;
  void* module = nullptr;
  void* function = nullptr;
  Hip::get().load_module(&module, code.data());
  Hip::get().get_function(&function, module, kernel.symbol().c_str());
  const int64_t most = most_blocks_a_launch(device, kernel.threads);

  return [&kernel, device, function, most](int64_t blocks, const Arguments& arguments,
                                           const Queue& queue) {
    constexpr unsigned kDynamicSharedBytes = 0;  // The source declares all that it uses.
    const DeviceScope launching(device);
    for (Arguments part = arguments; part.first_block < blocks; part.first_block += most) {
      Parameters parameters(kernel, part);
      Hip::get().launch(function, std::min(most, blocks - part.first_block), 1, 1, kernel.threads,
                        1, 1, kDynamicSharedBytes, queue.stream, parameters.addresses(), nullptr);
    }
  };
}

}  // namespace tlt::runtime
