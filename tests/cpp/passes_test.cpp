// Passes, as text in and text out.
#include <iterator>
#include <sstream>

#include "backends/cuda/passes.h"
#include "check.h"
#include "ir/parser.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "passes/layouts/passes.h"
#include "passes/placement/passes.h"
#include "passes/savings/passes.h"
#include "schedule/passes.h"

namespace tlt {
namespace {

/// With every run of white space as one space.
std::string words(const std::string& text) {
  std::istringstream stream(text);
  return join(std::vector<std::string>(std::istream_iterator<std::string>(stream), {}), " ");
}

struct Outcome {
  std::string ir;
  std::string report;
};

Outcome run(const char* target, const std::vector<Pass>& passes, const std::string& kernel_text) {
  Kernel kernel = parse_program(cat(R"(program p {
    dynamic n: int32
    tensor x: float16[n, 64] strides [64, 1] align 16
    tensor y: float16[n, 64] strides [64, 1] align 16
    kernel p grid [b < 1] threads 256 {)",
                                    kernel_text, "}}"))
                      .kernels[0];
  Context context{target_named(target)};
  for (const Pass pass : passes) {
    pass(kernel, context);
    verify(kernel, Level::Tile);
  }
  return {words(to_text(kernel)), context.report};
}

constexpr const char* kTwoGemms = R"(
  shared q: float16[128, 64]  shared k: float16[64, 64]  shared v: float16[64, 64]
  fragment s: float32[128, 64]  fragment p: float16[128, 64]  fragment o: float32[128, 64]
  fragment top: float32[128]
  copy x[0 +: 128, 0 +: 64] -> q
  for j in 0 .. 8 pipelined 4 {
    copy x[j * 64 +: 64, 0 +: 64] -> k
    copy x[j * 64 +: 64, 0 +: 64] -> v
    gemm q, k -> s transpose_b clear
    reduce max s -> top along 1
    parallel r < 128, c < 64 { p[r, c] = cast(s[r, c] - top[r], float16) }
    gemm p, v -> o
  })";

TEST(a_gemms_result_feeds_the_next_without_leaving_registers) {
  for (const char* target : {"sm_90a", "gfx942"}) {
    const Outcome outcome =
        run(target, {regularize, stage_copies, infer_layouts, convert_layouts}, kTwoGemms);
    CHECK(outcome.report.find("converted") == std::string::npos);
    CHECK_CONTAINS(outcome.report, "`top` is {(lane ");
  }
}

TEST(a_conflict_is_converted_and_reported) {
  const Outcome outcome = run("sm_90a", {infer_layouts, convert_layouts}, R"(
    fragment a: float32[64, 64]  fragment t: float32[64, 64]
    parallel i < 64, j < 64 { t[i, j] = a[i, j] }
    parallel i < 64, j < 64 { t[i, j] = t[i, j] + a[j, i] })");
  CHECK_CONTAINS(outcome.report, "converted `a` from");
  CHECK_CONTAINS(outcome.ir, "copy a -> a_exchange copy a_exchange -> a_converted");
}

TEST(the_second_gemm_runs_a_step_late_and_waits_are_derived) {
  const Outcome outcome =
      run("sm_90a", {assign_rings, infer_layouts, schedule_loops, split_roles, insert_awaits},
          kTwoGemms);
  CHECK_CONTAINS(outcome.ir, words(R"(
    for j in 1 .. 8 pipelined 4 {
      acquire k
      gemm q, k -> s transpose_b clear using mma_m16n8k16 warps [8, 1] asynchronous
      acquire v
      gemm p, v -> o using mma_m16n8k16 warps [8, 1] asynchronous
      call $end_overlap()
      await 1 [s]
      release k
      reduce max s -> top along 1
      call $end_overlap()
      await 0 [p, o]
      release v
      parallel)"));
  CHECK_CONTAINS(outcome.ir, words(R"(
    producer {
      copy x[0 +: 128, 0 +: 64] -> q
      copy x[0 +: 64, 0 +: 64] -> k
      for j in 1 .. 8 pipelined 4 {
        copy x[j * 64 +: 64, 0 +: 64] -> k
        copy x[j * 64 - 64 +: 64, 0 +: 64] -> v
      }
      copy x[448 +: 64, 0 +: 64] -> v
    })"));
}

TEST(a_statement_that_stands_in_the_way_of_an_overlap_moves) {
  std::string text = kTwoGemms;
  text.insert(text.find("gemm q"), "parallel r < 128, c < 64 { o[r, c] = o[r, c] * 0.5 }\n");
  const Outcome outcome = run("sm_90a", {assign_rings, infer_layouts, schedule_loops}, text);
  CHECK_CONTAINS(outcome.report, "the gemm into `o` runs a step late");
}

TEST(the_report_names_the_dependence_that_prevents_an_overlap) {
  std::string text = kTwoGemms;
  text.replace(text.find("gemm q"), 6,
               "parallel r < 128, c < 64 { p[r, c] = cast(o[r, c], float16) } gemm p");
  const Outcome outcome = run("sm_90a", {assign_rings, infer_layouts, schedule_loops}, text);
  CHECK_CONTAINS(outcome.ir, "for j in 0 .. 8");
  CHECK_CONTAINS(outcome.report, "for the gemm into `s`, because of `s`");
}

TEST(a_tile_that_is_read_and_then_overwritten_gets_no_ring) {
  const Outcome outcome = run("sm_90a", {assign_rings}, R"(
    shared t: float16[64, 64]
    for j in 0 .. 8 pipelined 2 {
      copy t -> y[j * 64 +: 64, 0 +: 64]
      copy x[j * 64 +: 64, 0 +: 64] -> t
    })");
  CHECK_CONTAINS(outcome.report, "declined TMA for `t`");
}

TEST(tiles_are_fetched_a_step_early_between_derived_barriers) {
  const Outcome outcome =
      run("gfx942", {stage_copies, infer_layouts, schedule_loops, plan_shared, insert_barriers}, R"(
    shared t: float16[64, 64]  fragment f: float16[64, 64]
    for j in 0 .. 8 pipelined 2 {
      copy x[j * 64 +: 64, 0 +: 64] -> t
      copy t -> f
    })");
  CHECK_CONTAINS(outcome.ir, words(R"(
    copy x[0 +: 64, 0 +: 64] -> t_staged
    for j in 0 .. 8 pipelined 2 {
      barrier
      copy t_staged -> t
      copy x[min(j + 1, 7) * 64 +: 64, 0 +: 64] -> t_staged
      barrier
      copy t -> f
    })"));
}

TEST(tiles_with_separate_lives_share_bytes_behind_a_barrier) {
  const Outcome outcome = run("gfx942", {plan_shared, insert_barriers}, R"(
    shared a: float32[128, 128]  shared c: float32[128, 128]  fragment f: float32[128, 128]
    copy a -> f  copy f -> c)");
  CHECK_CONTAINS(outcome.ir, "a: float32[128, 128] offset 0 shared c: float32[128, 128] offset 0");
  CHECK_CONTAINS(outcome.ir, "copy a -> f barrier copy f -> c");
}

TEST(only_the_barrier_after_a_store_to_an_operand_is_fenced) {
  const Outcome outcome =
      run("sm_90a", {infer_layouts, plan_shared, insert_barriers, insert_fences}, R"(
    shared t: float16[128, 128]  fragment f: float32[128, 128]
    for j in 0 .. n { copy f -> t  gemm t, t -> f })");
  CHECK_CONTAINS(outcome.ir, "n { barrier copy f -> t call $fence_async() barrier gemm");
}

TEST(the_chosen_swizzles_have_no_bank_conflicts) {
  const Outcome outcome =
      run("gfx942", {stage_copies, infer_layouts, convert_layouts, slice_gemms, lay_out_shared},
          kTwoGemms);
  std::istringstream lines(outcome.report);
  int tiles = 0;
  for (std::string line; std::getline(lines, line);) {
    if (!line.ends_with("bank conflicts")) continue;
    CHECK_CONTAINS(line, ": 0 bank conflicts");
    ++tiles;
  }
  CHECK_EQUAL(tiles, 3);
}

TEST(a_mask_is_guarded_at_both_ends_of_a_window) {
  const Outcome outcome = run("sm_90a", {guard_masks}, R"(
    fragment s: float32[64, 32]
    for step in 0 .. n {
      parallel i < 64, j < 32 {
        let key = step * 32 + j
        s[i, j] = select(key <= n + i && n + i - 256 <= key, s[i, j], -inf)
      }
    })");
  CHECK_CONTAINS(outcome.ir, "if n < step * 32 + 31 || step * 32 < n - 193 { parallel");
}

TEST(a_sum_is_deferred_only_while_it_stays_linear) {
  const auto deferred = [](const std::string& start, const std::string& update) {
    const Outcome outcome =
        run("sm_90a", {regularize, infer_layouts, convert_layouts, defer_sums},
            cat("fragment s: float32[64, 64] fragment part: float32[64] fragment sum: float32[64]",
                " fill sum, ", start, " for j in 0 .. n { reduce sum s -> part along 1",
                " parallel i < 64 { sum[i] = ", update, " } } copy sum -> y[0, 0 +: 64]"));
    return outcome.ir.find("} reduce sum s -> sum along 1 across") != std::string::npos;
  };
  CHECK(deferred("0.0", "sum[i] * 0.5 + part[i]"));
  CHECK(deferred("1.0", "sum[i] * 0.5 + part[i]"));
  CHECK(!deferred("0.0", "sum[i] + part[i] + 1"));
  CHECK(!deferred("0.0", "sum[i] + part[i] * part[i]"));
}

}  // namespace
}  // namespace tlt
