#include "backends/cpu/clip.h"

#include "analysis/bounds.h"

namespace tlt::cpu {

void Clip::narrow_to(const Buffer& whole, const Region& region) {
  if (whole.space != Space::Global) return;
  const Buffer buffer = cut_at_ends(whole, region);
  size_t next = 0;
  for (int i = 0; i < buffer.rank(); ++i) {
    const Expr& index = region.ranges[i].start;
    const Expr start = is_unsigned(index->type) ? cast(index, DType::Int64) : index;
    if (region.ranges[i].extent) {
      first[next] = maximum(first[next], 0 - start);
      end[next] = minimum(end[next], buffer.sizes[i] - start);
      ++next;
    } else {
      indices_inside = both(indices_inside, both(at_most(0, start), less(start, buffer.sizes[i])));
    }
  }
}

Expr Clip::keeps(const std::vector<int64_t>& least) const {
  Expr all = indices_inside;
  for (size_t d = 0; d < least.size(); ++d) all = both(all, at_most(first[d] + least[d], end[d]));
  return all;
}

}  // namespace tlt::cpu
