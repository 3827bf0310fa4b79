// An AMD code object, as a runtime's loader reads it: the ELF file and its metadata note.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tlt::stand_in {

struct ArgumentMetadata {
  int64_t offset = 0;  ///< In the kernel's argument segment.
  int64_t size = 0;
  bool is_pointer = false;
};

struct KernelMetadata {
  std::string name;
  std::vector<ArgumentMetadata> arguments;  ///< Without the hidden ones, which the runtime fills.
  int64_t argument_bytes = 0;
  int64_t shared_bytes = 0;
  int64_t most_threads = 0;
  int64_t lanes = 0;

  /// Without the prefix that every symbol has.
  [[nodiscard]] std::string plain_name() const { return name.substr(name.find('_') + 1); }
};

struct CodeObject {
  /// Throws a UserError unless `image` is a linked code object for the HSA runtime.
  explicit CodeObject(const void* image);

  std::string bytes;
  std::string target;  ///< Such as "gfx942", followed by any features that it insists on.
  std::vector<KernelMetadata> kernels;
};

}  // namespace tlt::stand_in
