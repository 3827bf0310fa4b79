#include "backends/cpu/passes.h"
#include "backends/cpu/tiles.h"
#include "support/error.h"

namespace tlt::cpu {
namespace {

Block stage(Kernel& kernel, Gemm gemm, Context& context, const Location& location) {
  const bool is_real = is_float(kernel.dtype(gemm.a)) || is_float(kernel.dtype(gemm.c));
  const DType type = is_real ? DType::Float32 : DType::Int32;
  Block before;
  Block after;
  for (Region* operand : {&gemm.a, &gemm.b, &gemm.c}) {
    const Buffer& buffer = kernel.buffer(operand->buffer);
    require(size_in_bytes(buffer.dtype()) <= 4, location, "gemm: `", buffer.name, "` is ",
            buffer.dtype(), ". Use a type of at most 32 bits.");
    const bool is_result = operand == &gemm.c;
    const DType suitable = !is_result && widened(buffer.dtype()) == type ? buffer.dtype() : type;
    const bool overlaps =
        is_result && (buffer.name == gemm.a.buffer || buffer.name == gemm.b.buffer);
    if (*operand == buffer.whole() && buffer.dtype() == suitable && !overlaps) continue;

    context.note(location, "the gemm works on a copy of `", buffer.name, "`, as a whole ", suitable,
                 " tile");
    const Region copy =
        kernel.add_buffer(buffer.name + "_copy", Space::Shared, suitable, operand->shape()).whole();
    if (!is_result || !gemm.clear) before.push_back({Copy{*operand, copy}});
    if (is_result) after.push_back({Copy{copy, *operand}});
    *operand = copy;
  }
  return joined({before, {Stmt{gemm}}, after});
}

}  // namespace

void stage_operands(Kernel& kernel, Context& context) {
  replace_all<Gemm>(kernel.body, [&](Stmt stmt) {
    return stage(kernel, *stmt.as<Gemm>(), context, stmt.location);
  });
}

}  // namespace tlt::cpu
