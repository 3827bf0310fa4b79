// What every pass is given beside its kernel.
#pragma once

#include <string>

#include "ir/program.h"
#include "ir/visit.h"
#include "support/specialization.h"
#include "support/text.h"
#include "target/target.h"

namespace tlt {

struct Context {
  const Target& target;
  Options options{};
  /// The compile report: a line for each `note`.
  std::string report{};

  template <class... Pieces>
  void note(const Location& location, const Pieces&... message) {
    const std::string line = cat("  ", location, message..., "\n");
    if (report.find(line) == std::string::npos) report += line;
  }

  /// What one block may have.
  [[nodiscard]] int64_t shared_bytes() const { return target.shared_bytes_for(options.occupancy); }
  [[nodiscard]] int warps(const Kernel& kernel) const {
    return kernel.thread_count() / target.lanes;
  }
};

using Pass = void (*)(Kernel&, Context&);

}  // namespace tlt
