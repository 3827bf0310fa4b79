#include "jit/warming.h"

#include <algorithm>
#include <exception>
#include <tuple>
#include <utility>

#include "jit/bundle.h"
#include "jit/find_build.h"

namespace tlt::jit {
namespace {

thread_local Warming* current = nullptr;

Build build_of(const Key& key, const Device& device) {
  return read_or_compile(key, device, entry_key(key, device));
}

}  // namespace

Warming::Warming(const Target& target, int processors, std::optional<std::string> bundle)
    : bundle_(std::move(bundle)),
      device_{.target = &target, .processors = processors, .absent = true} {
  if (!bundle_) return;
  source_suffix_ = toolchain_for(device_).source_suffix;
  prepare_bundle(*bundle_);
}

size_t Warming::place_of(const Key& key) {
  const size_t place = std::ranges::find(keys_, key) - keys_.begin();
  if (place == keys_.size()) {
    keys_.push_back(key);
    substitutes_.emplace_back();
  }
  return place;
}

void Warming::note(const Key& key) { std::ignore = place_of(key); }

void Warming::note(const Key& key, const std::vector<Substitute>& substitutes) {
  const size_t place = place_of(key);
  auto& lists = substitutes_[place];
  if (std::ranges::find(lists, substitutes) == lists.end()) lists.push_back(substitutes);
}

void Warming::add(const Key& key, const Build& build) const {
  add_to_bundle(bundle_.value_or(""), entry_key(key, device_), build, source_suffix_);
}

void Warming::add_substitutes(size_t index) const {
  std::vector<std::pair<Substitute, bool>> tried;  // Lists overlap.
  const auto serves = [&](const Substitute& substitute) {
    for (const auto& [earlier, outcome] : tried) {
      if (earlier == substitute) return outcome;
    }
    tried.emplace_back(substitute, false);
    Build build;
    try {
      build = build_of(substitute.configured, device_);
    } catch (const std::exception&) {
      return false;  // A call skips it too.
    }
    for (const Key& key : substitute.keys)
      add(key, key == substitute.configured ? build : build_of(key, device_));
    return tried.back().second = scratch_of(build, device_) == 0;
  };
  for (const std::vector<Substitute>& list : substitutes_[index])
    std::ignore = std::ranges::any_of(list, serves);
}

std::string Warming::store(size_t index) const {
  const Key& key = keys_.at(index);
  const Build build = build_of(key, device_);
  add(key, build);
  if (scratch_of(build, device_) > 0) add_substitutes(index);
  return entry_key(key, device_).name();
}

Warming* current_warming() { return current; }
Warming* exchange_warming(Warming* warming) { return std::exchange(current, warming); }

}  // namespace tlt::jit
