#include "backends/cpu/sweep.h"

#include <algorithm>
#include <limits>

#include "analysis/accesses.h"
#include "backends/cpu/tiles.h"
#include "ir/visit.h"
#include "support/arithmetic.h"

namespace tlt::cpu {
namespace {

// In cycles.
constexpr double kMultiplyAdd = 0.5;  // Of one vector.
constexpr double kDotProduct = 0.6;   // The same, with no broadcast operand to save loads.
constexpr double kTranspose = 0.4;    // Of one element.
constexpr double kGather = 1;         // Of one element.
constexpr double kCrossLanes = 4;     // To reduce one vector to a scalar.
constexpr double kForbidden = std::numeric_limits<double>::infinity();

double elements_of(const std::vector<int64_t>& shape) {
  return static_cast<double>(product(shape));
}

struct SweepBuilder {
  const Kernel& kernel;
  int lanes;
  Sweep sweep{};

  /// Each vector costs `cycles`, however few of its lanes are in use.
  void add_axes(const std::vector<int64_t>& shape, double cycles) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      std::vector<int64_t> vectors = shape;
      vectors[axis] = ceil_div(shape[axis], lanes);
      sweep.cycles.push_back(cycles * elements_of(vectors));
    }
  }

  void add_access(const std::string& name, std::vector<int> axes, double penalty) {
    const auto& tensors = kernel.signature->tensors;
    auto number = std::ranges::find(kernel.buffers, name, &Buffer::name) - kernel.buffers.begin();
    if (number == std::ssize(kernel.buffers)) {
      number += std::ranges::find(tensors, name, &Buffer::name) - tensors.begin();
    }
    sweep.accesses.push_back({static_cast<int>(number), std::move(axes), penalty});
  }

  void add_region(const Region& region, double penalty) {
    std::vector<int> axes;
    int next = 0;
    for (const Range& range : region.ranges) axes.push_back(range.extent ? next++ : Sweep::kNone);
    add_access(region.buffer, std::move(axes), penalty);
  }

  void operator()(const Gemm& gemm) {
    const bool is_paired = holds_pairs(kernel.buffer(gemm.a.buffer));
    const int64_t depth = is_paired ? gemm.k() / 2 : gemm.k();
    add_axes(gemm.c.shape(), kMultiplyAdd * static_cast<double>(depth));
    if (depth % lanes == 0) {
      const auto steps = static_cast<double>(floor_div(depth, lanes));
      sweep.cycles.push_back((kDotProduct * steps + kCrossLanes) * elements_of(gemm.c.shape()));
    }
    add_region(gemm.c, kForbidden);
    const auto add_operand = [&](const Region& operand, int depth_dimension, GemmAxis axis) {
      std::vector<int> axes(2, static_cast<int>(axis));
      axes[depth_dimension] = static_cast<int>(GemmAxis::K);
      // Each tile of pairs has only one reader, so its copy can always lay it out as that wants.
      add_access(operand.buffer, std::move(axes),
                 is_paired ? kForbidden : kTranspose * elements_of(operand.shape()));
    };
    add_operand(gemm.a, gemm.k_of_a(), GemmAxis::M);
    add_operand(gemm.b, gemm.k_of_b(), GemmAxis::N);
  }

  void operator()(const Copy& copy) {
    add_axes(copy.target.shape(), 1);
    const double in_lane = holds_pairs(kernel.buffer(copy.target.buffer)) ? 2 : 1;
    for (const Region* side : {&copy.source, &copy.target}) {
      add_region(*side, kTranspose * elements_of(side->shape()) / in_lane);
    }
  }

  void operator()(const Reduce& reduce) {
    std::vector<int64_t> shape = reduce.source.shape();
    add_axes(shape, 1);
    add_region(reduce.source, kGather * elements_of(shape));
    shape[reduce.dimension] = 1;
    sweep.cycles[reduce.dimension] += kCrossLanes * elements_of(shape);
  }

  void operator()(const Parallel& loop) {
    add_axes(loop.shape(), 1);
    for (const auto& [buffer, indices, is_store] : element_accesses(loop.body)) {
      std::vector<int> axes(indices.size(), Sweep::kNone);
      for (size_t dimension = 0; dimension < indices.size(); ++dimension) {
        const Names names = names_in(indices[dimension]);
        for (size_t axis = 0; axis < loop.indices.size(); ++axis) {
          if (names.contains(loop.indices[axis].name)) axes[dimension] = static_cast<int>(axis);
        }
      }
      add_access(buffer, std::move(axes), kGather * elements_of(loop.shape()));
    }
  }

  void operator()(const auto& /*other*/) {}
};

}  // namespace

Sweep::Choice Sweep::cheapest(const std::vector<int>& inner) const {
  Choice best{.cycles = kForbidden};
  for (int axis = 0; axis < std::ssize(cycles); ++axis) {
    double total = cycles[axis];
    for (const auto& [buffer, axes, penalty] : accesses) {
      const int dimension = inner[buffer];
      const bool follows = dimension == kUndecided || (dimension >= 0 && axes[dimension] == axis);
      if (!follows && std::ranges::find(axes, axis) != axes.end()) total += penalty;
    }
    if (total <= best.cycles) best = {axis, total};
  }
  return best;
}

std::vector<int> inner_dimensions(const Kernel& kernel) {
  std::vector<int> inner;
  const auto add = [&](const Buffer& buffer) {
    inner.push_back(inner_dimension(kernel, buffer.whole()));
  };
  std::ranges::for_each(kernel.buffers, add);
  std::ranges::for_each(kernel.signature->tensors, add);
  return inner;
}

Sweep sweep_of(const Stmt& stmt, const Kernel& kernel, int lanes) {
  SweepBuilder builder{kernel, lanes};
  std::visit(builder, stmt.node);
  return builder.sweep;
}

int cheapest_axis(const Stmt& stmt, const Kernel& kernel, int lanes) {
  Sweep sweep = sweep_of(stmt, kernel, lanes);
  if (stmt.as<Gemm>() != nullptr) {
    for (Sweep::Access& access : sweep.accesses) access.penalty = kForbidden;
  }
  return sweep.cheapest(inner_dimensions(kernel)).axis;
}

}  // namespace tlt::cpu
