#include "jit/device.h"
#include "jit/launch.h"
#include "jit/warming.h"
#include "python/bindings.h"
#include "support/error.h"

namespace tlt::python {
namespace {

Platform platform_named(const std::string& runtime) {
  require(runtime == "hip" || runtime == "cuda", "offload: runtime is '", runtime,
          "'. Choose 'hip' or 'cuda'.");
  return runtime == "hip" ? Platform::Hip : Platform::Cuda;
}

/// Its architecture is given as the target that we compile for, where there is one.
runtime::Gpu describe_gpu(const std::string& runtime, int device) {
  runtime::Gpu gpu = platform_named(runtime) == Platform::Hip ? runtime::describe_hip_gpu(device)
                                                              : runtime::describe_cuda_gpu(device);
  if (const Target* target = jit::target_for_gpu(gpu.architecture)) gpu.architecture = target->name;
  return gpu;
}

/// Like offloading, it sends a thread's calls on CPU tensors to another device.
void bind_warming(py::module_& module) {
  using jit::Warming;
  py::class_<Warming>(module, "Warming")
      .def(py::init([](const std::string& name, int processors, std::optional<std::string> bundle) {
        const Target& target = target_named(name);
        return Warming(target, processors > 0 ? processors : target.processors, std::move(bundle));
      }))
      .def("programs",
           [](const Warming& self) {
             py::list programs;
             for (const jit::Key& key : self.keys())
               programs.append(py::make_tuple(key.program->ir, key.specialization()));
             return programs;
           })
      .def("store", &Warming::store, py::call_guard<py::gil_scoped_release>());
  module.def("exchange_warming", jit::exchange_warming, py::return_value_policy::reference);
  module.def("cpu_target", [] { return jit::cpu_target().name; });
  module.def("flagship_gpus", [] {
    std::map<std::string, std::pair<std::string, int>> gpus;
    for (const Target& target : all_targets()) {
      if (target.platform != Platform::Cpu) gpus[target.name] = {target.card, target.processors};
    }
    return gpus;
  });
}

}  // namespace

void bind_offloads(py::module_& module) {
  py::class_<runtime::Gpu>(module, "Gpu")
      .def(py::init(&describe_gpu), "runtime"_a, "device"_a = 0)
      .def_readonly("name", &runtime::Gpu::name)
      .def_readonly("architecture", &runtime::Gpu::architecture)
      .def_readonly("processors", &runtime::Gpu::processors)
      .def_readonly("driver", &runtime::Gpu::driver);
  py::class_<jit::Device>(module, "Device")
      .def(py::init([](const std::string& runtime, int index) {
             return jit::gpu_device(platform_named(runtime), index);
           }),
           "runtime"_a, "index"_a = 0)
      .def_property_readonly("target", [](const jit::Device& self) { return self.target->name; });
  module.def("exchange_offload", jit::exchange_offload);
  module.def("take_offloaded_seconds", jit::take_offloaded_seconds);
  bind_warming(module);
}

}  // namespace tlt::python
