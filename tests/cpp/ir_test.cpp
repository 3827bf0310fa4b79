// The IR's algebra, its text and its verifier.
#include <algorithm>

#include "backends/compile.h"
#include "check.h"
#include "ir/parser.h"
#include "ir/printer.h"
#include "ir/visit.h"
#include "kernels/activations.h"
#include "kernels/attention.h"
#include "kernels/attention_backward.h"
#include "kernels/gemm.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

TEST(digits_cancel_against_divisions) {
  const Expr i = variable("i", DType::Int32, Facts::below(100));
  const Expr j = variable("j", DType::Int32, Facts::below(8));
  const Expr first = variable("first", DType::Int32, {0, 6400, 64});
  CHECK_EQUAL(to_text((first + i * 8 + j) / 16), "first // 16 + i // 2");
  CHECK_EQUAL(to_text((first + i * 8 + j) % 8), "j");
}

TEST(floats_keep_their_infinities_and_nans) {
  const Expr x = variable("x", DType::Float32);
  CHECK_EQUAL(to_text(x * 0), "x * 0.0");
  CHECK_EQUAL(to_text(x + 0), "x + 0.0");
  CHECK_EQUAL(to_text(negation(less(x, 1))), "!(x < 1.0)");
  CHECK_EQUAL(x * 1, x);
}

TEST(traced_programs_read_back_as_they_print) {
  for (const jit::Program& program :
       {kernels::gemm::Gemm::kProgram, kernels::attention::FlashAttn::kProgram,
        kernels::attention_backward::FlashAttnBackward::kProgram}) {
    const std::string text = to_text(parse_program(program.ir));
    CHECK_EQUAL(to_text(parse_program(text)), text);
  }
}

/// What `y[0] = CALL` becomes, where the program's function `f` has these definitions.
std::string filled(const std::string& call, const std::vector<std::string>& texts) {
  Definitions definitions;
  for (const std::string& text : texts) definitions.emplace_back("f", text);
  const Program program = parse_program(
      "program p { dynamic n: int32 tensor y: float32[n] strides [1] scalar gain: float32 "
      "function f kernel k grid [i < n] threads 1 { y[0] = " +
          call + " } }",
      definitions);
  return to_text(program.kernels.at(0).body.at(0).as<Store>()->value);
}

TEST(a_function_is_filled_by_its_definitions_in_order) {
  const std::string shifted = "dynamic n: int32 tensor t: float32[n] strides [1] (x, j) = x + t[j]";
  const std::string capped = "scalar cap: float32 (x) = tanh(x * cap)";
  CHECK_EQUAL(filled("f(y[i], i)", {}), "y[i]");
  CHECK_EQUAL(filled("f(y[i], i)", {shifted, capped}), "tanh((y[i] + t[i]) * cap)");
  CHECK_EQUAL(filled("f(y[i] * gain)", {capped}), "tanh(y[i] * (gain * cap))");
  CHECK_EQUAL(filled("select(given(f), gain, y[i])", {}), "y[i]");
  CHECK_EQUAL(filled("select(given(f), gain, y[i])", {capped}), "gain");
  CHECK_EQUAL(filled("derivative(x = y[i], f(x, i))", {shifted}), "1.0");
  CHECK_THROWS(filled("f(y[i])", {shifted}), "takes 2 arguments, but the program passes 1");
  CHECK_THROWS(filled("f(y[i])", {"(x) = f(x)"}), "nesting is deeper");
  CHECK_THROWS(parse_program("program p { }", {{"f", capped}}), "has no function `f`");
}

TEST(a_functions_lets_come_before_the_statement_and_so_do_their_slopes) {
  const auto printed = [](const std::string& statement) {
    return to_text(
        parse_program("program p { tensor y: float32[2] strides [1] function f kernel k grid [i < "
                      "1] threads 1 { " +
                          statement + " } }",
                      {{"f", "(x) = let idle = sin(x); let a = exp(x); a + a"}}));
  };
  const std::string value = printed("y[0] = f(y[1])");
  CHECK(value.find("let _part_1 = exp(y[1])\n    y[0] = _part_1 + _part_1") != std::string::npos);
  CHECK(value.find("sin") == std::string::npos);
  const std::string slope = printed("y[0] = derivative(x = y[1], f(x))");
  CHECK(slope.find("= exp(y[1])") != std::string::npos);
  CHECK(slope.find("(x)") == std::string::npos);
  CHECK_THROWS(printed("for j in 0 .. 9 while f(y[1]) < 2 { }"), "a loop's condition");
}

