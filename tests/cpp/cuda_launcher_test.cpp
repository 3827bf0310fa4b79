// The CUDA host path, against tests/stand_ins/cuda_driver.cpp.
#include <cstdlib>

#include "check.h"
#include "jit/device.h"
#include "runtime/launcher.h"
#include "runtime/library.h"
#include "runtime/system.h"
#include "runtime/toolchain.h"

namespace tlt {
namespace {

using namespace runtime;

/// Installs the stand-in on first use.
std::string take_journal() {
  static const Library driver = [] {
    const std::string source = read_file(TLT_SOURCE_DIR "/tests/stand_ins/cuda_driver.cpp").value();
    const Library library = Library::from_image(
        host_toolchain({"-std=c++17", "-shared", "-fPIC"}).compile(source).code);
    setenv("TILELANG_TORCH_CUDA_DRIVER", library.path().c_str(), 1);
    return library;
  }();
  return driver.function<const char*()>("take_journal")();
}

Formula constant(int64_t value) { return {{{Formula::Kind::Constant, value}}}; }

/// Takes a map over a bfloat16 matrix of 64 columns, and its number of rows.
KernelPlan kernel_with_a_tensor_map(int64_t row_bytes) {
  const Formula rows{{{Formula::Kind::Size, 0, 0}}};
  const TensorMapPlan map{.sizes = {constant(64), rows, constant(1), constant(1)},
                          .byte_strides = {constant(row_bytes), constant(16), constant(16)},
                          .box = {64, 128, 1, 1},
                          .swizzle_bytes = 128};
  return {
      .name = "kernel",
      .parameters = {{.kind = ParameterPlan::Kind::TensorMap, .dtype = DType::BFloat16, .map = map},
                     {.kind = ParameterPlan::Kind::Integer, .value = rows}},
      .threads = 384,
      .shared_bytes = 200000};
}

std::string launch_on_rows(int64_t rows, int64_t row_bytes = 128, int device = 0) {
  take_journal();
  const KernelPlan kernel = kernel_with_a_tensor_map(row_bytes);
  alignas(16) char memory = 0;
  const TensorArgument matrix{
      .data = rows == 0 ? nullptr : &memory, .rank = 2, .sizes = {rows, 64}};
  std::string stream = "side stream";
  load_cuda_kernel(kernel, "", device)(7, {.tensors = {&matrix, 1}}, {.stream = stream.data()});
  return take_journal();
}

TEST(a_gpu_gets_its_target_and_its_own_processor_count) {
  take_journal();
  const jit::Device device = jit::gpu_device(Platform::Cuda, 0);
  CHECK_EQUAL(device.target->name, "sm_90a");
  CHECK_EQUAL(device.processors, 114);
}

TEST(an_unsupported_gpu_is_named_with_the_remedy) {
  take_journal();
  CHECK_THROWS(jit::gpu_device(Platform::Cuda, 1), "device cuda:1 is NVIDIA V100 (sm_70)");
  CHECK_THROWS(jit::gpu_device(Platform::Cuda, 1), "move the tensors to the CPU");
}

std::string target_of(const std::string& architecture) {
  std::vector<Target> targets;
  for (const char* name :
       {"gfx942", "gfx1100", "sm_86", "sm_80", "sm_90a", "sm_90", "sm_100", "sm_120"})
    targets.emplace_back().name = name;
  const Target* target = jit::target_for_gpu(architecture, targets);
  return target == nullptr ? "none" : target->name;
}

TEST(a_card_gets_the_latest_target_that_it_runs) {
  const std::initializer_list<std::pair<std::string, std::string>> cases{
      {"sm_75", "none"},    {"sm_80", "sm_80"},     {"sm_89", "sm_86"},  {"sm_90a", "sm_90a"},
      {"sm_91a", "sm_90"},  {"sm_103a", "sm_100"},  {"sm_110a", "none"}, {"sm_121a", "sm_120"},
      {"gfx942", "gfx942"}, {"gfx1100", "gfx1100"}, {"gfx1030", "none"}};
  for (const auto& [architecture, target] : cases) CHECK_EQUAL(target_of(architecture), target);
}

TEST(a_setting_chooses_among_the_targets_that_a_card_runs) {
  setenv("TILELANG_TORCH_CUDA_TARGET", "sm_90", 1);
  CHECK_EQUAL(target_of("sm_90a"), "sm_90");
  CHECK_EQUAL(target_of("gfx942"), "gfx942");
  CHECK_THROWS(target_of("sm_89"), "sm_89 card cannot run. Choose one of sm_86, sm_80,");
  unsetenv("TILELANG_TORCH_CUDA_TARGET");
}

TEST(a_card_before_hopper_is_not_asked_to_start_early) {
  CHECK_CONTAINS(launch_on_rows(300, 128, 1), "launch 7");
}

TEST(a_thread_without_a_context_loads_and_launches_during_a_capture) {
  CHECK_EQUAL(launch_on_rows(300),
              "type 9; sizes 64 300 1 1; strides 128 16 16; box 64 128 1 1; swizzle 3; "
              "launch 7 1 1 384 1 1 200000; side stream 300; restored");
}

TEST(an_empty_tensor_gets_a_map_that_the_driver_accepts) {
  CHECK_CONTAINS(launch_on_rows(0), "sizes 1 1 1 1;");
}

TEST(a_refusal_names_the_function_and_restores_the_thread) {
  CHECK_THROWS(launch_on_rows(300, 130),
               "cuTensorMapEncodeTiled failed with CUDA error 1: refused");
  CHECK_EQUAL(take_journal(), "restored");
}

TEST(a_size_that_overflows_its_parameter_is_refused) {
  CHECK_THROWS(launch_on_rows(int64_t{1} << 31), "2147483648, which does not fit");
}

}  // namespace
}  // namespace tlt
