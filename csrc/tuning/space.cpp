#include "tuning/space.h"

#include <algorithm>
#include <functional>

#include "support/arithmetic.h"
#include "support/error.h"
#include "tuning/tile_shapes.h"

namespace tlt {
namespace {

using Values = std::vector<int>;

constexpr int kMostSplits = 64;  // As in kernels/attention.py.
constexpr int kFewQueries = 16;

struct Knob {
  std::string name;
  int Configuration::* field;
  int least;
  int most;
  /// The values worth trying beside the knobs before it. A tile shape has set those without any.
  std::function<Values(const Configuration&)> values{};
  int multiple = 1;
};

/// Splitting pays only while processors would stand idle.
Values split_counts(const Configuration& tile, const Problem& problem, int processors) {
  if (problem.operation == Operation::Attention) {
    const int64_t blocks = problem.batch * ceil_div(std::max<int64_t>(problem.n, 1), tile.block_v);
    const auto fill = static_cast<int>(std::min<int64_t>(processors / blocks, kMostSplits));
    return problem.m <= kFewQueries && fill > 1 ? Values{fill} : Values{1};
  }
  constexpr int64_t kShortestShare = 512;  // Of k.
  const int64_t for_each_tile = processors / problem.batch / ceil_div(problem.m, tile.block_m) /
                                ceil_div(problem.n, tile.block_n);
  const auto fill =
      static_cast<int>(std::min({for_each_tile, problem.k / kShortestShare, int64_t{kMostSplits}}));
  return fill > 1 ? Values{1, fill} : Values{1};
}

void add_hopper_knobs(std::vector<Knob>& knobs, const Problem& problem) {
  const bool is_gemm = problem.operation == Operation::Gemm;
  const bool forward = problem.operation == Operation::Attention;
  const bool plain = problem.is_plain();
  const auto if_so = [](bool offered) { return offered ? Values{1, 2} : Values{1}; };
  knobs.push_back({"stages", &Configuration::stages, 1, 8, [=](const Configuration& so_far) {
                     if (is_gemm && plain) return Values{8, 6, 5, 4, 3};
                     const bool crowded = !plain || std::max(so_far.block_k, so_far.block_v) > 128;
                     if (forward && problem.m <= kFewQueries && !crowded) return Values{2, 3};
                     if (is_gemm || forward) return Values{2};
                     return crowded && is_half(problem.dtype) ? Values{1} : Values{2};
                   }});
  if (forward) {
    knobs.push_back(
        {"held_operands", &Configuration::held_operands, 0, 1, [=](const Configuration& so_far) {
           if (!plain) return Values{0};
           // A narrow tile's reads are too few to be worth the wait before the loop.
           return so_far.block_k > 64 && problem.m > kFewQueries ? Values{1, 0} : Values{0, 1};
         }});
  }
  if (!is_gemm && !forward) return;
  knobs.push_back({"occupancy", &Configuration::occupancy, 1, 2, [=](const Configuration& so_far) {
                     return if_so(plain && so_far.threads == 128);
                   }});
  // A cluster's blocks run in step, so all must walk the same keys.
  const bool in_step = plain && !problem.causal && (is_gemm || !problem.elaborate);
  knobs.push_back({"cluster_x", &Configuration::cluster_x, 1, 2, [=](const Configuration& so_far) {
                     return if_so(in_step && (is_gemm ? problem.n > so_far.block_n
                                                      : problem.m > so_far.block_m));
                   }});
  if (!is_gemm) return;
  knobs.push_back({"cluster_y", &Configuration::cluster_y, 1, 2, [=](const Configuration& so_far) {
                     return if_so(in_step && so_far.cluster_x == 1 && problem.m > so_far.block_m);
                   }});
}

void add_mma_knobs(std::vector<Knob>& knobs, const Problem& problem) {
  const bool is_deep = problem.operation == Operation::Gemm && problem.is_plain();
  knobs.push_back({"stages", &Configuration::stages, 1, 8,
                   [=](const Configuration&) { return is_deep ? Values{4, 3, 2} : Values{2, 1}; }});
  // Two small blocks fill each other's gaps at the barriers.
  knobs.push_back({"occupancy", &Configuration::occupancy, 1, 2, [](const Configuration& so_far) {
                     return so_far.threads == 128 && so_far.stages > 1 ? Values{2, 1} : Values{1};
                   }});
}

void add_amd_knobs(std::vector<Knob>& knobs, const Problem& problem, const Target& target) {
  const bool plain = problem.is_plain();
  knobs.push_back(
      {"waves_per_simd", &Configuration::waves_per_simd, 1, 8, [=](const Configuration& so_far) {
         return plain && so_far.threads == 256 ? Values{1, 2} : Values{1};
       }});
  if (is_narrow_float(problem.dtype)) {
    knobs.push_back({"mfma_size", &Configuration::mfma_size, 0, 32,
                     [=](const Configuration& so_far) {
                       const bool both_fit =
                           problem.operation == Operation::Gemm
                               ? so_far.block_m >= 64
                               : std::max(so_far.block_m, so_far.block_n) * 2 >= so_far.threads;
                       return plain && both_fit ? Values{0, 16, 32} : Values{0};
                     },
                     16});
  }
  if (target.dies > 1) {
    knobs.push_back({"xcd_order", &Configuration::xcd_order, 0, 1,
                     [](const Configuration&) { return Values{1, 0}; }});
  }
}

std::vector<Knob> knobs_of(const Problem& problem, const Target& target, int processors = 1) {
  constexpr int kLargestTile = 1024;
  const int unit = target.platform == Platform::Cpu ? 1 : 16;  // Of the matrix instructions.
  std::vector<Knob> knobs{{"block_m", &Configuration::block_m, unit, kLargestTile, {}, unit},
                          {"block_n", &Configuration::block_n, unit, kLargestTile, {}, unit}};
  if (problem.operation == Operation::Gemm)
    knobs.push_back({"block_k", &Configuration::block_k, unit, kLargestTile, {}, unit});
  if (target.platform == Platform::Cpu) return knobs;

  knobs.push_back(
      {"threads", &Configuration::threads, target.lanes, target.max_threads, {}, target.lanes});
  if (problem.operation != Operation::AttentionBackward) {
    knobs.push_back(
        {"splits", &Configuration::splits, 1, kMostSplits,
         [=](const Configuration& tile) { return split_counts(tile, problem, processors); }});
  }
  if (target.tensor_copies) {
    add_hopper_knobs(knobs, problem);
  } else if (target.platform == Platform::Cuda) {
    add_mma_knobs(knobs, problem);
  } else {
    add_amd_knobs(knobs, problem, target);
  }
  return knobs;
}

/// Sets what the target has no knob for.
Configuration completed(Configuration configuration, const Problem& problem, const Target& target) {
  if (target.platform == Platform::Hip) {
    configuration.stages = 2;  // One tile in shared memory, and the next in registers.
    configuration.held_operands = 1;
  }
  return with_head_sizes(configuration, problem, target);
}

}  // namespace

std::vector<Configuration> list_configurations(const Problem& problem, const Target& target,
                                               int processors) {
  std::vector<Configuration> all = tile_shapes(problem, target);
  for (const Knob& knob : knobs_of(problem, target, processors)) {
    if (!knob.values) continue;
    std::vector<Configuration> varied;
    for (const Configuration& so_far : all) {
      for (const int value : knob.values(so_far)) varied.emplace_back(so_far).*knob.field = value;
    }
    all = std::move(varied);
  }
  invariant(!all.empty(), target.name, " has no configuration for ", problem.m, " x ", problem.n,
            " x ", problem.k);
  for (Configuration& each : all) each = completed(each, problem, target);
  return all;
}

Settings settings_of(const Configuration& configuration, const Problem& problem,
                     const Target& target) {
  Settings settings;
  for (const Knob& knob : knobs_of(problem, target))
    settings.emplace_back(knob.name, configuration.*knob.field);
  return settings;
}

Configuration configuration_from(const Settings& settings, const Problem& problem,
                                 const Target& target) {
  const std::vector<Knob> knobs = knobs_of(problem, target);
  Configuration configuration;
  for (const auto& [name, value] : settings) {
    const auto knob = std::ranges::find(knobs, name, &Knob::name);
    require(knob != knobs.end(), name, " is no knob of ", target.name, " here. It has ",
            join(knobs, ", ", [](const Knob& each) { return each.name; }), ".");
    require(knob->least <= value && value <= knob->most, name, " is ", value, ". Give ",
            knob->least, " to ", knob->most, ".");
    require(value % knob->multiple == 0, name, " is ", value, ". Give a multiple of ",
            knob->multiple, ".");
    configuration.*knob->field = value;
  }
  require(configuration.cluster_x == 1 || configuration.cluster_y == 1,
          "cluster_y is 2, and so is cluster_x. Give 1 for either.");
  // The other knobs have defaults, so that a file stays whole when a target gains one.
  for (const Knob& knob : knobs) {
    require(
        knob.values || std::ranges::count(settings, knob.name, &Settings::value_type::first) > 0,
        knob.name, " is missing.");
  }
  return completed(configuration, problem, target);
}

bool prefers_transpose(const Problem& problem, const Target& target) {
  return target.warpgroup_gemm && problem.is_plain() && problem.m <= kFewColumns &&
         problem.n > kFewColumns;
}

}  // namespace tlt
