#include "jit/find_build.h"

#include <new>

#include "jit/bundle.h"
#include "jit/disk_cache.h"
#include "jit/launch.h"
#include "jit/once_map.h"
#include "jit/source_digest.h"
#include "runtime/system.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

/// `excuse` says why the bundle did not serve, if there is one.
runtime::Toolchain needed_toolchain(const Device& device, const std::string& excuse) {
  try {
    return toolchain_for(device);
  } catch (const UserError& error) {
    fail(excuse, error.what());
  }
}

}  // namespace

Build read_or_compile(const Key& key, const Device& device, EntryKey stored) {
  std::optional<Build> found;
  std::string excuse;
  if (const std::optional<std::string> bundle = configured_bundle()) {
    try {
      found = read_from_bundle(*bundle, stored);
      excuse = cat(key.program->name, ": the bundle ", *bundle,
                   " lacks this call's kernel. Add it ", "with `warm`, for card ",
                   device.target->name, " with ", device.processors, " processors. Otherwise, ");
    } catch (const UserError& error) {
      runtime::warn_once(cat("cannot use the bundle: ", error.what()));
      excuse = cat("cannot use the bundle: ", error.what(), " Otherwise, ");
    }
  }
  if (!found) {
    const runtime::Toolchain toolchain = needed_toolchain(device, excuse);
    stored.text += cat("\n", toolchain.identity);
    found = read_from_cache(stored);
    if (!found) {
      Build build = build_program(key.program->ir, key.specialization(), device, toolchain);
      ++counters().compiles;
      write_to_cache(stored, build, toolchain.source_suffix);
      return build;
    }
  }
  ++counters().disk_hits;
  return std::move(*found);
}

EntryKey entry_key(const Key& key, const Device& device) {
  const auto [constants, tensors, options, functions] = key.specialization();
  const std::string label =
      cat(key.program->name, "-", device.target->name, device.simulated ? "-simulated" : "");
  std::string text = cat(label, "\n", source_digest(), "\n");
  for (const auto& [name, value] : constants) text += cat(name, " = ", value, "\n");
  for (const auto& [name, ir] : functions) text += cat(name, " = ", ir, "\n");
  for (const auto& [unit_dimension, aligned, whole_vectors, short_strides, memory, view] :
       tensors) {
    text += cat("tensor ", unit_dimension, " ", aligned, " ", whole_vectors, " ", short_strides,
                " ", memory, " ", view, "\n");
  }
  const auto& [holds, cluster, occupancy, waves, matrix_size, by_die, schedule, margin, optimizes,
               adapts] = options;
  text +=
      cat("options ", holds, " ", join(cluster, " "), " ", occupancy, " ", waves, " ", matrix_size,
          " ", by_die, " ", schedule, " ", margin, " ", optimizes, " ", adapts, "\n");
  return {label, cat(text, key.program->ir)};
}

const Build& find_build(const Key& key, const Device& device) {
  static auto& builds = *new OnceMap<std::string, Build>;
  const EntryKey stored = entry_key(key, device);
  try {
    return builds.get(stored.text, [&] { return read_or_compile(key, device, stored); });
  } catch (const std::bad_alloc&) {
    fail(key.program->name, ": out of memory on the host while compiling. Free some memory.");
  }
}

}  // namespace tlt::jit
