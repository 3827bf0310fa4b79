#include "analysis/dataflow.h"
#include "backends/cuda/passes.h"

namespace tlt {
namespace {

bool only_carries(const Copy& in, const Copy& out, const Kernel& kernel) {
  const Buffer& tile = kernel.buffer(in.target.buffer);
  return in.target == tile.whole() && out.source == tile.whole() && !in.atomic && !out.atomic &&
         tile.dtype() == kernel.dtype(out.target) && count_writers(kernel.body, tile.name) == 1 &&
         count_readers(kernel.body, tile.name) == 1;
}

void forward_in(Block& block, const Names& accumulators, Kernel& kernel, Context& context) {
  for (size_t position = 0; position < block.size(); ++position) {
    for (Block* inner : blocks_of(block[position]))
      forward_in(*inner, accumulators, kernel, context);
    auto* in = block[position].as<Copy>();
    const Copy* out = position + 1 < block.size() ? block[position + 1].as<Copy>() : nullptr;
    if (in == nullptr || out == nullptr || !accumulators.contains(in->source.buffer) ||
        kernel.space(in->target) != Space::Shared || out->source.buffer != in->target.buffer ||
        kernel.space(out->target) != Space::Global)
      continue;
    const std::string tile = in->target.buffer;
    if (!only_carries(*in, *out, kernel)) {
      context.note(block[position].location, "declined to let `", in->source.buffer,
                   "` leave without `", tile,
                   "`: that has other uses, or the copy from it converts, adds or takes a part");
      continue;
    }
    context.note(block[position].location, "`", in->source.buffer, "` leaves without `", tile, "`");
    in->target = out->target;
    block.erase(block.begin() + static_cast<ptrdiff_t>(position) + 1);
    kernel.remove_buffer(tile);
  }
}

}  // namespace

void forward_stores(Kernel& kernel, Context& context) {
  Names accumulators;
  for (const Gemm* gemm : find_all<Gemm>(kernel.body)) {
    if (kernel.space(gemm->c) == Space::Fragment) accumulators.insert(gemm->c.buffer);
  }
  forward_in(kernel.body, accumulators, kernel, context);
}

}  // namespace tlt
