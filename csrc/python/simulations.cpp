#include "backends/compile.h"
#include "jit/build.h"
#include "jit/simulation.h"
#include "python/bindings.h"
#include "support/error.h"

namespace tlt::python {
namespace {

/// A program of one kernel, whose generated source can be edited before the simulator runs it.
class EditableKernel {
 public:
  EditableKernel(const std::string& ir, const Specialization& specialization,
                 const std::string& target)
      : target_(&target_named(target)) {
    require(target_->platform != Platform::Cpu, "target is '", target, "', which is no GPU");
    ProgramPlan program = compile_program(ir, specialization, *target_);
    require(program.kernels.size() == 1, "the program has ", program.kernels.size(),
            " kernels, and only a single one can be edited");
    plan_ = std::move(program.kernels.front());
  }

  [[nodiscard]] const std::string& body() const { return plan_.source.body; }

  void simulate(const std::string& body, const std::vector<py::object>& tensors,
                const std::vector<double>& reals, int processors) const {
    std::vector<TensorArgument> tensor_arguments(tensors.size());
    std::vector<ScalarArgument> scalar_arguments(reals.size());
    for (size_t i = 0; i < tensors.size(); ++i) tensor_arguments[i] = describe(tensors[i]);
    for (size_t i = 0; i < reals.size(); ++i) scalar_arguments[i].real = reals[i];
    const Arguments arguments{tensor_arguments, scalar_arguments, processors};

    const py::gil_scoped_release released;
    KernelPlan edited = plan_;
    edited.source.body = body;
    const jit::Device device{.target = target_, .simulated = true, .processors = processors};
    const runtime::Binary binary = jit::toolchain_for(device).compile(
        simulator::host_source(edited, jit::simulated_machine(*target_)));
    jit::load_kernel(edited, binary, device)(edited.blocks.evaluate(arguments), arguments, {});
  }

 private:
  const Target* target_;
  KernelPlan plan_;
};

}  // namespace

void bind_simulations(py::module_& module) {
  using namespace py::literals;
  py::class_<EditableKernel>(module, "EditableKernel")
      .def(py::init<const std::string&, const Specialization&, const std::string&>(), "ir"_a,
           "specialization"_a, "target"_a)
      .def_property_readonly("body", &EditableKernel::body)
      .def("simulate", &EditableKernel::simulate, "body"_a, "tensors"_a, "reals"_a, "processors"_a);
}

}  // namespace tlt::python
