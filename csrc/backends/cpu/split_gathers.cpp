#include "backends/cpu/split_gathers.h"

#include <utility>

#include "ir/gathers.h"
#include "ir/visit.h"

namespace tlt::cpu {

void split_gathers(Kernel& kernel, Context& /*context*/) {
  replace_all<Copy>(kernel.body, [&](Stmt stmt) -> Block {
    Copy& copy = *stmt.as<Copy>();
    Region& tensor = is_gathered(copy.source) ? copy.source : copy.target;
    if (!is_gathered(tensor)) return {std::move(stmt)};
    For rows{kernel.fresh_name("row"), 0, copy.source.shape()[0]};
    for (Region* side : {&copy.source, &copy.target}) {
      Range& range = side->ranges[side->dimensions()[0]];
      range = {range.start + rows.variable()};
    }
    for (Range& range : tensor.ranges) {
      if (!varies_by_row(range.start)) continue;
      const Let place{kernel.fresh_name("place"), at_row(range.start, rows.variable())};
      rows.body.push_back({place});
      range.start = place.variable();
    }
    rows.body.push_back(std::move(stmt));
    return {{std::move(rows)}};
  });
}

}  // namespace tlt::cpu
