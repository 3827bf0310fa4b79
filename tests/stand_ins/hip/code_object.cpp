#include "code_object.h"

#include <elf.h>

#include <cstring>
#include <filesystem>
#include <sstream>

#include "runtime/system.h"
#include "support/error.h"

extern const char* stand_in_python;  // The tests' interpreter, from ../__init__.py.

namespace tlt::stand_in {
namespace {

/// What metadata.py prints.
std::istringstream metadata_of(const std::string& bytes) {
  const runtime::TemporaryFolder folder;
  const std::string path = folder.path() + "/code_object";
  runtime::write_file(path, bytes);
  const auto script = std::filesystem::path(__FILE__).replace_filename("metadata.py");
  const runtime::ProcessResult result = runtime::run_process({stand_in_python, script, path});
  require(result.succeeded, "cannot read the code object's metadata: ", result.output);
  return std::istringstream(result.output);
}

}  // namespace

CodeObject::CodeObject(const void* image) {
  constexpr int kHsaAbi = 64;
  require(std::memcmp(image, ELFMAG, SELFMAG) == 0, "the image is no ELF file");
  const auto& header = *static_cast<const Elf64_Ehdr*>(image);
  require(header.e_machine == EM_AMDGPU && header.e_ident[EI_OSABI] == kHsaAbi &&
              header.e_type == ET_DYN,
          "the image is no linked code object");

  // A runtime is not told the image's size. The table of sections comes last.
  bytes.assign(static_cast<const char*>(image),
               header.e_shoff + size_t{header.e_shnum} * header.e_shentsize);
  std::istringstream words = metadata_of(bytes);
  words >> target;
  size_t count = 0;
  for (KernelMetadata kernel; words >> kernel.name >> kernel.argument_bytes >>
                              kernel.shared_bytes >> kernel.most_threads >> kernel.lanes >>
                              count;) {
    kernel.arguments.resize(count);
    for (auto& [offset, size, is_pointer] : kernel.arguments) words >> offset >> size >> is_pointer;
    kernels.push_back(kernel);
  }
}

}  // namespace tlt::stand_in
