#include "jit/simulation.h"

#include <utility>

#include "runtime/library.h"

namespace tlt::jit {
namespace {

thread_local simulator::Statistics totals;

}  // namespace

runtime::Launcher load_simulated_kernel(const KernelPlan& kernel, const std::string& code,
                                        const Target& target) {
  void* entry_point = runtime::Library::from_image(code).symbol(simulator::kEntryPoint);
  return [&kernel, entry_point, &target](int64_t /*blocks*/, const Arguments& arguments,
                                         const runtime::Queue& /*queue*/) {
    totals += simulator::run(entry_point, kernel, arguments, target);
  };
}

simulator::Statistics take_simulator_statistics() { return std::exchange(totals, {}); }

}  // namespace tlt::jit
