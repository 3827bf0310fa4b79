#include "schedule/search.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>
#include <set>

#include "schedule/timeline.h"

namespace tlt {
namespace {

using Kind = Task::Kind;

/// A task's time is its lag plus a fraction for its row. Each edge then points forwards in time.
using Times = std::vector<double>;

constexpr double kTiny = 1e-6;  // Keeps the order of tasks that are pushed to one place.
constexpr size_t kBeam = 3;
constexpr size_t kMostEffort = 60'000;  // In rows of schedules that were priced.
constexpr double kLagLoss = 0.015;  // The share of a step that pays for a prologue and an epilogue.
constexpr double kLeastGain = 0.025;      // Of a round.
constexpr double kRegisterLoss = 0.0003;  // Each one leaves the vendor's compiler less room.
constexpr double kSpillCycles = 40;       // For each register too many, in each step.

Times times_of(const Schedule& schedule) {
  Times times(schedule.size());
  for (size_t row = 0; row < schedule.size(); ++row) {
    times[schedule[row].task] =
        schedule[row].lag + static_cast<double>(row + 1) / static_cast<double>(times.size() + 1);
  }
  return times;
}

/// Absent if a lag is out of its task's range.
std::optional<Schedule> schedule_at(const LoopGraph& graph, const Times& times) {
  Schedule schedule;
  int least = INT32_MAX;
  for (size_t task = 0; task < times.size(); ++task) {
    schedule.push_back({task, static_cast<int>(std::floor(times[task]))});
    const Kind kind = graph.tasks[task].kind;
    if (kind != Kind::Fetch && kind != Kind::Stream) least = std::min(least, schedule[task].lag);
  }
  for (const Edge& tie : graph.ties) {
    if (schedule[tie.from].lag != schedule[tie.to].lag) return std::nullopt;
  }
  for (auto& [number, lag] : schedule) {
    const Task& task = graph.tasks[number];
    lag -= least;
    if (lag < task.least_lag || lag > task.most_lag) return std::nullopt;
  }
  std::ranges::sort(schedule, {},
                    [&](const Row& row) { return times[row.task] - std::floor(times[row.task]); });
  return schedule;
}

/// Pushes what must follow `task` (or for a `direction` of -1, precede it) out of its way.
void push(const LoopGraph& graph, size_t task, int direction, const Times& old, Times& times) {
  for (const Edge& edge : direction > 0 ? graph.tasks[task].after : graph.tasks[task].before) {
    const size_t other = direction > 0 ? edge.to : edge.from;
    const double slack = old[edge.to] + edge.steps - old[edge.from];
    if (times[edge.to] + edge.steps > times[edge.from]) continue;
    times[other] = times[task] + direction * (kTiny * slack - edge.steps);
    push(graph, other, direction, old, times);
  }
}

/// A ring's slot is held as briefly as can be, which gives the producer the most time.
void tighten_rings(const LoopGraph& graph, Times& times) {
  for (size_t task = times.size(); task-- > 0;) {
    if (graph.tasks[task].kind != Kind::Acquire) continue;
    double latest = INFINITY;
    for (const Edge& edge : graph.tasks[task].after) {
      latest = std::min(latest, times[edge.to] + edge.steps);
    }
    times[task] = latest - kTiny * kTiny * static_cast<double>(times.size() - task);
  }
  for (size_t task = 0; task < times.size(); ++task) {
    if (graph.tasks[task].kind != Kind::Release) continue;
    double earliest = -INFINITY;
    for (const Edge& edge : graph.tasks[task].before)
      earliest = std::max(earliest, times[edge.from] - edge.steps);
    times[task] = earliest + kTiny * kTiny * static_cast<double>(task);
  }
}

/// Every schedule in which `task` has moved past an anchor, by less than a step.
std::vector<Schedule> moves_of(const LoopGraph& graph, const Schedule& schedule, size_t task) {
  const Times old = times_of(schedule);
  const double beside = 0.25 / static_cast<double>(old.size() + 1);
  std::vector<Schedule> moves;
  for (size_t anchor = 0; anchor < old.size(); ++anchor) {
    if (!graph.tasks[anchor].is_anchor) continue;
    for (const double side : {beside, -beside}) {
      const double gap = old[anchor] + side - old[task];
      for (const int direction : {1, -1}) {
        Times times = old;
        times[task] += gap - (direction > 0 ? std::floor(gap) : std::ceil(gap));
        push(graph, task, direction, old, times);
        tighten_rings(graph, times);
        std::optional<Schedule> moved = schedule_at(graph, times);
        if (moved && *moved != schedule && std::ranges::count(moves, *moved) == 0)
          moves.push_back(std::move(*moved));
      }
    }
  }
  return moves;
}

struct Priced {
  Schedule schedule;
  double cycles = 0;
  double spills = 0;

