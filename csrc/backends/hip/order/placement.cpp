#include "backends/hip/order/placement.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <tuple>

#include "support/arithmetic.h"

namespace tlt {
namespace {

using Kind = Instruction::Kind;

constexpr double kBarrierCycles = 40;
constexpr double kLoopCycles = 32;  // The counters and the jump.
constexpr double kDrain = 96;       // A barrier waits this long for the last access to LDS.
constexpr double kFence =
    160;  // What an edge through a barrier takes, before barriers have places.
constexpr double kHeldCycle = 0.0005;  // The cost of a register that is held for a cycle.
constexpr double kCrowdedGap = 0.02;   // What each sweep adds to that, for each register too many.
constexpr double kMostExcess = 8;
constexpr int kReach = 32;  // The gaps that one move may cross.

/// What a wave can run out of. Queues let the last two average over several gaps.
enum Resource : uint8_t { kIssue, kShared, kMemory, kResources };
constexpr std::array<double, kResources> kSpans{1, 64, 128};

/// The waves of all four SIMDs share LDS and memory. Those of one SIMD share its vector port, and
/// issue anything else side by side. Vector work that no MFMA hides costs the same in every gap.
std::array<double, kResources> demand_of(const Work& work, const Limits& limits) {
  const UnitTimings& timings = limits.timings;
  std::array<double, kResources> demand{};
  const double turn = timings.turn;
  const double aside = turn / limits.waves;
  const double in_banks = 2 * turn;
  const double hidden = timings.matrix_overlaps ? 1 : 0;
  for (const auto& [kind, size, memory_left, shared_left] : work) {
    if (kind == Kind::Matrix || kind == Kind::Vector)
      demand[kIssue] += hidden * turn;
    else if (kind == Kind::Transcendental)
      demand[kIssue] += hidden * timings.transcendental;
    else if (kind == Kind::SharedWrite)
      demand[kIssue] += aside * (1 + size);
    else
      demand[kIssue] += aside;
    if (kind == Kind::SharedRead || kind == Kind::Permute) demand[kShared] += in_banks * size;
    if (kind == Kind::SharedWrite) demand[kShared] += in_banks * (1 + size);
    if (kind >= Kind::Load && kind <= Kind::Atomic)
      demand[kMemory] += (kind == Kind::Load && size == 1 ? 4 : 16) * turn;
  }
  return demand;
}

class Placer {
 public:
  Placer(const StepGraph& graph, const Frame& frame, const Limits& limits)
      : graph_(graph),
        limits_(limits),
        count_(static_cast<int>(graph.operations.size())),
        has_fences_(frame.barriers.has_value()),
        is_fixed_(count_) {
    lay_out(frame);
  }

  /// Finds each operation's earliest and latest time, and leaves it at the latest.
  bool find_windows() {
    earliest_ = times_;
    for (int i = 0; i < count_; ++i) {
      if (is_fixed_[i]) continue;
      earliest_[i] = graph_.operations[i].is_speculative ? limits_.least_lag * gaps_ : 0;
      times_[i] = last_time();
    }
    for (bool moved = true; moved;) {
      moved = false;
      for (int i = 0; i < count_; ++i) {
        const int time = after_sources(i, earliest_);
        if (time <= earliest_[i]) continue;
        if (time > times_[i]) return false;
        earliest_[i] = time;
        moved = true;
      }
    }
    settle();
    return true;
  }

  void balance(int sweeps) {
    prepare_costs();
    // Backwards, each as late as there is room. What comes before it gives way.
    for (int i = count_; i-- > 0;) {
      if (!is_fixed_[i]) {
        const int latest = std::min(times_[i], before_users(i));
        times_[i] = best_time(i, earliest_[i], latest, latest, true);
      }
      book(i, 1);
    }
    for (int i = 0; i < count_; ++i) book(i, -1);
    settle();
    for (int i = 0; i < count_; ++i) book(i, 1);

    for (int sweep = 0; sweep < sweeps; ++sweep) {
      raise_rents();
      for (int turn = 0; turn < count_; ++turn) {
        const int i = sweep % 2 == 0 ? turn : count_ - 1 - turn;
        if (is_fixed_[i]) continue;
        book(i, -1);
        times_[i] = best_time(i, std::max(earliest_[i], after_sources(i, times_)), before_users(i),
                              times_[i], false);
        book(i, 1);
      }
    }
  }

  void shuffle(std::minstd_rand& draw) {
    for (int i = 0; i < count_; ++i) {
      const int first = std::max(earliest_[i], after_sources(i, times_));
      if (!is_fixed_[i]) times_[i] = first + static_cast<int>(draw() % (times_[i] - first + 1));
    }
  }

