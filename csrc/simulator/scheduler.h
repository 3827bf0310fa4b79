// The threads of one block, each on a fiber. One runs at a time, until it has to wait. The most
// recently woken run first, so a warp gets as far as it can while its registers are in cache.
#pragma once

#include <exception>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "simulator/fiber.h"
#include "simulator/prelude/services.h"

namespace tlt::simulator {

/// "file:line".
std::string to_text(Site site);
inline bool operator==(Site a, Site b) { return a.line == b.line && a.file == b.file; }

/// Something that a thread can wait for.
class Obstacle {
 public:
  /// Why it has not given way, for the report of a deadlock.
  [[nodiscard]] virtual std::string state() const = 0;

 protected:
  ~Obstacle() = default;
};

struct Thread {
  int index = 0;
  int warp = 0;
  int lane = 0;
  const char* instruction = "";  ///< The latest one that can fault or wait.
  Site site{"", 0};              ///< Where that instruction is.
  const void* operands = nullptr;
  const Obstacle* obstacle = nullptr;
  bool exited = false;
  Fiber fiber;

  /// What the thread brought to the collective instruction in which it waits.
  template <class Operands>
  [[nodiscard]] const Operands& brought() const {
    return *static_cast<const Operands*>(operands);
  }
};

/// Throws unless two lanes of a warp are in the same instruction.
void require_converged(const Thread& lane, const Thread& other);

class Scheduler {
 public:
  Scheduler(int threads, int lanes);

  /// Runs `body` as every thread. The first UserError ends the block, and comes out naming its
  /// thread and line. So does a deadlock. The waiting threads' stacks are then abandoned without
  /// unwinding, so nothing on them may own a resource.
  void run(const std::function<void()>& body);

  [[nodiscard]] Thread& current() const { return *current_; }
  [[nodiscard]] std::span<Thread> threads() { return threads_; }
  [[nodiscard]] int warps() const { return static_cast<int>(warps_.size()); }

  /// Suspends the current thread until it is woken.
  void wait_for(const Obstacle& obstacle);
  /// Wakes the threads and empties the list.
  void wake(std::vector<Thread*>& waiting);

  /// A collective instruction: once every lane of the current warp has brought its operands, the
  /// last to come calls `execute(lanes)`, and then all go on. It orders no memory access.
  /// If `execute` waits for something, the whole warp does.
  template <class Execute>
  void with_warp(const void* operands, Execute execute) {
    current_->operands = operands;
    Warp& warp = warps_[current_->warp];
    if (!warp.waiting.empty()) require_converged(*current_, *warp.waiting.front());
    if (warp.waiting.size() + 1 < warp.lanes.size()) {
      warp.waiting.push_back(current_);
      wait_for(warp);
    } else {
      warp.executor = current_;
      execute(std::span<const Thread>(warp.lanes));
      warp.executor = nullptr;
      wake(warp.waiting);
    }
  }

 private:
  struct Warp final : Obstacle {
    std::span<Thread> lanes;
    std::vector<Thread*> waiting;
    const Thread* executor = nullptr;
    [[nodiscard]] std::string state() const override;
  };

  static void thread_main(void* self);
  void switch_to_next();
  [[noreturn]] void report_deadlock() const;

  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::vector<Thread*> ready_;  // The last runs next.
  Thread* current_ = nullptr;
  const std::function<void()>* body_ = nullptr;
  Fiber host_;
  std::exception_ptr fault_;
};

}  // namespace tlt::simulator
