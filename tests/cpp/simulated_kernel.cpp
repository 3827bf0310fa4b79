#include "simulated_kernel.h"

#include <random>

#include "runtime/library.h"
#include "runtime/toolchain.h"
#include "simulator/elements.h"
#include "support/embedded.h"
#include "support/text.h"
#include "target/target.h"

namespace tlt::test {

SimulatedKernel::SimulatedKernel(std::string_view target, int threads, int shared_bytes,
                                 std::string_view code)
    : target_(&target_named(target)) {
  plan.name = "kernel";
  plan.source.types = embedded_prelude("emit/prelude/types.h");
  plan.source.body = cat(embedded_prelude("emit/prelude/scalar.h"),
                         embedded_prelude("emit/prelude/memory.h"), code);
  plan.threads = threads;
  plan.shared_bytes = shared_bytes;
  plan.parameters = {{.kind = ParameterPlan::Kind::Integer, .value = {{{Formula::Kind::Scalar}}}}};
}

TensorArgument& SimulatedKernel::add(void* data, int64_t elements, DType dtype, bool written,
                                     int64_t columns) {
  if (columns == 0) columns = elements;
  plan.parameters.insert(
      plan.parameters.end() - 1,
      {.dtype = dtype, .index = static_cast<int>(tensors_.size()), .written = written});
  tensors_.push_back({data, dtype, 2, {elements / columns, columns}, {columns, 1}});
  return tensors_.back();
}

TensorMapPlan& SimulatedKernel::as_map(int box_rows, int box_columns, int swizzle_bytes) {
  const TensorArgument& tensor = tensors_.back();
  ParameterPlan& parameter = plan.parameters[tensors_.size() - 1];
  const Formula row_bytes = constant_formula(tensor.strides[0] * size_in_bytes(tensor.dtype));
  parameter.kind = ParameterPlan::Kind::TensorMap;
  parameter.map = {.sizes = {constant_formula(tensor.sizes[1]), constant_formula(tensor.sizes[0]),
                             constant_formula(1), constant_formula(1)},
                   .byte_strides = {row_bytes, row_bytes, row_bytes},
                   .box = {box_columns, box_rows, 1, 1},
                   .swizzle_bytes = swizzle_bytes};
  return parameter.map;
}

simulator::Statistics SimulatedKernel::run(int variant, int blocks) {
  if (entry_point_ == nullptr) {
    const runtime::Binary binary = runtime::host_toolchain(simulator::compiler_flags())
                                       .compile(simulator::host_source(plan, *target_));
    entry_point_ = runtime::Library::from_image(binary.code).symbol(simulator::kEntryPoint);
  }
  plan.blocks = constant_formula(blocks);
  const ScalarArgument scalar{.integer = variant};
  return simulator::run(entry_point_, plan, {tensors_, {&scalar, 1}}, *target_);
}

Formula constant_formula(int64_t value) { return {{{Formula::Kind::Constant, value}}}; }

std::vector<float> small_integers(int count, unsigned seed) {
  std::minstd_rand random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 9) - 4;
  return values;
}

std::vector<uint16_t> to_halves(const std::vector<float>& values, DType dtype) {
  using simulator::Element;
  const Element element = dtype == DType::Float16 ? Element::Float16 : Element::BFloat16;
  std::vector<uint16_t> halves(values.size());
  for (size_t i = 0; i < values.size(); ++i) halves[i] = simulator::narrow(element, values[i]);
  return halves;
}

std::vector<float> matrix_product(const std::vector<float>& a, const std::vector<float>& b, int k) {
  const size_t n = b.size() / k;
  std::vector<float> c(a.size() / k * n);
  for (size_t i = 0; i < c.size(); ++i) {
    for (int step = 0; step < k; ++step) c[i] += a[i / n * k + step] * b[step * n + i % n];
  }
  return c;
}

}  // namespace tlt::test
