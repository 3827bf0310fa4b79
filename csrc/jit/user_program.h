// A tile program that a user traced.
//
// A shipped program's operator knows what its tensors must be. For a user's, the declarations in
// the IR are all there is, so each call is checked against them:
//
//     tensor a: float16[m, 64] strides [64, 1]     a is (100, 64), so m is 100
//     tensor b: float16[m + 1] strides [1]         and b must be (101,)
#pragma once

#include <bitset>
#include <span>
#include <string>
#include <vector>

#include "jit/call.h"

namespace tlt::jit {

class UserProgram {
 public:
  /// A tensor's declaration.
  struct Tensor {
    struct Dimension {
      Formula size;
      Formula stride;
      bool has_named_stride = false;  ///< The stride is a `dynamic`,
      bool has_own_stride = false;    ///< and no other declaration mentions it.
    };

    std::string name;
    DType dtype = DType::Float32;
    bool written = false;
    std::vector<Dimension> dimensions{};
    std::string shape_text{};
    // Of the program's other tensors, by position:
    std::bitset<kMaxTensors> written_earlier{};  ///< A block may write them and then read this one.
    std::bitset<kMaxTensors> accessed_alike{};   ///< They have this one's indices in every access.
  };

  /// Throws a UserError for whatever is wrong with the program on every target.
  explicit UserProgram(std::string ir);
  UserProgram(const UserProgram&) = delete;
  UserProgram& operator=(const UserProgram&) = delete;

  [[nodiscard]] const std::string& name() const { return name_; }
  /// Those that a call passes.
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }

  /// Throws a UserError unless the arguments fit. The caller has checked the tensors' dtypes.
  /// `integers` and `reals` are the scalars of those kinds, each in the program's order.
  [[nodiscard]] Call call(std::span<TensorArgument> tensors, std::span<const int64_t> integers,
                          std::span<const double> reals) const;

  /// Whether a call should read a copy of input `index`: an output overlaps it, and the program
  /// means to read it first, yet one block could overwrite what another has still to read.
  [[nodiscard]] bool needs_copy_of(size_t index, std::span<const TensorArgument> tensors) const;

 private:
  struct Scalar {
    std::string name;
    DType dtype;
  };

  void add_scalars(Call& call, std::span<const int64_t> integers,
                   std::span<const double> reals) const;
  void add_addressed(Call& call, const Arguments& arguments) const;
  void check_shape(const Tensor& declared, const TensorArgument& tensor,
                   const Arguments& arguments) const;
  void settle_strides(const Tensor& declared, TensorArgument& tensor,
                      const Arguments& arguments) const;

  std::string ir_;
  std::string name_;
  Program program_;
  std::vector<Tensor> tensors_;
  /// The tensors that follow those, each with its address: see ir/addressed.h.
  std::vector<std::pair<Tensor, int64_t>> addressed_;
  std::vector<Scalar> scalars_;
};

/// The program whose IR this is, percent-encoded as in a URL. It lasts as long as the process, as
/// its loaded kernels must: a GPU's graph may replay them at any time. So ask only to launch it.
const UserProgram& program_to_launch(const std::string& encoded_ir);

}  // namespace tlt::jit
