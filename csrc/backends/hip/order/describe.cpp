#include "backends/hip/order/describe.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/hip/order/price.h"
#include "backends/hip/order/rename.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

using Kind = Instruction::Kind;

constexpr int64_t kColumns = 72;
constexpr std::string_view kIndent = "\n      ";
constexpr std::array<std::string_view, kStalls> kCauses{"vector instructions",
                                                        "scalar instructions",
                                                        "a full queue to LDS",
                                                        "waits for LDS",
                                                        "a full queue to memory",
                                                        "waits for memory",
                                                        "barriers",
                                                        "the lack of a wave"};

struct Row {
  std::string_view name;
  Kind first;
  Kind last;
};
constexpr std::array kRows{Row{"vector  ", Kind::Vector, Kind::Packed},
                           Row{"special ", Kind::Transcendental, Kind::Transcendental},
                           Row{"shared  ", Kind::SharedRead, Kind::Permute},
                           Row{"memory  ", Kind::Load, Kind::Atomic}};

std::string name_of(const Operation& mfma) {
  const Stmt& stmt = mfma.body[0];
  std::string name = call_of(stmt).operand(0)->name;
  if (name.ends_with(kVersions)) name.resize(name.size() - kVersions.size());
  return cat("gemm into `", name, "` (", stmt.location.file, ":", stmt.location.line, ")");
}

/// The matrix row has a letter for each gemm, and the others count instructions, up to 9.
std::string draw(const StepGraph& graph, const Placement& placement) {
  const int64_t gaps = std::ssize(placement.anchors);
  const int64_t columns = std::min(gaps, kColumns);
  const auto column_of = [&](int time) { return floor_mod(time, gaps) * columns / gaps; };
  std::string matrix(columns, '.');
  std::string legend;
  char letter = 'A';
  for (const std::vector<int>& gemm : graph.gemms) {
    for (const int mfma : gemm) matrix[column_of(placement.times[mfma])] = letter;
    legend += cat(kIndent, std::string(1, letter), " ", name_of(graph.operations[gemm[0]]));
    if (letter++ == 'Z') letter = 'A';
  }
  for (int gap = 0; gap < gaps; ++gap) {
    if (placement.anchors[gap] == Placement::kBarrier) matrix[column_of(gap)] = '|';
  }
  std::string text = cat(kIndent, "matrix  ", matrix);
  for (const auto& [name, first, last] : kRows) {
    std::string row(columns, '.');
    for (size_t i = 0; i < graph.operations.size(); ++i) {
      char& count = row[column_of(placement.times[i])];
      for (const Instruction& each : graph.operations[i].work) {
        if (each.kind >= first && each.kind <= last && count != '9')
          count = count == '.' ? '1' : static_cast<char>(count + 1);
      }
    }
    text += cat(kIndent, name, row);
  }
  return text + legend;
}

}  // namespace

std::vector<std::string> describe(const StepGraph& graph, const Placement& placement,
                                  const Limits& limits, const Target& target) {
  std::vector<std::string> lines;
  for (const std::vector<int>& gemm : graph.gemms) {
    if (placement.lag_of(gemm[0]) > 0)
      lines.push_back(cat("the ", name_of(graph.operations[gemm[0]]), " runs a step late"));
  }
  const LoopPrice step = price(graph, placement, limits, limits.timings);
  const auto* const loss = std::ranges::max_element(step.idle);
  lines.push_back(cat("a step should take ", std::lround(step.cycles), " cycles, or ",
                      std::lround(1000 * step.cycles / target.rates.megahertz),
                      " ns. The matrix unit bounds it at ", std::lround(step.matrix_cycles), ".",
                      kIndent, "Its largest loss, of ", std::lround(*loss), ", is to ",
                      kCauses.at(loss - step.idle.begin()), ".", draw(graph, placement)));
  return lines;
}

}  // namespace tlt
