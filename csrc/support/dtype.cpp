#include "support/dtype.h"

#include <array>

namespace tlt {
namespace {

struct Row {
  std::string_view name;
  std::string_view source_name;
  int bytes;
};

constexpr std::array<Row, 17> kRows{{
    {"bool", "bool", 1},
    {"int8", "i8", 1},
    {"uint8", "u8", 1},
    {"int16", "i16", 2},
    {"uint16", "u16", 2},
    {"int32", "i32", 4},
    {"uint32", "u32", 4},
    {"int64", "i64", 8},
    {"uint64", "u64", 8},
    {"float8_e4m3fn", "f8", 1},
    {"float8_e4m3fnuz", "f8z", 1},
    {"float16", "f16", 2},
    {"bfloat16", "bf16", 2},
    {"float32", "f32", 4},
    {"type", "", 0},
    {"handle", "auto", 8},
    {"unknown", "", 0},
}};

const Row& row_of(DType type) { return kRows.at(static_cast<size_t>(type)); }

}  // namespace

int size_in_bytes(DType type) { return row_of(type).bytes; }

bool fits(int64_t value, DType type) {
  const int bits = 8 * size_in_bytes(type);
  if (bits == 64) return true;
  const int64_t lowest = is_unsigned(type) ? 0 : -(int64_t{1} << (bits - 1));
  return value >= lowest && value < lowest + (int64_t{1} << bits);
}

std::string to_text(DType type) { return std::string(row_of(type).name); }

std::string source_name(DType type) { return std::string(row_of(type).source_name); }

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kRows.size(); ++i) {
    if (kRows[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace tlt
