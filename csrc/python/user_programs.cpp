#include "analysis/coverage.h"
#include "analysis/tile_graph.h"
#include "ir/addressed.h"
#include "ir/parser.h"
#include "jit/device.h"
#include "jit/user_program.h"
#include "passes/meaning/bind.h"
#include "python/bindings.h"
#include "support/error.h"

namespace tlt::python {

TensorArgument describe(const py::handle& tensor) {
  const auto sizes = tensor.attr("shape").cast<std::vector<int64_t>>();
  const auto strides = tensor.attr("stride")().cast<std::vector<int64_t>>();
  const std::string type_name = py::str(tensor.attr("dtype"));
  const std::optional<DType> dtype = dtype_named(type_name.substr(type_name.find('.') + 1));
  if (!dtype) fail("a tensor has dtype ", type_name, ". Use float16, bfloat16 or float32.");
  require(sizes.size() <= kMaxRank, "a tensor has ", sizes.size(), " dimensions; the limit is ",
          kMaxRank, ". Flatten its leading ones.");
  TensorArgument argument{.data = PyLong_AsVoidPtr(tensor.attr("data_ptr")().ptr()),
                          .dtype = *dtype,
                          .rank = static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, argument.sizes.begin());
  std::ranges::copy(strides, argument.strides.begin());
  return argument;
}

namespace {

/// A buffer's layout, with the place of each element in row-major order.
struct Placement {
  std::vector<int64_t> shape;
  std::string layout;
  bool is_shared = false;
  int element_bytes = 0;
  std::vector<std::array<int64_t, 4>> places{};
};

std::vector<bool> written_tensors(const jit::UserProgram& program) {
  std::vector<bool> written;
  for (const auto& tensor : program.tensors()) written.push_back(tensor.written);
  return written;
}

std::vector<bool> overwritten_tensors(const std::string& ir) {
  const Program program = bind(parse_program(ir), {});
  std::vector<bool> overwritten;
  for (const Buffer& tensor : program.signature->tensors) {
    if (!is_addressed(tensor)) overwritten.push_back(is_overwritten(tensor, program));
  }
  return overwritten;
}

Specialization specialization_for(const jit::UserProgram& program,
                                  const std::vector<py::object>& tensors,
                                  const std::vector<int64_t>& integers,
                                  const std::vector<double>& reals) {
  std::vector<TensorArgument> arguments(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) arguments[i] = describe(tensors[i]);
  return program.call(arguments, integers, reals).key().specialization();
}

std::optional<Placement> placement_of(const std::string& ir, const std::string& name) {
  const Program program = parse_program(ir);
  const Buffer* buffer = program.kernels.at(0).find_buffer(name);
  if (buffer == nullptr || !buffer->layout || buffer->layout->rank() != buffer->rank())
    return std::nullopt;
  Placement placement{buffer->shape(), to_text(*buffer->layout), buffer->space == Space::Shared,
                      size_in_bytes(buffer->dtype())};
  std::vector<int64_t> index(placement.shape.size());
  for (int64_t element = 0; element < buffer->elements(); ++element) {
    int64_t rest = element;
    for (size_t i = index.size(); i-- > 0; rest /= placement.shape[i])
      index[i] = rest % placement.shape[i];
    const Place place = buffer->layout->place_of(index);
    placement.places.push_back(
        {place[Axis::Warp], place[Axis::Lane], place[Axis::Register], place[Axis::Offset]});
  }
  return placement;
}

}  // namespace

void bind_user_programs(py::module_& module) {
  py::class_<Placement>(module, "Placement")
      .def_readonly("shape", &Placement::shape)
      .def_readonly("layout", &Placement::layout)
      .def_readonly("is_shared", &Placement::is_shared)
      .def_readonly("element_bytes", &Placement::element_bytes)
      .def_readonly("places", &Placement::places);
  py::class_<jit::UserProgram>(module, "UserProgram")
      .def(py::init<std::string>())
      .def("written", written_tensors)
      .def("specialization", specialization_for);
  module.def("overwritten_tensors", overwritten_tensors);
  module.def("placement", placement_of);
  module.def("tile_graph",
             [](const std::string& ir) { return tile_graph(parse_program(ir).kernels.at(0)); });
  module.def("host_target", [] {
    const Target& target = *jit::host_device(1).target;
    return std::pair(target.name, target.platform != Platform::Cpu);
  });
}

}  // namespace tlt::python
