// A libamdhip64 whose GPUs are the simulator. It refuses what ROCm refuses, with ROCm 7's codes,
// and also what ROCm would let crash. Work on a stream waits until something needs it finished.
//
// STAND_IN_HIP_DEVICES lists each device's architecture and compute units, with spaces between.
// STAND_IN_HIP_MOST_BLOCKS lowers the limit on a launch's blocks.
// Functions that start with `stand_in_` are for the tests.
#include <algorithm>
#include <cstring>
#include <deque>
#include <limits>
#include <map>
#include <mutex>
#include <new>
#include <sstream>
#include <utility>

#include "runtime/system.h"
#include "simulated_function.h"
#include "support/error.h"

namespace tlt::stand_in {
namespace {

enum Status : int16_t {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidConfiguration = 9,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kContextIsDestroyed = 709,
  kLaunchFailure = 719,
  kForbiddenDuringCapture = 900,
};

constexpr int kRelaxedCapture = 2;
constexpr std::align_val_t kAlignment{256};

struct Refusal : UserError {
  Refusal(int status, const std::string& reason) : UserError(reason), status(status) {}
  int status;
};

template <class... Pieces>
void expect(bool condition, int status, const Pieces&... reason) {
  if (!condition) throw Refusal(status, cat(reason...));
}

struct Stream {
  int device;
  std::vector<std::function<void()>> waiting;
};

struct Gpu {
  std::string architecture;  ///< With features.
  int compute_units;
  Stream null_stream;
  std::map<uint64_t, std::span<std::byte>> allocations;

  [[nodiscard]] std::string processor() const {
    return architecture.substr(0, architecture.find(':'));
  }
};

struct Module {
  int device;
  CodeObject code;
};

struct Function {
  int device;
  SimulatedFunction simulated;
};

struct State {
  State() {
    std::istringstream words(
        runtime::environment("STAND_IN_HIP_DEVICES").value_or("gfx942:sramecc+:xnack- 304"));
    for (Gpu gpu{}; words >> gpu.architecture >> gpu.compute_units; ++gpu.null_stream.device) {
      gpus.push_back(gpu);
    }
  }

