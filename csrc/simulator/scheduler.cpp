#include "simulator/scheduler.h"

#include <algorithm>
#include <cstring>

#include "support/error.h"

namespace tlt::simulator {
namespace {

std::string situation(const Thread& thread) {
  if (thread.exited) return "exited";
  return cat("in ", thread.instruction, " at ", thread.site, ", ", thread.obstacle->state());
}

}  // namespace

std::string to_text(Site site) { return cat(site.file, ":", site.line); }

void require_converged(const Thread& lane, const Thread& other) {
  if (lane.site == other.site && (lane.instruction == other.instruction ||
                                  std::strcmp(lane.instruction, other.instruction) == 0)) {
    return;
  }
  fail("divergent warp: thread ", lane.index, " is in ", lane.instruction, " at ", lane.site,
       " while thread ", other.index, " is in ", other.instruction, " at ", other.site);
}

std::string Scheduler::Warp::state() const {
  if (executor != nullptr) return executor->obstacle->state();
  return cat("which only ", waiting.size(), " of a divergent warp's ", lanes.size(),
             " lanes reached");
}

Scheduler::Scheduler(int threads, int lanes)
    : threads_(threads), warps_((threads + lanes - 1) / lanes) {
  for (int index = 0; index < threads; ++index) {
    Thread& thread = threads_[index];
    thread.index = index;
    thread.warp = index / lanes;
    thread.lane = index % lanes;
    if (thread.lane == 0) {
      warps_[thread.warp].lanes =
          std::span(threads_).subspan(index, std::min(lanes, threads - index));
    }
  }
}

void Scheduler::run(const std::function<void()>& body) {
  body_ = &body;
  for (size_t index = threads_.size(); index-- > 1;) ready_.push_back(&threads_[index]);
  for (Thread& thread : threads_) thread.fiber.start(thread.index, thread_main, this);
  current_ = threads_.data();
  host_.switch_to(current_->fiber);

  if (fault_) {
    try {
      std::rethrow_exception(fault_);
    } catch (const UserError& error) {
      fail("thread ", current_->index, " (warp ", current_->warp, ", lane ", current_->lane, "), ",
           current_->instruction, " at ", current_->site, ": ", error.what());
    }
  }
  if (!std::ranges::all_of(threads_, &Thread::exited)) report_deadlock();
}

void Scheduler::wait_for(const Obstacle& obstacle) {
  current_->obstacle = &obstacle;
  switch_to_next();
}

void Scheduler::wake(std::vector<Thread*>& waiting) {
  ready_.insert(ready_.end(), waiting.rbegin(), waiting.rend());
  waiting.clear();
}

void Scheduler::thread_main(void* self) {
  auto& scheduler = *static_cast<Scheduler*>(self);
  try {
    (*scheduler.body_)();
    scheduler.current_->exited = true;
  } catch (...) {
    scheduler.fault_ = std::current_exception();
    scheduler.ready_.clear();
  }
  scheduler.switch_to_next();
}

void Scheduler::switch_to_next() {
  Fiber& from = current_->fiber;
  if (ready_.empty()) {
    from.switch_to(host_);
  } else {
    current_ = ready_.back();
    ready_.pop_back();
    from.switch_to(current_->fiber);
  }
}

void Scheduler::report_deadlock() const {
  std::string report = "deadlock:";
  for (size_t first = 0, last = 0; first < threads_.size(); first = ++last) {
    const std::string shared = situation(threads_[first]);
    while (last + 1 < threads_.size() && situation(threads_[last + 1]) == shared) ++last;
    report += first == last ? cat("\n  thread ", first) : cat("\n  threads ", first, "-", last);
    report += cat(": ", shared);
  }
  fail(report);
}

}  // namespace tlt::simulator
