#include <algorithm>
#include <utility>

#include "backends/cpu/copy_lifetime.h"
#include "backends/cpu/passes.h"
#include "backends/cpu/tiles.h"

namespace tlt::cpu {
namespace {

/// Pairing a tile that was not about to be packed anyway pays from this many uses of each element.
constexpr int64_t kFewestUses = 16;
/// In a shorter sum, adding to the result costs more than the products.
constexpr int64_t kLeastDepth = 8;

/// The copy that fills an operand, if pairs can be packed from its source too.
const Copy* packing_of(const Kernel& kernel, const Region& operand) {
  const Copy* copy = sole_copy_into(kernel, operand.buffer);
  if (copy == nullptr) return nullptr;
  const DType type = kernel.dtype(copy->source);
  return type == DType::BFloat16 || type == DType::Float32 ? copy : nullptr;
}

bool gains_by_pairs(const Kernel& kernel, const Gemm& gemm) {
  const auto repays = [&](const Region& operand, int64_t uses) {
    return kernel.dtype(operand) == DType::BFloat16 &&
           (uses >= kFewestUses || packing_of(kernel, operand) != nullptr);
  };
  return gemm.k() % 2 == 0 && gemm.k() >= kLeastDepth && repays(gemm.a, gemm.n()) &&
         repays(gemm.b, gemm.m());
}

}  // namespace

void pair_operands(Kernel& kernel, Context& context) {
  if (context.target.matrix_instructions.empty()) return;
  Twins twins;
  replace_all<Gemm>(kernel.body, [&](Stmt stmt) -> Block {
    Gemm& gemm = *stmt.as<Gemm>();
    if (!gains_by_pairs(kernel, gemm)) return {std::move(stmt)};
    context.note(stmt.location, "the gemm multiplies pairs of bfloat16, by ",
                 context.target.matrix_instructions.front().name);
    Block block;
    const auto pair = [&](Region& operand, int depth_dimension) {
      Buffer& pairs = kernel.add_buffer_like(operand, "_pairs", Space::Shared);
      lay_out(pairs, depth_dimension);
      if (packing_of(kernel, operand) != nullptr) {
        twins.emplace(operand.buffer, pairs.name);
      } else {
        block.push_back({Copy{operand, pairs.whole()}});
      }
      operand = pairs.whole();
    };
    pair(gemm.a, gemm.k_of_a());
    pair(gemm.b, gemm.k_of_b());
    block.push_back(std::move(stmt));
    return block;
  });
  fill_twins(kernel, twins);
}

}  // namespace tlt::cpu
