#include "jit/bundle.h"
#include "jit/configurations.h"
#include "jit/disk_cache.h"
#include "jit/launch.h"
#include "jit/simulation.h"
#include "jit/source_digest.h"
#include "python/bindings.h"

namespace tlt::python {

void bind_state(py::module_& module) {
  // Paths cross as bytes, since a file's name need not be text.
  py::class_<jit::Entry>(module, "Entry")
      .def_readonly("name", &jit::Entry::name)
      .def_readonly("bytes", &jit::Entry::bytes)
      .def_readonly("time", &jit::Entry::time);
  module.def("source_digest", jit::source_digest);
  module.def("cache_folder", [] { return py::bytes(jit::cache_folder()); });
  module.def("cache_limit", jit::cache_limit);
  module.def("clear_cache", jit::clear_cache);
  module.def("list_cache", [] { return jit::list_entries(jit::cache_folder()); });
  module.def("list_bundle", jit::list_bundle);

  module.def("counters", [] {
    const auto& [compiles, disk_hits, launches] = jit::counters();
    return py::dict("compiles"_a = compiles.load(), "disk_hits"_a = disk_hits.load(),
                    "launches"_a = launches.load());
  });

  module.def("exchange_batch_invariant", jit::exchange_batch_invariant);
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
