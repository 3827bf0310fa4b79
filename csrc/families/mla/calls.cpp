#include "families/mla/calls.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "families/mla/tuning.h"
#include "families/running_softmax.h"
#include "jit/configurations.h"
#include "jit/spills.h"
#include "jit/tensor_class.h"
#include "kernels/lanes.h"
#include "kernels/latent_cache.h"
#include "kernels/mla.h"

namespace tlt::jit {
namespace {

using kernels::latent_cache::kScaledColumns;

constexpr int kTokens = 1;
constexpr int kHeads = 2;
constexpr int kSlots = 2;
constexpr int kColumns = 3;

/// So many elements of each row, from its element `first` on. Rows of bytes may take another type.
TensorArgument columns_of(TensorArgument rows, int64_t first, int64_t count, DType dtype) {
  const int last = rows.rank - 1;
  const int64_t bytes = size_in_bytes(rows.dtype);
  if (rows.data != nullptr && count > 0)
    rows.data = static_cast<std::byte*>(rows.data) + first * rows.strides[last] * bytes;
  for (int i = 0; i < last; ++i) rows.strides[i] = rows.strides[i] * bytes / size_in_bytes(dtype);
  rows.sizes[last] = count;
  rows.dtype = dtype;
  return rows;
}

TensorArgument first_columns(const TensorArgument& rows, int64_t count) {
  return columns_of(rows, 0, count, rows.dtype);
}

TensorArgument columns_after(const TensorArgument& rows, int64_t count) {
  return columns_of(rows, count, rows.sizes[rows.rank - 1] - count, rows.dtype);
}

void fill_cache(auto& call, const LatentCache& cache) {
  call.latents = classified(cache.latents);
  call.rotaries = classified(cache.rotaries);
  if (cache.scales) call.scales = classified(*cache.scales);
}

/// Whether each token's heads follow the last one's, as if all were heads of one token.
bool has_even_rows(const TensorArgument& q) {
  return q.sizes[kHeads] == 1 || q.strides[kTokens] == q.sizes[kHeads] * q.strides[kHeads];
}

/// The same slots in pages of one, if they lie evenly. An index then takes no division.
void flatten_pages(LatentCache& cache) {
  const TensorArgument& whole = cache.latents;
  const auto lies_evenly = [](const TensorArgument& part) {
    return part.strides[0] == part.sizes[kSlots] * part.strides[kSlots];
  };
  if (!lies_evenly(cache.latents) || !lies_evenly(cache.rotaries) ||
      whole.sizes[0] * whole.sizes[kSlots] > kMaxSize)
    return;
  const auto flatten = [](TensorArgument& part) {
    part.sizes[0] *= std::exchange(part.sizes[kSlots], 1);
    part.strides[0] = part.strides[kSlots];
  };
  flatten(cache.latents);
  flatten(cache.rotaries);
  if (cache.scales) flatten(*cache.scales);
}

TensorArgument in_one_run(TensorArgument rows) {
  if (rows.sizes[kHeads] == 1) rows.strides[kHeads] = rows.strides[kTokens];
  rows.sizes[kHeads] *= std::exchange(rows.sizes[kTokens], 1);
  return rows;
}

/// A few tiles of rows share their keys through the L2 cache. More would leave processors idle.
int64_t blocks_abreast(int64_t tiles) { return tiles <= 6 ? tiles : 4; }

/// A few less than there is `room` for, if the lanes then divide the tiles or the tiles the lanes.
/// Equal sequences are then cut less often, and leave fewer parts to store and merge.
int64_t lanes_for(int64_t room, int64_t tiles, int64_t most_keys) {
  constexpr double kKeysForACut = 1024;
  constexpr double kMostIdle = 0.05;
  const int64_t lanes = std::clamp<int64_t>(room, 1, kernels::lanes::kMostLanes);
  const int64_t fewer = tiles < lanes ? lanes / tiles * tiles : tiles / ceil_div(tiles, lanes);
  const double idle = 1 - static_cast<double>(fewer) / static_cast<double>(lanes);
  const double lost_keys = idle * static_cast<double>(ceil_div(tiles, lanes) * most_keys);
  const bool divides = fewer % tiles == 0 || tiles % fewer == 0;
  return divides && idle <= kMostIdle && lost_keys <= kKeysForACut ? fewer : lanes;
}

}  // namespace

LatentCache LatentCache::of(const TensorArgument& rows, int64_t value_size, DType dtype) {
  if (rows.dtype == dtype)
    return {first_columns(rows, value_size), columns_after(rows, value_size)};
  const int64_t taken = scaled_row_bytes(value_size, value_size, dtype);
  return {columns_of(rows, 0, value_size, DType::Float8),
          columns_of(rows, taken, (rows.sizes[kColumns] - taken) / size_in_bytes(dtype), dtype),
          columns_of(rows, value_size, value_size / kScaledColumns, DType::Float32)};
}

int64_t scaled_row_bytes(int64_t head_size, int64_t value_size, DType dtype) {
  return value_size + value_size / kScaledColumns * size_in_bytes(DType::Float32) +
         (head_size - value_size) * size_in_bytes(dtype);
}

void latent_attention(const LatentAttention& operands, Executor& executor) {
  const Device& device = executor.device();
  const Target& target = *device.target;
  const bool shares_keys = !operands.indices && has_even_rows(operands.q);
  const TensorArgument q = shares_keys ? in_one_run(operands.q) : operands.q;
  const int64_t value_size = operands.cache.latents.sizes[kColumns];
  kernels::mla::Mla call{
      .q_latent = classified(first_columns(q, value_size)),
      .q_rotary = classified(columns_after(q, value_size)),
      .pages = operands.pages,
      .lengths = operands.lengths,
      .indices = operands.indices,
      .out = classified_row_major(shares_keys ? in_one_run(operands.out) : operands.out),
      .lse = operands.lse,
      .maxima = operands.maxima,
      .scale = static_cast<float>(operands.scale)};
  LatentCache cache = operands.cache;
  if (operands.indices) {
    call.indices = classified(*operands.indices);
    flatten_pages(cache);
  }
  fill_cache(call, cache);
  const int64_t page_size = cache.latents.sizes[kSlots];
  call.late_scale = call.scale > 0;
  if (!operands.maxima) call.slack = slack_of(call);
  call.cuts_tiles = target.platform != Platform::Cpu && !is_batch_invariant();
  call.fuses_shift = target.platform != Platform::Cpu && is_half(q.dtype);
  call.causal = operands.causal && operands.q.sizes[kTokens] > 1;
  call.checks_indices = operands.checks_indices;
  call.entries = q.sizes[0];

  const int64_t rows = q.sizes[kHeads];
  const Problem problem{.program = &tunable_mla(),
                        .dtype = q.dtype,
                        .m = rows,
                        .n = value_size,
                        .k = q.sizes[kColumns],
                        .aligned = is_vectorizable(call.latents.known) &&
                                   is_vectorizable(call.rotaries.known) &&
                                   is_vectorizable(call.q_latent.known),
                        .variant = operands.indices.has_value(),
                        .elaborate = operands.cache.scales.has_value()};
  const int64_t most_keys =
      operands.indices ? operands.indices->sizes[2] : operands.pages->sizes[1] * page_size;
  const Places places = places_of(problem, target);
  call.holds_latent = places.holds_latent;
  call.holds_rotary = places.holds_rotary;
  call.lands_narrow = places.lands_narrow;
  const auto launch = [&](const Configuration& tile, Executor& destination) {
    call.configure(tile);
    call.pieces = pieces_of(tile, problem, target);
    call.block_k = tile.block_k;
    call.block_v = tile.block_v;
    call.piece_rows = std::gcd<int64_t>(page_size, tile.block_n);
    call.abreast = blocks_abreast(ceil_div(rows, tile.block_m));
    const int64_t tiles =
        q.sizes[0] * q.sizes[kTokens] * ceil_div(rows, call.abreast * tile.block_m);
    call.lanes =
        lanes_for(int64_t{device.processors} * tile.occupancy / call.abreast, tiles, most_keys);
    call.part_rows = call.cuts_tiles ? std::min<int64_t>(rows, tile.block_m) : 0;
    call.launch(destination);
  };
  launch_configured(problem, executor, std::cref(launch));
}

void append_latents(const LatentCache& cache, const TensorArgument& rows,
                    const TensorArgument& slots, Executor& executor) {
  const int64_t value_size = cache.latents.sizes[kColumns];
  kernels::latent_cache::AppendLatents call{
      .new_latents = classified(first_columns(rows, value_size)),
      .new_rotaries = classified(columns_after(rows, value_size)),
      .slots = slots};
  fill_cache(call, cache);
  call.launch(executor);
}

}  // namespace tlt::jit
