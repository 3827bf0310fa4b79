#include "simulator/ordering.h"

#include <algorithm>
#include <span>

namespace tlt::simulator {

void Clock::include(Stamp stamp) {
  if (covers(stamp)) return;
  if (times_.size() <= stamp.agent) times_.resize(stamp.agent + 1);
  times_[stamp.agent] = stamp.time;
}

void Clock::include(const Clock& other) {
  if (times_.size() < other.times_.size()) times_.resize(other.times_.size());
  for (size_t i = 0; i < other.times_.size(); ++i) times_[i] = std::max(times_[i], other.times_[i]);
}

void Clock::intersect(const Clock& other) {
  if (times_.size() > other.times_.size()) times_.resize(other.times_.size());
  for (size_t i = 0; i < times_.size(); ++i) times_[i] = std::min(times_[i], other.times_[i]);
}

Ordering::Ordering(int threads) : threads_(threads) {
  const auto empty = std::make_shared<const Clock>();
  for (State& state : threads_) {
    state.clock = empty;
    state.own = {new_agent(), 1};
    state.fenced = {new_agent(), 0};  // `fenced` counts on the two being neighbours.
  }
}

Past Ordering::common_past(int first, int count) {
  const Clock* common = threads_[first].clock.get();
  for (int thread = first + 1; thread < first + count; ++thread) {
    if (threads_[thread].clock == threads_[thread - 1].clock) continue;
    if (common != &common_) common_ = *common;
    common = &common_;
    common_.intersect(*threads_[thread].clock);
  }
  return {common, {}, {}};
}

void Ordering::release_own(State& state, Clock& clock) {
  clock.include(state.own);
  clock.include(state.fenced);
  ++state.own.time;
}

void Ordering::release(int thread, Clock& clock) {
  clock.include(*threads_[thread].clock);
  release_own(threads_[thread], clock);
}

void Ordering::acquire(int thread, const SharedClock& clock) {
  SharedClock& known = threads_[thread].clock;
  for (const Join& join : recent_joins_) {
    if (join.before == known && join.added == clock) {
      known = join.after;
      return;
    }
  }
  const auto joined = std::make_shared<Clock>(*known);
  joined->include(*clock);
  recent_joins_[joins_++ % recent_joins_.size()] = {known, clock, joined};
  known = joined;
}

void Ordering::learn(int first, int count, Stamp stamp) {
  Clock clock;
  clock.include(stamp);
  const auto shared = std::make_shared<const Clock>(std::move(clock));
  for (int thread = first; thread < first + count; ++thread) acquire(thread, shared);
}

void Ordering::release(int first, int count, Clock& clock) {
  const Clock* included = nullptr;
  for (State& state : std::span(threads_).subspan(first, count)) {
    if (state.clock.get() != included) clock.include(*state.clock);
    included = state.clock.get();
    release_own(state, clock);
  }
}

void Ordering::replace(int first, int count, const SharedClock& clock) {
  for (State& state : std::span(threads_).subspan(first, count)) state.clock = clock;
}

void Ordering::synchronize(int first, int count) {
  const auto all = std::make_shared<Clock>();
  release(first, count, *all);
  replace(first, count, all);
}

void Ordering::fence_async(int thread) {
  State& state = threads_[thread];
  state.fenced.time = state.own.time++;
}

}  // namespace tlt::simulator
