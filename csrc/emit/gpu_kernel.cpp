#include "emit/gpu_kernel.h"

#include <utility>

#include "emit/atomic_preludes.h"
#include "emit/parameters.h"
#include "emit/source_printer.h"
#include "ir/foreign.h"
#include "support/embedded.h"
#include "support/text.h"

namespace tlt {
namespace {

std::string foreign_text(const Kernel& kernel) {
  std::string text;
  for (const auto& [source, location] : foreign_sources(kernel)) text += source + "\n";
  if (text.empty()) return text;
  return cat(embedded_prelude("emit/prelude/foreign.h"), "namespace foreign {\n", text, "}\n");
}

}  // namespace

KernelPlan emit_gpu_kernel(Kernel kernel, const Names& written, int64_t shared_bytes,
                           std::string instructions, std::string_view helpers,
                           std::string_view receiver) {
  KernelPlan plan;
  plan.name = identifier(kernel.name);
  plan.threads = kernel.thread_count();
  plan.shared_bytes = static_cast<int>(shared_bytes);
  plan.blocks = formula_of(kernel.grid.at(0).extent, *kernel.signature);

  const std::vector<Parameter> parameters = take_parameters(kernel, written);
  for (const Parameter& parameter : parameters) plan.parameters.push_back(parameter.plan);
  std::string text =
      cat("KERNEL(", plan.threads, ") ", plan.symbol(), "(",
          join(parameters, ",",
               [](const Parameter& each) { return cat("\n    ", each.type, " ", each.name); }),
          ") {\n");
  if (!receiver.empty()) {
    for (const Parameter& each : parameters) text += cat("  ", receiver, "(", each.name, ");\n");
  }
  for (const Buffer& tile : kernel.buffers) {
    if (tile.space != Space::Shared) continue;
    text += cat("  const Shared<", source_name(tile.dtype()), "> ", identifier(tile.name), "{",
                tile.offset, "};\n");
  }
  text += cat(print_locals(kernel, "  "), "  const i32 ", identifier(kernel.grid[0].name),
              " = block_index();\n", print_source(kernel.body, "  "), "}\n");

  plan.source.types = embedded_prelude("emit/prelude/types.h");
  plan.source.instructions = std::move(instructions);
  plan.source.body =
      cat(embedded_prelude("emit/prelude/scalar.h"), embedded_prelude("emit/prelude/memory.h"),
          helpers, atomic_preludes(kernel), foreign_text(kernel), "\n", text);
  return plan;
}

}  // namespace tlt
