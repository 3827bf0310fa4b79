#include "backends/cuda/wgmma.h"

#include <numeric>

#include "layout/standard.h"

namespace tlt {
namespace {

constexpr int64_t kRows = 64;        ///< Of one instruction.
constexpr int64_t kDepthBytes = 32;  ///< Its k.

/// A shared operand, as the hardware's descriptor sees it.
class SharedOperand {
 public:
  /// This warpgroup's part starts at `first` along m or n.
  /// A tile of one panel may have its second in `next`.
  SharedOperand(const Buffer& tile, const Region& part, int k_dimension, const Expr& first,
                Threads& threads, Block& block, const Gemm* next = nullptr)
      : layout_(*tile.layout),
        first_k_(part.ranges[k_dimension].start),
        k_dimension_(k_dimension),
        element_(size_in_bytes(tile.dtype())),
        panel_(panel_of(layout_)) {
    const int64_t panel_bytes = panel_.width * element_;
    // The descriptor's leading byte offset is the distance between panels. Only a transposed
    // operand has an instruction that spans several.
    const int64_t leading = transposed() != 0 ? tile.shape()[k_dimension] * panel_bytes : 16;
    const Expr start = address(tile.name, offset_of(part.ranges[1 - k_dimension].start + first, 0));
    Let let{threads.kernel.fresh_name(tile.name + "_descriptor"),
            call("matrix_descriptor", {start},
                 {panel_bytes, next != nullptr ? 0 : leading, 8 * panel_bytes}, DType::UInt64)};
    if (next != nullptr) {
      let.value =
          let.value + call("leading_bytes", {start, address(next->b.buffer, 0)}, {}, DType::UInt64);
    }
    block.push_back({let});
    descriptor_ = let.variable();
  }

  [[nodiscard]] int64_t transposed() const { return panel_.dimension == k_dimension_ ? 0 : 1; }
  [[nodiscard]] Expr descriptor(const Expr& outer, const Expr& k) const {
    return descriptor_ + offset_of(outer, first_k_ + k) / (16 / element_);
  }

 private:
  [[nodiscard]] Expr offset_of(const Expr& outer, const Expr& k) const {
    return position_on(Axis::Offset, layout_,
                       k_dimension_ == 0 ? Exprs{k, outer} : Exprs{outer, k});
  }

  const Layout& layout_;
  Expr first_k_;
  int k_dimension_;
  int element_;
  Run panel_;
  Expr descriptor_;
};

Stmt pin(const Buffer& fragment) {
  return evaluate("pin", {address(fragment.name, 0)}, {fragment.layout->size(Axis::Register)});
}

/// "%first, ..., %(first + count - 1)".
std::string numbered(int64_t first, int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return join(numbers, ", ", [](int64_t number) { return cat("%", number); });
}

std::string define_wrapper(const Node& wrapper) {
  const std::vector<int64_t>& statics = wrapper.template_arguments;
  const bool from_registers = wrapper.name.starts_with("wgmma_rs");
  const std::string type = wrapper.name.substr(wrapper.name.rfind('_') + 1);
  const int64_t results = statics[0] / 2;
  std::string outputs;
  for (int64_t i = 0; i < results; ++i)
    outputs += cat(i == 0 ? "" : i % 8 == 0 ? ",\n        " : ", ", "\"+f\"(c[", i, "])");
  return cat("template <>\nDEVICE void ", wrapper.name, "<", join(statics), ">(f32* c, ",
             from_registers ? cat("const ", type, "*") : "u64", " a, u64 b, bool accumulate) {\n",
             from_registers ? "  const u32* pairs = reinterpret_cast<const u32*>(a);\n" : "",
             "  asm volatile(\n      \"{ .reg .pred p; setp.ne.b32 p, %", results + 1,
             ", 0; wgmma.mma_async.sync.aligned.m64n", statics[0],
             type == "f8" ? "k32.f32.e4m3.e4m3" : cat("k16.f32.", type, ".", type),
             "\"\n      \" {", numbered(0, results), "}, ",
             from_registers ? cat("{", numbered(results + 2, 4), "}") : numbered(results + 2, 1),
             ", %", results, ", p, 1, 1", statics.size() > 1 ? ", " : "",
             join(std::vector(statics.begin() + 1, statics.end())), "; }\"\n      : ", outputs,
             "\n      : \"l\"(b), \"r\"(static_cast<i32>(accumulate)), ",
             from_registers ? R"("r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]))"
                            : R"("l"(a))",
             ");\n}\n");
}

