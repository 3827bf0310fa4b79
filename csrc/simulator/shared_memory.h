// A block's shared memory, which remembers who last wrote each byte and who has read it since.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "simulator/ordering.h"
#include "simulator/scheduler.h"

namespace tlt::simulator {

/// The widest access, and the unit that a swizzle moves.
inline constexpr uint32_t kChunkBytes = 16;

/// Where TMA and wgmma keep the byte at `address`. `swizzle_bytes` is 32, 64, 128, or 16 for none.
constexpr uint32_t swizzled(uint32_t address, uint32_t swizzle_bytes) {
  return address ^ (address >> 3 & (swizzle_bytes - kChunkBytes));
}

struct Access {
  enum class Kind : uint8_t {
    Load,
    Store,
    AtomicAdd,
    AsyncCopy,
    MbarrierInit,
    MbarrierUse,
    TmaSignal,  ///< A TMA load's use of its mbarrier.
    TmaLoad,
    TmaStore,
    Wgmma,
  };
  Site site{};
  Stamp stamp;  ///< Whoever knows this stamp knows that the access is over.
  int16_t thread = 0;
  Kind kind = Kind::Load;
};

/// An access by the instruction that `thread` is in.
inline Access access_by(const Thread& thread, Access::Kind kind, Stamp stamp) {
  return {thread.site, stamp, static_cast<int16_t>(thread.index), kind};
}

/// An access is declared when it is issued, with the past of its issuer, and lies within one chunk.
/// It throws if it is out of bounds, races with an earlier one, or reads what nobody wrote.
class SharedMemory {
 public:
  explicit SharedMemory(int bytes);

  /// Readies the memory for the next block.
  void forget();

  void read(const Access& access, const Past& past, uint32_t address, uint32_t bytes);
  void write(const Access& access, const Past& past, uint32_t address, uint32_t bytes);

  /// The bytes of an access that has been declared.
  [[nodiscard]] std::byte* at(uint32_t address) { return data_.data() + address; }

 private:
  struct Record {
    Access access;
    uint16_t bytes;  // A bit for each byte of the chunk.
  };
  struct Chunk {
    std::vector<Record> writes;
    std::vector<Record> reads;
  };

  Chunk& chunk_at(uint32_t address, uint32_t bytes);

  std::vector<std::byte> data_;
  std::vector<Chunk> chunks_;
};

}  // namespace tlt::simulator
