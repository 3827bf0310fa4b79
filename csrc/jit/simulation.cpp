#include "jit/simulation.h"

#include <utility>

#include "runtime/library.h"

namespace tlt::jit {
namespace {

thread_local simulator::Statistics totals;

}  // namespace

simulator::Machine simulated_machine(const Target& target) {
  using simulator::InstructionSet;
  return {
      .instructions = target.platform == Platform::Hip ? InstructionSet::Hip : InstructionSet::Cuda,
      .lanes = target.lanes,
      .banks = target.banks,
      .shared_bytes = target.shared_bytes,
      .lane_groups = [&target](int bytes, bool is_read) {
        return target.lane_groups(bytes, is_read);
      }};
}

runtime::Launcher load_simulated_kernel(const KernelPlan& kernel, const std::string& code,
                                        const Target& target) {
  void* entry_point = runtime::Library::from_image(code).symbol(simulator::kEntryPoint);
  return [&kernel, entry_point, machine = simulated_machine(target)](
             int64_t /*blocks*/, const Arguments& arguments, const runtime::Queue& /*queue*/) {
    totals += simulator::run(entry_point, kernel, arguments, machine);
  };
}

simulator::Statistics take_simulator_statistics() { return std::exchange(totals, {}); }

}  // namespace tlt::jit
