#include "simulator/mbarriers.h"

#include <utility>

#include "support/error.h"

namespace tlt::simulator {

constexpr uint32_t kBarrierBytes = 8;
constexpr int kMaxCount = (1 << 20) - 1;  // Of arrivals, and of bytes.

std::string Mbarriers::Barrier::state() const {
  return cat("where phase ", ended, " of the mbarrier at shared byte ", address, " has ", arrived,
             " of ", arrivals, " arrivals and ", loaded_bytes, " of ", expected_bytes, " bytes");
}

void Mbarriers::init(uint32_t address, int arrivals) {
  require(arrivals >= 1 && arrivals <= kMaxCount, "an mbarrier counts 1 to ", kMaxCount,
          " arrivals, not ", arrivals);
  const Thread& thread = scheduler_.current();
  shared_.write(access_by(thread, Access::Kind::MbarrierInit, ordering_.now(thread.index)),
                ordering_.past(thread.index), address, kBarrierBytes);
  Barrier& barrier = barriers_[address];
  barrier.address = address;
  barrier.agent = ordering_.new_agent();
  barrier.arrivals = arrivals;
}

void Mbarriers::arrive(uint32_t address, int expected_bytes, bool from_another_block) {
  Barrier& barrier = use(address, Access::Kind::MbarrierUse);
  require_phase_is_certain(barrier, barrier.ended);
  if (barrier.arrived == barrier.arrivals) fail("one arrival too many, ", barrier.state());
  barrier.expected_bytes += expected_bytes;
  require(expected_bytes >= 0 && barrier.expected_bytes <= kMaxCount, "a phase expects 0 to ",
          kMaxCount, " bytes, not ", barrier.expected_bytes);
  ++barrier.arrived;
  if (from_another_block) barrier.visit = scheduler_.current().site;
  ordering_.release(scheduler_.current().index, barrier.released);
  end_phase_if_complete(barrier);
}

void Mbarriers::wait(uint32_t address, int parity) {
  require(parity == 0 || parity == 1, "a parity is 0 or 1, not ", parity);
  Barrier& barrier = use(address, Access::Kind::MbarrierUse);
  const bool has_ended = static_cast<int>(barrier.ended % 2) != parity;
  if (has_ended && barrier.ended == 0) return;
  const uint32_t phase = has_ended ? barrier.ended - 1 : barrier.ended;
  require_phase_is_certain(barrier, phase);
  if (!has_ended) {
    barrier.waiting.push_back(&scheduler_.current());
    scheduler_.wait_for(barrier);
    if (barrier.ended != phase + 1) fail("the wait missed phase ", phase, ", ", barrier.state());
  }
  for (const Load& load : barrier.landing) load.land();
  barrier.landing.clear();
  barrier.unseen_visit.reset();
  ordering_.acquire(scheduler_.current().index, barrier.past);
  if (barrier.past_copies) unfenced_.emplace(scheduler_.current().index, barrier.past_copies);
}

void Mbarriers::arrive_with_copies(uint32_t address, Stamp copies, std::function<void()> land) {
  Barrier& barrier = use(address, Access::Kind::MbarrierUse);
  barrier.released.include(copies);
  if (!barrier.copies) barrier.copies.emplace();
  barrier.copies->include(Ordering::fenced(copies));
  barrier.loads.push_back({scheduler_.current().site, std::move(land)});
  arrive(address, 0);
}

void Mbarriers::fence_copies() {
  const int thread = scheduler_.current().index;
  while (const auto waited = unfenced_.extract(thread)) ordering_.acquire(thread, waited.mapped());
}

Stamp Mbarriers::add_load(uint32_t address, int bytes, std::function<void()> land) {
  Barrier& barrier = use(address, Access::Kind::TmaSignal);
  require_phase_is_certain(barrier, barrier.ended);
  const Stamp end{barrier.agent, barrier.ended + 1};
  barrier.loaded_bytes += bytes;
  // Bytes that came show that their issuer got this far, even one in another block.
  ordering_.release(scheduler_.current().index, barrier.released);
  barrier.loads.push_back({scheduler_.current().site, std::move(land)});
  end_phase_if_complete(barrier);
  return end;
}

void Mbarriers::finish() const {
  for (const auto& [address, barrier] : barriers_) {
    if (const std::optional<Site> visit = barrier.visit ? barrier.visit : barrier.unseen_visit) {
      fail("the block may end before another's arrival at ", *visit,
           "; an mbarrier_wait for it is missing");
    }
    for (const auto* loads : {&barrier.landing, &barrier.loads}) {
      if (loads->empty()) continue;
      fail("the block ends with the TMA load at ", loads->front().site,
           " in flight; an mbarrier_wait for it is missing");
    }
  }
}

Mbarriers::Barrier& Mbarriers::use(uint32_t address, Access::Kind kind) {
  const Thread& thread = scheduler_.current();
  shared_.read(access_by(thread, kind, ordering_.now(thread.index)), ordering_.past(thread.index),
               address, kBarrierBytes);
  return barriers_.at(address);
}

void Mbarriers::require_phase_is_certain(const Barrier& barrier, uint32_t phase) const {
  require(ordering_.past(scheduler_.current().index).covers({barrier.agent, phase}),
          "race on the mbarrier at shared byte ", barrier.address,
          ": nothing orders this use of phase ", phase, " after the end of phase ", phase - 1,
          "; an mbarrier_wait is missing, or that phase expected too few arrivals or bytes");
}

void Mbarriers::end_phase_if_complete(Barrier& barrier) {
  if (barrier.arrived < barrier.arrivals || barrier.loaded_bytes < barrier.expected_bytes) return;
  if (barrier.loaded_bytes > barrier.expected_bytes) fail("too many bytes, ", barrier.state());
  barrier.released.include({barrier.agent, ++barrier.ended});
  barrier.past = std::make_shared<const Clock>(barrier.released);
  barrier.past_copies = barrier.copies ? std::make_shared<const Clock>(*barrier.copies) : nullptr;
  barrier.copies.reset();
  // Some wait has emptied `landing`, or nobody could have been certain of this phase.
  std::swap(barrier.landing, barrier.loads);
  barrier.unseen_visit = std::exchange(barrier.visit, {});
  barrier.arrived = 0;
  barrier.expected_bytes = barrier.loaded_bytes = 0;
  scheduler_.wake(barrier.waiting);
}

}  // namespace tlt::simulator
