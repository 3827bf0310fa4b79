#include "simulator/async_copies.h"

#include <cstring>

#include "support/error.h"

namespace tlt::simulator {

void AsyncCopies::issue(const Thread& thread, uint32_t address, const void* data, uint32_t bytes) {
  Queue& queue = queue_of(thread);
  Copy copy{access_by(thread, Access::Kind::AsyncCopy, {queue.agent, queue.committed + 1}),
            address,
            bytes,
            {}};
  std::memcpy(copy.data.data(), data, bytes);
  shared_.write(copy.access, ordering_.past(thread.index), address, bytes);
  queue.copies.push_back(copy);
}

void AsyncCopies::wait(const Thread& thread, int pending) {
  Queue& queue = queue_of(thread);
  if (queue.committed <= static_cast<uint32_t>(pending)) return;
  const Stamp done{queue.agent, queue.committed - pending};
  for (; !queue.copies.empty() && queue.copies.front().access.stamp.time <= done.time;
       queue.copies.pop_front()) {
    const Copy& copy = queue.copies.front();
    std::memcpy(shared_.at(copy.address), copy.data.data(), copy.bytes);
  }
  ordering_.learn(thread.index, 1, done);
}

void AsyncCopies::finish() const {
  for (const auto& [thread, queue] : queues_) {
    if (queue.copies.empty()) continue;
    fail("the block ends before the cp.async by thread ", thread, " at ",
         queue.copies.front().access.site,
         " has arrived; a copy_async_commit or a copy_async_wait is missing");
  }
}

AsyncCopies::Queue& AsyncCopies::queue_of(const Thread& thread) {
  const auto [place, is_new] = queues_.try_emplace(thread.index);
  if (is_new) place->second.agent = ordering_.new_agent();
  return place->second;
}

}  // namespace tlt::simulator