  [[nodiscard]] Placement result() const { return {anchors_, times_, registers()}; }

  [[nodiscard]] double cost() const {
    double total = period_ + kBarrierCycles * static_cast<double>(std::ranges::count(
                                                  anchors_, Placement::kBarrier));
    for (size_t resource = 0; resource < kResources; ++resource) {
      for (const Bin& bin : bins_[resource]) total += bin.cost(0, limits_.evenness);
    }
    for (int i = 0; i < count_; ++i)
      total +=
          limits_.haste * (std::max(0.0, ready_at(i) - moment(i, times_[i])) + drain(i, times_[i]));
    return total + kSpilledRegister * std::max(registers() - limits_.registers, 0);
  }

 private:
  struct Bin {
    double room = 0;
    double load = 0;

    [[nodiscard]] double cost(double more, double unevenness) const {
      const double all = load + more;
      return std::max(all - room, 0.0) + unevenness * all * all / std::max(room, 16.0);
    }
  };
  struct Gap {
    double start = 0;  ///< In the cycles of the MFMAs before it.
    double end = 0;
    int to_barrier = 0;    ///< The gaps from here to the next barrier's.
    int from_barrier = 0;  ///< Those from the last barrier's to here.
    double drain = 0;
    std::array<int, kResources> bins{};
  };

  void lay_out(const Frame& frame) {
    const std::vector<int> barriers = frame.barriers.value_or(std::vector<int>{});
    auto barrier = barriers.begin();
    std::vector<int> lags;
    int products = 0;
    const auto add_barriers = [&] {
      for (; barrier != barriers.end() && *barrier <= products; ++barrier) {
        anchors_.push_back(Placement::kBarrier);
        lags.push_back(0);
      }
    };
    for (const auto& [number, lag] : frame.gemms) {
      for (const int mfma : graph_.gemms[number]) {
        add_barriers();
        anchors_.push_back(mfma);
        lags.push_back(lag);
        ++products;
      }
    }
    add_barriers();
    gaps_ = static_cast<int>(anchors_.size());
    times_.resize(count_);
    std::vector<Gap> step(gaps_);
    for (int i = 0; i < gaps_; ++i) {
      if (anchors_[i] != Placement::kBarrier) {
        times_[anchors_[i]] = i + lags[i] * gaps_;
        is_fixed_[anchors_[i]] = 1;
      }
      const int before = anchors_[(i + gaps_ - 1) % gaps_];
      step[i].start = period_;
      period_ += before == Placement::kBarrier ? 0 : graph_.operations[before].work.back().size;
      step[i].end = period_;
      const auto is_barrier = [&](int gap) {
        return anchors_[floor_mod(gap, gaps_)] == Placement::kBarrier;
      };
      while (step[i].to_barrier < kFar * gaps_ && !is_barrier(i + step[i].to_barrier))
        step[i].to_barrier += barriers.empty() ? gaps_ : 1;
      while (step[i].from_barrier < kFar * gaps_ && !is_barrier(i - 1 - step[i].from_barrier))
        step[i].from_barrier += barriers.empty() ? gaps_ : 1;
    }
    for (size_t resource = 0; resource < kResources; ++resource) {
      std::vector<Bin>& bins = bins_[resource];
      for (Gap& gap : step) {
        if (bins.empty() || resource == kIssue || bins.back().room >= kSpans[resource])
          bins.emplace_back();
        bins.back().room += gap.end - gap.start;
        gap.bins[resource] = static_cast<int>(bins.size()) - 1;
      }
    }
    for (int lag = -kFar; lag <= kFar; ++lag) {
      for (Gap gap : step) {
        gap.start += lag * period_;
        gap.end += lag * period_;
        line_.push_back(gap);
      }
    }
    for (int time = -2 * gaps_; time < 2 * gaps_ && !barriers.empty(); ++time) {
      const double left = gap(time + gap(time).to_barrier).end - gap(time).start;
      line_[time + kFar * gaps_].drain = std::max(0.0, kDrain - left);
    }
  }

  [[nodiscard]] const Gap& gap(int time) const { return line_[time + kFar * gaps_]; }
  [[nodiscard]] int last_time() const { return (limits_.most_lag + 1) * gaps_ - 1; }

  // ---- What the edges allow. An MFMA ends its gap. ----

