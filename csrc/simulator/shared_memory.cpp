#include "simulator/shared_memory.h"

#include <algorithm>
#include <array>
#include <bit>

#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt::simulator {
namespace {

using Kind = Access::Kind;

bool is_asynchronous(Kind kind) { return kind >= Kind::TmaSignal; }
bool uses_mbarrier(Kind kind) { return kind == Kind::MbarrierUse || kind == Kind::TmaSignal; }

uint16_t byte_mask(uint32_t address, uint32_t bytes) {
  return ((1U << bytes) - 1) << address % kChunkBytes;
}

std::string first_byte(uint32_t address, uint16_t mask) {
  return cat("shared byte ", address - address % kChunkBytes + std::countr_zero(mask));
}

std::string describe(const Access& access) {
  constexpr std::array kNames = {
      "load",     "store",    "atomic add", "cp.async", "mbarrier_init", "mbarrier operation",
      "TMA load", "TMA load", "TMA store",  "wgmma"};
  return cat("the ", kNames.at(static_cast<size_t>(access.kind)), " by thread ", access.thread,
             " at ", access.site);
}

const char* what_orders(Kind earlier) {
  switch (earlier) {
    case Kind::AsyncCopy:
      return "that thread's copy_async_wait, or a barrier after it,";
    case Kind::TmaLoad:
      return "an mbarrier_wait for that load";
    case Kind::TmaStore:
      return "that thread's tma_wait_read, or a barrier after it,";
    case Kind::Wgmma:
      return "that warp's wgmma_wait, or a barrier or mbarrier after it,";
    default:
      return "a barrier or mbarrier";
  }
}

[[noreturn]] void report_race(const Access& access, const Access& earlier, uint32_t address,
                              uint16_t mask) {
  fail("race on ", first_byte(address, mask), ": ", describe(access), " is not ordered after ",
       describe(earlier), "; ", what_orders(earlier.kind), " is missing");
}

[[noreturn]] void report_mbarrier_overlap(const Access& access, const Access& earlier,
                                          uint32_t address, uint16_t mask) {
  fail(first_byte(address, mask), " serves both as an mbarrier and as data, in ", describe(access),
       " and ", describe(earlier));
}

}  // namespace

SharedMemory::SharedMemory(int bytes) : data_(bytes), chunks_(ceil_div(bytes, kChunkBytes)) {}

void SharedMemory::forget() {
  for (Chunk& chunk : chunks_) {
    chunk.writes.clear();
    chunk.reads.clear();
  }
}

SharedMemory::Chunk& SharedMemory::chunk_at(uint32_t address, uint32_t bytes) {
  if (size_t{address} + bytes > data_.size()) {
    fail("out of bounds: ", bytes, " bytes at shared byte ", static_cast<int32_t>(address),
         ", where the block has ", data_.size());
  }
  if ((address & (std::bit_ceil(bytes) - 1)) != 0) {
    fail("misaligned: ", bytes, " bytes at shared byte ", address);
  }
  return chunks_[address / kChunkBytes];
}

void SharedMemory::read(const Access& access, const Past& past, uint32_t address, uint32_t bytes) {
  Chunk& chunk = chunk_at(address, bytes);
  const uint16_t mask = byte_mask(address, bytes);
  uint16_t unwritten = mask;
  for (const auto& [write, written] : chunk.writes) {
    const uint16_t overlap = written & mask;
    if (overlap == 0) continue;
    unwritten &= ~overlap;
    if (uses_mbarrier(access.kind) != (write.kind == Kind::MbarrierInit)) {
      report_mbarrier_overlap(access, write, address, overlap);
    }
    if (!past.covers(write.stamp)) report_race(access, write, address, overlap);
    if (is_asynchronous(access.kind) && !is_asynchronous(write.kind) &&
        !past.covers(Ordering::fenced(write.stamp))) {
      fail("race on ", first_byte(address, overlap), ": ", describe(access), " may not see ",
           describe(write), "; the writer needs a fence_async before it synchronises");
    }
  }
  if (unwritten != 0) {
    fail(describe(access), " reads unwritten ", first_byte(address, unwritten),
         "; the write is missing, or else the wait for it");
  }

  if (uses_mbarrier(access.kind)) return;  // Nothing may overwrite an mbarrier anyway.
  // Every thread may read one chunk, so its reads are kept in order of their agents.
  const auto agent_of = [](const Record& read) { return read.access.stamp.agent; };
  auto read = std::ranges::lower_bound(chunk.reads, access.stamp.agent, {}, agent_of);
  for (; read != chunk.reads.end() && agent_of(*read) == access.stamp.agent; ++read) {
    const bool continues = read->access.stamp.time == access.stamp.time &&
                           read->access.site == access.site && read->access.kind == access.kind;
    if (continues || (read->bytes & ~mask) == 0) {
      *read = {access, static_cast<uint16_t>(read->bytes | mask)};
      return;
    }
  }
  chunk.reads.insert(read, {access, mask});
}

void SharedMemory::write(const Access& access, const Past& past, uint32_t address, uint32_t bytes) {
  Chunk& chunk = chunk_at(address, bytes);
  const uint16_t mask = byte_mask(address, bytes);
  for (std::vector<Record>* records : {&chunk.reads, &chunk.writes}) {
    for (auto& [earlier, touched] : *records) {
      const uint16_t overlap = touched & mask;
      if (overlap == 0 || (access.kind == Kind::AtomicAdd && earlier.kind == access.kind)) continue;
      if (earlier.kind == Kind::MbarrierInit) {
        report_mbarrier_overlap(access, earlier, address, overlap);
      }
      if (!past.covers(earlier.stamp)) report_race(access, earlier, address, overlap);
      if (is_asynchronous(access.kind) && !is_asynchronous(earlier.kind) &&
          !past.covers(Ordering::fenced(earlier.stamp))) {
        fail("race on ", first_byte(address, overlap), ": ", describe(access), " may overtake ",
             describe(earlier), "; that thread needs a fence_async before it synchronises");
      }
      touched &= ~mask;  // Whatever is ordered after this write is ordered after `earlier`.
    }
    std::erase_if(*records, [](const Record& record) { return record.bytes == 0; });
  }
  chunk.writes.push_back({access, mask});
}

}  // namespace tlt::simulator
