// The configurations that a target offers for a problem: its tile shapes, times its own knobs.
// Whether one fits the registers and the shared memory is for tuning/estimate.h to say.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tuning/problem.h"

namespace tlt {

/// The knobs of one problem on one device.
class SearchSpace {
 public:
  using Values = std::vector<int>;
  /// The values worth trying, given the knobs that were offered before.
  using Choice = std::function<Values(const Configuration& so_far)>;

  struct Knob {
    std::string_view name;
    int Configuration::* field;
    int least;
    int most;
    int multiple = 1;
    Choice values{};  ///< A tile shape has set those without any.
  };

  /// Knobs by name, as users give them.
  using Settings = std::map<std::string, int>;

  /// `task` must outlive it.
  explicit SearchSpace(const Task& task);

  /// Among equals, the earlier is the safer.
  [[nodiscard]] std::vector<Configuration> configurations() const;
  /// Throws a UserError that starts with the name of a knob that is missing, foreign or out of
  /// range.
  [[nodiscard]] Configuration parse(const Settings& settings) const;

  /// One of the program's knobs, or of the compiler's options.
  void offer(std::string_view name, Choice values);
  /// What every program has on NVIDIA's cards without TMA, and on AMD's. `fits_either` says whether
  /// a tile suits both sizes of MFMA.
  void offer_for_mma(const Values& stages);
  void offer_for_amd(const std::function<bool(const Configuration&)>& fits_either);

  const Problem& problem;
  const Target& target;
  int processors;
  std::vector<Knob> knobs;  ///< Only those that the target honours for the program.
};

/// 1, and also 2 if it is `offered`.
inline SearchSpace::Values one_or_two(bool offered) {
  return offered ? SearchSpace::Values{1, 2} : SearchSpace::Values{1};
}

}  // namespace tlt
