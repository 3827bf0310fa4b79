#include "jit/serialize.h"

#include <cstring>
#include <tuple>
#include <type_traits>

#include "support/error.h"

namespace tlt::jit {
namespace {

template <class T, class... Expected>
concept Is = (std::is_same_v<std::remove_const_t<T>, Expected> || ...);

template <class T>
concept Resizable = requires(std::remove_const_t<T> items) { items.resize(0); };

// The fields of each structure. One that gains a field stops compiling until it is listed here.

auto fields(Is<runtime::Binary, Build> auto& pair) {
  auto& [first, second] = pair;
  return std::tie(first, second);
}

auto fields(Is<Formula::Step, Source, ProgramPlan> auto& triple) {
  auto& [first, second, third] = triple;
  return std::tie(first, second, third);
}
auto fields(Is<Formula> auto& formula) {
  auto& [steps] = formula;
  return std::tie(steps);
}
auto fields(Is<TensorMapPlan> auto& map) {
  auto& [sizes, byte_strides, box, swizzle_bytes] = map;
  return std::tie(sizes, byte_strides, box, swizzle_bytes);
}
auto fields(Is<ParameterPlan> auto& parameter) {
  auto& [kind, dtype, index, written, value, map] = parameter;
  return std::tie(kind, dtype, index, written, value, map);
}
auto fields(Is<KernelPlan> auto& kernel) {
  auto& [name, source, parameters, blocks, threads, shared_bytes, cluster, occupancy] = kernel;
  return std::tie(name, source, parameters, blocks, threads, shared_bytes, cluster, occupancy);
}

template <class T>
void write(std::string& bytes, const T& value) {
  if constexpr (Resizable<T>) write(bytes, value.size());
  if constexpr (std::is_scalar_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  } else if constexpr (Is<T, std::string>) {
    bytes += value;
  } else if constexpr (requires { value.begin(); }) {
    for (const auto& item : value) write(bytes, item);
  } else {
    std::apply([&](const auto&... field) { (write(bytes, field), ...); }, fields(value));
  }
}

void take(std::string_view& bytes, void* destination, size_t size) {
  invariant(size <= bytes.size(), "a cache entry with a good checksum ends early");
  std::memcpy(destination, bytes.data(), size);
  bytes.remove_prefix(size);
}

template <class T>
void read(std::string_view& bytes, T& value) {
  if constexpr (Resizable<T>) {
    size_t size = 0;
    read(bytes, size);
    value.resize(size);
  }
  if constexpr (std::is_scalar_v<T>) {
    take(bytes, &value, sizeof(value));
  } else if constexpr (Is<T, std::string>) {
    take(bytes, value.data(), value.size());
  } else if constexpr (requires { value.begin(); }) {
    for (auto& item : value) read(bytes, item);
  } else {
    std::apply([&](auto&... field) { (read(bytes, field), ...); }, fields(value));
  }
}

}  // namespace

std::string serialize(const std::string& key, const Build& build) {
  std::string contents;
  write(contents, key);
  write(contents, build);
  std::string bytes;
  write(bytes, checksum(contents));
  return bytes + contents;
}

std::optional<Build> deserialize(const std::string& key, std::string_view bytes) {
  uint64_t stored_checksum = 0;
  if (bytes.size() < sizeof(stored_checksum)) return std::nullopt;
  read(bytes, stored_checksum);
  if (stored_checksum != checksum(bytes)) return std::nullopt;
  std::string stored_key;
  read(bytes, stored_key);
  if (stored_key != key) return std::nullopt;
  Build build;
  read(bytes, build);
  return build;
}

}  // namespace tlt::jit
