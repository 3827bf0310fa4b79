// The limit on a grid, which no test could reach with real tensors.
#include "backends/compile.h"
#include "check.h"
#include "families/gemm/calls.h"

namespace tlt::jit {
namespace {

/// Evaluates the grid of each kernel, and runs nothing.
struct CountsBlocks final : Executor {
  explicit CountsBlocks(const char* target) : card(flagship_device(target_named(target))) {}

  [[nodiscard]] const Device& device() const override { return card; }
  void allocate(TensorArgument& /*workspace*/) override {}
  void launch(const Call& call) override {
    const Key& key = call.key();
    const ProgramPlan plan = compile_program(key.program->ir, key.specialization(), *card.target);
    blocks = plan.kernels.at(0).blocks.evaluate(call.arguments(card.processors));
  }

  Device card;
  int64_t blocks = 0;
};

int64_t blocks_of_gemm(const char* target, int64_t batch, int64_t size) {
  const TensorArgument squares{
      nullptr, DType::BFloat16, 3, {batch, size, size}, {size * size, size, 1}};
  CountsBlocks counter(target);
  launch_gemm({.tensors = {&squares, &squares, nullptr, &squares}}, counter);
  return counter.blocks;
}

TEST(a_gpu_takes_fewer_than_2_to_the_31_tiles_even_in_persistent_blocks) {
  CHECK(blocks_of_gemm("gfx942", 1 << 20, 4096) >= 1 << 28);
  CHECK(blocks_of_gemm("sm_90a", 1 << 20, 4096) <= 2 * 132);
  for (const char* target : {"gfx942", "sm_90a"})
    CHECK_THROWS(blocks_of_gemm(target, 1 << 25, 4096), "the limit is 2147483647. Split the call.");
  CHECK(blocks_of_gemm("avx2", 1 << 25, 4096) > INT32_MAX);
}

}  // namespace
}  // namespace tlt::jit
