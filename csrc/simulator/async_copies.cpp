#include "simulator/async_copies.h"

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace tlt::simulator {

Access AsyncCopies::issue(const Thread& thread, Access::Kind kind, std::function<void()> complete) {
  Queue& queue = queue_of(thread);
  const Access access = access_by(thread, kind, {queue.agent, queue.committed + 1});
  queue.copies.push_back({access, std::move(complete)});
  return access;
}

void AsyncCopies::wait(const Thread& thread, int pending) {
  if (!queues_.contains(thread.index)) return;
  Queue& queue = queue_of(thread);
  if (queue.committed <= static_cast<uint32_t>(pending)) return;
  const Stamp done{queue.agent, queue.committed - pending};
  for (; !queue.copies.empty() && queue.copies.front().access.stamp.time <= done.time;
       queue.copies.pop_front()) {
    queue.copies.front().complete();
  }
  ordering_.learn(thread.index, 1, done);
  queue.awaited = std::max(queue.awaited, done.time);
}

void AsyncCopies::fence(const Thread& thread) {
  if (!queues_.contains(thread.index)) return;
  const Queue& queue = queue_of(thread);
  if (queue.awaited > 0)
    ordering_.learn(thread.index, 1, Ordering::fenced({queue.agent, queue.awaited}));
}

std::pair<Stamp, std::function<void()>> AsyncCopies::hand_over(const Thread& thread) {
  Queue& queue = queue_of(thread);
  return {{queue.agent, ++queue.committed}, [copies = std::exchange(queue.copies, {})] {
            for (const Copy& copy : copies) copy.complete();
          }};
}

void AsyncCopies::finish(const char* what, const char* missing) const {
  for (const auto& [thread, queue] : queues_) {
    if (queue.copies.empty()) continue;
    fail("the block ends before the ", what, " by thread ", thread, " at ",
         queue.copies.front().access.site, " ", missing);
  }
}

AsyncCopies::Queue& AsyncCopies::queue_of(const Thread& thread) {
  const auto [place, is_new] = queues_.try_emplace(thread.index);
  if (is_new) {
    place->second.agent = ordering_.new_agent();
    ordering_.new_agent();  // For `Ordering::fenced`.
  }
  return place->second;
}

}  // namespace tlt::simulator
