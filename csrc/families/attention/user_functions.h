// FlexAttention's `score_mod` and `mask_mod` as functions of the programs in kernels/.
//
// A caller gives each as an expression of the IR, over `score`, `item`, `head`, `query` and `key`,
// and over what it captures: `captured_0[...]`, `integer_0`, `real_0` and so on. Values that it
// uses again may come first, each as `name = value;`. A negative index counts from the end. The
// bounds checks and the derivatives are found here, and all stay about as long as that text.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "ir/parts.h"
#include "jit/call.h"

namespace tlt::jit {

inline constexpr size_t kMostCapturedTensors = 20;
inline constexpr size_t kMostCapturedNumbers = 40;
inline constexpr int64_t kMostFunctionParts = 8192;

/// One call's values.
struct Captures {
  std::vector<Operand> tensors;
  std::vector<ScalarArgument> numbers;  ///< The integers, and then the reals.
  size_t integers = 0;
};

class UserFunctions {
 public:
  /// The score function's loads of floats whose places follow the same sides of a tile. They share
  /// a kernel, so both functions also take a load's number.
  struct LoadGroup {
    std::vector<size_t> tensors;  ///< For each load.
    Function slope;               ///< Of the score, with respect to the loaded value.
    Function place;  ///< Of the element, in a packed tensor of that shape. Negative if outside.
    bool by_query = false;
    bool by_key = false;
  };

  /// The result lasts as long as the process. Throws a UserError for text that is no such function.
  static const UserFunctions& of(const std::string& score, const std::string& mask,
                                 const Captures& captures);

  /// Whether ranges alone show that every index lies within its tensor.
  [[nodiscard]] bool stay_in_range(const Captures& captures,
                                   const std::array<int64_t, 4>& scores_shape) const;

  Function declaration;  ///< Of the captures, which the others only name.
  Function score;
  Function keeps;
  Function score_strays;  ///< Whether an index is out of range.
  Function mask_strays;
  std::vector<LoadGroup> load_groups;
  int64_t score_parts = 0;  ///< The size of the score function.
  bool changes_scores = false;
  bool has_slope = false;  ///< One that is not a constant.
  bool mask_loads = false;
  bool mask_follows_item = false;
  bool mask_suits_bits = false;  ///< It is the same for all heads, and loads or divides.

 private:
  UserFunctions(const std::string& declared, const std::string& score_text,
                const std::string& mask_text, const Captures& captures);

  Function define(std::string_view parameters, const Expr& value, Parts& parts);
  void add_load_groups(const Expr& changed, const Captures& captures, Parts& parts);

  std::deque<std::string> texts_;  ///< That the functions point into.
  Expr strays_;
  std::vector<Let> lets_of_strays_;
};

}  // namespace tlt::jit
