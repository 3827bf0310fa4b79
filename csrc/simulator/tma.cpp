#include "simulator/tma.h"

#include <cstring>

#include "simulator/elements.h"
#include "support/error.h"

namespace tlt::simulator {
namespace {

Element element_to_add(DType dtype) {
  switch (dtype) {
    case DType::Float16:
      return Element::Float16;
    case DType::BFloat16:
      return Element::BFloat16;
    case DType::Float32:
      return Element::Float32;
    case DType::Int32:
    case DType::UInt32:
      return Element::Int32;
    default:
      fail("tma_add does not take ", dtype);
  }
}

}  // namespace

void Tma::load(const TensorCopy& copy, uint32_t barrier) {
  const std::vector<TensorMap::Chunk> chunks = copy.map->chunks(copy);
  const auto land = [chunks, &shared = shared_] {
    for (const auto& [global, address, bytes] : chunks) {
      std::memset(shared.at(address), 0, kChunkBytes);
      if (bytes > 0) std::memcpy(shared.at(address), global, bytes);
    }
  };
  const Stamp end =
      mbarriers_.add_load(barrier, static_cast<int>(chunks.size() * kChunkBytes), land);

  const Thread& thread = scheduler_.current();
  const Access access = access_by(thread, Access::Kind::TmaLoad, end);
  const Past past = ordering_.past(thread.index);
  for (const auto& [global, address, bytes] : chunks) {
    if (bytes > 0) global_.check_load(global, bytes);
    shared_.write(access, past, address, kChunkBytes);
  }
}

void Tma::store(const TensorCopy& copy, bool add) {
  for (const int coordinate : copy.coordinates) {
    require(coordinate >= 0, "a TMA store cannot start at the negative coordinate ", coordinate);
  }
  const Thread& thread = scheduler_.current();
  Queue& queue = own_queue();
  Store store{access_by(thread, Access::Kind::TmaStore, {queue.agent, queue.committed + 1}),
              copy.map->chunks(copy), std::nullopt};
  if (add) store.added = element_to_add(copy.map->dtype());
  std::erase_if(store.chunks, [](const TensorMap::Chunk& chunk) { return chunk.bytes == 0; });

  const Past past = ordering_.past(thread.index);
  for (const auto& [global, address, bytes] : store.chunks) {
    global_.check_store(global, bytes);
    shared_.read(store.access, past, address, bytes);
  }
  queue.stores.push_back(std::move(store));
}

void Tma::commit() { ++own_queue().committed; }

void Tma::wait_read(int pending) {
  const auto found = queues_.find(scheduler_.current().index);
  if (found == queues_.end()) return;
  auto& [thread, queue] = *found;
  if (queue.committed <= static_cast<uint32_t>(pending)) return;
  const Stamp done{queue.agent, queue.committed - pending};
  while (!queue.stores.empty() && queue.stores.front().access.stamp.time <= done.time) {
    complete(queue.stores.front());
    queue.stores.pop_front();
  }
  ordering_.learn(thread, 1, done);
}

void Tma::finish() const {
  for (const auto& [thread, queue] : queues_) {
    if (queue.stores.empty()) continue;
    fail("the block ends before the TMA store by thread ", thread, " at ",
         queue.stores.front().access.site,
         " has read its shared memory; a tma_commit or a tma_wait_read is missing");
  }
}

Tma::Queue& Tma::own_queue() {
  const auto [place, is_new] = queues_.try_emplace(scheduler_.current().index);
  if (is_new) place->second.agent = ordering_.new_agent();
  return place->second;
}

void Tma::complete(const Store& store) {
  for (const auto& [global, address, bytes] : store.chunks) {
    if (!store.added) {
      std::memcpy(global, shared_.at(address), bytes);
      continue;
    }
    for (uint32_t byte = 0; byte < bytes; byte += bytes_of(*store.added)) {
      uint32_t addend = 0;
      std::memcpy(&addend, shared_.at(address + byte), bytes_of(*store.added));
      add_atomically(*store.added, global + byte, &addend);
    }
  }
}

}  // namespace tlt::simulator
