// Runs a hand-written kernel in the simulator, for the simulator's own tests.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "simulator/simulator.h"

namespace tlt::test {

/// The kernel is named `kernel`. Its parameters are the tensors, in the order in which they are
/// added, and then `i32 variant`, so that one compilation serves a sound kernel and its faulty
/// twins.
class SimulatedKernel {
 public:
  SimulatedKernel(std::string_view target, int threads, int shared_bytes, std::string_view code);

  /// Adds a pointer to `columns`-wide rows, or to one row, and returns the tensor's description.
  template <class T>
  TensorArgument& pointer(std::vector<T>& data, DType dtype, bool written, int64_t columns = 0) {
    return add(data.data(), std::ssize(data), dtype, written, columns);
  }
  /// Turns the latest pointer into a tensor map over its rows.
  TensorMapPlan& as_map(int box_rows, int box_columns, int swizzle_bytes);

  simulator::Statistics run(int variant = 0, int blocks = 1);

  KernelPlan plan;

 private:
  TensorArgument& add(void* data, int64_t elements, DType dtype, bool written, int64_t columns);

  const Target* target_;
  std::vector<TensorArgument> tensors_;
  void* entry_point_ = nullptr;
};

Formula constant_formula(int64_t value);

/// Seeded integers from -4 to 4: every type holds them, and sums of their products are exact.
std::vector<float> small_integers(int count, unsigned seed);
std::vector<uint16_t> to_halves(const std::vector<float>& values, DType dtype);

/// a b, for matrices stored row by row.
std::vector<float> matrix_product(const std::vector<float>& a, const std::vector<float>& b, int k);

}  // namespace tlt::test
