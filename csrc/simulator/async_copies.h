// Copies that each thread commits in groups: a block's cp.async, or its TMA stores. They move their
// data as late as is legal, in their own thread's wait.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "simulator/shared_memory.h"

namespace tlt::simulator {

class AsyncCopies {
 public:
  explicit AsyncCopies(Ordering& ordering) : ordering_(ordering) {}

  /// Returns the copy's access, for the caller to declare. Its time is the number of its group.
  Access issue(const Thread& thread, Access::Kind kind, std::function<void()> complete);
  void commit(const Thread& thread) { ++queue_of(thread).committed; }
  void wait(const Thread& thread, int pending);
  /// The thread's fence_async, which covers the copies that it has waited for.
  void fence(const Thread& thread);
  /// Gives the thread's copies up to an mbarrier: their stamp, and a function that completes them.
  std::pair<Stamp, std::function<void()>> hand_over(const Thread& thread);
  /// Throws if a copy is not complete. `what` names it, and `missing` ends the message.
  void finish(const char* what, const char* missing) const;

 private:
  struct Copy {
    Access access;
    std::function<void()> complete;
  };
  struct Queue {
    Agent agent = 0;
    uint32_t committed = 0;
    uint32_t awaited = 0;
    std::deque<Copy> copies;
  };

  Queue& queue_of(const Thread& thread);

  Ordering& ordering_;
  std::map<int, Queue> queues_;  // By thread.
};

}  // namespace tlt::simulator