  const unsigned most_blocks =
      std::stoi(runtime::environment("STAND_IN_HIP_MOST_BLOCKS").value_or(to_text(INT32_MAX)));
  std::mutex mutex;
  std::vector<Gpu> gpus;
  std::deque<Stream> streams;
  std::deque<Module> modules;
  std::deque<Function> functions;
  std::map<std::string, int> planned_failures;
  bool capturing = false;
  std::string journal;
};

State& state = *new State;
thread_local int current_device = 0;
thread_local int capture_mode = 0;
thread_local int last_error = kSuccess;  // Stays until it is read, as in ROCm 7.
thread_local std::string last_reason;

/// Runs a function's body under the lock. An error that names no status gets `otherwise`.
int call(const char* name, const std::function<void()>& body, int otherwise = kInvalidValue) {
  const std::scoped_lock lock(state.mutex);
  try {
    expect(!state.gpus.empty(), kNoDevice, "there is no device");
    if (const auto planned = state.planned_failures.extract(name)) {
      throw Refusal(planned.mapped(), "the test asked for this");
    }
    body();
    return kSuccess;
  } catch (const std::exception& error) {
    const auto* refusal = dynamic_cast<const Refusal*>(&error);
    last_reason = error.what();
    return last_error = refusal != nullptr ? refusal->status : otherwise;
  }
}

/// Lets other threads call while this one compiles.
struct Unlocked {
  Unlocked() { state.mutex.unlock(); }
  ~Unlocked() { state.mutex.lock(); }
};

template <class T>
T& result(T* pointer) {
  require(pointer != nullptr, "the place for a result is null");
  return *pointer;
}

template <class T>
T& known(std::deque<T>& objects, const void* handle, int status) {
  const auto found =
      std::ranges::find(objects, handle, [](T& each) -> const void* { return &each; });
  expect(found != objects.end(), status, "the handle is unknown");
  return *found;
}

Gpu& gpu_numbered(int device) {
  expect(device >= 0 && device < std::ssize(state.gpus), kInvalidDevice, "no device ", device);
  return state.gpus[device];
}

Stream& stream_of(const void* handle) {
  return handle == nullptr ? state.gpus[current_device].null_stream
                           : known(state.streams, handle, kContextIsDestroyed);
}

void expect_no_capture() {
  expect(!state.capturing || capture_mode == kRelaxedCapture, kForbiddenDuringCapture,
         "a stream is being captured");
}

std::span<std::byte> allocation_holding(int device, uint64_t address, size_t bytes) {
  for (const auto& [begin, memory] : state.gpus[device].allocations) {
    if (address >= begin && address + bytes <= begin + memory.size()) return memory;
  }
  fail(bytes, " bytes at ", address, " are in no allocation of device ", device);
}

void finish(Stream& stream) {
  expect_no_capture();
  try {
    for (const auto& work : std::exchange(stream.waiting, {})) work();
  } catch (const UserError& fault) {
    throw Refusal(kLaunchFailure, fault.what());
  }
}

/// Each feature that the code insists on must be the device's.
bool runs_on(const CodeObject& code, const Gpu& gpu) {
  std::istringstream parts(code.target);
  std::string part;
  bool runs = std::getline(parts, part, ':') && part == gpu.processor();
  while (std::getline(parts, part, ':')) runs &= gpu.architecture.find(part) != std::string::npos;
  return runs;
}

}  // namespace

extern "C" {

// ---- Errors and devices ----

int hipGetLastError() { return std::exchange(last_error, kSuccess); }
const char* hipGetErrorString(int /*status*/) { return last_reason.c_str(); }

int hipRuntimeGetVersion(int* version) {
  return call(__func__, [&] { result(version) = 70'000'000; });
}
int hipGetDeviceCount(int* count) {
  return call(__func__, [&] { result(count) = static_cast<int>(state.gpus.size()); });
}
int hipGetDevice(int* device) {
  return call(__func__, [&] { result(device) = current_device; });
}
int hipSetDevice(int device) {
  return call(__func__, [&] { current_device = gpu_numbered(device).null_stream.device; });
}

/// Fills the fields that we do not model with a pattern, so that a wrong offset shows.
int hipGetDevicePropertiesR0600(char* properties, int device) {
  return call(__func__, [&] {
    const Gpu& gpu = gpu_numbered(device);
    std::memset(&result(properties), 'x', 1472);
    std::strcpy(properties, "Simulated AMD Instinct");
    std::memcpy(properties + 336, &state.most_blocks, sizeof(int));
    std::memcpy(properties + 388, &gpu.compute_units, sizeof(int));
    std::strcpy(properties + 1160, gpu.architecture.c_str());
  });
}

// ---- Streams ----

int hipStreamCreate(void** stream) {
  return call(__func__,
              [&] { result(stream) = &state.streams.emplace_back(Stream{current_device}); });
}
int hipStreamSynchronize(void* stream) {
  return call(__func__, [&] { finish(stream_of(stream)); });
}
int hipThreadExchangeStreamCaptureMode(int* mode) {
  return call(__func__, [&] {
    require(result(mode) >= 0 && *mode <= kRelaxedCapture, "there is no capture mode ", *mode);
    std::swap(*mode, capture_mode);
  });
}

// ---- Memory ----

/// New memory is NaN in every float type.
int hipMalloc(void** pointer, size_t bytes) {
  return call(__func__, [&] {
    expect_no_capture();
    result(pointer) =
        bytes == 0 ? nullptr : std::memset(operator new(bytes, kAlignment), -1, bytes);
    if (bytes == 0) return;
    state.gpus[current_device].allocations[reinterpret_cast<uint64_t>(*pointer)] = {
        static_cast<std::byte*>(*pointer), bytes};
  });
}

int hipFree(void* pointer) {
  return call(__func__, [&] {
    if (pointer == nullptr) return;
    finish(stream_of(nullptr));
    require(state.gpus[current_device].allocations.erase(reinterpret_cast<uint64_t>(pointer)) == 1,
            "the address is not the start of an allocation of the current device");
    operator delete(pointer, kAlignment);
  });
}

int hipMemcpy(void* to, const void* from, size_t bytes, int kind) {
  constexpr int kHostToDevice = 1;
  constexpr int kDeviceToHost = 2;
  return call(__func__, [&] {
    require(kind == kHostToDevice || kind == kDeviceToHost, "a copy of kind ", kind);
    require(to != nullptr && from != nullptr, "a copy has a null address");
    const bool uploads = kind == kHostToDevice;
    allocation_holding(current_device, reinterpret_cast<uint64_t>(uploads ? to : from), bytes);
    finish(stream_of(nullptr));
    std::memcpy(to, from, bytes);
    state.journal += cat(uploads ? "upload " : "download ", bytes, "\n");
  });
}

// ---- Kernels ----

int hipModuleLoadData(void** module, const void* image) {
  const auto load = [&] {
    expect_no_capture();
    expect(module != nullptr && image != nullptr, kInvalidValue, "an argument is null");
    CodeObject code(image);
    const Gpu& gpu = state.gpus[current_device];
    expect(runs_on(code, gpu), kNoBinaryForGpu, "code for ", code.target, " on ", gpu.architecture);
    *module = &state.modules.emplace_back(Module{current_device, std::move(code)});
    state.journal += cat("load on device ", current_device, "\n");
  };
  return call(__func__, load, kInvalidImage);
}

int hipModuleGetFunction(void** function, void* handle, const char* name) {
  return call(__func__, [&] {
    expect_no_capture();
    const Module& module = known(state.modules, handle, kInvalidHandle);
    expect(module.device == current_device, kInvalidDevice, "the module is another device's");
    const auto kernel = std::ranges::find(module.code.kernels, name, &KernelMetadata::name);
    expect(kernel != module.code.kernels.end(), kNotFound, "the module has no ", name);
    const Target& target = target_named(state.gpus[module.device].processor());
    Function compiled = [&] {
      const Unlocked unlocked;
      return Function{module.device, {module.code, *kernel, target}};
    }();
    result(function) = &state.functions.emplace_back(std::move(compiled));
  });
}

int hipModuleLaunchKernel(void* handle, unsigned blocks, unsigned grid_y, unsigned grid_z,
                          unsigned threads, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, void* stream_handle, void** parameters,
                          void** extra) {
  return call(__func__, [&] {
    const Function& function = known(state.functions, handle, kInvalidHandle);
    const KernelMetadata& kernel = function.simulated.metadata;
    Stream& stream = stream_of(stream_handle);
    const int device = stream.device;
    expect(function.device == device, kInvalidDevice, "a kernel of device ", function.device,
           " on a stream of device ", device);
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && shared_bytes == 0,
            "the simulator has one dimension, and no dynamic shared memory");
    require(blocks > 0 && threads > 0 && blocks <= state.most_blocks, "a grid of ", blocks,
            " blocks of ", threads);
    expect(threads <= 1024 && std::in_range<uint32_t>(uint64_t{blocks} * threads),
           kInvalidConfiguration, "a grid of ", blocks, " blocks of ", threads);
    expect(threads <= kernel.most_threads, kLaunchFailure, "the block exceeds the launch bounds");
    require(parameters != nullptr && extra == nullptr, "arguments must be in kernelParams alone");

    stream.waiting.emplace_back([=, &function, segment = function.simulated.pack(parameters)] {
      function.simulated.run(blocks, static_cast<int>(threads), segment, [&](uint64_t address) {
        return allocation_holding(device, address, 1);
      });
    });
    state.journal += cat("launch ", kernel.plain_name(), " on device ", device, " with ", blocks,
                         " blocks in ", stream_handle == nullptr ? "the null" : "a", " stream\n");
  });
}

// ---- For the tests ----

/// A line for each load, copy and launch since the last look.
const char* stand_in_take_journal() {
  static std::string taken;
  const std::scoped_lock lock(state.mutex);
  taken = std::exchange(state.journal, {});
  return taken.c_str();
}

int stand_in_allocations() {
  const std::scoped_lock lock(state.mutex);
  size_t count = 0;
  for (const Gpu& gpu : state.gpus) count += gpu.allocations.size();
  return static_cast<int>(count);
}

void stand_in_fail_once(const char* function, int status) {
  const std::scoped_lock lock(state.mutex);
  state.planned_failures[function] = status;
}

/// Runs what waits on a stream, and keeps it there, as a graph that was captured from it would.
int stand_in_replay(void* stream) {
  return call(__func__, [&] {
    Stream graph = stream_of(stream);
    finish(graph);
  });
}

/// While set, calls are refused as if some stream were being captured in the global mode.
void stand_in_set_capturing(int capturing) {
  const std::scoped_lock lock(state.mutex);
  state.capturing = capturing != 0;
}

}  // extern "C"

}  // namespace tlt::stand_in
