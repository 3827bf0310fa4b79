#include "analysis/vectors.h"

#include <numeric>

#include "analysis/bounds.h"

namespace tlt {

Run global_run(const Buffer& tensor, const Region& region) {
  const int contiguous = contiguous_dimension(tensor, region);
  if (contiguous < 0) return {static_cast<int>(region.dimensions().size()) - 1, 1};
  const int64_t aligned = row_alignment(tensor, region) / size_in_bytes(tensor.dtype());
  return {contiguous, std::gcd(aligned, region.shape()[contiguous])};
}

Run shared_run(const Layout& layout, DType dtype, const Region& region) {
  const std::vector<int> dimensions = region.dimensions();
  Run widest{static_cast<int>(dimensions.size()) - 1, 1};
  for (int i = 0; i < static_cast<int>(dimensions.size()); ++i) {
    const Range& range = region.ranges[dimensions[i]];
    int64_t width = 16 / size_in_bytes(dtype);
    width = std::gcd(width, layout.contiguous_run(dimensions[i], Axis::Offset));
    width = std::gcd(width, std::gcd(range.start->facts.multiple, range.extent->integer));
    if (layout.swizzle().phases > 1) width = std::gcd(width, layout.swizzle().unit);
    if (width > widest.width) widest = {i, width};
  }
  return widest;
}

Run held_by_thread(Run run, const Layout& fragment) {
  if (run.width > 1) run.width = std::gcd(run.width, fragment.run(run.dimension, Axis::Register));
  return run;
}

int matrix_dimension(const Layout& fragment, DType dtype) {
  const int64_t in_word = 4 / size_in_bytes(dtype);
  for (int along = 0; along < 2 && fragment.rank() == 2 && in_word > 1; ++along) {
    const Digits& row = fragment.digits(along);
    const Digits& rows = fragment.digits(1 - along);
    if (row.size() > 1 && row[0] == Digit{Axis::Register, in_word, 1} &&
        row[1] == Digit{Axis::Lane, 4, 1} && !rows.empty() && rows[0] == Digit{Axis::Lane, 8, 4})
      return along;
  }
  return -1;
}

}  // namespace tlt
