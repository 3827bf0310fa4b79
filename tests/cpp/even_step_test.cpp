// What the price of an AMD step sees, from a workload's counts alone.
#include "tuning/even_step.h"

#include <cmath>

#include "check.h"
#include "families/attention/tuning.h"
#include "families/gemm/tuning.h"
#include "tuning/recommend.h"

namespace tlt {
namespace {

LoopPrice price(const Workload& workload, int threads,
                const Problem& problem = {.dtype = DType::Float16}, const char* target = "gfx942") {
  return price_even_step(workload, problem, threads, target_named(target));
}

Workload gemm(double m, double n, double k) {
  const double bytes = 2 * (m + n) * k;
  return {.step = {.products = {{m, n, k}}, .loaded_bytes = bytes}, .streamed_bytes = bytes};
}

/// A step of 256 queries and 64 keys.
Workload attention(double head_size) {
  constexpr double kScores = 256 * 64;
  const double bytes = 2 * 2 * 64 * head_size;
  return {.step = {.products = {{256, 64, head_size, false, true}, {256, head_size, 64, true}},
                   .operations = 3.5 * kScores,
                   .exponentials = kScores,
                   .conversions = kScores,
                   .reduces = true,
                   .loaded_bytes = bytes},
          .streamed_bytes = bytes};
}

TEST(a_step_has_the_matrix_cycles_of_its_products) {
  const Workload tile = gemm(256, 256, 64);
  const double products = 256 * 256 * 64;
  CHECK_EQUAL(price(tile, 256).matrix_cycles, products / 1024);
  CHECK_EQUAL(price(tile, 256, {.dtype = DType::Float32}).matrix_cycles, products / 128);
  CHECK_EQUAL(price(tile, 256, {.dtype = DType::Float8Z}).matrix_cycles, products / 2048);
  CHECK_EQUAL(price(tile, 256, {.dtype = DType::Float16}, "gfx90a").matrix_cycles, products / 512);
  CHECK_EQUAL(price(tile, 256, {.dtype = DType::Float16}, "gfx950").matrix_cycles, products / 2048);
}

TEST(a_larger_tile_keeps_the_matrix_pipes_busier) {
  double larger = 1;
  for (const double columns : {256, 224, 192, 128, 64, 16}) {
    const double share = price(gemm(256, columns, 64), 256).matrix_share();
    CHECK(share < larger);
    larger = share;
  }
  CHECK(price(gemm(256, 256, 64), 256).matrix_share() > 0.9);
}

TEST(a_narrow_head_or_an_option_runs_out_of_issue_slots) {
  // Two waves' 32 MFMAs, 112 other vector instructions and 32 exponentials share one port.
  CHECK(price(attention(64), 512).cycles > 2 * (4 * 32 + 4 * 112 + 16 * 32));
  CHECK(price(attention(128), 512).matrix_share() > 0.85);
  // Twice the MFMAs hide those, and 32 for the rows, but not 8 more for each score.
  CHECK(price(attention(128), 512, {.dtype = DType::Float16, .elaborate = true}).cycles >
        2 * (4 * 64 + 4 * (112 + 32 + 8 * 32) + 16 * 32));
}

TEST(atomics_and_narrow_loads_fill_the_address_path) {
  Workload adding = gemm(128, 128, 64);
  adding.step.stored_bytes = 128 * 128 * 4;
  const double storing = price(adding, 256).cycles;
  CHECK(storing > price(gemm(128, 128, 64), 256).cycles);
  adding.step.added_bytes = adding.step.stored_bytes;
  CHECK(price(adding, 256).cycles > 2 * storing);
  CHECK(price(adding, 256).cycles > adding.step.added_bytes / 16);  // Four lanes a cycle.

  const Workload tile = gemm(128, 128, 64);
  const LoopPrice narrow = price(tile, 256, {.dtype = DType::Float16, .aligned = false});
  CHECK(narrow.cycles > price(tile, 256).cycles);
}

TEST(a_short_step_waits_for_the_loads_of_the_one_before) {
  const LoopPrice short_step = price(gemm(32, 32, 32), 256);
  CHECK(short_step.cycles >= UnitTimings{}.load_latency);
  CHECK(short_step.idle_for(Stall::MemoryWait) > short_step.matrix_cycles);
}

Candidate recommended(const Problem& problem, int processors = 304) {
  return rank_configurations({problem, &target_named("gfx942"), processors}).front();
}

TEST(the_recommendation_pays_the_models_price_for_each_step) {
  const auto cycles_for = [](int64_t k) {
    const Candidate best = recommended({&jit::tunable_gemm(), DType::Float16, 1, 256, 256, k}, 1);
    return best.estimate.microseconds * target_named("gfx942").rates.megahertz;
  };
  const double step = (cycles_for(128 * 64) - cycles_for(64 * 64)) / 64;
  CHECK(std::abs(step - price(gemm(256, 256, 64), 256).cycles) < 1);
}

TEST(the_recommendation_names_the_stall_that_limits_a_step) {
  const auto limit_at = [](int64_t head_size) {
    return recommended(
               {&jit::tunable_attention(false), DType::BFloat16, 128, 4096, head_size, head_size})
        .estimate.limit;
  };
  CHECK_EQUAL(limit_at(128), "the matrix cores");
  CHECK_EQUAL(limit_at(64), "the vector units");
}

TEST(a_large_product_takes_tiles_that_hide_their_traffic) {
  for (const int64_t m : {3000, 4096, 5120, 8192}) {
    const Configuration tile =
        recommended({&jit::tunable_gemm(), DType::BFloat16, 1, m, 8192, 4096}).configuration;
    CHECK(tile.block_m * tile.block_n >= 256 * 192);
  }
}

}  // namespace
}  // namespace tlt
