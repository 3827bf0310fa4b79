// Tensor classes, and how a batched product becomes calls.
#include <algorithm>
#include <vector>

#include "check.h"
#include "families/gemm/calls.h"
#include "families/gemm/realign.h"
#include "jit/tensor_class.h"

namespace tlt::jit {
namespace {

using Numbers = std::vector<int64_t>;

alignas(16) std::array<char, 4096> memory;

TensorArgument tensor(const Numbers& sizes, const Numbers& strides, int byte_offset = 0) {
  TensorArgument result{&memory.at(byte_offset), DType::Float16, static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, result.sizes.begin());
  std::ranges::copy(strides, result.strides.begin());
  return result;
}

std::string class_of(TensorArgument argument) {
  const auto [unit_dimension, aligned, whole_vectors, short_strides, memory, view] =
      classify(argument);
  return cat("unit ", unit_dimension, aligned ? " aligned" : "", whole_vectors ? " whole" : "");
}

TEST(a_class_describes_strides_and_alignment) {
  CHECK_EQUAL(class_of(tensor({5, 64}, {64, 1})), "unit 1 aligned whole");
  CHECK_EQUAL(class_of(tensor({64, 5}, {1, 64})), "unit 0 aligned whole");
  CHECK_EQUAL(class_of(tensor({5, 64}, {0, 1})), "unit 1 aligned whole");
  CHECK_EQUAL(class_of(tensor({5, 60}, {64, 1})), "unit 1 aligned");
  CHECK_EQUAL(class_of(tensor({5, 64}, {65, 1})), "unit 1");
  CHECK_EQUAL(class_of(tensor({5, 64}, {64, 1}, 2)), "unit 1");
  CHECK_EQUAL(class_of(tensor({5, 64}, {128, 2})), "unit -1");
}

TEST(one_row_has_the_class_of_many) {
  for (const auto& [columns, stride] : {std::pair{64, 64}, {60, 64}, {60, 60}}) {
    CHECK_EQUAL(class_of(tensor({1, columns}, {stride, 1})),
                class_of(tensor({5, columns}, {stride, 1})));
  }
}

TEST(an_accidental_stride_is_rewritten_to_fit_the_class) {
  TensorArgument row = tensor({1, 1, 64}, {3, 1, 1});
  CHECK(classify(row) == TensorClass{2, true, true, true});
  CHECK_EQUAL(Numbers(row.strides.begin(), row.strides.begin() + 3), Numbers{64, 64, 1});
}

/// Notes each call's batch and M, and where its a and b start.
struct Notes final : Executor {
  [[nodiscard]] const Device& device() const override { return card; }
  void allocate(TensorArgument& /*workspace*/) override {}
  void launch(const Call& call) override {
    const auto tensors = call.arguments(1).tensors;
    const auto start = [&](int at) {
      return (static_cast<char*>(tensors[at].data) - &memory[0]) / 2;
    };
    lines.push_back(
        cat(tensors[0].sizes[0], " x ", tensors[0].sizes[1], " at ", start(0), ", ", start(1)));
  }

  Device card = flagship_device(target_named("gfx942"));
  std::vector<std::string> lines;
};

std::string calls_of(const TensorArgument& a, const TensorArgument& b, const TensorArgument& out) {
  Notes notes;
  launch_gemm({.tensors = {&a, &b, nullptr, &out}}, notes);
  return join(notes.lines, "; ");
}

TEST(an_operand_too_large_for_one_aligned_copy_goes_in_runs_of_rows) {
  using enum GemmOperands::Name;
  struct Copies final : Executor {
    [[nodiscard]] const Device& device() const override { return card; }
    void allocate(TensorArgument& workspace) override { rows.push_back(workspace.sizes[1]); }
    void launch(const Call& call) override { sources.push_back(call.arguments(1).tensors[0]); }

    Device card = flagship_device(target_named("sm_90a"));
    Numbers rows;
    std::vector<TensorArgument> sources;
  } copies;
  std::vector<int16_t> a(size_t{1100} * 999);
  std::vector<int16_t> out(size_t{1100} * 256);
  Matrices whole;
  whole[kA] = {a.data(), DType::Float16, 3, {1, 1100, 999}, {0, 999, 1}};
  whole[kB] = tensor({1, 999, 256}, {0, 256, 1});
  whole[kOut] = {out.data(), DType::Float16, 3, {1, 1100, 256}, {0, 256, 1}};
  int64_t done = 0;
  const auto launch = [&](const Matrices& part) {
    CHECK(copies.sources.back().data == &a.at(done * 999));
    CHECK(part[kOut].data == &out.at(done * 256));
    CHECK_EQUAL(class_of(part[kA]), "unit 2 aligned");
    CHECK_EQUAL(part[kA].sizes[1], part[kOut].sizes[1]);
    done += part[kA].sizes[1];
  };
  with_aligned_rows(whole, copies, launch, int64_t{600} * 999 * 2);
  CHECK_EQUAL(done, 1100);
  CHECK_EQUAL(copies.rows, Numbers{512});
}

TEST(batches_merge_where_strides_allow) {
  const TensorArgument a = tensor({2, 3, 4, 8}, {96, 32, 8, 1});
  const TensorArgument out = a;
  const TensorArgument weight = tensor({8, 8}, {8, 1});
  CHECK_EQUAL(calls_of(a, weight, out), "1 x 24 at 0, 0");
  CHECK_EQUAL(calls_of(a, tensor({2, 3, 8, 8}, {192, 64, 8, 1}), out), "6 x 4 at 0, 0");
  CHECK_EQUAL(calls_of(a, tensor({2, 1, 8, 8}, {64, 64, 8, 1}), out), "2 x 12 at 0, 0");
  CHECK_EQUAL(calls_of(a, tensor({3, 8, 8}, {64, 8, 1}), out), "3 x 4 at 0, 0; 3 x 4 at 96, 0");
  const TensorArgument heads_inside = tensor({2, 3, 4, 8}, {96, 8, 24, 1});
  CHECK_EQUAL(calls_of(heads_inside, weight, out), "3 x 4 at 0, 0; 3 x 4 at 96, 0");
}

TEST(single_rows_that_share_a_weight_become_one_matrix) {
  const TensorArgument rows = tensor({5, 1, 8}, {8, 8, 1});
  CHECK_EQUAL(calls_of(rows, tensor({8, 8}, {8, 1}), rows), "1 x 5 at 0, 0");
  CHECK_EQUAL(calls_of(rows, tensor({5, 8, 8}, {64, 8, 1}), rows), "5 x 1 at 0, 0");
}

}  // namespace
}  // namespace tlt::jit
