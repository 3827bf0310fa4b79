// A libcuda that runs nothing. It refuses what the real one refuses about contexts and captures,
// and describes what it was asked. Device 0 is an H100 and device 1 a V100.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <vector>

namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidValue = 1;
constexpr int kNotInitialized = 3;
constexpr int kInvalidContext = 201;
constexpr int kForbiddenDuringCapture = 900;
constexpr int kRelaxedCapture = 2;

bool initialized = false;
int primary_contexts[2];
thread_local std::vector<void*> contexts;
thread_local int capture_mode = 0;
std::string journal;
std::map<uint64_t, size_t> allocations;

struct Function {
  void* context;
  int max_shared_bytes = 48 * 1024;
};
std::deque<Function> functions;  // The driver owns them, and a deque never moves one.

void* current_context() { return contexts.empty() ? nullptr : contexts.back(); }

/// As if some stream were always being captured.
int status_of_unsafe_call() {
  if (contexts.empty()) return kInvalidContext;
  return capture_mode == kRelaxedCapture ? kSuccess : kForbiddenDuringCapture;
}

bool is_device_memory(uint64_t address, size_t bytes) {
  for (const auto& [begin, size] : allocations) {
    if (address >= begin && address + bytes <= begin + size) return true;
  }
  return false;
}

template <class T>
void note(const char* label, const T* values, int count) {
  journal += label;
  for (int i = 0; i < count; ++i) journal += " " + std::to_string(values[i]);
  journal += "; ";
}

}  // namespace

extern "C" {

/// What was asked since the last look, and whether this thread's state was restored.
const char* take_journal() {
  static std::string taken;
  taken = journal + (contexts.empty() && capture_mode == 0 ? "restored" : "not restored");
  journal.clear();
  return taken.c_str();
}

int cuInit(unsigned flags) {
  initialized = flags == 0;
  return kSuccess;
}
int cuDriverGetVersion(int* version) {
  *version = 12080;
  return kSuccess;
}
int cuGetErrorString(int /*error*/, const char** text) {
  *text = "refused by the stand-in";
  return kSuccess;
}
int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  if (!initialized) return kNotInitialized;
  return ordinal < 2 ? kSuccess : kInvalidValue;
}
int cuDeviceGetName(char* name, int length, int device) {
  std::snprintf(name, length, "NVIDIA %s", device == 0 ? "H100" : "V100");
  return kSuccess;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == 16) *value = device == 0 ? 114 : 80;
  if (attribute == 75) *value = device == 0 ? 9 : 7;
  if (attribute == 76) *value = 0;
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &primary_contexts[device];
  return kSuccess;
}
int cuCtxGetCurrent(void** context) {
  *context = current_context();
  return kSuccess;
}
int cuCtxPushCurrent_v2(void* context) {
  contexts.push_back(context);
  return kSuccess;
}
int cuCtxPopCurrent_v2(void** context) {
  if (contexts.empty()) return kInvalidContext;
  *context = contexts.back();
  contexts.pop_back();
  return kSuccess;
}
int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kSuccess;
}

int cuMemHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  *memory = std::aligned_alloc(256, bytes);
  return status_of_unsafe_call();
}
int cuMemAlloc_v2(uint64_t* address, size_t bytes) {
  if (contexts.empty()) return kInvalidContext;
  if (bytes == 0) return kInvalidValue;
  *address = reinterpret_cast<uint64_t>(std::aligned_alloc(256, (bytes + 255) / 256 * 256));
  allocations[*address] = bytes;
  return kSuccess;
}
int cuMemFree_v2(uint64_t address) {
  if (contexts.empty()) return kInvalidContext;
  if (allocations.erase(address) == 0) return kInvalidValue;
  std::free(reinterpret_cast<void*>(address));
  if (allocations.empty()) journal += "all freed; ";
  return kSuccess;
}
int cuMemcpyHtoD_v2(uint64_t device, const void* host, size_t bytes) {
  if (contexts.empty()) return kInvalidContext;
  if (!is_device_memory(device, bytes)) return kInvalidValue;
  std::memcpy(reinterpret_cast<void*>(device), host, bytes);
  note("upload", &bytes, 1);
  return kSuccess;
}
int cuMemcpyDtoH_v2(void* host, uint64_t device, size_t bytes) {
  if (contexts.empty()) return kInvalidContext;
  if (!is_device_memory(device, bytes)) return kInvalidValue;
  std::memcpy(host, reinterpret_cast<void*>(device), bytes);
  note("download", &bytes, 1);
  return kSuccess;
}
int cuStreamSynchronize(void* stream) {
  if (contexts.empty()) return kInvalidContext;
  journal += "wait; ";
  return stream == nullptr ? kSuccess : kInvalidValue;
}

int cuModuleLoadData(void** module, const void* /*image*/) {
  *module = current_context();
  return status_of_unsafe_call();
}
int cuModuleGetFunction(Function** function, void* module, const char* /*name*/) {
  *function = &functions.emplace_back(Function{module});
  return status_of_unsafe_call();
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  function->max_shared_bytes = value;
  return attribute == 8 ? kSuccess : kInvalidValue;
}

int cuTensorMapEncodeTiled(void* map, int type, uint32_t rank, void* address, const uint64_t* sizes,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* /*steps*/,
                           int interleave, int swizzle, int /*promotion*/, int fill) {
  if (contexts.empty()) return kInvalidContext;
  bool valid = reinterpret_cast<uintptr_t>(map) % 64 == 0 && address != nullptr &&
               reinterpret_cast<uintptr_t>(address) % 16 == 0 && interleave == 0 && fill == 0;
  for (uint32_t i = 0; i < rank; ++i) valid &= sizes[i] > 0 && (i == 0 || strides[i - 1] % 16 == 0);
  if (!valid) return kInvalidValue;
  if (is_device_memory(reinterpret_cast<uint64_t>(address), 1)) journal += "map of device memory; ";
  note("type", &type, 1);
  note("sizes", sizes, static_cast<int>(rank));
  note("strides", strides, static_cast<int>(rank) - 1);
  note("box", box, static_cast<int>(rank));
  note("swizzle", &swizzle, 1);
  return kSuccess;
}

/// A stream is its name. A kernel on one has an int as its second parameter.
struct LaunchConfig {
  unsigned shape[7];  // The grid, the block and the bytes of shared memory.
  const char* stream;
  const void* attributes;
  unsigned attribute_count;  // The only one asks for an early start, which came with Hopper.
};
int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** parameters,
                     void** extra) {
  if (function->context != current_context()) return kInvalidContext;
  if (extra != nullptr || static_cast<int>(config->shape[6]) > function->max_shared_bytes) {
    return kInvalidValue;
  }
  if (config->attribute_count != (function->context == primary_contexts ? 1 : 0))
    return kInvalidValue;
  note("launch", config->shape, 7);
  if (config->stream != nullptr) note(config->stream, static_cast<int*>(parameters[1]), 1);
  return kSuccess;
}

}  // extern "C"