  [[nodiscard]] double total() const { return cycles + spills; }
};

Priced priced(const LoopGraph& graph, Schedule schedule) {
  const auto late = static_cast<double>(std::ranges::count(schedule, 1, &Row::lag));
  // Of two schedules that only rotate each other, the one with fewer late tasks is shorter.
  const double loss =
      late == 0 ? 0 : kLagLoss * (1 + 10 * late / static_cast<double>(schedule.size()));
  const int registers = registers_of(graph, schedule);
  const double cycles = play(graph, schedule) * (1 + loss + kRegisterLoss * registers);
  const int excess = std::max(registers - graph.most_registers, 0);
  return {std::move(schedule), cycles, kSpillCycles * excess};
}

}  // namespace

Schedule program_order(const LoopGraph& graph) {
  Schedule schedule;
  Schedule streamed;
  for (size_t number = 0; number < graph.tasks.size(); ++number) {
    const Task& task = graph.tasks[number];
    if (task.kind != Kind::Stream && task.kind != Kind::Meet) {
      schedule.insert(schedule.end(), streamed.begin(), streamed.end());
      streamed.clear();
    }
    (task.kind == Kind::Stream ? streamed : schedule)
        .push_back({number, std::min(task.most_lag, 0)});
  }
  return schedule;
}

/// Where the search starts. Loads hide each other's latency only together, which no single move
/// would show.
Schedule with_early_fetches(const LoopGraph& graph) {
  Schedule schedule = program_order(graph);
  for (size_t task = 0; task < graph.tasks.size(); ++task) {
    if (graph.tasks[task].kind != Kind::Fetch) continue;
    Times times = times_of(schedule);
    times[task] = -1;
    for (const Edge& edge : graph.tasks[task].before)
      times[task] = std::max(times[task], times[edge.from] - edge.steps + kTiny);
    // What another load has just brought into the cache can start later, and spare its registers:
    // at the first use of the tile that it refills.
    if (graph.tasks[task].is_cached && !graph.tasks[task].after.empty()) {
      const double earliest = times[task];
      const size_t commit = graph.tasks[task].after.front().to;
      for (size_t user = times.size(); user-- > commit + 1;) {
        if ((graph.tasks[user].loads & graph.tasks[commit].stores) != 0 &&
            times[user] - 1 > earliest)
          times[task] = times[user] - 1 - kTiny;
      }
    }
    schedule = schedule_at(graph, times).value_or(schedule);
  }
  return schedule;
}

Found search(const LoopGraph& graph) {
  const Schedule start = with_early_fetches(graph);
  const Priced written = priced(graph, start);
  Priced best = written;
  Priced too_large = best;
  std::set<Schedule> seen{start};
  std::vector<Priced> beam{best};
  // A move can need a second before it pays, so the few best of each round go on, gain or not.
  for (int idle_rounds = 0; idle_rounds < 2 && seen.size() * start.size() < kMostEffort;) {
    std::vector<Priced> next;
    for (const Priced& parent : beam) {
      for (size_t task = 0; task < graph.tasks.size(); ++task) {
        if (!graph.tasks[task].is_anchor) continue;
        for (Schedule& moved : moves_of(graph, parent.schedule, task)) {
          if (!seen.insert(moved).second) continue;
          const Priced& child = next.emplace_back(priced(graph, std::move(moved)));
          if (child.spills > 0 && child.cycles < too_large.cycles) too_large = child;
        }
      }
    }
    std::ranges::stable_sort(next, {}, &Priced::total);
    // Schedules of one price mostly differ in nothing that matters.
    next.erase(std::ranges::unique(next, {}, &Priced::total).begin(), next.end());
    next.resize(std::min(next.size(), kBeam));
    const bool gains = !next.empty() && next[0].total() < best.total() * (1 - kLeastGain);
    if (gains) best = next[0];
    idle_rounds = gains ? 0 : idle_rounds + 1;
    beam = std::move(next);
  }
  if (best.total() > written.total() * (1 - graph.doubt)) best = written;
  const bool is_missed = too_large.spills > 0 &&
                         too_large.cycles < best.cycles * (1 - std::max(graph.doubt, kLeastGain));
  return {best.schedule, is_missed ? too_large.schedule : Schedule{}};
}

Schedule random_schedule(const LoopGraph& graph, int seed) {
  std::minstd_rand draw(seed);
  Schedule schedule = program_order(graph);
  const int registers = std::max(graph.most_registers, registers_of(graph, schedule));
  for (size_t turns = 1 + draw() % schedule.size(); turns > 0; --turns) {
    const std::vector<Schedule> moves = moves_of(graph, schedule, draw() % schedule.size());
    if (moves.empty()) continue;
    const Schedule& moved = moves[draw() % moves.size()];
    if (registers_of(graph, moved) <= registers) schedule = moved;
  }
  return schedule;
}

}  // namespace tlt
