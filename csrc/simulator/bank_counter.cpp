#include "simulator/bank_counter.h"

#include <algorithm>
#include <bit>

#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt::simulator {

BankCounter::BankCounter(const Target& target, int threads, Statistics& statistics)
    : lanes_(target.lanes),
      banks_(target.banks),
      statistics_(statistics),
      noted_(round_up(threads, lanes_)),
      any_noted_(ceil_div(threads, lanes_)),
      counted_(lanes_),
      addresses_(lanes_),
      requests_(banks_) {
  invariant(is_power_of_two(banks_) && banks_ >= 4 && banks_ <= 64, banks_,
            " banks are not modelled");
  for (const bool is_read : {false, true}) {
    for (int width = 0; width < 5; ++width) {
      groups_[is_read ? 1 : 0][width] = target.lane_groups(1 << width, is_read);
    }
  }
}

void BankCounter::tally(int warp) {
  if (any_noted_[warp] == 0) return;
  any_noted_[warp] = 0;
  const auto noted = std::span(noted_).subspan(static_cast<size_t>(warp) * lanes_, lanes_);
  const auto left = [&](int lane) { return noted[lane].size() - counted_[lane]; };
  std::ranges::fill(counted_, 0);
  while (true) {
    // The lane with the most accesses left has skipped the fewest, so its next one comes first.
    int leader = 0;
    for (int lane = 1; lane < lanes_; ++lane) leader = left(lane) > left(leader) ? lane : leader;
    if (left(leader) == 0) break;
    const LaneAccess& kind = noted[leader][counted_[leader]];
    for (int lane = 0; lane < lanes_; ++lane) {
      addresses_[lane] = -1;
      if (left(lane) == 0) continue;
      const LaneAccess& next = noted[lane][counted_[lane]];
      if (next.site == kind.site && next.bytes == kind.bytes && next.is_read == kind.is_read) {
        addresses_[lane] = next.address;
        ++counted_[lane];
      }
    }
    count_instruction(kind);
  }
  for (auto& accesses : noted) accesses.clear();
}

void BankCounter::count_instruction(const LaneAccess& kind) {
  ++(kind.is_read ? statistics_.shared_reads : statistics_.shared_writes);
  int conflicts = 0;
  for (const auto& group : groups_[kind.is_read ? 1 : 0][std::countr_zero(kind.bytes)]) {
    conflicts += passes(group) - 1;
  }
  if (conflicts == 0) return;
  statistics_.bank_conflicts += conflicts;
  statistics_.conflicts_by_line[to_text(kind.site)] += conflicts;
}

// A pass serves one word of each bank, to any number of lanes. The accesses are aligned and
// equally wide, so two of them meet in their first bank or not at all.
int BankCounter::passes(const std::vector<int>& group) {
  uint64_t used = 0;
  size_t most = 1;
  for (const int lane : group) {
    if (addresses_[lane] < 0) continue;
    const int64_t word = addresses_[lane] / 4;
    const int64_t bank = word & (banks_ - 1);
    std::vector<int64_t>& words = requests_[bank];
    if ((used >> bank & 1) == 0) words.clear();
    used |= uint64_t{1} << bank;
    if (std::ranges::find(words, word) == words.end()) words.push_back(word);
    most = std::max(most, words.size());
  }
  return static_cast<int>(most);
}

}  // namespace tlt::simulator
