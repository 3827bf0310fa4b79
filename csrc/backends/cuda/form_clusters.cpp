#include "analysis/dataflow.h"
#include "backends/cuda/passes.h"
#include "ir/gathers.h"
#include "layout/standard.h"
#include "passes/placement/passes.h"

namespace tlt {
namespace {

constexpr int kSwizzleRows = 8;

struct Sharing {
  Names rings;  ///< Those that every block of the cluster fills alike.
  std::string objection;
};

Sharing find_sharing(const Kernel& kernel, const std::string& index, int size) {
  if (!suits_persistence(kernel)) return {{}, "its blocks are not persistent"};
  for (const Buffer& tensor : kernel.signature->tensors) {
    if (is_revisited(tensor, kernel))
      return {{}, cat("it updates `", tensor.name, "`, so no tile may be computed twice")};
  }

  const Names own = variables_following(kernel.body, index);
  Sharing sharing;
  walk(kernel.body, [&](const Stmt& stmt) {
    const bool differs = operands_mention(stmt, own);
    if (differs && !blocks_of(stmt).empty() && contains<Handoff>(stmt))
      sharing.objection = "its blocks take different numbers of steps";
    if (differs || stmt.as<Copy>() == nullptr || is_gathered(stmt.as<Copy>()->source)) return;
    const Buffer& tile = kernel.buffer(stmt.as<Copy>()->target.buffer);
    if (tile.ring > 0 && stmt.as<Copy>()->target == tile.whole() &&
        tile.shape()[1 - panel_of(*tile.layout).dimension] % (int64_t{kSwizzleRows} * size) == 0)
      sharing.rings.insert(tile.name);
  });
  if (sharing.rings.empty()) sharing.objection = "its blocks load no tile in common";
  return sharing;
}

}  // namespace

void form_clusters(Kernel& kernel, Context& context) {
  const int along = context.options.cluster[0] > 1 ? 0 : 1;
  const int size = context.options.cluster.at(along);
  if (size == 1 || along >= std::ssize(kernel.grid)) return;
  Index& index = kernel.grid[along];
  const auto [rings, objection] = find_sharing(kernel, index.name, size);
  if (!objection.empty()) return context.note(kernel.location, "declined a cluster: ", objection);

  context.note(kernel.location, "clusters of ", size, " blocks share ", join(rings));
  for (const std::string& name : rings) kernel.own_buffer(name).multicast = true;
  const Index group{kernel.fresh_name("cluster"), (index.extent + (size - 1)) / size};
  const Expr member = minimum(group.variable() * size + rank_in_cluster(size), index.extent - 1);
  kernel.body.insert(kernel.body.begin(), {Let{index.name, cast(member, index.variable()->type)}});
  index = group;
  kernel.cluster = size;
  if (kernel.band && kernel.band->index == along)
    kernel.band->width = (kernel.band->width + (size - 1)) / size;
}

Expr rank_in_cluster(int size) {
  return call("block_index", {}, {}, DType::Int32, Facts::below(INT32_MAX)) % size;
}

}  // namespace tlt
