// The parts of tilelang_torch._compiler, one file a subject. _compiler.pyi describes them all.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "support/plan.h"

namespace tlt::python {

namespace py = pybind11;
using namespace py::literals;

/// Reads a torch.Tensor through its Python methods. One on the meta device will do.
TensorArgument describe(const py::handle& tensor);

/// Specialisations, building a program without running it, and simulating an edited kernel.
void bind_builds(py::module_& module);

/// The cycle model of an AMD compute unit.
void bind_compute_units(py::module_& module);

/// The switches for offloading and for warming a bundle, and what a runtime says of its GPU.
void bind_offloads(py::module_& module);

/// The counters, the disk cache, bundles, and the switch for the simulator.
void bind_state(py::module_& module);

/// Rankings, trials of one configuration, and the table of tuned ones.
void bind_tuning(py::module_& module);

/// Checking users' programs, and showing their layouts and dataflow.
void bind_user_programs(py::module_& module);

}  // namespace tlt::python
