#include "jit/call.h"

#include "jit/configurations.h"
#include "support/error.h"

namespace tlt::jit {

const Operand& Operand::required(const char* name) const {
  invariant(is_given(), "a call lacks its tensor `", name, "`");
  return *this;
}

DType dtype_of(std::initializer_list<const Operand*> operands) {
  for (const Operand* operand : operands) {
    if (operand->is_given()) return operand->dtype;
  }
  return DType::Float32;
}

size_t Key::hash() const {
  auto hash = reinterpret_cast<size_t>(program);
  const auto mix = [&](int64_t value) { hash = (hash ^ value) * 0x9e3779b97f4a7c15U; };
  for (int i = 0; i < constant_count; ++i) mix(constants[i].value);
  for (int i = 0; i < function_count; ++i) mix(reinterpret_cast<int64_t>(functions[i].function));
  for (int i = 0; i < tensor_count; ++i) {
    const auto& [unit_dimension, aligned, whole_vectors, short_strides, memory, view] = tensors[i];
    const int flags = (aligned ? 4 : 0) + (whole_vectors ? 2 : 0) + (short_strides ? 1 : 0);
    mix(((memory * kMaxTensors + view) * kMaxRank + unit_dimension) * 8 + flags);
  }
  return hash;
}

Specialization Key::specialization() const {
  Specialization specialization{.options = options};
  for (int i = 0; i < constant_count; ++i) {
    specialization.constants.emplace_back(constants[i].name, constants[i].value);
  }
  for (int i = 0; i < function_count; ++i)
    specialization.functions.emplace_back(functions[i].name, functions[i].function->ir);
  specialization.tensors.assign(tensors.begin(), tensors.begin() + tensor_count);
  return specialization;
}

void Call::bind(const char* name, int64_t value) {
  key_.constants.at(key_.constant_count++) = {name, value};
}

void Call::bind(const char* name, const Functions& functions) {
  for (const auto& [function, scalar, tensor, tensors, scalars] : functions) {
    key_.functions.at(key_.function_count++) = {name, function};
    if (function->takes == Function::Takes::Tensor) {
      add_tensor(tensor);
    } else if (function->takes == Function::Takes::Many) {
      for (const Operand& each : tensors) add_tensor(each);
      for (const ScalarArgument& each : scalars) add_scalar(each);
    } else if (function->takes != Function::Takes::Nothing) {
      add_scalar(scalar);
    }
  }
}

void Call::bind(const Options& options) {
  key_.options = options;
  if (const Trial* trial = current_trial()) key_.options.schedule = trial->options.schedule;
}

void Call::add_tensor(const Operand& tensor) {
  tensors_.at(key_.tensor_count) = tensor;
  key_.tensors.at(key_.tensor_count++) = tensor.known;
}

void Call::add_scalar(const ScalarArgument& scalar) { scalars_.at(scalar_count_++) = scalar; }

Arguments Call::arguments(int processors) const {
  return {std::span(tensors_).first(key_.tensor_count), std::span(scalars_).first(scalar_count_),
          processors};
}

}  // namespace tlt::jit
