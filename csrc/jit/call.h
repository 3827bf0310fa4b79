// One call of a tile program: its arguments, and the key that selects its kernels.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "support/plan.h"
#include "support/specialization.h"
#include "tuning/problem.h"

namespace tlt::jit {

inline constexpr int kMaxConstants = 32;
inline constexpr int kMaxTensors = 24;
inline constexpr int kMaxScalars = 16;

/// Of one dimension. A kernel counts in 32 bits, and rounds sizes up to whole tiles.
inline constexpr int64_t kMaxSize = INT32_MAX - 0xffff;

/// A traced tile program. Keys hold its address, so it must last as long as the process.
struct Program {
  std::string_view name;
  std::string_view ir;
};

/// A program and a shape class. Making, hashing and comparing one allocates and formats nothing.
struct Key {
  struct Constant {
    const char* name = nullptr;  ///< Compared by address, and lasts as long as the process.
    int64_t value = 0;
    bool operator==(const Constant&) const = default;
  };

  const Program* program = nullptr;
  int constant_count = 0;
  int tensor_count = 0;
  std::array<Constant, kMaxConstants> constants{};
  std::array<TensorClass, kMaxTensors> tensors{};
  Options options{};

  bool operator==(const Key&) const = default;
  [[nodiscard]] size_t hash() const;
  [[nodiscard]] Specialization specialization() const;
};

class Call {
 public:
  explicit Call(const Program& program) : key_{.program = &program} {}

  void bind(const char* name, int64_t value);
  void bind(const char* name, DType type) { bind(name, static_cast<int64_t>(type)); }
  /// The tile sizes that every shipped program has, and the options.
  void bind(const Configuration& configuration);
  void bind(const Options& options) { key_.options = options; }

  // Tensors and scalars are each added in the program's order.
  void add_tensor(const TensorArgument& tensor, const TensorClass& tensor_class);
  void add_scalar(const ScalarArgument& scalar);

  [[nodiscard]] const Key& key() const { return key_; }
  [[nodiscard]] Arguments arguments(int processors) const;

 private:
  Key key_;
  int scalar_count_ = 0;
  std::array<TensorArgument, kMaxTensors> tensors_;
  std::array<ScalarArgument, kMaxScalars> scalars_;
};

}  // namespace tlt::jit
