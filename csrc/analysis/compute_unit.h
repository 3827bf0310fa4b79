// A cycle model of one CDNA compute unit, or RDNA workgroup processor, whose waves all run the same
// loop.
//
// Each of its four SIMDs has a turn every fourth cycle. In a turn a wave issues one instruction at
// most, and so does each port: vector, scalar, LDS and memory. A 16-cycle MFMA thus leaves a lone
// wave three turns for everything else:
//
//     cycle   0     4     8     12    16    20    24    28    32    36
//     wave    mfma  read  add   add   mfma  add   add   add   wait  mfma
//     pipe    ======================  ======================  idle  ====
//
// On RDNA every cycle is a turn, and a WMMA holds the vector port for as long as it runs.
//
// An instruction waits for its port and for a Wait, never for a register. The model knows no
// addresses, and so no bank conflict or cache miss; nor instruction fetch, nor the power limit.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace tlt {

struct Target;

struct Instruction {
  enum class Kind : uint8_t {
    Matrix,
    Vector,
    Packed,  ///< On pairs of float32. It cannot start while the matrix pipe works.
    Transcendental,
    SharedRead,
    SharedWrite,
    Permute,  ///< Moves data between lanes through LDS's crossbar.
    Load,
    Store,
    Atomic,
    Scalar,  ///< Also a branch that is not taken.
    Wait,
    Nop,
    Barrier,
    Jump,  ///< A branch that is taken, such as the one that ends the loop.
    Priority
  };

  Kind kind = Kind::Scalar;
  /// The cycles of a Matrix or a Nop, the dwords a lane of an access, or a Priority's level.
  int size = 0;
  int memory_left = 63;  ///< The accesses to memory that a Wait leaves in flight (vmcnt).
  int shared_left = 15;  ///< Those to LDS (lgkmcnt).
};

/// In cycles, for gfx942. Up to `shared_latency` they rest on published figures. The others are
/// guesses.
struct UnitTimings {
  int turn = 4;
  bool matrix_overlaps = true;  ///< These two are the target's.
  bool counts_stores = true;
  int transcendental = 16;
  double bank_cycles = 2;  ///< For a dword of each lane. The bus of two SIMDs takes twice as long.
  int shared_latency = 40;
  int shared_queue = 8;  ///< The LDS instructions that two SIMDs can have under way.
  int load_latency = 600;
  int store_latency = 1200;   ///< Of an atomic too.
  int address_backlog = 128;  ///< With more work than this, the address path refuses an access.
  int barrier = 16;
  int jump = 16;
};

UnitTimings unit_timings(const Target& target);

/// The blocks that a unit has room for, if each thread takes `registers`.
int resident_blocks(const Target& target, int threads, int registers, int64_t shared_bytes);

/// What the waves of a SIMD are busy with while its matrix pipe is idle.
enum class Stall : uint8_t {
  Vector,
  Scalar,  ///< Also the turns that a Wait, a Nop or a Jump takes.
  SharedIssue,
  SharedWait,
  MemoryIssue,
  MemoryWait,
  Barrier,
  NoWave
};
inline constexpr size_t kStalls = static_cast<size_t>(Stall::NoWave) + 1;

/// One step, in which every wave goes round the loop once. The figures are the mean SIMD's.
struct LoopPrice {
  double cycles = 0;
  double matrix_cycles = 0;
  std::array<double, kStalls> idle{};

  [[nodiscard]] double idle_for(Stall cause) const { return idle.at(static_cast<size_t>(cause)); }
  [[nodiscard]] double matrix_share() const { return cycles > 0 ? matrix_cycles / cycles : 0; }
};

/// The steady state of `blocks` blocks of `waves` waves. Each block has a barrier of its own.
LoopPrice price_loop(std::span<const Instruction> loop, int waves, const UnitTimings& timings = {},
                     int blocks = 1);

}  // namespace tlt
