// A block's TMA engine. A copy is checked when it is issued, and moves its data as late as is
// legal: a load when a wait on its mbarrier passes, a store in the tma_wait_read that covers it.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "simulator/global_memory.h"
#include "simulator/mbarriers.h"
#include "simulator/tensor_map.h"

namespace tlt::simulator {

/// Every operation acts for the scheduler's current thread.
class Tma {
 public:
  Tma(Scheduler& scheduler, Ordering& ordering, SharedMemory& shared, const GlobalMemory& global,
      Mbarriers& mbarriers)
      : scheduler_(scheduler),
        ordering_(ordering),
        shared_(shared),
        global_(global),
        mbarriers_(mbarriers) {}

  void load(const TensorCopy& copy, uint32_t barrier);
  void store(const TensorCopy& copy, bool add);
  void commit();
  void wait_read(int pending);

  /// Throws if some store has not read its shared memory.
  void finish() const;

 private:
  struct Store {
    Access access;  // Its time is the number of its group.
    std::vector<TensorMap::Chunk> chunks;
    std::optional<Element> added;
  };
  struct Queue {
    Agent agent = 0;
    uint32_t committed = 0;
    std::deque<Store> stores;
  };

  Queue& own_queue();
  void complete(const Store& store);

  Scheduler& scheduler_;
  Ordering& ordering_;
  SharedMemory& shared_;
  const GlobalMemory& global_;
  Mbarriers& mbarriers_;
  std::map<int, Queue> queues_;  // By thread.
};

}  // namespace tlt::simulator
