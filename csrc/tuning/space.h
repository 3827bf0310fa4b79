// The configurations that a target offers for a problem: its tile shapes, times its own knobs.
// Whether one fits the registers and the shared memory is for tuning/estimate.h to say.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "target/target.h"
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

  SearchSpace(const Problem& problem, const Target& target, int processors = 1);

  /// One of the program's knobs, or of the compiler's options.
  void offer(std::string_view name, Choice values);
  /// What every program has on NVIDIA's cards without TMA, and on AMD's. `fits_either` says whether
  /// a tile suits both sizes of MFMA.
  void offer_for_mma(const Values& stages);
  void offer_for_amd(const std::function<bool(const Configuration&)>& fits_either);

  const Problem& problem;
  const Target& target;
  int processors;
  std::vector<Knob> knobs;
};

/// 1, and also 2 if it is `offered`.
inline SearchSpace::Values one_or_two(bool offered) {
  return offered ? SearchSpace::Values{1, 2} : SearchSpace::Values{1};
}

/// A configuration as users see it: only the fields that the target honours for the program.
using Settings = std::vector<std::pair<std::string, int>>;

/// Among equals, the earlier is the safer.
std::vector<Configuration> list_configurations(const Problem& problem, const Target& target,
                                               int processors);

Settings settings_of(const Configuration& configuration, const Problem& problem,
                     const Target& target);

/// Throws a UserError that starts with the name of a field that is missing, foreign or out of
/// range.
Configuration configuration_from(const Settings& settings, const Problem& problem,
                                 const Target& target);

}  // namespace tlt
