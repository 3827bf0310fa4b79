// A block's cp.async copies. Each is checked when it is issued, and arrives as late as is legal: in
// its own thread's wait.
#pragma once

#include <array>
#include <deque>
#include <map>

#include "simulator/shared_memory.h"

namespace tlt::simulator {

class AsyncCopies {
 public:
  AsyncCopies(Ordering& ordering, SharedMemory& shared) : ordering_(ordering), shared_(shared) {}

  void issue(const Thread& thread, uint32_t address, const void* data, uint32_t bytes);
  void commit(const Thread& thread) { ++queue_of(thread).committed; }
  void wait(const Thread& thread, int pending);

  /// Throws if a copy has not arrived.
  void finish() const;

 private:
  struct Copy {
    Access access;  // Its time is the number of its group.
    uint32_t address;
    uint32_t bytes;
    std::array<std::byte, kChunkBytes> data;
  };
  struct Queue {
    Agent agent = 0;
    uint32_t committed = 0;
    std::deque<Copy> copies;
  };

  Queue& queue_of(const Thread& thread);

  Ordering& ordering_;
  SharedMemory& shared_;
  std::map<int, Queue> queues_;  // By thread.
};

}  // namespace tlt::simulator
