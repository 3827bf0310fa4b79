#include "tuning/tile_shapes.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace tlt {
namespace {

using Shapes = std::vector<Configuration>;

constexpr int kMostColumns = 256;  // Of a GPU's accumulator.

Configuration gemm(int m, int n, int k, int threads) {
  return {.block_m = m, .block_n = n, .block_k = k, .threads = threads};
}
Configuration attention(int m, int n, int threads) { return gemm(m, n, 0, threads); }

/// Each product of a gated pair takes half of a GPU tile's columns.
bool is_pair(const Problem& problem) { return problem.elaborate && !is_float8(problem.dtype); }

// ---- CPUs. A block has one thread. ----

/// With few rows, b is streamed from memory, so its tile is long whichever way b is contiguous.
/// The largest tiles about fill 512 KB of second-level cache.
Shapes cpu_gemms() {
  return {gemm(256, 256, 128, 1), gemm(128, 256, 128, 1), gemm(64, 64, 64, 1),
          gemm(32, 256, 128, 1),  gemm(16, 256, 16, 1),   gemm(16, 48, 256, 1),
          gemm(4, 768, 16, 1),    gemm(4, 256, 16, 1),    gemm(4, 48, 256, 1),
          gemm(1, 768, 16, 1),    gemm(1, 256, 16, 1),    gemm(1, 48, 256, 1)};
}

Shapes cpu_attention(const Problem& problem, int columns) {
  if (problem.operation == Operation::AttentionBackward) return {attention(64, 64, 1)};
  Shapes shapes{attention(64, 64, 1), attention(8, 64, 1), attention(1, 64, 1)};
  if (columns <= 128) shapes.insert(shapes.begin(), attention(256, 128, 1));
  return shapes;
}

// ---- GPUs whose warpgroups multiply from shared memory, 64 rows at a time ----

Shapes warpgroup_gemms(const Problem& problem) {
  if (problem.n <= kFewColumns) {
    const int columns = problem.n <= 16 && !is_pair(problem) ? 16 : kFewColumns;
    return {gemm(128, columns, 128, 256), gemm(64, columns, 256, 128), gemm(64, columns, 128, 128)};
  }
  Shapes shapes;
  for (const auto& [m, threads] :
       {std::pair{256, 256}, {192, 384}, {128, 256}, {128, 128}, {64, 128}}) {
    for (const int n : {256, 192, 128, 96, 64}) {
      if (m * n > 128 * threads) continue;  // A larger accumulator leaves no room for a bias.
      if (problem.elaborate && threads > 256) continue;  // With two, three warpgroups spill.
      shapes.push_back(gemm(m, n, 64, threads));
      if (m + n <= 256) shapes.push_back(gemm(m, n, 128, threads));  // Or its steps are too short.
    }
  }
  return shapes;
}

Shapes warpgroup_forward(const Problem& problem, int columns) {
  if (!is_half(problem.dtype)) return {attention(64, columns <= kMostColumns ? 32 : 16, 128)};
  if (!problem.aligned || columns > kMostColumns)
    return {attention(64, columns <= 128 ? 64 : 32, 128)};
  Shapes shapes;
  for (const int queries : {192, 128, 64}) {
    for (const int keys : {128, 96, 80, 64}) {
      if (keys == 64 || (keys == 128 ? columns <= 128 : columns > 128 && !problem.elaborate))
        shapes.push_back(attention(queries, keys, 2 * queries));
    }
  }
  return shapes;
}

/// Two accumulators of `block_n` keys fill half of the registers.
Shapes warpgroup_backward(const Problem& problem, int columns) {
  if (!is_half(problem.dtype))
    return {attention(columns <= 64 ? 32 : 16, columns <= 128 ? 64 : 32, 128)};
  if (columns > 128) return {attention(64, 64, 256)};
  if (columns > 64 || problem.elaborate || !problem.aligned) return {attention(64, 128, 256)};
  return {attention(128, 128, 256), attention(64, 128, 256)};
}

// ---- NVIDIA's warps, which multiply from at most 255 registers a thread ----

/// With 64 x 64 results, a warp's loads from shared memory take half as long as its products.
Shapes mma_gemms() {
  return {gemm(128, 256, 64, 256), gemm(256, 128, 64, 256), gemm(128, 128, 64, 128),
          gemm(128, 128, 32, 128), gemm(128, 64, 64, 128),  gemm(64, 64, 64, 128),
          gemm(16, 64, 128, 128)};
}

/// Each warp reads all of the keys and the values, so it takes 32 queries where its registers
/// allow.
Shapes mma_forward(const Problem& problem, int columns) {
  const int row_bytes = columns * size_in_bytes(problem.dtype);
  if (row_bytes > 1024) return {attention(16, 16, 64)};
  if (row_bytes > 256 || !problem.is_plain())
    return {attention(64, row_bytes <= 512 ? 32 : 16, 128)};
  const Configuration small = attention(64, 64, 128);
  return problem.elaborate && columns > 64
             ? Shapes{small}
             : Shapes{attention(128, 64, 128), attention(256, 64, 256), small};
}

Shapes mma_backward(const Problem& problem, int columns) {
  const int row_bytes = columns * size_in_bytes(problem.dtype);
  if (row_bytes > 512) return {attention(16, 16, 128)};
  if (row_bytes > 256 || !is_half(problem.dtype)) return {attention(16, 64, 256)};
  return {attention(columns <= 64 ? 64 : 32, 128, 256)};
}

// ---- AMD's waves, which multiply from registers. None of these needs scratch. ----

/// Four warps have a SIMD each, and so 256 AGPRs for the accumulator. The small tiles take more of
/// k in a step, to keep as many bytes in flight.
Shapes register_gemms() {
  return {gemm(256, 256, 64, 256), gemm(256, 224, 64, 256), gemm(256, 192, 64, 256),
          gemm(256, 128, 64, 256), gemm(128, 128, 64, 256), gemm(128, 64, 64, 256),
          gemm(64, 64, 128, 256),  gemm(16, 64, 256, 256),  gemm(16, 16, 256, 64)};
}

Shapes register_forward(const Problem& problem, int columns, int lanes) {
  const int row_bytes = columns * size_in_bytes(problem.dtype);
  if (columns > kMostColumns) return {attention(64, row_bytes <= 1024 ? 32 : 16, 4 * lanes)};
  // Two waves share a SIMD's registers only if a mask and dropout leave room for both.
  const bool is_light = row_bytes <= 256 && problem.aligned;
  const int keys = is_light && !problem.elaborate ? 64 : row_bytes <= 512 ? 32 : 16;
  const Configuration small = attention(64, keys, 4 * lanes);
  if (problem.elaborate && row_bytes > 512) return {small};
  return {attention(is_light ? 256 : 128, keys, 8 * lanes), small};
}

Shapes register_backward(const Problem& problem, int columns, int lanes) {
  const int row_bytes = columns * size_in_bytes(problem.dtype);
  if (row_bytes <= 256 && is_half(problem.dtype)) return {attention(32, 128, 4 * lanes)};
  return {attention(16, row_bytes <= 512 ? 64 : 16, 4 * lanes)};
}

Shapes gemm_shapes(const Problem& problem, const Target& target) {
  if (target.platform == Platform::Cpu) return cpu_gemms();
  Shapes shapes = !problem.is_plain()
                      ? Shapes{gemm(128, 128, 32, 256), gemm(64, 64, 32, 4 * target.lanes)}
                  : target.warpgroup_gemm             ? warpgroup_gemms(problem)
                  : target.platform == Platform::Cuda ? mma_gemms()
                                                      : register_gemms();
  for (Configuration& shape : shapes) {
    if (is_float8(problem.dtype)) shape.block_k *= 2;  // A step takes the same bytes.
    if (is_pair(problem)) shape.block_n /= 2;
  }
  std::erase_if(shapes, [](const Configuration& shape) { return shape.block_n % 16 != 0; });
  return shapes;
}

/// `columns` is the wider of the head size and the value size.
Shapes attention_shapes(const Problem& problem, const Target& target, int columns) {
  if (target.platform == Platform::Cpu) return cpu_attention(problem, columns);
  const bool backward = problem.operation == Operation::AttentionBackward;
  if (target.warpgroup_gemm)
    return backward ? warpgroup_backward(problem, columns) : warpgroup_forward(problem, columns);
  if (target.platform == Platform::Cuda)
    return (backward ? mma_backward : mma_forward)(problem, columns);
  return (backward ? register_backward : register_forward)(problem, columns, target.lanes);
}

}  // namespace

