#include "runtime/parameters.h"

#include <bit>

#include "support/error.h"

namespace tlt::runtime {
namespace {

using Kind = ParameterPlan::Kind;

static_assert(std::endian::native == std::endian::little);

int64_t integer_value(const KernelPlan& kernel, const ParameterPlan& parameter,
                      const Arguments& arguments) {
  const int64_t value = parameter.value.evaluate(arguments);
  if (parameter.dtype == DType::Bool) return static_cast<int64_t>(value != 0);
  require(fits(value, parameter.dtype), kernel.name, ": a size, stride or scalar is ", value,
          ", which does not fit the kernel's ", parameter.dtype, ". Split the call.");
  return value;
}

}  // namespace

Parameters::Parameters(const KernelPlan& kernel, const Arguments& arguments,
                       EncodeTensorMap encode) {
  require(kernel.parameters.size() <= kMaxParameters, kernel.name, " has ",
          kernel.parameters.size(), " parameters; the limit is ", kMaxParameters,
          ". Give it fewer tensors, or make their strides static.");
  size_t maps = 0;
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    const ParameterPlan& parameter = kernel.parameters[i];
    addresses_[i] = &values_[i];
    const size_t given =
        parameter.kind == Kind::Real ? arguments.scalars.size() : arguments.tensors.size();
    invariant(parameter.kind == Kind::Integer || static_cast<size_t>(parameter.index) < given,
              "a call has too few arguments");
    switch (parameter.kind) {
      case Kind::Pointer:
        values_[i].pointer = arguments.tensors[parameter.index].data;
        break;
      case Kind::Integer:
        values_[i].integer = integer_value(kernel, parameter, arguments);
        break;
      case Kind::Real:
        values_[i].real = static_cast<float>(arguments.scalars[parameter.index].real);
        break;
      case Kind::TensorMap:
        if (encode == nullptr) internal_error(kernel.name, " has a tensor map, and no TMA");
        require(maps < kMaxTensorMaps, kernel.name, " has more than ", kMaxTensorMaps,
                " tensor maps. Split it into two kernels.");
        encode(maps_[maps], parameter, arguments);
        addresses_[i] = &maps_[maps++];
        break;
    }
  }
}

}  // namespace tlt::runtime
