#include "code_object.h"

#include <elf.h>

#include <cstring>
#include <span>

#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt::stand_in {
namespace {

/// A MessagePack value. A map's items are its keys and values in turn.
struct Value {
  int64_t number = 0;
  std::string_view text;
  std::vector<Value> items;

  const Value& operator[](std::string_view key) const {
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      if (items[i].text == key) return items[i + 1];
    }
    fail("the metadata has no ", key);
  }
};

/// Reads the part of MessagePack that LLVM writes.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  Value value() {
    const int64_t tag = number(1);
    if (tag < 0x80) return {.number = tag};
    if (tag < 0x90) return values(2 * (tag - 0x80));
    if (tag < 0xa0) return values(tag - 0x90);
    if (tag < 0xc0) return {.text = take(tag - 0xa0)};
    if (tag == 0xc2 || tag == 0xc3) return {.number = tag - 0xc2};
    if (tag >= 0xcc && tag <= 0xcf) return {.number = number(1 << (tag - 0xcc))};
    if (tag >= 0xd9 && tag <= 0xdb) return {.text = take(number(1 << (tag - 0xd9)))};
    if (tag == 0xdc) return values(number(2));
    if (tag == 0xde) return values(2 * number(2));
    fail("the metadata has the MessagePack tag ", tag);
  }

 private:
  std::string_view take(size_t count) {
    require(count <= rest_.size(), "the metadata is cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  int64_t number(int bytes) {
    int64_t result = 0;
    for (const char byte : take(bytes)) result = result << 8 | static_cast<uint8_t>(byte);
    return result;
  }

  Value values(int64_t count) {
    Value list;
    while (count-- > 0) list.items.push_back(value());
    return list;
  }

  std::string_view rest_;
};

Value metadata_in(const char* file, const Elf64_Ehdr& header) {
  constexpr Elf64_Word kMetadataNote = 32;
  const auto* segments = reinterpret_cast<const Elf64_Phdr*>(file + header.e_phoff);
  for (const Elf64_Phdr& segment : std::span(segments, header.e_phnum)) {
    if (segment.p_type != PT_NOTE) continue;
    for (size_t place = 0; place < segment.p_filesz;) {
      const auto& note = *reinterpret_cast<const Elf64_Nhdr*>(file + segment.p_offset + place);
      place += sizeof(note) + round_up(note.n_namesz, 4);
      if (note.n_type == kMetadataNote) {
        return Reader({file + segment.p_offset + place, note.n_descsz}).value();
      }
      place += round_up(note.n_descsz, 4);
    }
  }
  fail("the code object has no metadata");
}

KernelMetadata read_kernel(const Value& record) {
  KernelMetadata kernel{.name = std::string(record[".name"].text),
                        .argument_bytes = record[".kernarg_segment_size"].number,
                        .shared_bytes = record[".group_segment_fixed_size"].number,
                        .most_threads = record[".max_flat_workgroup_size"].number,
                        .lanes = record[".wavefront_size"].number};
  for (const Value& argument : record[".args"].items) {
    const std::string_view kind = argument[".value_kind"].text;
    if (kind.starts_with("hidden_")) continue;
    require(kind == "global_buffer" || kind == "by_value", kernel.name, " takes a ", kind);
    kernel.arguments.push_back(
        {argument[".offset"].number, argument[".size"].number, kind == "global_buffer"});
  }
  return kernel;
}

}  // namespace

CodeObject::CodeObject(const void* image) {
  constexpr int kHsaAbi = 64;
  constexpr std::string_view kTriple = "amdgcn-amd-amdhsa--";
  require(std::memcmp(image, ELFMAG, SELFMAG) == 0, "the image is no ELF file");
  const auto& header = *static_cast<const Elf64_Ehdr*>(image);
  require(header.e_machine == EM_AMDGPU && header.e_ident[EI_OSABI] == kHsaAbi &&
              header.e_type == ET_DYN,
          "the image is no linked code object");

  // A runtime is not told the image's size. The table of sections comes last.
  const auto* file = static_cast<const char*>(image);
  bytes.assign(file, header.e_shoff + size_t{header.e_shnum} * header.e_shentsize);
  const Value metadata = metadata_in(file, header);
  target = metadata["amdhsa.target"].text.substr(kTriple.size());
  for (const Value& kernel : metadata["amdhsa.kernels"].items) {
    kernels.push_back(read_kernel(kernel));
  }
}

}  // namespace tlt::stand_in
