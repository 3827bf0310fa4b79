// Building strings from pieces.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

namespace tlt {

inline std::string to_text(std::string_view text) { return std::string(text); }

template <std::integral Integer>
std::string to_text(Integer value) {
  return std::to_string(value);
}

/// Concatenates anything that has a `to_text` overload: `cat("needs ", 16, " rows")`.
template <class... Pieces>
std::string cat(const Pieces&... pieces) {
  std::string text;
  ((text += to_text(pieces)), ...);
  return text;
}

/// Joins `show(item)` for each item.
template <class Items, class Show>
std::string join(const Items& items, std::string_view separator, Show show) {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text += before;
    text += show(item);
    before = separator;
  }
  return text;
}

template <class Items>
std::string join(const Items& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) { return to_text(item); });
}

/// Prints as Python does, such as "(8,)".
template <class Items>
std::string tuple_text(const Items& items) {
  return cat("(", join(items), std::size(items) == 1 ? ",)" : ")");
}

}  // namespace tlt
