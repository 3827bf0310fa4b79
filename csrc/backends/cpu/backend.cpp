// The CPU back end. A block is one task for one thread, so it needs no layout inference and no
// schedule. docs/cpu.md describes it.
#include <algorithm>

#include "backends/cpu/passes.h"
#include "backends/cpu/split_gathers.h"
#include "backends/cpu/tasks.h"
#include "backends/pipeline.h"
#include "emit/atomic_preludes.h"
#include "emit/parameters.h"
#include "emit/source_printer.h"
#include "passes/savings/passes.h"
#include "support/embedded.h"

namespace tlt {
namespace {

/// The function that runs one task, and the entry point that calls it. Tiles are parameters of the
/// first because that is where compilers honour __restrict.
std::string print_functions(const Kernel& kernel, const std::string& symbol,
                            const std::vector<Parameter>& parameters) {
  std::vector<std::string> declarations;
  std::vector<std::string> arguments;
  for (const Parameter& parameter : parameters) {
    declarations.push_back(cat(parameter.type, " ", parameter.name));
    arguments.push_back(
        cat("*static_cast<", parameter.type, "*>(parameters[", arguments.size(), "])"));
  }
  for (const Buffer& tile : kernel.buffers) {
    if (tile.space != Space::Shared) continue;
    const std::string pointer = source_name(tile.dtype()) + "*";
    declarations.push_back(cat(pointer, " __restrict ", identifier(tile.name)));
    arguments.push_back(cat("reinterpret_cast<", pointer, ">(workspace + ", tile.offset, ")"));
  }
  declarations.emplace_back("char* __restrict _failure");
  arguments.emplace_back("failure");
  declarations.emplace_back("char* _locks");
  arguments.emplace_back("locks");
  declarations.push_back("i64 " + identifier(kernel.grid[0].name));
  arguments.emplace_back("task");
  return cat("\nROUTINE void run_task(\n    ", join(declarations, ",\n    "), ") {\n",
             print_locals(kernel, "  "), print_source(kernel.body, "  "), "}\n\n",
             "extern \"C\" void ", symbol,
             "(void* const* parameters, i64 first, i64 end, void* memory, char* failure,\n",
             "    char* locks) {\n", "  char* const workspace = static_cast<char*>(memory);\n",
             "  for (i64 task = first; task < end && *failure == 0; ++task) {\n",
             "    run_task(\n        ", join(arguments, ",\n        "), ");\n  }\n}\n");
}

KernelPlan plan_of(Kernel& kernel, const Names& written, const Target& target) {
  const std::vector<Parameter> parameters = take_parameters(kernel, written);
  KernelPlan plan;
  plan.name = identifier(kernel.name);
  plan.source.types = embedded_prelude("emit/prelude/types.h");
  plan.source.instructions = cat("\nconstexpr int kVectorBytes = ", target.vector_bytes,
                                 ";\nconstexpr int kLocks = ", cpu::kLocks, ";\n",
                                 embedded_prelude("backends/cpu/prelude/instructions.h"));
  plan.source.body = cat(embedded_prelude("emit/prelude/scalar.h"),
                         embedded_prelude("backends/cpu/prelude/tiles.h"),
                         embedded_prelude("backends/cpu/prelude/pairs.h"),
                         embedded_prelude("backends/cpu/prelude/gemms.h"), atomic_preludes(kernel),
                         print_functions(kernel, plan.symbol(), parameters));
  for (const Parameter& parameter : parameters) plan.parameters.push_back(parameter.plan);
  plan.blocks = formula_of(kernel.grid[0].extent, *kernel.signature);
  for (const Buffer& tile : kernel.buffers) {
    if (tile.space != Space::Shared) continue;
    plan.shared_bytes = std::max(plan.shared_bytes, static_cast<int>(tile.offset + tile.bytes()));
  }
  return plan;
}

}  // namespace

KernelPlan compile_for_cpu(Pipeline& pipeline) {
  pipeline.run("split_gathers", cpu::split_gathers);
  pipeline.optimize("guard_masks", guard_masks);  // Early, so that a skipped mask loads nothing.
  pipeline.optimize("stage_accesses", cpu::stage_accesses);
  pipeline.optimize("share_loads", share_loads);
  pipeline.optimize("divide_by_arguments", divide_by_arguments);
  pipeline.optimize("merge_tiles", cpu::merge_tiles);
  pipeline.run("stage_operands", cpu::stage_operands);
  pipeline.optimize("pair_operands", cpu::pair_operands);

  pipeline.run("widen_tiles", cpu::widen_tiles);
  pipeline.run("orient_tiles", cpu::orient_tiles);  // Once the staged tiles exist.
  pipeline.run("lower_gemms", cpu::lower_gemms);
  pipeline.run("flatten_grid", cpu::flatten_grid);  // While atomic adds are still copies.
  pipeline.run("lower_copies", cpu::lower_copies);
  pipeline.run("lower_reductions", cpu::lower_reductions);
  pipeline.run("vectorize_loops", cpu::vectorize_loops);  // After the passes that add loops.
  pipeline.lower("lower_accesses", cpu::lower_accesses);
  pipeline.run("remove_unused", remove_unused);
  return plan_of(pipeline.kernel, pipeline.written, pipeline.context.target);
}

}  // namespace tlt
