#include "jit/build.h"
#include "jit/simulation.h"
#include "python/bindings.h"
#include "support/error.h"

namespace tlt::python {
namespace {

/// A build, with everything that `inspect` shows of it.
struct Inspection {
  struct Kernel {
    const Target* target;
    KernelPlan plan;
    runtime::Binary binary{};
    std::optional<runtime::Resources> resources{};
  };

  Specialization specialization;
  std::string report;
  runtime::Toolchain toolchain;
  std::vector<Kernel> kernels;
  std::vector<std::tuple<std::string, std::string, std::string>> passes;
};

Inspection inspect(const std::string& ir, const Specialization& specialization,
                   const std::string& target, bool binaries) {
  const jit::Device device = jit::flagship_device(target_named(target));
  Inspection result{.specialization = specialization};
  if (binaries) result.toolchain = jit::toolchain_for(device);
  const auto keep_pass = [&](const auto&... pass) { result.passes.emplace_back(pass...); };
  const jit::Build build =
      binaries ? jit::build_program(ir, specialization, device, result.toolchain, keep_pass)
               : jit::Build{compile_program(ir, specialization, *device.target, keep_pass)};
  result.report = build.plan.report;
  for (const KernelPlan& plan : build.plan.kernels) result.kernels.push_back({device.target, plan});
  for (size_t i = 0; i < build.binaries.size(); ++i) {
    Inspection::Kernel& kernel = result.kernels[i];
    kernel.binary = build.binaries[i];
    kernel.resources = jit::resources_of(kernel.plan, kernel.binary, device);
  }
  return result;
}

void simulate(const Inspection::Kernel& kernel, const std::string& body,
              const std::vector<py::object>& tensors, const std::vector<double>& reals,
              int processors) {
  const Target& target = *kernel.target;
  require(target.platform != Platform::Cpu, "target is '", target.name, "', which is no GPU");
  std::vector<TensorArgument> tensor_arguments(tensors.size());
  std::vector<ScalarArgument> scalar_arguments(reals.size());
  for (size_t i = 0; i < tensors.size(); ++i) tensor_arguments[i] = describe(tensors[i]);
  for (size_t i = 0; i < reals.size(); ++i) scalar_arguments[i].real = reals[i];
  const Arguments arguments{tensor_arguments, scalar_arguments, processors};

  const py::gil_scoped_release released;
  KernelPlan edited = kernel.plan;
  edited.source.body = body;
  const jit::Device device{.target = &target, .simulated = true, .processors = processors};
  const runtime::Binary binary =
      jit::toolchain_for(device).compile(simulator::host_source(edited, target));
  jit::load_kernel(edited, binary, device)(edited.blocks.evaluate(arguments), arguments, {});
}

void bind_specializations(py::module_& module) {
  py::class_<TensorClass>(module, "TensorClass")
      .def(py::init([](bool aligned) { return TensorClass{.aligned = aligned}; }), "aligned"_a)
      .def_readonly("unit_dimension", &TensorClass::unit_dimension)
      .def_readonly("aligned", &TensorClass::aligned)
      .def_readonly("whole_vectors", &TensorClass::whole_vectors)
      .def_readonly("short_strides", &TensorClass::short_strides);
  py::class_<Options>(module, "Options")
      .def_readwrite("holds_operands", &Options::holds_operands)
      .def_readwrite("cluster", &Options::cluster)
      .def_readwrite("schedule", &Options::schedule)
      .def_readwrite("optimizes", &Options::optimizes);
  py::class_<Specialization>(module, "Specialization")
      .def(py::init<decltype(Specialization::constants), decltype(Specialization::tensors)>(),
           "constants"_a, "tensors"_a)
      .def_readonly("options", &Specialization::options)
      .def_readonly("constants", &Specialization::constants)
      .def_readonly("tensors", &Specialization::tensors);
}

void bind_inspections(py::module_& module) {
  using runtime::Resources;
  using runtime::Toolchain;
  using Kernel = Inspection::Kernel;
  py::class_<Resources>(module, "Resources")
      .def_readonly("registers", &Resources::registers)
      .def_readonly("scratch_bytes", &Resources::scratch_bytes)
      .def_readonly("shared_bytes", &Resources::shared_bytes)
      .def_readonly("warnings", &Resources::warnings);
  py::class_<Toolchain>(module, "Toolchain")
      .def_readonly("name", &Toolchain::name)
      .def_readonly("source_suffix", &Toolchain::source_suffix)
      .def_readonly("binary_suffix", &Toolchain::binary_suffix);
  py::class_<Kernel>(module, "Kernel")
      .def_property_readonly("name", [](const Kernel& self) { return self.plan.name; })
      .def_property_readonly("threads", [](const Kernel& self) { return self.plan.threads; })
      .def_property_readonly("source", [](const Kernel& self) { return self.plan.source.text(); })
      .def_property_readonly("body", [](const Kernel& self) { return self.plan.source.body; })
      .def_property_readonly("binary",
                             [](const Kernel& self) { return py::bytes(self.binary.code); })
      .def_property_readonly("log", [](const Kernel& self) { return self.binary.log; })
      .def_readonly("resources", &Kernel::resources)
      .def("simulate", simulate);
  py::class_<Inspection>(module, "Build")
      .def_readonly("specialization", &Inspection::specialization)
      .def_readonly("report", &Inspection::report)
      .def_readonly("toolchain", &Inspection::toolchain)
      .def_readonly("kernels", &Inspection::kernels)
      .def_readonly("passes", &Inspection::passes);
}

}  // namespace

void bind_builds(py::module_& module) {
  bind_specializations(module);
  bind_inspections(module);
  module.def("build", inspect, "ir"_a, "specialization"_a, "target"_a, "binaries"_a = true,
             py::call_guard<py::gil_scoped_release>());
  module.def("sources", [](const std::string& ir, const Specialization& specialization,
                           const std::string& target) {
    std::vector<std::string> sources;
    for (const KernelPlan& kernel :
         compile_program(ir, specialization, target_named(target)).kernels)
      sources.push_back(kernel.source.text());
    return sources;
  });
  module.def("toolchain", [](const std::string& target) {
    return jit::toolchain_for(jit::flagship_device(target_named(target)));
  });
  module.def("runnable_cpu_targets", runtime::runnable_cpu_targets);
}

}  // namespace tlt::python
