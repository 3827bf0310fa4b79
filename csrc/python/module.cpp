#include "python/bindings.h"

PYBIND11_MODULE(_compiler, module) {
  module.doc() = "The tile compiler, and the caches that it shares with the operators.";
  tlt::python::bind_builds(module);
  tlt::python::bind_compute_units(module);
  tlt::python::bind_offloads(module);
  tlt::python::bind_state(module);
  tlt::python::bind_tuning(module);
  tlt::python::bind_user_programs(module);
}