/// `keep_operand`, as one block of PTX: ptxas would not know that a C++ branch is warp-uniform.
std::string define_keeper(int64_t elements) {
  std::string reads;
  std::string inputs;
  for (int64_t i = 0; i < elements / 2; ++i) {
    if (i % 4 == 0)
      reads += cat("      \" st.volatile.shared.v4.b32 [rows], {", numbered(i, 4), "};\"\n");
    inputs += cat(i == 0 ? "" : i % 4 == 0 ? ",\n        " : ", ", "\"r\"(pairs[", i, "])");
  }
  return cat(
      "template <>\nDEVICE void keep_operand<", elements, ">(const void* registers) {\n",
      "  const u32* pairs = static_cast<const u32*>(registers);\n"
      "  asm volatile(\n      \"{ .reg .pred never; .reg .b32 rows; bra.uni test; again:\"\n",
      reads,
      "      \" test: mov.u32 rows, %%nctaid.y; setp.eq.u32 never, rows, 0;\"\n"
      "      \" @never bra.uni again; }\"\n      :\n      : ",
      inputs, ");\n}\n");
}

}  // namespace

Block lower_wgmma(const std::vector<const Gemm*>& gemms, Threads& threads) {
  const Gemm& gemm = *gemms.front();
  const Kernel& kernel = threads.kernel;
  const Buffer& a = kernel.buffer(gemm.a.buffer);
  const int64_t groups_m = gemm.plan->warps_m / 4;
  const int64_t columns = std::ssize(gemms) * gemm.n() / gemm.plan->warps_n;
  const int64_t depth = kDepthBytes / size_in_bytes(a.dtype());
  const int64_t k_tiles = gemm.k() / depth;
  const Expr group = threads.warp.variable() / 4;

  Block block;
  std::optional<SharedOperand> shared_a;
  if (a.space == Space::Shared)
    shared_a.emplace(a, gemm.a, gemm.k_of_a(), group % groups_m * kRows, threads, block);
  const SharedOperand b(kernel.buffer(gemm.b.buffer), gemm.b, gemm.k_of_b(),
                        group / groups_m * columns, threads, block,
                        gemms.size() > 1 ? gemms.back() : nullptr);
  if (!shared_a) block.push_back(pin(a));
  for (const Gemm* each : gemms) block.push_back(pin(kernel.buffer(each->c.buffer)));
  block.push_back(evaluate("wgmma_fence"));

  const std::string name = cat(shared_a ? "wgmma_ss_" : "wgmma_rs_", source_name(a.dtype()));
  std::vector<int64_t> statics{columns, b.transposed()};
  if (shared_a) statics.insert(statics.begin() + 1, shared_a->transposed());
  if (is_float8(a.dtype())) statics.resize(1);  // It has no transposed form.
  append(block, threads.unrolled("m_tile", gemm.m() / kRows / groups_m, [&](const Expr& m) {
    return threads.unrolled("k_tile", k_tiles, [&](const Expr& k) -> Block {
      const Expr left = shared_a ? shared_a->descriptor(m * (kRows * groups_m), k * depth)
                                 : address(a.name, (m * k_tiles + k) * 8);
      const Expr accumulate = gemm.clear ? less(0, k) : boolean(true);
      return {evaluate(
          name,
          {address(gemm.c.buffer, m * (columns / 2)), left, b.descriptor(0, k * depth), accumulate},
          statics)};
    });
  }));
  block.push_back(evaluate("wgmma_commit"));
  return block;
}

Block lower_await(const Await& await, Threads& threads) {
  Block block{evaluate("wgmma_wait", {}, {await.pending})};
  for (const std::string& fragment : await.fragments)
    block.push_back(pin(threads.kernel.buffer(fragment)));
  return block;
}

std::string define_wgmma_wrappers(const Kernel& kernel) {
  Names definitions;
  for (const Evaluate* evaluation : find_all<Evaluate>(kernel.body)) {
    const Node& wrapper = *evaluation->call;
    if (wrapper.name.starts_with("wgmma_ss") || wrapper.name.starts_with("wgmma_rs"))
      definitions.insert(define_wrapper(wrapper));
    if (wrapper.name == "keep_operand")
      definitions.insert(define_keeper(wrapper.template_arguments[0]));
  }
  if (definitions.empty()) return "";
  // ptxas serialises wgmma in a kernel that calls a function, as a message would, and after a trap
  // it keeps to the registers that a thread starts with. A store to address 0 costs neither.
  return cat("#undef ABORT\n#define ABORT(...) store_to_null()\n", join(definitions, ""));
}

}  // namespace tlt
