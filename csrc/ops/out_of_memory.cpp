// The stable ABI cannot name the class. So its base, c10::Error, to which it adds no member, is
// built by a constructor that is looked up, not linked, and is thrown under the class's name.
#include "ops/out_of_memory.h"

#include <cxxabi.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <typeinfo>

#include "runtime/library.h"
#include "support/error.h"

namespace tlt::ops {
namespace {

/// As c10::SourceLocation.
struct SourceLocation {
  const char* function;
  const char* file;
  uint32_t line;
};

/// c10::Error::Error(SourceLocation, std::string).
using Constructor = void(void* error, SourceLocation, std::string message);
constexpr const char* kConstructor =
    "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";

constexpr size_t kErrorBytes = 1024;  // A c10::Error takes about 170.

}  // namespace

void throw_out_of_memory(const std::string& message) {
  const auto c10 = runtime::Library::mapped("libc10");
  if (!c10) fail(message);
  auto* const construct = c10->function<Constructor>(kConstructor);
  // Handlers compare types by name, so this one need not be PyTorch's own.
  static auto* const type = new abi::__si_class_type_info(
      "N3c1016OutOfMemoryErrorE",
      static_cast<const abi::__class_type_info*>(c10->symbol("_ZTIN3c105ErrorE")));

  void* const error = abi::__cxa_allocate_exception(kErrorBytes);
  construct(error, {"allocate", "tilelang_torch", 0}, message);
  abi::__cxa_throw(error, type,
                   [](void* thrown) { std::destroy_at(static_cast<std::exception*>(thrown)); });
}

}  // namespace tlt::ops
