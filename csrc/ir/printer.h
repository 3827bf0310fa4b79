// The IR as text, in the form that `parse_program` reads.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "ir/program.h"

namespace tlt {

/// The keywords of each enumeration, in its order.
inline constexpr std::array<std::string_view, 3> kSymbolKinds{"const", "dynamic", "scalar"};
inline constexpr std::array<std::string_view, 5> kLoopKinds{"", "unrolled", "vectorized",
                                                            "pipelined", "independent"};
inline constexpr std::array<std::string_view, 3> kSplits{"", "rows", "columns"};
inline constexpr std::array<std::string_view, 2> kBands{"columns", "rows"};
inline constexpr std::array<std::string_view, 4> kReductions{"sum", "max", "min", "absmax"};
inline constexpr std::array<std::string_view, 3> kScopes{"", "within", "across"};
inline constexpr std::array<std::string_view, 2> kHandoffs{"acquire", "release"};

std::string to_text(const Expr& expr);
std::string to_text(const Program& program);
/// As a program with this one kernel.
std::string to_text(const Kernel& kernel);

/// One statement, without its location or the statements inside it.
std::string headline(const Kernel& kernel, const Stmt& stmt);

/// The shortest digits that read back as the same float32, with a point or an exponent.
std::string real_text(double value);

}  // namespace tlt
