// Stacks that take turns on one host thread. A switch saves a few registers and makes no system
// call, which matters because every matrix instruction costs one switch for each lane.
#pragma once

#include <cstddef>

extern "C" void tlt_switch_fiber(void** save, void* resume);

namespace tlt::simulator {

/// The place at which a suspended stack resumes.
class Fiber {
 public:
  /// Makes the next switch to this fiber call `entry(argument)`, which must never return, on the
  /// calling host thread's stack number `stack`. Whatever was on that stack is abandoned.
  void start(size_t stack, void (*entry)(void*), void* argument);

  /// Suspends the caller as this fiber, and resumes `next`.
  void switch_to(const Fiber& next) { tlt_switch_fiber(&stack_pointer_, next.stack_pointer_); }

 private:
  void* stack_pointer_ = nullptr;
};

}  // namespace tlt::simulator