TEST(what_each_pass_leaves_reads_back) {
  const Specialization gemm{{{"dtype", static_cast<int>(DType::BFloat16)},
                             {"bias_dtype", static_cast<int>(DType::BFloat16)},
                             {"out_dtype", static_cast<int>(DType::BFloat16)},
                             {"bias_form", 2},
                             {"up_bias_form", 0},
                             {"residual_form", 0},
                             {"scale_a_form", 0},
                             {"scale_b_form", 0},
                             {"has_up", 0},
                             {"has_product", 0},
                             {"has_up_product", 0},
                             {"promotes", 0},
                             {"is_relabelled", 0},
                             {"strip_count", 1},
                             {"stays_inside", 0},
                             {"has_few_rows", 0},
                             {"is_split", 0},
                             {"block_m", 128},
                             {"block_n", 128},
                             {"block_k", 64},
                             {"threads", 256},
                             {"stages", 2},
                             {"band", 16}},
                            std::vector(4, TensorClass{2, true, true}),
                            {},
                            {{"activation", std::string(kernels::activations::kSilu.ir)}}};
  for (const char* target : {"gfx942", "sm_90a", "sm_80"}) {
    int passes = 0;
    compile_program(kernels::gemm::Gemm::kProgram.ir, gemm, target_named(target),
                    [&](auto&, auto&, const std::string& ir) {
                      const std::string again = to_text(parse_program(ir));
                      CHECK_EQUAL(std::ranges::count(again, '\n'), std::ranges::count(ir, '\n'));
                      CHECK_EQUAL(to_text(parse_program(again)), again);
                      ++passes;
                    });
    CHECK(passes > 10);
  }
}

void compile_body(const std::string& body, const char* target = "sm_90a") {
  compile_program(cat("program p { tensor x: float16[256, 256] strides [256, 1]\n",
                      "kernel p grid [b < 1] threads 128 {\n", body, "}}"),
                  {}, target_named(target));
}

TEST(errors_name_the_line_the_value_and_the_remedy) {
  const std::string tiles =
      "shared a: float16[64, 72] shared c: float16[72, 64] fragment f: float32[64, 64]\n";
  CHECK_THROWS(compile_body(tiles + R"(gemm a, a -> f @"k.py":7)"),
               "k.py:7: gemm: cannot multiply `a` (64, 72) by `a`");
  CHECK_THROWS(compile_body(tiles + R"(copy a -> f @"k.py":9)"),
               "k.py:9: copy: `a` gives a tile of shape (64, 72)");
  CHECK_THROWS(compile_body(tiles + "fill f[60 +: 8, 0], 0"), "leaves dimension 0 of `f`");
  CHECK_THROWS(compile_body(tiles + "parallel i < 4 { fill f, 0 }"),
               "Move it out of the parallel loop");
  CHECK_THROWS(compile_body(tiles + R"(f[0, 0] = f[0, 1] % 2 @"k.py":3)"),
               "k.py:3: `%` takes integers, but got float32");
  CHECK_THROWS(
      compile_body("shared big: float16[512, 256] fill big, 1 copy big[0 +: 256, 0 +: 256] -> x",
                   "gfx942"),
      "(`big` 262144); gfx942 has 65536");
  CHECK_THROWS(compile_body("x[0, y] = 1"), "IR line 3: expected a declared name, but found `y`");
}

std::string repeated(int count, const std::function<std::string(int)>& piece) {
  std::string text;
  for (int i = 0; i < count; ++i) text += piece(i);
  return text;
}

TEST(what_is_past_a_limit_is_refused) {
  CHECK_THROWS(compile_body("x[0, 0] = " + std::string(5000, '(')), "nesting is deeper than 200");
  CHECK_THROWS(compile_body(repeated(300, [](int) { return "if b < 1 {"; })), "nesting is deeper");
  // Each ceildiv uses its divisor twice.
  CHECK_THROWS(
      compile_body("let n = cast(x[0, 0], int32) let y = " +
                   repeated(60, [](int) { return "ceildiv(n, "; }) + "n" + std::string(60, ')')),
      "more than 2048 parts");
  CHECK_THROWS(compile_body(repeated(3000, [](int i) { return cat("let v", i, " = b\n"); })),
               "at most 2048 names");
  CHECK_THROWS(parse_program("program p {" +
                             repeated(65, [](int) { return "kernel k grid [] threads 1 {}"; })),
               "at most 64 kernels");
  CHECK_THROWS(parse_program(std::string(5 << 20, ' ')), "the limit is 4194304");
}

}  // namespace
}  // namespace tlt
