#include "schedule/timeline.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace tlt {
namespace {

using Kind = Task::Kind;

constexpr int kSteps = 4;  // The last two are measured, since a ring of two slots stalls in turns.
constexpr int kMargin = 10;  // Of steps on either side, for lags and for rings' depths.

class Player {
 public:
  Player(const LoopGraph& graph, std::vector<Span>* spans)
      : graph_(graph),
        rates_(*graph.rates),
        spans_(spans),
        done_(graph.tasks.size() * (kSteps + 2 * kMargin)) {}

  double play(const Schedule& schedule) {
    double before_last = 0;
    double last_gemm = 0;  // The end of the previous step's.
    for (step_ = 0; step_ < kSteps; ++step_) {
      before_last = std::exchange(begin_, clock_);
      if (spans_ != nullptr) spans_->clear();
      for (const Row& row : schedule) run(row);
      if (graph_.only_accumulates) {
        clock_ = std::max(clock_, std::exchange(last_gemm, matrix_.until));
        continue;
      }
      // No gemm overlaps the next step: `insert_awaits` waits, and compilers stop at the branch.
      clock_ =
          std::max({clock_, pending_, matrix_.until + (awaited_ > 0 ? rates_.matrix_latency : 0)});
    }
    return (clock_ - before_last) / 2;
  }

 private:
  struct Busy {
    double until = 0;
    const Task* with = nullptr;
  };

  void run(const Row& row) {
    const Task& task = graph_.tasks[row.task];
    const auto done = [&](size_t number, int back) -> double& {
      const int step = std::max(kMargin + step_ - row.lag - back, 0);
      return done_[step * graph_.tasks.size() + number];
    };
    if (task.kind == Kind::Release) {  // It is put off until its readers have finished.
      double end = clock_;
      for (const Edge& edge : task.waits) end = std::max(end, done(edge.from, edge.steps));
      done(row.task, 0) = end + task.cost.latency;
      return;
    }

    // Compilers interleave arithmetic with its neighbours, up to a wait or a branch, and memory
    // instructions with the matrix instructions before them.
    bool flows = task.kind == Kind::Compute && !task.branches;
    for (const Edge& edge : task.waits) {
      if (!graph_.tasks[edge.from].is_asynchronous || done(edge.from, edge.steps) <= awaited_)
        continue;
      awaited_ = done(edge.from, edge.steps);
      flows = false;
    }
    if (!flows) clock_ = std::max(clock_, pending_);
    span_ = {row.task, clock_};
    if (task.kind == Kind::Compute || task.kind == Kind::Multiply || task.branches || holds_all_)
      wait_for(issuing_);
    // What others wait for at a barrier is stored only when the last warp has been let go.
    if (holds_all_ && task.stores != 0) span_.start += span_.waited * (graph_.groups - 1);
    for (const Edge& edge : task.waits)
      wait_for({done(edge.from, edge.steps), &graph_.tasks[edge.from]}, &edge);
    if (needs_barrier(task)) {
      wait_for({std::max(span_.start, accessed_) + rates_.barrier, nullptr});
      issuing_.until += rates_.barrier;  // It also holds up the instructions that it stands among.
    }

    task.kind == Kind::Multiply ? multiply(task) : occupy(task);
    if (task.kind != Kind::Acquire) previous_ = span_;
    done(row.task, 0) = span_.end + task.cost.latency;
    if ((task.loads | task.stores) != 0) accessed_ = std::max(accessed_, done(row.task, 0));
    if (spans_ != nullptr) {
      span_.start -= begin_;
      span_.end -= begin_;
      spans_->push_back(span_);
    }
  }

  void wait_for(const Busy& busy, const Edge* edge = nullptr) {
    if (busy.until <= span_.start) return;
    span_.waited += busy.until - span_.start;
    span_.start = busy.until;
    span_.cause = busy.with;
    span_.edge = edge;
  }

  /// As `insert_barriers` will find.
  bool needs_barrier(const Task& task) {
    const bool meets = task.stmt.as<Barrier>() != nullptr ||
                       (((task.loads | task.stores) & stored_) | (task.replaces & loaded_)) != 0;
    loaded_ = (meets ? 0 : loaded_) | task.loads;
    stored_ = (meets ? 0 : stored_) | task.stores;
    return meets;
  }

  void multiply(const Task& task) {
    const Cycles& cycles = task.cost.cycles;
    // The first gemm after arithmetic also waits for that to drain.
    const double fence = std::exchange(has_computed_, false) ? rates_.matrix_latency : 0;
    clock_ = span_.start + (task.is_asynchronous ? fence + rates_.matrix_issue : 0);
    span_.start = std::max(clock_, matrix_.until);
    shared_ = std::max(shared_, span_.start) + cycles[kShared] / graph_.groups;
    span_.end = span_.start + cycles[kMatrix] / graph_.groups;
    if (task.is_asynchronous) span_.end = std::max(span_.end, shared_);
    matrix_ = {span_.end, &task};
    // A gemm that needs all of shared memory's bandwidth leaves the threads none. Beside other
    // warpgroups, they get half by using the gaps between those groups' gemms.
    if (cycles[kShared] >= cycles[kMatrix])
      starved_ = {graph_.groups == 1 ? span_.end : (span_.start + span_.end) / 2, &task};
    holds_all_ = task.is_asynchronous;
    if (task.is_asynchronous) return enqueue(task);
    issuing_ = {span_.end, &task};
    clock_ = span_.start;
  }

