// Stacks that take turns on one host thread. Every matrix instruction costs one switch for each
// lane. The switch is ours because Boost publishes nothing that pip installs, and libc's slow a
// simulated GEMM or attention on x86-64: swapcontext 2.3 to 5 times, longjmp 1.2 to 1.6 times.
#pragma once

#include <cstddef>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#elif defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
#endif

extern "C" void tlt_switch_fiber(void** save, void* resume);

namespace tlt::simulator {

/// The place at which a suspended stack resumes.
class Fiber {
 public:
  /// Makes the next switch to this fiber call `entry(argument)`, which must never return, on the
  /// calling host thread's stack number `stack`. Whatever was on that stack is abandoned.
  void start(size_t stack, void (*entry)(void*), void* argument);

  /// Suspends the caller as this fiber, and resumes `next`.
  void switch_to(const Fiber& next) {
#ifdef __SANITIZE_ADDRESS__
    // An exception cleans up the stack that the sanitizer takes for the current one.
    void* fake_stack = nullptr;
    __sanitizer_start_switch_fiber(&fake_stack, next.bottom_, next.bytes_);
    __sanitizer_finish_switch_fiber(fake_stack, &bottom_, &bytes_);
#elif defined(__SANITIZE_THREAD__)
    // Calls that never return would fill the host's record of calls, so the fibers share another.
    if (bottom_ == nullptr) {
      void* host = __tsan_get_current_fiber();
      void* fibers = __tsan_create_fiber(0);
      __tsan_switch_to_fiber(fibers, 0);
      tlt_switch_fiber(&stack_pointer_, next.stack_pointer_);
      __tsan_switch_to_fiber(host, 0);
      return __tsan_destroy_fiber(fibers);
    }
#endif
    tlt_switch_fiber(&stack_pointer_, next.stack_pointer_);
  }

 private:
  void* stack_pointer_ = nullptr;
  const void* bottom_ = nullptr;  ///< The stack's extent, for sanitizers.
  size_t bytes_ = 0;
};

}  // namespace tlt::simulator
