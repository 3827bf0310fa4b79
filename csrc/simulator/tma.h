// A block's TMA engine. A copy is checked when it is issued, and moves its data as late as is
// legal: a load when a wait on its mbarrier passes, a store in the tma_wait_read that covers it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "simulator/async_copies.h"
#include "simulator/global_memory.h"
#include "simulator/mbarriers.h"
#include "simulator/tensor_map.h"

namespace tlt::simulator {

/// Every operation acts for the scheduler's current thread.
class Tma {
 public:
  Tma(Scheduler& scheduler, Ordering& ordering, SharedMemory& shared, const GlobalMemory& global,
      Mbarriers& mbarriers)
      : stores(ordering),
        scheduler_(scheduler),
        ordering_(ordering),
        shared_(shared),
        global_(global),
        mbarriers_(mbarriers) {}

  void load(const TensorCopy& copy, uint32_t barrier);
  void store(const TensorCopy& copy, bool add);

  AsyncCopies stores;

 private:
  void complete(const std::vector<TensorMap::Chunk>& chunks, std::optional<Element> added);

  Scheduler& scheduler_;
  Ordering& ordering_;
  SharedMemory& shared_;
  const GlobalMemory& global_;
  Mbarriers& mbarriers_;
};

}  // namespace tlt::simulator
