#include "jit/call.h"

namespace tlt::jit {

size_t Key::hash() const {
  auto hash = reinterpret_cast<size_t>(program);
  const auto mix = [&](int64_t value) { hash = (hash ^ value) * 0x9e3779b97f4a7c15U; };
  for (int i = 0; i < constant_count; ++i) mix(constants[i].value);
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
  specialization.tensors.assign(tensors.begin(), tensors.begin() + tensor_count);
  return specialization;
}

void Call::bind(const char* name, int64_t value) {
  key_.constants.at(key_.constant_count++) = {name, value};
}

void Call::bind(const Configuration& configuration) {
  bind("block_m", configuration.block_m);
  bind("block_n", configuration.block_n);
  bind("block_k", configuration.block_k);
  bind("threads", configuration.threads);
  bind("stages", configuration.stages);
  key_.options = configuration.options();
}

void Call::add_tensor(const TensorArgument& tensor, const TensorClass& tensor_class) {
  tensors_.at(key_.tensor_count) = tensor;
  key_.tensors.at(key_.tensor_count++) = tensor_class;
}

void Call::add_scalar(const ScalarArgument& scalar) { scalars_.at(scalar_count_++) = scalar; }

Arguments Call::arguments(int processors) const {
  return {std::span(tensors_).first(key_.tensor_count), std::span(scalars_).first(scalar_count_),
          processors};
}

}  // namespace tlt::jit
