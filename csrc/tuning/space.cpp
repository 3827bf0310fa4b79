#include "tuning/space.h"

#include <algorithm>

#include "passes/layouts/gemm_plans.h"
#include "support/error.h"
#include "tuning/tunable.h"

namespace tlt {
namespace {

using Knob = SearchSpace::Knob;

/// A program's own `T.knob` narrows these limits.
Knob knob_named(std::string_view name, const Problem& problem, const Target& target) {
  // That of the matrix instructions. Lanes that multiply by themselves can do with less.
  const int unit = target.platform == Platform::Cpu          ? 1
                   : repeats_operands(problem.dtype, target) ? 8
                                                             : 16;
  const std::array all{
      Knob{"block_m", &Configuration::block_m, unit, INT32_MAX, unit},
      Knob{"block_n", &Configuration::block_n, unit, INT32_MAX, unit},
      Knob{"block_k", &Configuration::block_k, unit, INT32_MAX, unit},
      Knob{"threads", &Configuration::threads, target.lanes, target.max_threads, target.lanes},
      Knob{"splits", &Configuration::splits, 1, kMostSplits},
      Knob{"band", &Configuration::band, 1, INT32_MAX},
      Knob{"stages", &Configuration::stages, 1, INT32_MAX},
      Knob{"held_operands", &Configuration::held_operands, 0, 1},
      Knob{"occupancy", &Configuration::occupancy, 1, 3},
      Knob{"cluster_x", &Configuration::cluster_x, 1, 2},
      Knob{"cluster_y", &Configuration::cluster_y, 1, 2},
      Knob{"waves_per_simd", &Configuration::waves_per_simd, 1, 8},
      Knob{"mfma_size", &Configuration::mfma_size, 0, 32, 16},
      Knob{"xcd_order", &Configuration::xcd_order, 0, 1}};
  const auto* const found = std::ranges::find(all, name, &Knob::name);
  invariant(found != all.end(), "a Configuration has no field `", name, "`");
  Knob knob = *found;
  for (const KnobRange& declared : problem.program->knobs) {
    if (declared.name != name) continue;
    // A program may declare a side that is shorter than an instruction's, if its gemms are turned.
    const bool is_short =
        target.warpgroup_gemm && declared.least > 1 && declared.least < knob.multiple;
    if (is_short) knob.least = knob.multiple = declared.least;
    knob.least = std::max(knob.least, declared.least);
    knob.most = std::min(knob.most, declared.most);
  }
  return knob;
}

/// Sets what the target has, unless a knob says otherwise.
Configuration with_defaults(Configuration configuration, const Target& target) {
  if (target.platform == Platform::Hip) {
    configuration.stages = 2;  // One tile in shared memory, and the next in registers.
    configuration.held_operands = 1;
  }
  return configuration;
}

}  // namespace

std::vector<const Tunable*>& Tunable::all() {
  static auto& programs = *new std::vector<const Tunable*>;
  return programs;
}

SearchSpace::SearchSpace(const Task& task)
    : problem(task.problem), target(*task.target), processors(task.processors) {
  const bool on_gpu = target.platform != Platform::Cpu;
  for (const KnobRange& knob : problem.program->knobs) {
    if (knob.name.starts_with("block_") || (on_gpu && knob.name == "threads")) offer(knob.name, {});
  }
  if (on_gpu) problem.program->offer(*this);
}

void SearchSpace::offer(std::string_view name, Choice values) {
  knobs.emplace_back(knob_named(name, problem, target)).values = std::move(values);
}

void SearchSpace::offer_for_mma(const Values& stages) {
  offer("stages", [=](const Configuration&) { return stages; });
  // Two small blocks fill each other's gaps at the barriers.
  offer("occupancy", [](const Configuration& so_far) {
    return so_far.threads == 128 && so_far.stages > 1 ? Values{2, 1} : Values{1};
  });
}

void SearchSpace::offer_for_amd(const std::function<bool(const Configuration&)>& fits_either) {
  const bool plain = problem.is_plain();
  offer("waves_per_simd", [=, has_agprs = target.agprs > 0](const Configuration& so_far) {
    return one_or_two(has_agprs && plain && so_far.threads == 256);
  });
  if (is_narrow_float(problem.dtype) && target.instruction_for(DType::Float16, 32)->m() == 32) {
    offer("mfma_size", [=](const Configuration& so_far) {
      return plain && fits_either(so_far) ? Values{0, 16, 32} : Values{0};
    });
  }
  if (target.dies > 1) offer("xcd_order", [](const Configuration&) { return Values{1, 0}; });
}

std::vector<Configuration> SearchSpace::configurations() const {
  std::vector<Configuration> all = problem.program->tile_shapes(problem, target);
  for (Configuration& each : all) {
    each = with_defaults(each, target);
    problem.program->complete(each, problem, target);
  }
  for (const Knob& knob : knobs) {
    if (!knob.values) continue;
    std::vector<Configuration> varied;
    for (const Configuration& so_far : all) {
      for (const int value : knob.values(so_far)) varied.emplace_back(so_far).*knob.field = value;
    }
    all = std::move(varied);
  }
  invariant(!all.empty(), target.name, " has no configuration for ", problem.m, " x ", problem.n,
            " x ", problem.k);
  return all;
}

Configuration SearchSpace::parse(const Settings& settings) const {
  Configuration configuration = with_defaults({}, target);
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
    require(knob.values || settings.contains(std::string(knob.name)), knob.name, " is missing.");
  }
  problem.program->complete(configuration, problem, target);
  return configuration;
}

}  // namespace tlt
