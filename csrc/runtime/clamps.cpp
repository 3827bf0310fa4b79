#include "runtime/clamps.h"

#include <elf.h>

#include <cstdint>
#include <cstring>

#include "support/error.h"

namespace tlt::runtime {
namespace {

template <class Record>
Record read_at(std::string_view file, size_t offset) {
  require(offset + sizeof(Record) <= file.size(), "NVRTC gave a cubin that is cut short");
  Record record;
  std::memcpy(&record, &file[offset], sizeof record);
  return record;
}

/// The fields are those that `nvdisasm -hex` shows to vary.
struct Instruction {
  uint64_t low;
  uint64_t high;

  [[nodiscard]] bool is_integer_bound() const { return (low & 0x1ff) == 0x48; }
  [[nodiscard]] bool clamps_at_zero() const { return (high >> 12 & 1) != 0; }
  /// It has two fields for predicates, in which 7 means none.
  [[nodiscard]] bool sets_predicate() const { return (high >> 17 & 077) != 077; }
};

}  // namespace

bool tests_a_clamp(std::string_view cubin) {
  const auto header = read_at<Elf64_Ehdr>(cubin, 0);
  for (size_t number = 0; number < header.e_shnum; ++number) {
    const auto section = read_at<Elf64_Shdr>(cubin, header.e_shoff + number * header.e_shentsize);
    if ((section.sh_flags & SHF_EXECINSTR) == 0) continue;
    for (size_t at = 0; at + sizeof(Instruction) <= section.sh_size; at += sizeof(Instruction)) {
      const auto each = read_at<Instruction>(cubin, section.sh_offset + at);
      if (each.is_integer_bound() && each.clamps_at_zero() && each.sets_predicate()) return true;
    }
  }
  return false;
}

// ptxas sees through a `mov`, but forms its clamps before it finds that this `lop3` does nothing.
const char* const kSeparateClamps = R"(
__device__ __forceinline__ int separate(int x) {
  asm("lop3.b32 %0, %0, 0, 0, 0xf0;" : "+r"(x));
  return x;
}
__device__ __forceinline__ int minimum(int a, int b) { return separate(b < a ? b : a); }
__device__ __forceinline__ int maximum(int a, int b) { return separate(a < b ? b : a); }
#line 1
)";

}  // namespace tlt::runtime
