#include "jit/launch.h"
#include "jit/simulation.h"
#include "python/bindings.h"

namespace tlt::python {

using namespace py::literals;

void bind_state(py::module_& module) {
  module.def("counters", [] {
    const auto& [compiles, disk_hits, launches] = jit::counters();
    return py::dict("compiles"_a = compiles.load(), "disk_hits"_a = disk_hits.load(),
                    "launches"_a = launches.load());
  });

  module.def("exchange_simulated_target", [](const std::optional<std::string>& name) {
    const Target* previous = jit::exchange_simulated_target(name ? &target_named(*name) : nullptr);
    return previous == nullptr ? std::nullopt : std::optional(previous->name);
  });

  module.def("take_simulator_statistics", [] {
    const simulator::Statistics totals = jit::take_simulator_statistics();
    return py::dict("shared_reads"_a = totals.shared_reads,
                    "shared_writes"_a = totals.shared_writes,
                    "bank_conflicts"_a = totals.bank_conflicts,
                    "matrix_instructions"_a = totals.matrix_instructions,
                    "tensor_copies"_a = totals.tensor_copies);
  });
}

}  // namespace tlt::python
