#include "simulator/simulator.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <numeric>
#include <regex>
#include <set>

#include "runtime/parameters.h"
#include "runtime/system.h"
#include "simulator/block.h"
#include "simulator/tensor_map.h"
#include "support/embedded.h"
#include "support/error.h"

namespace tlt::simulator {
namespace {

constexpr int kMaxThreads = 1024;

/// Reports give this name to the source that the GPU's compiler gets, and count its lines.
std::string file_name(const KernelPlan& kernel, const Target& target) {
  return kernel.name + (target.platform == Platform::Cuda ? ".cu" : ".hip");
}

void encode_tensor_map(runtime::TensorMap& map, const ParameterPlan& parameter,
                       const Arguments& arguments) {
  static_assert(sizeof(TensorMap) <= sizeof(map) && std::is_trivially_copyable_v<TensorMap>);
  new (&map) TensorMap(parameter, arguments);
}

/// The lines of `source` that `report` mentions as "file:line", each with the author's own.
std::string quote_lines(std::string_view report, const std::string& file, std::string_view source) {
  const std::string prefix = file + ":";
  std::set<int> lines;
  for (size_t at = report.find(prefix); at != std::string_view::npos;
       at = report.find(prefix, at)) {
    at += prefix.size();
    int line = 0;
    std::from_chars(report.data() + at, report.data() + report.size(), line);
    lines.insert(line);
  }
  std::string quotes;
  // The comments that name the author's line, by depth.
  std::map<size_t, std::string_view> origins;
  for (int line = 1; !source.empty(); ++line) {
    std::string_view text = source.substr(0, source.find('\n'));
    source.remove_prefix(std::min(source.size(), text.size() + 1));
    const size_t depth = std::min(text.size(), text.find_first_not_of(' '));
    text.remove_prefix(depth);
    origins.erase(origins.upper_bound(depth), origins.end());
    if (depth > 0 && text.starts_with("// ")) origins[depth] = text.substr(3);
    if (!lines.contains(line)) continue;
    quotes += cat("\n  ", line, " | ", text);
    if (!origins.empty()) quotes += cat("\n      from ", origins.rbegin()->second);
  }
  return quotes;
}

/// Only an author's own functions can bring assembly into a kernel's body.
bool has_foreign_assembly(const std::string& body) {
  const size_t start = body.find("namespace foreign {");
  static const std::regex kAssembly(R"(\b(__)?asm(__)?\b[\s\w]*\()");
  return start != std::string::npos && std::regex_search(body.substr(start), kAssembly);
}

}  // namespace

Statistics& Statistics::operator+=(const Statistics& other) {
  shared_reads += other.shared_reads;
  shared_writes += other.shared_writes;
  bank_conflicts += other.bank_conflicts;
  matrix_instructions += other.matrix_instructions;
  tensor_copies += other.tensor_copies;
  for (const auto& [line, conflicts] : other.conflicts_by_line)
    conflicts_by_line[line] += conflicts;
  return *this;
}

std::string host_source(const KernelPlan& kernel, const Target& target) {
  const Source& source = kernel.source;
  require(!has_foreign_assembly(source.body), kernel.name, " calls CUDA source with inline PTX, ",
          "which the simulator cannot run. Run it on a GPU, or write the function as a @T.macro.");
  const bool is_cuda = target.platform == Platform::Cuda;
  const int64_t body_line = 1 + std::ranges::count(source.types + source.instructions, '\n');
  std::vector<size_t> indices(kernel.parameters.size());
  std::iota(indices.begin(), indices.end(), 0);
  // From the name, as the vendor's compiler decides it, and not from what our own believes.
  const char* const generation = target.name.starts_with("gfx11") ? "#define RDNA3\n" : "";
  return cat(generation, source.types, embedded_prelude("simulator/prelude/services.h"),
             embedded_prelude("simulator/prelude/common.h"),
             embedded_prelude(is_cuda ? "simulator/prelude/cuda.h" : "simulator/prelude/hip.h"),
             "#undef SIMULATOR\n#line ", body_line, " \"", file_name(kernel, target), "\"\n",
             source.body, "\nstatic_assert(kKernelThreads == ", kernel.threads,
             ", \"the plan and the source disagree on the number of threads\");\n",
             "extern \"C\" __attribute__((visibility(\"default\"))) void ", kEntryPoint,
             "(simulator::Services* services, void* const* parameters) {\n", "  simulator::launch<",
             join(indices), ">(", kernel.symbol(), ", services, parameters);\n}\n");
}

std::vector<std::string> compiler_flags() {
  const std::string level = runtime::environment("TILELANG_TORCH_SIMULATOR_OPTIMIZE").value_or("1");
  require(level == "0" || level == "1", "TILELANG_TORCH_SIMULATOR_OPTIMIZE is '", level,
          "'. Set it to 0 or 1, or unset it.");
  return {
      "-std=c++17",
      "-O" + level,
      "-w",
      "-shared",
      "-fPIC",
      "-fvisibility=hidden",
      "-fno-strict-aliasing",               // Kernels view registers as several types.
      "-fwrapv",                            // As on a GPU.
      "-ffp-contract=off",                  // Every host gives the same result.
      "-funwind-tables",                    // A fault is thrown through the kernel's frames.
      "-fsanitize=integer-divide-by-zero",  // The prelude has the handler,
      "-nostdlib",                          // so the sanitizer's library stays out.
  };
}

Statistics run(void* entry_point, const KernelPlan& kernel, const Arguments& arguments,
               const Target& target) {
  Statistics statistics;
  const int64_t blocks = kernel.blocks.evaluate(arguments);
  if (blocks <= 0) return statistics;

  int block = -1;
  try {
    require(blocks <= std::numeric_limits<int32_t>::max(), "a grid has under 2^31 blocks, not ",
            blocks);
    require(kernel.threads >= 1 && kernel.threads <= kMaxThreads, "a block has 1 to ", kMaxThreads,
            " threads, not ", kernel.threads);
    require(kernel.shared_bytes <= target.shared_bytes, "a block has at most ", target.shared_bytes,
            " bytes of shared memory, not ", kernel.shared_bytes);
    require(blocks % kernel.cluster == 0, "a grid of ", blocks, " blocks is not whole clusters of ",
            kernel.cluster);
    runtime::Parameters parameters(kernel, arguments, encode_tensor_map);
    const GlobalMemory global(kernel, arguments);
    std::vector shared(kernel.cluster, SharedMemory(kernel.shared_bytes));
    BankCounter banks(target, kernel.threads * kernel.cluster, statistics);
    const auto entry = reinterpret_cast<void (*)(Services*, void* const*)>(entry_point);
    const Launch launch{
        .blocks = static_cast<int>(blocks),
        .threads = kernel.threads,
        .lanes = target.lanes,
        .cluster = kernel.cluster,
        .occupancy = kernel.occupancy,
        .kernel = [&](Services& services) { entry(&services, parameters.addresses()); },
        .global = global,
        .shared = shared,
        .banks = banks,
        .statistics = statistics,
    };
    for (block = 0; block < blocks; block += kernel.cluster) run_cluster(launch, block);
  } catch (const UserError& error) {
    fail("simulated kernel ", kernel.name, block < 0 ? "" : cat(", block ", block), ": ",
         error.what(), quote_lines(error.what(), file_name(kernel, target), kernel.source.text()));
  }
  return statistics;
}

}  // namespace tlt::simulator