std::vector<Configuration> tile_shapes(const Problem& problem, const Target& target) {
  if (problem.operation == Operation::Gemm) return gemm_shapes(problem, target);
  const Configuration sizes = with_head_sizes({}, problem, target);
  Shapes shapes = attention_shapes(problem, target, std::max(sizes.block_k, sizes.block_v));
  for (Configuration& shape : shapes) shape = with_head_sizes(shape, problem, target);
  return shapes;
}

Configuration with_head_sizes(Configuration configuration, const Problem& problem,
                              const Target& target) {
  if (problem.operation == Operation::Gemm) return configuration;
  const bool on_cpu = target.platform == Platform::Cpu;
  // A warpgroup's half of dQ must be whole panels of shared memory.
  const bool whole_panels = target.warpgroup_gemm && is_half(problem.dtype) &&
                            problem.operation == Operation::AttentionBackward;
  const int64_t multiple = on_cpu ? 1 : whole_panels ? 64 : 32;
  const auto padded = [&](int64_t size) {
    return static_cast<int>(round_up(std::max<int64_t>(size, 1), multiple));
  };
  configuration.block_k = padded(problem.k);
  configuration.block_v = padded(ceil_div(problem.n, !on_cpu && problem.n > kMostColumns ? 2 : 1));
  return configuration;
}

}  // namespace tlt