  /// The warp is held until its last instruction fits in the queue, and has read its registers.
  void enqueue(const Task& gemm) {
    const bool joins = !queued_.empty() && std::ranges::count(gemm.partners, previous_.task) > 0;
    if (joins) queued_.resize(queued_.size() - std::min<size_t>(gemm.instructions, queued_.size()));
    for (int i = 1; i <= gemm.instructions; ++i) {
      queued_.push_back(
          std::lerp((joins ? previous_ : span_).start, span_.end, 1.0 * i / gemm.instructions));
    }
    const auto room = static_cast<size_t>(rates_.matrix_queue);
    double free = queued_.size() > room ? queued_[queued_.size() - 1 - room] : 0;
    if (gemm.reads_registers) free = std::max(free, span_.end - rates_.matrix_tail);
    if (free > issuing_.until) issuing_ = {free, &gemm};
  }

  void occupy(const Task& task) {
    const auto alone = [&](Unit unit) {
      const bool is_background = task.kind == Kind::Acquire || task.kind == Kind::Stream;
      return is_background ? 0 : task.cost.cycles[unit] / graph_.groups * rates_.lone_pace[unit];
    };
    has_computed_ |= task.kind == Kind::Compute;
    if (alone(kShared) > 0) {
      wait_for(starved_);
      shared_ = std::max(shared_, span_.start) + alone(kShared);
    }
    clock_ = span_.start + std::max(alone(kVector), alone(kShared)) + task.cost.stall;
    if (alone(kSpecial) > 0) pending_ = std::max(pending_, span_.start) + alone(kSpecial);
    span_.end = alone(kSpecial) > 0 ? std::max(clock_, pending_) : clock_;
  }

  const LoopGraph& graph_;
  const Rates& rates_;
  std::vector<Span>* spans_;
  std::vector<double> done_;  ///< When each task's result is there, for each step.
  int step_ = 0;
  Span span_;
  Span previous_;
  double begin_ = 0;     ///< Of the step.
  double clock_ = 0;     ///< When the warp can issue again.
  double pending_ = 0;   ///< When the special unit has caught up.
  double awaited_ = 0;   ///< The end of the last gemm that was waited for.
  double shared_ = 0;    ///< When shared memory is free.
  double accessed_ = 0;  ///< The end of the accesses that a barrier must wait for.
  Busy matrix_;
  Busy issuing_;
  std::vector<double> queued_;  ///< When each asynchronous instruction ends.
  bool holds_all_ = false;      ///< Whether `issuing_` also holds up memory instructions.
  bool has_computed_ = false;
  Busy starved_;
  Bits loaded_ = 0;  ///< Since the last barrier.
  Bits stored_ = 0;
};

}  // namespace

double play(const LoopGraph& graph, const Schedule& schedule, std::vector<Span>* spans) {
  return Player(graph, spans).play(schedule);
}

Cycles loads_of(const LoopGraph& graph) {
  Cost total;
  for (const Task& task : graph.tasks) total.add(task.cost);
  return total.cycles;
}

double predicted_cycles(const LoopGraph& graph, const Schedule& schedule) {
  // Both were fitted to an H100's timings. Each further warp delays this one on the units that they
  // share, and more so where barriers keep them in step.
  constexpr double kNorm = 4;  // 1 would add the terms up, and infinity take the largest.
  const double crowding = (graph.groups - 1) * (graph.doubt > 0 ? 0.35 : 0.2);
  double total = std::pow(play(graph, schedule) * (1 + crowding), kNorm);
  for (const double load : loads_of(graph)) total += std::pow(load, kNorm);
  return std::pow(total, 1 / kNorm);
}

int registers_of(const LoopGraph& graph, const Schedule& schedule) {
  std::vector<Bits> live(schedule.size());  // After each row.
  Bits needed = 0;
  for (int lap = 0; lap < 2; ++lap) {
    for (size_t row = schedule.size(); row-- > 0;) {
      const Task& task = graph.tasks[schedule[row].task];
      live[row] = needed;
      needed = (needed & ~task.sets) | task.uses;
    }
  }
  // An asynchronous gemm keeps its operands until something waits for it or for a later one.
  std::vector<size_t> in_flight;
  int most = 0;
  for (size_t row = 0; row < schedule.size(); ++row) {
    const Task& task = graph.tasks[schedule[row].task];
    for (const Edge& edge : task.waits) {
      const auto awaited = std::ranges::find(in_flight, edge.from);
      if (awaited != in_flight.end() && task.kind != Kind::Release)
        in_flight.erase(in_flight.begin(), awaited + 1);
    }
    if (task.is_asynchronous) in_flight.push_back(schedule[row].task);
    for (const size_t gemm : in_flight) live[row] |= graph.tasks[gemm].uses;
    // Within a run of arithmetic, the compiler orders the elements so that few values are live.
    const Task& next = graph.tasks[schedule[(row + 1) % schedule.size()].task];
    const auto flows = [](const Task& each) {
      return each.kind == Kind::Compute && !each.branches;
    };
    if (!graph.is_frugal && flows(task) && flows(next) && in_flight.empty()) continue;
    int total = 0;
    for (Bits rest = live[row]; rest != 0; rest &= rest - 1)
      total += graph.registers[std::countr_zero(rest)];
    most = std::max(most, total);
  }
  return most;
}

}  // namespace tlt
