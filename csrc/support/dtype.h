// Element types.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tlt {

/// Numeric types come in order of promotion.
enum class DType : uint8_t {
  Bool,
  Int8,
  UInt8,
  Int16,
  UInt16,
  Int32,
  UInt32,
  Int64,
  UInt64,
  Float8,   ///< E4M3 as the OCP defines it, up to 448.
  Float8Z,  ///< E4M3 with one zero, up to 240: MI300X's.
  Float16,
  BFloat16,
  Float32,
  Type,     ///< The type of a constant that stands for a type.
  Handle,   ///< An address or a tensor map, as an argument of an instruction.
  Unknown,  ///< Depends on a constant that is not bound yet.
};

constexpr bool is_float(DType type) { return type >= DType::Float8 && type <= DType::Float32; }
constexpr bool is_float8(DType type) { return type == DType::Float8 || type == DType::Float8Z; }
/// Arithmetic on these happens in float32.
constexpr bool is_narrow_float(DType type) { return is_float(type) && type != DType::Float32; }
constexpr bool is_half(DType type) { return type == DType::Float16 || type == DType::BFloat16; }
constexpr bool is_integer(DType type) { return type >= DType::Int8 && type <= DType::UInt64; }
constexpr bool is_unsigned(DType type) {
  return type == DType::UInt8 || type == DType::UInt16 || type == DType::UInt32 ||
         type == DType::UInt64;
}

int size_in_bytes(DType type);
/// Whether an integer type holds the value. Those of 64 bits take any.
bool fits(int64_t value, DType type);

/// PyTorch's name for the type, such as "bfloat16".
std::string to_text(DType type);
std::optional<DType> dtype_named(std::string_view name);

/// The type's name in generated source, such as "bf16".
std::string source_name(DType type);

}  // namespace tlt
