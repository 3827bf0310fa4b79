#include "schedule/explain.h"

#include <algorithm>
#include <cmath>

#include "analysis/effects.h"
#include "schedule/timeline.h"

namespace tlt {
namespace {

constexpr int kColumns = 72;
constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz*";
const char* const kIndent = "\n      ";

std::string longest_wait(const LoopGraph& graph, const std::vector<Span>& spans) {
  const Span& span = *std::ranges::max_element(spans, {}, &Span::waited);
  if (span.waited < 1) return "It never waits";
  const std::string text = cat("Its longest wait, of ", std::llround(span.waited),
                               ", is that of the ", name_of(graph.tasks[span.task]));
  if (span.cause == nullptr) return text + " at a barrier";
  if (span.cause->kind == Task::Kind::Release)
    return cat(text, " for its data: `", span.edge->buffer, "` has too few stages to load earlier");
  if (span.edge == nullptr)
    return cat(text, " behind the ", name_of(*span.cause), ", which it has yet to finish issuing");
  return cat(text, " for the ", name_of(*span.cause), ", because of `", span.edge->buffer, "`");
}

/// A row for each unit, with a letter for each statement that is wide enough to see. The slices of
/// a gemm share one.
std::string draw(const LoopGraph& graph, const Schedule& schedule, const std::vector<Span>& spans,
                 double cycles) {
  std::vector<std::string> rows(kUnitNames.size(), std::string(kColumns, '.'));
  std::vector<std::string> legend;
  for (const Span& span : spans) {
    const Task& task = graph.tasks[span.task];
    const int lag = std::ranges::find(schedule, span.task, &Row::task)->lag;
    const std::string name = cat(name_of(task), lag > 0   ? ", a step late"
                                                : lag < 0 ? ", early"
                                                          : "");
    for (size_t unit = 0; unit < rows.size(); ++unit) {
      const auto column = [&](double time) { return std::llround(time / cycles * kColumns); };
      const int64_t end = column(span.start + task.cost.cycles[unit] / graph.groups);
      for (int64_t at = column(span.start); at < end; ++at) {
        const size_t letter = std::ranges::find(legend, name) - legend.begin();
        if (letter == legend.size()) legend.push_back(name);
        rows[unit][at % kColumns] = kLetters[std::min(letter, kLetters.size() - 1)];
      }
    }
  }
  std::string text;
  for (size_t unit = 0; unit < rows.size(); ++unit) {
    const std::string_view name = kUnitNames.at(unit);
    text += cat(kIndent, name, std::string(8 - name.size(), ' '), rows[unit]);
  }
  for (size_t letter = 0; letter < legend.size(); ++letter)
    text += cat(kIndent, kLetters.substr(std::min(letter, kLetters.size() - 1), 1), " ",
                legend[letter]);
  return text;
}

}  // namespace

std::string name_of(const Task& task) {
  const Stmt& stmt = task.stmt;
  const Names written = effects_of(stmt).writes;
  const auto* let = stmt.as<Let>();
  const std::string target = let != nullptr ? let->name : written.empty() ? "" : *written.begin();
  const char* const verb = task.kind == Task::Kind::Multiply ? "gemm into `"
                           : stmt.as<Copy>() != nullptr      ? "copy into `"
                           : stmt.as<Reduce>() != nullptr    ? "reduction into `"
                                                             : "statement that sets `";
  const std::string place =
      stmt.location.line > 0 ? cat(" (", stmt.location.file, ":", stmt.location.line, ")") : "";
  return (target.empty() ? "statement" : cat(verb, target, "`")) + place;
}

std::string explain(const LoopGraph& graph, const Schedule& schedule) {
  std::vector<Span> spans;
  const double alone = play(graph, schedule, &spans);
  const Cycles loads = loads_of(graph);
  const auto* const bound = std::ranges::max_element(loads);
  const double predicted = predicted_cycles(graph, schedule);
  return cat("a step should take ", std::llround(predicted), " cycles, or ",
             std::llround(1000 * predicted / graph.rates->megahertz), " ns. The ",
             kUnitNames.at(bound - loads.begin()), " unit bounds it at ", std::llround(*bound), ".",
             kIndent, "A warp alone takes ", std::llround(alone), ". ", longest_wait(graph, spans),
             ".", draw(graph, schedule, spans, alone));
}

}  // namespace tlt