  [[nodiscard]] int after_sources(int operation, const std::vector<int>& times) const {
    int earliest = -kFar * gaps_;
    for (const Dependence& edge : graph_.operations[operation].before) {
      const int time = times[edge.other];
      const int wait =
          edge.is_fenced && has_fences_ ? gap(time).to_barrier + 1 : is_fixed_[edge.other];
      earliest = std::max(earliest, time + wait - edge.steps * gaps_);
    }
    return earliest;
  }

  [[nodiscard]] int before_users(int operation) const {
    int latest = last_time();
    for (const Dependence& edge : graph_.operations[operation].after) {
      const int time = times_[edge.other] + edge.steps * gaps_;
      latest = std::min(latest,
                        edge.is_fenced && has_fences_ ? time - gap(time).from_barrier - 1 : time);
    }
    return latest;
  }

  /// Moves operations back until every edge holds. None passes its earliest time.
  void settle() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int i = count_; i-- > 0;) {
        const int latest = is_fixed_[i] ? times_[i] : before_users(i);
        moved |= latest < times_[i];
        times_[i] = std::min(times_[i], latest);
      }
    }
  }

  // ---- What a time costs ----

  void prepare_costs() {
    growth_.assign(count_, 0);
    for (const Value& value : graph_.values) {
      growth_[value.source] += value.registers;
      for (const Dependence& user : value.users)
        growth_[user.other] -= value.registers / static_cast<double>(value.users.size());
    }
    for (const Operation& operation : graph_.operations)
      demands_.push_back(demand_of(operation.work, limits_));
    bins_[kIssue][0].load = kLoopCycles / limits_.waves;
  }

  /// A register costs more in each gap that still has too many.
  void raise_rents() {
    const std::vector<double> live = pressure();
    rents_.resize(gaps_ + 1);
    double more = 0;
    for (int i = 0; i < gaps_; ++i) {
      more += kCrowdedGap * std::clamp(live[i] - limits_.registers, 0.0, kMostExcess);
      rents_[i + 1] += more;
    }
  }

  /// For holding a register from time zero.
  [[nodiscard]] double rent_until(int time) const {
    return rents_[floor_mod(time, gaps_)] +
           static_cast<double>(floor_div(time, gaps_)) * rents_.back();
  }

  void book(int operation, double sign) {
    const Gap& here = gap(times_[operation] + is_fixed_[operation]);
    for (size_t resource = 0; resource < kResources; ++resource)
      bins_[resource][here.bins[resource]].load += sign * demands_[operation][resource];
  }

  [[nodiscard]] double moment(int operation, int time) const {
    return is_fixed_[operation] ? gap(time).end : (gap(time).start + gap(time).end) / 2;
  }

  /// The other waves of a SIMD lengthen a wave's gaps, but not over a short stretch.
  [[nodiscard]] double latency_of(const Dependence& edge) const {
    if (edge.is_fenced) return has_fences_ ? -period_ * kFar : kFence;
    return edge.latency == 0    ? -period_ * kFar
           : edge.latency > 400 ? edge.latency / static_cast<double>(limits_.waves)
                                : edge.latency;
  }

  [[nodiscard]] double ready_at(int operation) const {
    double ready = -INFINITY;
    for (const Dependence& edge : graph_.operations[operation].before)
      ready = std::max(
          ready, moment(edge.other, times_[edge.other]) + latency_of(edge) - edge.steps * period_);
    return ready;
  }

  [[nodiscard]] double due_at(int operation) const {
    double due = INFINITY;
    for (const Dependence& edge : graph_.operations[operation].after)
      due = std::min(
          due, moment(edge.other, times_[edge.other]) - latency_of(edge) + edge.steps * period_);
    return due;
  }

  [[nodiscard]] double drain(int operation, int time) const {
    return demands_[operation][kShared] > 0 ? gap(time).drain : 0;
  }

  [[nodiscard]] int best_time(int operation, int first, int last, int now, bool is_packing) const {
    const double ready = is_packing ? -INFINITY : ready_at(operation);
    const double due = due_at(operation);
    const double pull = is_packing ? 0.01 : kHeldCycle * limits_.thrift * growth_[operation];
    const double unevenness = is_packing ? 0 : limits_.evenness;
    while (is_packing && now > first && moment(operation, now) > due) --now;
    int best = now;
    double least = INFINITY;
    for (int time = std::min(last, now + kReach); time >= std::max(first, now - kReach); --time) {
      const double at = moment(operation, time);
      double cost = limits_.haste * (std::max(0.0, ready - at) + std::max(0.0, at - due) +
                                     drain(operation, time)) -
                    pull * at;
      if (!is_packing && rents_.back() > 0) cost -= growth_[operation] * rent_until(time);
      for (size_t resource = 0; resource < kResources; ++resource) {
        const double more = demands_[operation][resource];
        const Bin& bin = bins_[resource][gap(time).bins[resource]];
        if (more > 0) cost += bin.cost(more, unevenness) - bin.cost(0, unevenness);
      }
      if (cost < least) std::tie(least, best) = std::pair(cost, time);
    }
    return best;
  }

  [[nodiscard]] int registers() const { return static_cast<int>(std::ranges::max(pressure())); }

  /// The live registers in each gap.
  [[nodiscard]] std::vector<double> pressure() const {
    std::vector<double> change(gaps_ + 1);
    change[0] = graph_.constant_registers;
    for (const Value& value : graph_.values) {
      if (limits_.agprs > 0 && value.is_accumulator) continue;
      const int start = times_[value.source];
      int length = 0;
      for (const Dependence& user : value.users)
        length = std::max(length, times_[user.other] + user.steps * gaps_ - start);
      const int first = static_cast<int>(floor_mod(start, gaps_));
      const int end = first + std::min(length, gaps_);
      change[first] += value.registers;
      change[end > gaps_ ? end - gaps_ : end] -= value.registers;
      if (end > gaps_) change[0] += value.registers;
    }
    std::partial_sum(change.begin(), change.end(), change.begin());
    return change;
  }

  static constexpr int kFar = 4;  // In steps: beyond every time that an edge can lead to.

  const StepGraph& graph_;
  const Limits& limits_;
  int count_;
  bool has_fences_;
  std::vector<int> is_fixed_;
  std::vector<int> anchors_;
  int gaps_ = 0;
  double period_ = 0;
  std::vector<Gap> line_;  ///< Those of several steps.
  std::array<std::vector<Bin>, kResources> bins_;
  std::vector<double> rents_;  ///< Summed over the gaps before each.
  std::vector<int> earliest_;
  std::vector<int> times_;
  std::vector<double> growth_;  ///< The registers that each operation takes, less those it frees.
  std::vector<std::array<double, kResources>> demands_;
};

}  // namespace

