#include "runtime/resources.h"

#include <sstream>

namespace tlt::runtime {
namespace {

/// The first number that stands just before `words`, as in "168 registers".
std::optional<int64_t> number_before(const std::string& log, std::string_view words) {
  for (size_t end = log.find(words); end != std::string::npos; end = log.find(words, end + 1)) {
    const size_t start = log.find_last_not_of("0123456789", end - 1) + 1;
    if (start < end) return std::stoll(log.substr(start, end - start));
  }
  return std::nullopt;
}

std::optional<int64_t> metadata_number(std::string_view code, std::string_view key) {
  size_t place = code.find(key);
  if (place == std::string_view::npos) return std::nullopt;
  place += key.size();
  const auto next_byte = [&] { return static_cast<uint8_t>(code.at(place++)); };

  // A number below 128 is its own tag. Four tags announce 1, 2, 4 or 8 big-endian bytes.
  constexpr uint8_t kOneByte = 0xcc;
  const uint8_t tag = next_byte();
  if (tag < 128) return tag;
  if (tag < kOneByte || tag >= kOneByte + 4) return std::nullopt;
  int64_t value = 0;
  for (int i = 0; i < 1 << (tag - kOneByte); ++i) value = value << 8 | next_byte();
  return value;
}

}  // namespace

std::optional<Resources> cuda_resources(const Binary& binary) {
  const std::optional<int64_t> registers = number_before(binary.log, " registers");
  const std::optional<int64_t> stack = number_before(binary.log, " bytes stack frame");
  if (!registers || !stack) return std::nullopt;
  Resources resources{.registers = *registers,
                      .scratch_bytes = *stack,
                      .shared_bytes = number_before(binary.log, " bytes smem").value_or(0)};
  std::istringstream lines(binary.log);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("(C75") != std::string::npos) resources.warnings.push_back(line);
  }
  return resources;
}

std::optional<Resources> hip_resources(const Binary& binary) {
  const auto registers = metadata_number(binary.code, ".vgpr_count");
  const auto scratch = metadata_number(binary.code, ".private_segment_fixed_size");
  const auto shared = metadata_number(binary.code, ".group_segment_fixed_size");
  if (!registers || !scratch || !shared) return std::nullopt;
  return Resources{.registers = *registers, .scratch_bytes = *scratch, .shared_bytes = *shared};
}

bool reserves_idle_scratch(const Binary& binary) {
  return metadata_number(binary.code, ".private_segment_fixed_size") > 0 &&
         metadata_number(binary.code, ".vgpr_spill_count") == 0;
}

}  // namespace tlt::runtime
