// What the CUDA driver and the HIP runtime have in common.
#pragma once

#include "runtime/library.h"

namespace tlt::runtime {

/// A function of a vendor's library that returns a status, of which zero is success.
/// `Driver::failed(name, status)` throws.
template <class Driver, class... Parameters>
class DriverFunction {
 public:
  DriverFunction(const Library& library, const char* name)
      : name_(name), function_(library.function<int(Parameters...)>(name)) {}

  void operator()(Parameters... parameters) const {
    if (const int status = function_(parameters...); status != 0) Driver::failed(name_, status);
  }

  /// Returns the status: for a caller that expects a failure, or has nobody to tell.
  int unchecked(Parameters... parameters) const { return function_(parameters...); }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

/// CUDA_ERROR_OUT_OF_MEMORY and hipErrorOutOfMemory.
inline constexpr int kOutOfMemory = 2;

/// What follows the driver's own text for a status.
inline const char* remedy_for(int status) {
  return status != kOutOfMemory
             ? ""
             : ". The GPU is out of memory. Free some, and call torch.cuda.empty_cache().";
}

/// CU_STREAM_CAPTURE_MODE_RELAXED and hipStreamCaptureModeRelaxed.
inline constexpr int kRelaxedCaptureMode = 2;

/// While any stream is being captured, a driver refuses calls that a graph could not replay, and
/// spoils the capture. Loading a kernel needs no replay, so this scope lifts the ban for a thread.
template <class Driver>
class RelaxedCapture {
 public:
  RelaxedCapture() { Driver::get().exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { Driver::get().exchange_capture_mode.unchecked(&mode_); }

 private:
  int mode_ = kRelaxedCaptureMode;
};

}  // namespace tlt::runtime
