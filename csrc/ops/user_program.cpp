// torch.ops.tilelang._run_program, which runs every user's program.
#include "jit/user_program.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "ops/destination.h"
#include "runtime/staging.h"

namespace tlt::ops {
namespace {

/// Copies all that a tensor spans, so that its strides stay, and points `argument` at the copy.
Tensor copy_of(const Tensor& tensor, TensorArgument& argument, const Place& place) {
  const auto bytes = static_cast<int64_t>(runtime::bytes_spanned(argument));
  TensorArgument flat{.dtype = argument.dtype,
                      .rank = 1,
                      .sizes = {bytes / size_in_bytes(argument.dtype)},
                      .strides = {1}};
  AtenTensorHandle span = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), 1, flat.sizes.data(),
                                                        flat.strides.data(), 0, &span));
  const Tensor source(span);
  Tensor copy = allocate(flat, place);
  argument.data = flat.data;
  return torch::stable::copy_(copy, source);
}

/// The program's tensors come in two lists, since a schema must say which ones change. Python
/// allocates the results, so that tracing sees their shapes. The first of `integers` is no
/// scalar, but a mask of the tensors in `written` that hold no values yet. AOTInductor passes None
/// for an empty list of either kind, so `read` may also end in a tensor that is not used.
/// That gives the device of a program which has only addresses.
void run_program(StringHandle encoded_ir, const std::vector<Tensor>& read,
                 const std::vector<Tensor>& written, const std::vector<int64_t>& integers,
                 const std::vector<double>& reals) {
  const jit::UserProgram& program = jit::program_to_launch(take_string(encoded_ir));
  const auto writes =
      std::ranges::count(program.tensors(), true, &jit::UserProgram::Tensor::written);
  require(!integers.empty() && std::cmp_equal(written.size(), writes) &&
              read.size() + written.size() >= program.tensors().size(),
          program.name(), " got the wrong number of arguments. Call the kernel itself.");

  std::vector<TensorArgument> tensors;
  tensors.reserve(program.tensors().size());
  std::optional<Input> first;
  auto next_read = read.begin();
  auto next_written = written.begin();
  for (const auto& declared : program.tensors()) {
    const Input input(program.name().c_str(), declared.name.c_str(),
                      *(declared.written ? next_written : next_read)++, {declared.dtype});
    input.require_same_place_as(first ? *first : first.emplace(input));
    tensors.push_back(input);
  }
  if (!first && !read.empty()) first.emplace(program.name().c_str(), "the anchor", read.front());
  std::vector<Tensor> copies;
  next_read = read.begin();
  for (size_t i = 0; first && i < tensors.size(); ++i) {
    if (program.needs_copy_of(i, tensors))
      copies.push_back(copy_of(*next_read, tensors[i], first->place));
    if (!program.tensors()[i].written) ++next_read;
  }
  const jit::Call call = program.call(tensors, std::span(integers).subspan(1), reals);
  DeviceExecutor executor(first ? first->place : Place{});
  executor.launch(call);
  if (!executor.device().absent) return;
  // No kernel ran, and a result must not show what its memory held before.
  int64_t unset = integers.front();
  for (Tensor tensor : written) {
    if (unset % 2 != 0) torch::stable::zero_(tensor);
    unset /= 2;
  }
}

// Exported programs hold this schema, so it only ever grows at its end.
STABLE_TORCH_LIBRARY_FRAGMENT(tilelang, library) {
  library.def(
      "_run_program(str program, Tensor[] read, Tensor(a!)[] written, SymInt[] integers, "
      "float[] reals) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(tilelang, CompositeExplicitAutograd, library) {
  library.impl("_run_program", TORCH_BOX(&run_program));
}

}  // namespace
}  // namespace tlt::ops