int Placement::lag_of(int operation) const {
  return operation == kBarrier ? 0
                               : static_cast<int>(floor_div(times[operation], std::ssize(anchors)));
}

std::optional<int> Placement::priority_after(int operation) const {
  if (priorities == 1) return std::nullopt;
  if (operation == kBarrier) return priorities - 1;
  const int64_t gaps = std::ssize(anchors);
  const int64_t gap = floor_mod(times[operation], gaps);
  if (anchors[gap] != operation) return std::nullopt;
  const auto to_barrier = [&](int direction) {
    int64_t distance = 1;
    while (anchors[floor_mod(gap + direction * distance, gaps)] != kBarrier) ++distance;
    return distance;
  };
  const int64_t done = to_barrier(-1);
  const auto level = [&, all = done + to_barrier(1)](int64_t at) { return at * priorities / all; };
  if (level(done) == level(done - 1)) return std::nullopt;
  return priorities - 1 - static_cast<int>(level(done));
}

bool Placement::needs_copy(const StepGraph& graph) const {
  for (int i = 0; i < std::ssize(times); ++i) {
    if (lag_of(i) > 0 && !graph.operations[i].can_idle) return true;
  }
  return false;
}

std::vector<int> Placement::order() const {
  // Within a gap, the program's own order keeps every edge: the earlier step first.
  std::vector<std::tuple<int64_t, int, int>> rows;
  for (int i = 0; i < std::ssize(times); ++i) {
    const int64_t gap = floor_mod(times[i], std::ssize(anchors));
    if (anchors[gap] != i) rows.emplace_back(gap, -lag_of(i), i);
  }
  for (int gap = 0; gap < std::ssize(anchors); ++gap)
    rows.emplace_back(gap, INT32_MAX, anchors[gap]);
  std::ranges::sort(rows);
  std::vector<int> numbers;
  for (const auto& row : rows) numbers.push_back(std::get<2>(row));
  return numbers;
}

std::optional<Placement> place(const StepGraph& graph, const Frame& frame, const Limits& limits,
                               int sweeps) {
  Placer placer(graph, frame, limits);
  if (!placer.find_windows()) return std::nullopt;
  placer.balance(sweeps);
  Placement placement = placer.result();
  placement.cost = placer.cost();
  return placement;
}

std::optional<Placement> place_at_random(const StepGraph& graph, const Frame& frame,
                                         const Limits& limits, std::minstd_rand& draw) {
  Placer placer(graph, frame, limits);
  if (!placer.find_windows()) return std::nullopt;
  placer.shuffle(draw);
  return placer.result();
}

}  // namespace tlt
