// One call of a tile program: its arguments, and the key that selects its kernels.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "support/plan.h"
#include "support/specialization.h"

namespace tlt::jit {

inline constexpr int kMaxConstants = 40;
inline constexpr int kMaxTensors = 48;
inline constexpr int kMaxScalars = 48;
inline constexpr int kMaxFunctions = 12;

/// Of one dimension. A kernel counts in 32 bits, and rounds sizes up to whole tiles.
inline constexpr int64_t kMaxSize = INT32_MAX - 0xffff;

/// A traced tile program. Keys hold its address, so it must last as long as the process.
struct Program {
  std::string_view name;
  std::string_view ir;
};

/// A traced `T.function`. Keys hold its address too.
struct Function {
  enum class Takes : uint8_t { Nothing, Integer, Real, Tensor, Many };

  std::string_view name;
  std::string_view ir;
  Takes takes;  ///< From the launch, beside what the program passes.
};

/// A tensor of a call, and what its kernels may assume of it. By default it is absent: it is then
/// empty, so that every load from it gives zero.
struct Operand : TensorArgument {
  Operand() = default;
  Operand(const TensorArgument& tensor, const TensorClass& known = {})
      : TensorArgument(tensor), known(known) {}
  Operand(const std::optional<TensorArgument>& tensor)
      : Operand(tensor.value_or(TensorArgument{})) {}

  [[nodiscard]] bool is_given() const { return rank > 0; }
  [[nodiscard]] const Operand& required(const char* name) const;

  TensorClass known{};
};

/// That of the first one which is given.
DType dtype_of(std::initializer_list<const Operand*> operands);

/// A function, with what it takes.
struct Closure {
  const Function* function;
  ScalarArgument scalar{};
  TensorArgument tensor{};
  /// For one that takes many, in the order in which it declares them.
  std::span<const Operand> tensors{};
  std::span<const ScalarArgument> scalars{};
};

using Functions = std::vector<Closure>;

/// A program and a shape class. Making, hashing and comparing one allocates and formats nothing.
struct Key {
  struct Constant {
    const char* name = nullptr;  ///< Compared by address, and lasts as long as the process.
    int64_t value = 0;
    bool operator==(const Constant&) const = default;
  };

  struct Filling {
    const char* name = nullptr;
    const Function* function = nullptr;
    bool operator==(const Filling&) const = default;
  };

  const Program* program = nullptr;
  int constant_count = 0;
  int tensor_count = 0;
  int function_count = 0;
  std::array<Constant, kMaxConstants> constants{};
  std::array<TensorClass, kMaxTensors> tensors{};
  std::array<Filling, kMaxFunctions> functions{};
  Options options{};

  bool operator==(const Key&) const = default;
  [[nodiscard]] size_t hash() const;
  [[nodiscard]] Specialization specialization() const;
};

/// The header that the build generates for each file in kernels/ fills one in.
class Call {
 public:
  explicit Call(const Program& program) : key_{.program = &program} {}

  void bind(const char* name, int64_t value);
  void bind(const char* name, DType type) { bind(name, static_cast<int64_t>(type)); }
  /// After the program's own tensors and scalars, which theirs follow.
  void bind(const char* name, const Functions& functions);
  void bind(const Options& options);

  // Tensors and scalars are each added in the program's order.
  void add_tensor(const Operand& tensor);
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
