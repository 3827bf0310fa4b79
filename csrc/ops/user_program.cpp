// torch.ops.tilelang._launch, which runs every user's program.
#include "jit/user_program.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "jit/launch.h"
#include "ops/destination.h"
#include "ops/tensors.h"
#include "support/error.h"

namespace tlt::ops {
namespace {

/// The program's tensors come in two lists, since a schema must say which ones change. Python
/// allocates the results, so that tracing sees their shapes.
void launch(int64_t digest, const std::vector<Tensor>& read, const std::vector<Tensor>& written,
            const std::vector<int64_t>& integers, const std::vector<double>& reals) {
  const jit::UserProgram& program = jit::registered_program(digest);
  const auto writes =
      std::ranges::count(program.tensors(), true, &jit::UserProgram::Tensor::written);
  require(std::cmp_equal(written.size(), writes) &&
              read.size() + written.size() == program.tensors().size(),
          program.name(), " got the wrong number of tensors. Call the kernel itself.");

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
  const jit::Call call = program.call(tensors, integers, reals);
  const Destination destination = destination_for(first ? first->place : Place{});
  jit::launch(call, destination.device, destination.queue);
}

// Exported programs hold this schema, so it only ever grows at its end.
STABLE_TORCH_LIBRARY_FRAGMENT(tilelang, library) {
  library.def(
      "_launch(int digest, Tensor[] read, Tensor(a!)[] written, SymInt[] integers, float[] reals)"
      " -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(tilelang, CompositeExplicitAutograd, library) {
  library.impl("_launch", TORCH_BOX(&launch));
}

}  // namespace
}  // namespace tlt::ops
