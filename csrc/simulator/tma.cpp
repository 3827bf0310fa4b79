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
  std::vector<TensorMap::Chunk> chunks = copy.map->chunks(copy);
  std::erase_if(chunks, [](const TensorMap::Chunk& chunk) { return chunk.bytes == 0; });
  const auto added = add ? std::optional(element_to_add(copy.map->dtype())) : std::nullopt;
  const Access access =
      stores.issue(thread, Access::Kind::TmaStore, [=, this] { complete(chunks, added); });

  const Past past = ordering_.past(thread.index);
  for (const auto& [global, address, bytes] : chunks) {
    global_.check_store(global, bytes);
    shared_.read(access, past, address, bytes);
  }
}

void Tma::complete(const std::vector<TensorMap::Chunk>& chunks, std::optional<Element> added) {
  for (const auto& [global, address, bytes] : chunks) {
    if (!added) {
      std::memcpy(global, shared_.at(address), bytes);
      continue;
    }
    for (uint32_t byte = 0; byte < bytes; byte += bytes_of(*added)) {
      uint32_t addend = 0;
      std::memcpy(&addend, shared_.at(address + byte), bytes_of(*added));
      add_atomically(*added, global + byte, &addend);
    }
  }
}

}  // namespace tlt::simulator
