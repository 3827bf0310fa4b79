// What the compiler hands to the runtime: each kernel's source, and how to launch it.
// A plan is plain data. It serves every call of one shape class, on any card of its target.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "support/dtype.h"

namespace tlt {

inline constexpr int kMaxRank = 8;

/// One tensor of a call. Strides count elements. A tensor that is absent has null data.
struct TensorArgument {
  void* data = nullptr;
  DType dtype = DType::Float32;
  int rank = 0;
  std::array<int64_t, kMaxRank> sizes{};
  std::array<int64_t, kMaxRank> strides{};

  [[nodiscard]] std::span<const int64_t> used_sizes() const { return std::span(sizes).first(rank); }
  [[nodiscard]] std::span<const int64_t> used_strides() const {
    return std::span(strides).first(rank);
  }
  [[nodiscard]] bool is_empty() const { return std::ranges::count(used_sizes(), 0) > 0; }
  /// With its last two dimensions exchanged.
  [[nodiscard]] TensorArgument transposed_if(bool transposes) const;
};

/// One scalar of a call; the parameter's type says which field counts.
struct ScalarArgument {
  int64_t integer = 0;
  double real = 0;
};

/// A call's tensors and scalars, each in the order in which the program declares them.
struct Arguments {
  std::span<const TensorArgument> tensors;
  std::span<const ScalarArgument> scalars;
  int processors = 1;       ///< The device's SMs, compute units or threads.
  int64_t first_block = 0;  ///< Of this launch, where a grid takes several.
};

/// An integer that depends on a call's arguments, in postfix form.
struct Formula {
  enum class Kind : uint8_t {
    Constant,    ///< Pushes `value`.
    Size,        ///< Pushes size `dimension` of tensor `value`.
    Stride,      ///< Pushes stride `dimension` of tensor `value`.
    Scalar,      ///< Pushes integer scalar `value`.
    FirstBlock,  ///< Pushes the launch's first block.
    Processors,  ///< Pushes the number of processors.
    Add,
    Subtract,
    Multiply,
    Divide,  ///< Rounds down.
    Modulo,
    Min,
    Max,
    Limit,  ///< The first operand. It is the caller's error if that exceeds the second.
  };
  struct Step {
    Kind kind = Kind::Constant;
    int64_t value = 0;
    int dimension = 0;
  };
  std::vector<Step> steps;

  [[nodiscard]] int64_t evaluate(const Arguments& arguments) const;
};

/// A TMA descriptor of rank 4, innermost dimension first. Out-of-range elements read as zero.
/// A size may evaluate to zero: the launcher then encodes a map from which nothing is read.
struct TensorMapPlan {
  std::array<Formula, 4> sizes;
  std::array<Formula, 3> byte_strides;  ///< Of dimensions 1 to 3.
  std::array<int, 4> box{1, 1, 1, 1};
  int swizzle_bytes = 0;  ///< 0, 32, 64 or 128.
};

/// One parameter of a generated kernel.
struct ParameterPlan {
  enum class Kind : uint8_t {
    Pointer,    ///< The data of tensor `index`.
    Integer,    ///< `value`, as `dtype`: any integer type, or bool.
    Real,       ///< Scalar `index`, as float32.
    TensorMap,  ///< `map` over tensor `index`: 128 bytes by value, aligned to 64.
  };
  Kind kind = Kind::Pointer;
  DType dtype = DType::Int32;  ///< Of the scalar, or of the tensor's elements.
  int index = 0;
  bool written = false;  ///< Whether the kernel stores to the tensor.
  Formula value;
  TensorMapPlan map;
};

/// Generated source, in the order in which a compiler reads it. It includes no header.
struct Source {
  std::string types;
  std::string instructions;  ///< The only part that the simulator replaces.
  std::string body;

  [[nodiscard]] std::string text() const { return types + instructions + body; }
};

/// On a GPU, `name` is a kernel on a one-dimensional grid. On the CPU it is
///   extern "C" void name(void* const* parameters, i64 first, i64 end, void* workspace, char* why)
/// where `parameters[i]` points to parameter i, `workspace` is the calling thread's `shared_bytes`,
/// aligned to 64, and `why` is 512 zeros, over which a block that aborts writes its message.
struct KernelPlan {
  std::string name;
  Source source;
  std::vector<ParameterPlan> parameters;
  Formula blocks;  ///< Nothing is launched when it is zero or less.
  int threads = 1;
  int shared_bytes = 0;  ///< Requested at launch on CUDA; declared in the source on HIP.
  int cluster = 1;       ///< Consecutive blocks that run together. The source declares it too,
  int occupancy = 1;     ///< and the blocks among which a processor's registers are divided.

  /// In the binary. The bare name could be one of the vendor's functions, such as `tanh` or `norm`.
  [[nodiscard]] std::string symbol() const { return "tilelang_" + name; }
};

/// A program's kernels, in launch order.
struct ProgramPlan {
  std::string target;
  std::vector<KernelPlan> kernels;
  std::string report;  ///< What the compiler chose and declined, and why.
};

}  // namespace tlt
