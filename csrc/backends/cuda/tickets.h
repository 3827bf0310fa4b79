// Atomic adds that happen in a fixed order, so that their sum repeats bit for bit:
//
//     copy share -> sum[..] atomic     =>    call $counter_wait(&counts[i], n * warps)
//         ticket n at counts[i]              copy share -> sum[..] atomic
//                                            call $counter_raise(&counts[i], 1)
//
// The counter counts warps, so none waits for another of its own block.
#pragma once

#include "lowering/threads.h"

namespace tlt {

/// For an addition of which each warp does its own part.
Block by_ticket(const Copy::Ticket& ticket, Block addition, const Threads& threads);

/// The same for a server (tma_stores.h). It must free its buffer as soon as TMA has read it, so it
/// counts an addition only ahead of the next one, or at its own end.
class ServedTickets {
 public:
  ServedTickets(std::string counters, Threads& threads);

  /// For the server's first lane, ahead of an addition.
  [[nodiscard]] Block admit(const Copy::Ticket& ticket) const;
  [[nodiscard]] Block around(Block server) const;

 private:
  [[nodiscard]] Block count_last() const;

  std::string counters_;
  const Threads& threads_;
  std::string owed_;  ///< A register with the offset of the counter to raise, or -1.
};

}  // namespace tlt
