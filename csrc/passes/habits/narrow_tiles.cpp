#include <algorithm>

#include "analysis/dataflow.h"
#include "ir/visit.h"
#include "passes/habits/passes.h"

namespace tlt {

void narrow_tiles(Kernel& kernel, Context& context) {
  const std::vector<const Copy*> copies = find_all<Copy>(kernel.body);
  for (const Copy* load : copies) {
    if (kernel.space(load->source) != Space::Global || kernel.space(load->target) != Space::Shared)
      continue;
    Buffer& tile = kernel.own_buffer(load->target.buffer);
    const auto reads = [&](const Copy* each) {
      return each->source.buffer == tile.name && !each->atomic &&
             !operands_mention({*each}, {tile.name});
    };
    const DType narrow = kernel.dtype(load->source);
    if (tile.dtype() != DType::Float32 || !is_half(narrow) || tile.layout ||
        count_uses(kernel.body, tile.name) != std::ranges::count_if(copies, reads) + 1)
      continue;
    context.note(tile.location, "`", tile.name, "` stays ", narrow, ", and its readers widen it");
    tile.element = type_name(narrow);
  }
}

}  // namespace tlt
