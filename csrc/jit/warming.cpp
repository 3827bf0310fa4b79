#include "jit/warming.h"

#include <algorithm>
#include <utility>

#include "jit/bundle.h"
#include "jit/find_build.h"

namespace tlt::jit {
namespace {

thread_local Warming* current = nullptr;

}  // namespace

Warming::Warming(const Target& target, int processors, std::optional<std::string> bundle)
    : bundle_(std::move(bundle)),
      device_{.target = &target, .processors = processors, .absent = true} {
  if (!bundle_) return;
  source_suffix_ = toolchain_for(device_).source_suffix;
  prepare_bundle(*bundle_);
}

void Warming::note(const Key& key) {
  if (std::ranges::find(keys_, key) == keys_.end()) keys_.push_back(key);
}

std::string Warming::store(size_t index) const {
  const Key& key = keys_.at(index);
  const EntryKey stored = entry_key(key, device_);
  add_to_bundle(bundle_.value_or(""), stored, read_or_compile(key, device_, stored),
                source_suffix_);
  return stored.name();
}

Warming* current_warming() { return current; }
Warming* exchange_warming(Warming* warming) { return std::exchange(current, warming); }

}  // namespace tlt::jit
