// Adding an operator to torch.ops.tilelang.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

namespace tlt::ops {

/// An instance at namespace scope defines one, with one kernel for CPU and GPU tensors.
/// Exported programs hold its schema, so that only ever grows at its end.
class Operator {
 public:
  Operator(const std::string& schema, void (*boxed_kernel)(StableIValue*, uint64_t, uint64_t)) {
    const std::string name = schema.substr(0, schema.find('('));
    schemas_.def(schema.c_str());
    cpu_.impl(name.c_str(), boxed_kernel);
    gpu_.impl(name.c_str(), boxed_kernel);
  }

 private:
  using Library = torch::stable::detail::StableLibrary;

  Library schemas_{Library::Kind::FRAGMENT, "tilelang", nullptr, __FILE__, __LINE__};
  Library cpu_{Library::Kind::IMPL, "tilelang", "CPU", __FILE__, __LINE__};
  Library gpu_{Library::Kind::IMPL, "tilelang", "CUDA", __FILE__, __LINE__};
};

}  // namespace tlt::ops
