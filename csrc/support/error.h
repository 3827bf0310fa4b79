// The two kinds of error. Both are exceptions: nothing here ends the process.
#pragma once

#include <stdexcept>

#include "support/text.h"

namespace tlt {

/// The caller can fix it. The message names the place, the value and the remedy.
class UserError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Our own invariant broke.
class InternalError : public std::logic_error {
 public:
  explicit InternalError(const std::string& what)
      : std::logic_error("internal error in tilelang_torch, please report it: " + what) {}
};

template <class... Pieces>
[[noreturn]] void fail(const Pieces&... message) {
  throw UserError(cat(message...));
}

template <class... Pieces>
[[noreturn]] void internal_error(const Pieces&... message) {
  throw InternalError(cat(message...));
}

/// Throws a UserError unless `condition` holds.
template <class... Pieces>
void require(bool condition, const Pieces&... message) {
  if (!condition) fail(message...);
}

/// Throws an InternalError unless `condition` holds.
template <class... Pieces>
void invariant(bool condition, const Pieces&... message) {
  if (!condition) internal_error(message...);
}

}  // namespace tlt
