// Hardware facts, as data. Passes ask a target for capabilities, never for its vendor.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "layout/layout.h"
#include "support/dtype.h"

namespace tlt {

/// Selects the back end and the runtime.
enum class Platform : uint8_t { Cpu, Cuda, Hip };

/// The type in which products of `operand` are summed.
constexpr DType accumulator_for(DType operand) {
  return is_float(operand) ? DType::Float32 : DType::Int32;
}

/// One warp's c[m, n] += a[m, k] b[k, n], as three layouts over its lanes and registers.
struct MatrixInstruction {
  std::string name;           ///< Its wrapper in the prelude.
  std::vector<DType> inputs;  ///< The types that a and b may have.
  Layout a;                   ///< Over (m, k).
  Layout b;                   ///< Over (n, k).
  Layout c;                   ///< Over (m, n).
  /// The hardware computes the transpose of c, so the wrapper takes b before a.
  bool swapped = false;
  /// Any order of k is legal if both operands share it. This many instructions interleave their
  /// k, so that one wide load from shared memory feeds them all.
  int packing = 1;
  /// The hardware wants all of k in both halves of the warp. Fragments still lie as `a` and `b`
  /// say, in half the registers, and the halves trade values just before the instruction.
  bool doubles_operands = false;
  int cycles = 0;           ///< For which it holds a SIMD's matrix pipe, on AMD.
  std::string tf32_name{};  ///< A faster wrapper that truncates float32 operands, if there is one.

  [[nodiscard]] DType result() const { return accumulator_for(inputs.front()); }
  [[nodiscard]] int64_t m() const { return c.extent(0); }
  [[nodiscard]] int64_t n() const { return c.extent(1); }
  [[nodiscard]] int64_t k() const { return a.extent(1); }
};

/// Shared memory serves a warp's access one group of lanes at a time. Only lanes of one group
/// can conflict.
using LaneGroups = std::vector<std::vector<int>>;

/// What one processor does in a cycle, as tuning/estimate.h sees it.
struct Rates {
  double megahertz = 0;
  double products = 0;  ///< Multiply-adds; on a GPU, of 16-bit operands.
  double float32_products = 0;
  double operations = 0;  ///< On single elements.
  double exponentials = 0;
  double shared_bytes = 0;
  double cache_bytes = 0;
  double store_bytes = 0;
  double cached_bytes = 0;    ///< What the last cache holds.
  double memory_bytes = 0;    ///< For the whole card.
  double drawn_bytes = 1e9;   ///< The most of that which one processor can draw.
  double latency = 0;         ///< The cycles of one load from memory.
  double handoff = 0;         ///< The cycles that a step's barriers cost a warp.
  double instructions = 0;    ///< The lanes that issue a vector instruction.
  double matrix_latency = 0;  ///< From the end of a gemm's work until its result can be read.
  double matrix_issue = 0;    ///< The cycles in which a warp starts an asynchronous gemm.
  double matrix_tail = 0;     ///< Those that are left of one when it has read its registers.
  double matrix_queue = 0;    ///< The instructions of such gemms that one scheduler can queue.
  double shared_latency = 0;
  /// How much longer than its share of each unit (analysis/costs.h) a lone warp takes.
  std::array<double, 5> lone_pace{1, 1, 1, 1, 1};
  double chain = 0;   ///< The cycles in which a statement's last instructions drain.
  double branch = 0;  ///< The cycles that a branch costs a warp.
  double barrier = 0;
  double launch = 0;  ///< The cycles that a kernel costs before its first step.
};

struct Target {
  std::string name;  ///< Such as "gfx942", "sm_90a" or "avx2".
  Platform platform = Platform::Cpu;
  std::string card;    ///< The flagship card, which stands in when no device is present.
  int processors = 1;  ///< That card's SMs, compute units or workgroup processors.
  Rates rates;

  // GPUs
  int lanes = 1;  ///< Of a warp or wave.
  int dies = 1;   ///< Each has an L2 cache of its own, and they take a launch's blocks in turn.
  int max_threads = 1024;
  int64_t shared_bytes = 0;            ///< The most that one block can have.
  int64_t processor_shared_bytes = 0;  ///< What the blocks of one processor divide.
  int registers = 0;                   ///< Of one processor, 4 bytes each.
  int thread_registers = 0;            ///< The most that one thread can have.
  int agprs = 0;                       ///< Those of them that only matrix instructions can work on.
  int banks = 32;                      ///< Of shared memory, 4 bytes each.
  LaneGroups wide_read_groups;         ///< For 16-byte reads, where they are not consecutive lanes.
  std::vector<MatrixInstruction> matrix_instructions;  ///< The preferred one first.
  std::string
      instruction_set;  ///< On AMD, the name of the prelude that wraps its own instructions.
  bool matrix_overlaps = true;  ///< Vector instructions can run while a matrix instruction does.
  bool counts_stores = true;    ///< A wait for a load is also one for the stores before it.
  bool warpgroup_gemm = false;  ///< Four warps multiply straight from shared memory (wgmma).
  bool tensor_copies = false;   ///< An engine copies whole tiles (TMA).
  bool async_copies = false;    ///< A thread copies to shared memory without waiting (cp.async).
  bool matrix_loads = false;    ///< A warp loads 8 x 8 matrices, transposed or not (ldmatrix).
  bool buffer_loads = false;    ///< A load or a store can check its own bounds.
  bool integer_max3 =
      false;  ///< One instruction takes the largest of three integers, but not of floats.
  bool pair_arithmetic = false;  ///< One instruction multiplies and adds two 16-bit floats.
  bool rounds_bfloat16 = true;   ///< One instruction rounds a float32 to a bfloat16.

  // CPUs
  int vector_bytes = 16;
  int vector_registers = 16;
  std::vector<std::string> compiler_flags;  ///< What the host compiler needs for this target.

  /// What each of `blocks` blocks on one processor can have. A producer's registers are set aside.
  [[nodiscard]] int64_t shared_bytes_for(int blocks) const;
  [[nodiscard]] int registers_for(int threads, int blocks) const;

  /// The first instruction for operands of a type, with so many rows if there is one.
  [[nodiscard]] const MatrixInstruction* instruction_for(DType operands, int64_t rows = 0) const;
  /// The type that a gemm's operands are given. Without instructions for it, float8 is widened.
  [[nodiscard]] DType multiplied_as(DType operands) const;
  /// The 8-bit float that its matrix instructions take, if any.
  [[nodiscard]] std::optional<DType> float8() const;

  /// The lane groups of a shared-memory access of `bytes` a lane.
  [[nodiscard]] LaneGroups lane_groups(int bytes, bool is_read) const;
};

const std::vector<Target>& all_targets();

/// Throws a UserError that lists the known names.
const Target& target_named(std::string_view name);

}  // namespace tlt
