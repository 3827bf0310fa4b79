// The parts of tilelang_torch._compiler, one file a subject. _compiler.pyi describes them all.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace tlt::python {

namespace py = pybind11;

/// Specialisations, and building a program without running it.
void bind_builds(py::module_& module);

/// What the operators would compile for given tensors.
void bind_calls(py::module_& module);

/// The counters, and the switch for the simulator.
void bind_state(py::module_& module);

}  // namespace tlt::python
