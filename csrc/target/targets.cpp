// The table of targets.
#include <algorithm>
#include <array>
#include <numeric>

#include "support/error.h"
#include "target/matrix_instructions.h"
#include "target/target.h"

namespace tlt {
namespace {

constexpr int64_t kReservedByCuda = 1024;  // Bytes of shared memory, for each block.

/// For ds_read_b128, from AMD's "Avoiding LDS Bank Conflicts on AMD GPUs Using CK-Tile".
LaneGroups cdna3_wide_reads() {
  LaneGroups groups;
  for (const int half : {0, 32}) {
    for (const auto& [first, second] : {std::pair{0, 20}, {4, 16}, {8, 28}, {12, 24}}) {
      std::vector<int>& group = groups.emplace_back();
      for (int i = 0; i < 4; ++i) group.insert(group.end(), {half + first + i, half + second + i});
    }
  }
  return groups;
}

/// The same for CDNA4's 64 banks, as "HipKittens: Fast and Furious AMD Kernels" measured them.
LaneGroups cdna4_wide_reads() {
  LaneGroups groups(4);
  for (int i = 0; i < 64; ++i) {
    constexpr std::array kGroupOfFour{0, 1, 1, 0, 1, 0, 0, 1};
    groups[i / 32 * 2 + kGroupOfFour.at(i % 32 / 4)].push_back(i);
  }
  return groups;
}

Target cpu(std::string name, int vector_bytes, int vector_registers,
           std::vector<std::string> flags) {
  Target target;
  target.name = std::move(name);
  target.card = "CPU";
  target.vector_bytes = vector_bytes;
  target.vector_registers = vector_registers;
  const double lanes = vector_bytes / 4.0;
  target.rates = {.megahertz = 3000,
                  .products = 2 * lanes,
                  .operations = 2 * lanes,
                  .exponentials = lanes / 8,
                  .cache_bytes = 8,
                  .latency = 40};
  // None of these gives up an infinity or a NaN, or reorders a sum.
  target.compiler_flags = {"-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno",
                           "-fno-trapping-math"};
  target.compiler_flags.insert(target.compiler_flags.end(), flags.begin(), flags.end());
  return target;
}

Target avx512() {
  return cpu("avx512", 64, 32,
             {"-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c",
              "-mprefer-vector-width=512"});
}

Target avx512_bf16() {
  Target target = avx512();
  target.name = "avx512_bf16";
  target.compiler_flags.emplace_back("-mavx512bf16");
  target.matrix_instructions = {bfloat16_dot_product()};
  return target;
}

Target gfx942() {
  Target target;
  target.name = "gfx942";
  target.platform = Platform::Hip;
  target.card = "MI300X";
  target.processors = 304;
  target.lanes = 64;
  target.dies = 8;
  target.shared_bytes = target.processor_shared_bytes = 65536;
  target.registers = 131072;
  target.thread_registers = 512;
  target.agprs = 256;
  target.instruction_set = "cdna";
  // From the data sheet. The figures for caches and delays are guesses, which nothing has
  // confirmed.
  target.rates = {.megahertz = 2100,
                  .products = 1024,
                  .float32_products = 128,
                  .operations = 64,
                  .exponentials = 16,
                  .shared_bytes = 128,
                  .cache_bytes = 64,
                  .store_bytes = 32,
                  .cached_bytes = 256e6,
                  .memory_bytes = 2500,
                  .latency = 800,
                  .handoff = 100,
                  .instructions = 64,
                  .matrix_latency = 16,
                  .shared_latency = 64,
                  .chain = 4,
                  .branch = 16,
                  .barrier = 100,
                  .launch = 6000};
  target.wide_read_groups = cdna3_wide_reads();
  target.matrix_instructions = mfma_instructions(byte_mfmas(DType::Float8Z));
  target.buffer_loads = true;
  target.rounds_bfloat16 = false;
  return target;
}

/// One die of the card is one device. Its lane groups are assumed to be gfx942's.
Target gfx90a() {
  Target target = gfx942();
  target.name = "gfx90a";
  target.card = "MI250X";
  target.processors = 110;
  target.dies = 1;
  target.rates.megahertz = 1700;
  target.rates.products = 512;
  target.rates.memory_bytes = 960;
  target.rates.cached_bytes = 8e6;
  target.matrix_instructions = mfma_instructions({mfma(16, 16, {DType::Int8})});
  for (MatrixInstruction& row : target.matrix_instructions) {
    if (row.inputs[0] != DType::Float32) row.cycles *= 2;
  }
  return target;
}

Target gfx950() {
  Target target = gfx942();
  target.name = "gfx950";
  target.card = "MI355X";
  target.processors = 256;
  target.shared_bytes = target.processor_shared_bytes = 163840;
  target.banks = 64;
  target.rates.megahertz = 2400;
  target.rates.products = 2048;
  target.rates.shared_bytes = 256;
  target.rates.memory_bytes = 3300;
  target.wide_read_groups = cdna4_wide_reads();
  target.matrix_instructions = mfma_instructions(byte_mfmas(DType::Float8));
  target.matrix_instructions.insert(target.matrix_instructions.begin(),
                                    {mfma(16, 32, halves()), mfma(32, 16, halves())});
  target.rounds_bfloat16 = true;
  return target;
}

/// What tells the cards of one RDNA generation apart. Clocks and bandwidths are the data sheets'.
struct Radeon {
  std::string name;
  std::string card;
  int workgroup_processors;  ///< Each is two compute units. HIP counts these.
  double megahertz;
  double gigabytes_a_second;
  double cached_megabytes;
  int simd_registers = 1536;  ///< For each lane.
};

Target rdna3(const Radeon& card) {
  Target target;
  target.name = card.name;
  target.platform = Platform::Hip;
  target.card = card.card;
  target.processors = card.workgroup_processors;
  target.lanes = 32;
  target.shared_bytes = 65536;
  target.processor_shared_bytes = 131072;
  target.registers = 4 * target.lanes * card.simd_registers;
  target.thread_registers = 256;
  target.instruction_set = "rdna";
  target.rates = gfx942().rates;  // For the guesses.
  target.rates.megahertz = card.megahertz;
  target.rates.products = 512;
  target.rates.operations = target.rates.instructions = 128;
  target.rates.exponentials = 32;
  target.rates.shared_bytes = 256;
  target.rates.cached_bytes = card.cached_megabytes * 1e6;
  target.rates.memory_bytes = 1000 * card.gigabytes_a_second / card.megahertz;
  target.matrix_instructions = wmma_instructions(false);
  target.buffer_loads = true;
  target.matrix_overlaps = target.counts_stores = target.rounds_bfloat16 = false;
  return target;
}

Target rdna4(const Radeon& card) {
  Target target = rdna3(card);
  target.rates.products = 1024;
  target.matrix_instructions = wmma_instructions(true);
  return target;
}

Target sm_90a() {
  Target target;
  target.name = "sm_90a";
  target.platform = Platform::Cuda;
  target.card = "H100";
  target.processors = 132;
  target.lanes = 32;
  target.shared_bytes = 232448;
  target.processor_shared_bytes = target.shared_bytes + kReservedByCuda;
  target.registers = 65536;
  target.thread_registers = 255;
  // The rates of the matrix cores, the exponentials and the two memories on the chip are the
  // hardware's. The others were fitted to an H100's timings of 518 kernels on 41 shapes.
  target.rates = {.megahertz = 1750,
                  .products = 2048,
                  .float32_products = 128,
                  .operations = 256,
                  .exponentials = 16,
                  .shared_bytes = 128,
                  .cache_bytes = 64,
                  .store_bytes = 12,
                  .cached_bytes = 40e6,
                  .memory_bytes = 1650,
                  .drawn_bytes = 26,
                  .latency = 1200,
                  .handoff = 120,
                  .instructions = 128,
                  .matrix_latency = 60,
                  .matrix_issue = 80,
                  .matrix_tail = 140,
                  .matrix_queue = 8,
                  .shared_latency = 30,
                  .lone_pace = {1, 1, 1.3, 1.7, 1},
                  .chain = 2,
                  .branch = 10,
                  .barrier = 20,
                  .launch = 1600};
  target.matrix_instructions = mma_instructions();
  target.matrix_instructions.insert(target.matrix_instructions.end(),
                                    {byte_mma(DType::Int8), byte_mma(DType::Float8)});
  target.async_copies = true;
  target.matrix_loads = true;
  target.pair_arithmetic = true;
  target.warpgroup_gemm = true;
  target.tensor_copies = true;
  target.integer_max3 = true;
  return target;
}

/// Any NVIDIA card from the A100 on, by mma.sync and cp.async. The H100's rates stand in for those
/// that only rank configurations.
Target general_nvidia(std::string name, std::string card, int processors, int64_t kilobytes) {
  Target target = sm_90a();
  target.name = std::move(name);
  target.card = std::move(card);
  target.processors = processors;
  target.shared_bytes = kilobytes * 1024;
  target.processor_shared_bytes = target.shared_bytes + kReservedByCuda;
  target.rates.products = 1024;
  target.matrix_instructions.pop_back();  // Not all of them have float8.
  target.warpgroup_gemm = target.tensor_copies = target.integer_max3 = false;
  return target;
}

}  // namespace

int64_t Target::shared_bytes_for(int blocks) const {
  const int64_t reserved = platform == Platform::Cuda ? kReservedByCuda : 0;
  return std::min(shared_bytes, processor_shared_bytes / blocks - reserved);
}

int Target::registers_for(int threads, int blocks) const {
  if (!warpgroup_gemm) return std::min(thread_registers, registers / blocks / threads);
  constexpr int kProducer = 128 * 24;
  const int at_launch = registers / blocks / (threads + 128) / 8 * 8;
  return std::min(thread_registers, (at_launch * (threads + 128) - kProducer) / threads / 8 * 8);
}

const MatrixInstruction* Target::instruction_for(DType operands, int64_t rows) const {
  const MatrixInstruction* first = nullptr;
  for (const MatrixInstruction& row : matrix_instructions) {
    if (std::ranges::count(row.inputs, operands) == 0) continue;
    if (row.m() == rows) return &row;
    if (first == nullptr) first = &row;
  }
  return first;
}

DType Target::multiplied_as(DType operands) const {
  const bool is_widened =
      is_float8(operands) && platform != Platform::Cpu && instruction_for(operands) == nullptr;
  return is_widened ? DType::Float16 : operands;
}

std::optional<DType> Target::float8() const {
  for (const MatrixInstruction& row : matrix_instructions) {
    if (is_float8(row.inputs[0])) return row.inputs[0];
  }
  return std::nullopt;
}

LaneGroups Target::lane_groups(int bytes, bool is_read) const {
  if (bytes == 16 && is_read && !wide_read_groups.empty()) return wide_read_groups;
  const int size = std::min(lanes, 4 * banks / std::max(bytes, 4));
  LaneGroups groups(lanes / size, std::vector<int>(size));
  for (size_t i = 0; i < groups.size(); ++i) {
    std::iota(groups[i].begin(), groups[i].end(), static_cast<int>(i) * size);
  }
  return groups;
}

const std::vector<Target>& all_targets() {
  static const std::vector<Target> targets{
      gfx942(),
      gfx90a(),
      gfx950(),
      rdna3({"gfx1100", "RX 7900 XTX", 48, 2500, 960, 96}),
      rdna3({"gfx1101", "RX 7800 XT", 30, 2430, 624, 64}),
      rdna3({"gfx1102", "RX 7600", 16, 2655, 288, 32, 1024}),
      rdna3({"gfx1150", "Radeon 890M", 8, 2900, 120, 2, 1024}),
      rdna3({"gfx1151", "Radeon 8060S", 20, 2900, 256, 32}),
      rdna4({"gfx1200", "RX 9060 XT", 16, 3130, 320, 32}),
      rdna4({"gfx1201", "RX 9070 XT", 32, 2970, 640, 64}),
      sm_90a(),
      general_nvidia("sm_80", "A100", 108, 163),
      general_nvidia("sm_86", "RTX 3090", 82, 99),
      general_nvidia("sm_90", "H100 without wgmma and TMA", 132, 227),
      general_nvidia("sm_100", "B200", 148, 227),
      general_nvidia("sm_120", "RTX 5090", 170, 99),
      cpu("avx2", 32, 16, {"-mavx2", "-mfma", "-mf16c"}),
      avx512(),
      avx512_bf16(),
      cpu("neon", 16, 32, {}),
      cpu("generic", 16, 16, {})};
  return targets;
}

const Target& target_named(std::string_view name) {
  const auto& targets = all_targets();
  const auto found = std::ranges::find(targets, name, &Target::name);
  if (found == targets.end()) {
    fail("target is \"", name, "\", which is not supported; use one of: ",
         join(targets, ", ", [](const Target& target) { return target.name; }));
  }
  return *found;
}

}  // namespace tlt
