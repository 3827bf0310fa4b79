// What a family tells the recommendation and the tuner about one of its programs. An instance at
// namespace scope makes the program known to them, and to the tuning file.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "ir/parser.h"
#include "tuning/space.h"

namespace tlt {

/// What the estimate cannot read off a program.
struct Habits {
  double register_growth = 1;   ///< Of a step's fragments, once the scheduler has overlapped steps.
  int busy_slots = 1;           ///< Of each ring, those that a step's gemms are still reading.
  double missed_rows = 0;       ///< That a CPU's step starts with a miss in the cache and the TLB.
  double slow_load_cycles = 0;  ///< That TMA loses in a step, to narrow panels and to overhangs.
  double store_slowdown = 1;    ///< From a result's narrow panels.
  double slowdown = 1;          ///< Of a step, from what the model leaves out.
  /// If known from timings: the cycles of a step of all the blocks that a processor has room for.
  double fitted_step = 0;
  bool only_accumulates = false;  ///< Its loop is TMA and wgmma alone, which wait for no thread.
  /// The share of a step's products that lies inside the tensors, on average and in the fullest
  /// block. A CPU leaves out the rest.
  double mean_filling = 1;
  double most_filling = 1;
};

class Tunable {
 public:
  /// `Call` is the program's generated struct.
  template <class Call>
  Tunable(const Call& /*call*/, std::string_view variant, std::string_view elaborate)
      : name(Call::kProgram.name),
        knobs(Call::kKnobs),
        traits{"aligned", variant, elaborate},
        parsed(parsed_once<Call>) {
    all().push_back(this);
  }
  virtual ~Tunable() = default;

  static std::vector<const Tunable*>& all();

  /// The tiles, and the threads that share them, that suit a target. Largest first.
  [[nodiscard]] virtual std::vector<Configuration> tile_shapes(const Problem& problem,
                                                               const Target& target) const = 0;
  /// Offers the knobs of a GPU that a tile shape leaves open.
  virtual void offer(SearchSpace& space) const = 0;
  /// Sets what follows from the problem, and so is no knob.
  virtual void complete(Configuration& /*configuration*/, const Problem& /*problem*/,
                        const Target& /*target*/) const {}
  /// The program's sizes and flags in a typical call, for `measure_workload`.
  [[nodiscard]] virtual std::map<std::string, int64_t> values(const Problem& problem,
                                                              const Configuration& configuration,
                                                              const Target& target) const = 0;
  [[nodiscard]] virtual Habits habits(const Problem& problem, const Configuration& configuration,
                                      const Target& target) const = 0;

  /// The problem whose order of sums this one keeps, if it is invariant. Neither `batch` nor `m`
  /// may show in it.
  [[nodiscard]] virtual Problem standard_for(Problem problem) const {
    constexpr int64_t kUsualRows = 256;
    problem.batch = 1;
    problem.m = kUsualRows;
    return problem;
  }
  /// Whether two configurations, neither of them split, give the same bits.
  [[nodiscard]] virtual bool sum_alike(const Configuration& one, const Configuration& other,
                                       const Task& /*task*/) const {
    return one == other;
  }

  std::string_view name;
  std::span<const KnobRange> knobs;
  std::array<std::string_view, 3> traits;  ///< Of a Problem, as the tuning file spells them.
  const Program& (*parsed)();
  /// Whether n and k are compiled into the kernel, while lengths change from call to call. Each new
  /// choice then costs a compilation, so the recommendation varies only `block_m`.
  bool has_fixed_widths = false;

 private:
  template <class Call>
  static const Program& parsed_once() {
    static const Program& program = *new Program(parse_program(Call::kProgram.ir));
    return program;
  }
};

}  // namespace tlt
