#include <algorithm>

#include "analysis/compute_unit.h"
#include "python/bindings.h"
#include "support/error.h"
#include "target/target.h"

namespace tlt::python {
namespace {

/// In the order of their enumerations.
constexpr auto kKinds = std::to_array<std::string_view>(
    {"matrix", "vector", "packed", "transcendental", "shared_read", "shared_write", "permute",
     "load", "store", "atomic", "scalar", "wait", "nop", "barrier", "jump", "priority"});
static_assert(kKinds.size() == static_cast<size_t>(Instruction::Kind::Priority) + 1);
constexpr auto kCauses = std::to_array<const char*>(
    {"vector instructions", "scalar instructions", "issuing to LDS", "waiting on LDS",
     "issuing to memory", "waiting on memory", "barriers", "SIMDs without a wave"});
static_assert(kCauses.size() == kStalls);

struct Unit {
  const Target& target;
};

Unit unit_of(const std::string& name) {
  const Target& target = target_named(name);
  require(target.platform == Platform::Hip, "target is '", name, "', which is not AMD's");
  return {target};
}

using Fields = std::tuple<std::string, int, int, int>;

LoopPrice price(const Unit& unit, const std::vector<Fields>& given, int waves, int blocks,
                int latency_factor) {
  std::vector<Instruction> loop;
  for (const auto& [name, size, memory_left, shared_left] : given) {
    const size_t kind = std::ranges::find(kKinds, name) - kKinds.begin();
    require(kind < kKinds.size(), "an instruction's kind is '", name, "'. Give one of ",
            join(kKinds), ".");
    loop.push_back({static_cast<Instruction::Kind>(kind), size, memory_left, shared_left});
  }
  UnitTimings timings = unit_timings(unit.target);
  timings.load_latency *= latency_factor;
  timings.store_latency *= latency_factor;
  return price_loop(loop, waves, timings, blocks);
}

py::dict idle_of(const LoopPrice& price) {
  py::dict cycles;
  for (size_t i = 0; i < kStalls; ++i) cycles[kCauses.at(i)] = price.idle.at(i);
  return cycles;
}

}  // namespace

void bind_compute_units(py::module_& module) {
  py::class_<LoopPrice>(module, "LoopPrice")
      .def_readonly("cycles", &LoopPrice::cycles)
      .def_readonly("matrix_cycles", &LoopPrice::matrix_cycles)
      .def_property_readonly("matrix_share", &LoopPrice::matrix_share)
      .def_property_readonly("idle", idle_of);
  py::class_<Unit>(module, "ComputeUnit")
      .def(py::init(&unit_of), "target"_a)
      .def_property_readonly("lanes", [](const Unit& self) { return self.target.lanes; })
      .def_property_readonly("turn",
                             [](const Unit& self) { return unit_timings(self.target).turn; })
      .def_property_readonly("matrix_overlaps",
                             [](const Unit& self) { return self.target.matrix_overlaps; })
      .def_property_readonly("shared_bytes_per_cycle",
                             [](const Unit& self) { return self.target.rates.shared_bytes; })
      .def(
          "matrix_cycles",
          [](const Unit& self, int rows, int operand_bits) {
            const DType operands = operand_bits == 32 ? DType::Float32
                                   : operand_bits == 16
                                       ? DType::Float16
                                       : self.target.float8().value_or(DType::Int8);
            return self.target.instruction_for(operands, rows)->cycles;
          },
          "rows"_a, "operand_bits"_a)
      .def(
          "resident_blocks",
          [](const Unit& self, int threads, int registers, int64_t shared_bytes) {
            return resident_blocks(self.target, threads, registers, shared_bytes);
          },
          "threads"_a, "registers"_a, "shared_bytes"_a)
      .def("price", price, "loop"_a, "waves"_a, "blocks"_a = 1, "latency_factor"_a = 1);
}

}  // namespace tlt::python
