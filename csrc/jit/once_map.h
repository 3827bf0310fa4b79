// A thread-safe map that computes each value once.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "jit/table_mutex.h"

namespace tlt::jit {

/// Values never move or go. A process-wide one is best never destroyed (`*new OnceMap`), since
/// other threads may still use it while the process exits.
template <class Key, class Value, class Hash = std::hash<Key>>
class OnceMap {
 public:
  /// Calls `make` if `key` has no value. Only threads that want the same key wait for it.
  /// If it throws, the next caller tries again. So does a child that was forked meanwhile.
  template <class Make>
  const Value& get(const Key& key, Make make) {
    Slot& slot = slot_for(key);
    if (!slot.ready.load(std::memory_order_acquire)) {
      const std::scoped_lock making(mutex_of(slot));
      if (!slot.value) slot.value = std::make_unique<Value>(make());
      slot.ready.store(true, std::memory_order_release);
    }
    return *slot.value;
  }

 private:
  struct Slot {
    std::atomic<bool> ready = false;
    std::mutex mutex;
    int generation = process_generation();  ///< Of the mutex.
    std::unique_ptr<Value> value;
  };

  static std::mutex& mutex_of(Slot& slot) {
    const std::scoped_lock writing(table_mutex());
    if (slot.generation != process_generation()) std::construct_at(&slot.mutex);
    slot.generation = process_generation();
    return slot.mutex;
  }

  Slot& slot_for(const Key& key) {
    {
      const std::shared_lock reading(table_mutex());
      if (const auto found = slots_.find(key); found != slots_.end()) return found->second;
    }
    const std::scoped_lock writing(table_mutex());
    return slots_[key];
  }

  std::unordered_map<Key, Slot, Hash> slots_;
};

}  // namespace tlt::jit
