#include "simulated_function.h"

#include <cstring>

#include "jit/bundle.h"
#include "jit/disk_cache.h"
#include "jit/once_map.h"
#include "jit/source_digest.h"
#include "runtime/library.h"
#include "runtime/system.h"
#include "runtime/toolchain.h"
#include "simulator/simulator.h"
#include "support/embedded.h"
#include "support/error.h"

namespace tlt::stand_in {
namespace {

std::vector<std::string> stored_entries() {
  std::vector<std::string> folders{jit::cache_folder()};
  if (const auto bundle = jit::configured_bundle())
    folders.push_back(cat(*bundle, "/kernels-", jit::source_digest()));
  std::vector<std::string> paths;
  for (const std::string& folder : folders) {
    for (const jit::Entry& entry : jit::list_entries(folder))
      paths.push_back(cat(folder, "/", entry.name));
  }
  return paths;
}

Source source_of(const CodeObject& code, const std::string& kernel) {
  for (const std::string& entry : stored_entries()) {
    const std::string text = runtime::read_file(cat(entry, "/", kernel, ".hip")).value_or("");
    if (text.empty()) continue;
    const std::string build = runtime::read_file(entry + "/build").value_or("");
    if (build.find(code.bytes) == std::string::npos) continue;
    const size_t instructions = embedded_prelude("emit/prelude/types.h").size();
    const size_t body = text.find(embedded_prelude("emit/prelude/scalar.h"));
    return {text.substr(0, instructions), text.substr(instructions, body - instructions),
            text.substr(body)};
  }
  fail("no entry of the cache or the bundle holds the code of ", kernel);
}

void* compile_for_host(const std::string& source) {
  static auto& entry_points = *new jit::OnceMap<std::string, void*>;
  return entry_points.get(source, [&] {
    std::vector<std::string> flags = simulator::compiler_flags();
    flags.emplace_back("-O0");  // On tiny shapes, compiling takes longer than running.
    const runtime::Binary binary = runtime::host_toolchain(flags).compile(source);
    return runtime::Library::from_image(binary.code).symbol(simulator::kEntryPoint);
  });
}

Formula constant(int64_t value) { return {{{Formula::Kind::Constant, value}}}; }

}  // namespace

SimulatedFunction::SimulatedFunction(const CodeObject& code, KernelMetadata kernel,
                                     const Target& target)
    : metadata(std::move(kernel)),
      target_(target),
      plan_{.name = metadata.plain_name(),
            .source = source_of(code, metadata.plain_name()),
            .parameters = std::vector<ParameterPlan>(metadata.arguments.size()),
            .threads = static_cast<int>(metadata.most_threads),
            .shared_bytes = static_cast<int>(metadata.shared_bytes)},
      entry_point_(compile_for_host(simulator::host_source(plan_, target))) {
  require(metadata.lanes == target.lanes, metadata.name, " has waves of ", metadata.lanes);
  for (const auto& [offset, size, is_pointer] : metadata.arguments) {
    require(size <= 8 && offset + size <= metadata.argument_bytes, metadata.name,
            " has an argument of ", size, " bytes at ", offset);
  }
}

std::vector<std::byte> SimulatedFunction::pack(void* const* parameters) const {
  std::vector<std::byte> segment(metadata.argument_bytes);
  for (const ArgumentMetadata& argument : metadata.arguments) {
    std::memcpy(&segment[argument.offset], *parameters++, argument.size);
  }
  return segment;
}

void SimulatedFunction::run(int64_t blocks, int threads, std::span<const std::byte> segment,
                            const FindAllocation& find_allocation) const {
  require(threads == plan_.threads, metadata.name, " needs ", plan_.threads, " threads, not ",
          threads);
  KernelPlan plan = plan_;
  plan.blocks = constant(blocks);
  // The kernel gets every argument as plain bits. Further parameters, which it never reads, tell
  // the simulator which allocations it may touch.
  std::vector<TensorArgument> allocations;
  for (size_t i = 0; i < metadata.arguments.size(); ++i) {
    const auto& [offset, size, is_pointer] = metadata.arguments[i];
    int64_t bits = 0;
    std::memcpy(&bits, &segment[offset], size);
    plan.parameters[i] = {
        .kind = ParameterPlan::Kind::Integer, .dtype = DType::Int64, .value = constant(bits)};
    if (!is_pointer || bits == 0) continue;
    const std::span<std::byte> memory = find_allocation(bits);
    plan.parameters.push_back({.index = static_cast<int>(allocations.size()), .written = true});
    allocations.push_back({memory.data(), DType::UInt8, 1, {std::ssize(memory)}, {1}});
  }
  simulator::run(entry_point_, plan, {.tensors = allocations}, target_);
}

}  // namespace tlt::stand_in
