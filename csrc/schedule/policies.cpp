#include "schedule/policies.h"

#include <algorithm>
#include <span>

#include "analysis/dataflow.h"

namespace tlt {
namespace {

void place_after(Schedule& schedule, size_t anchor, Row row) {
  schedule.erase(std::ranges::find(schedule, row.statement, &Row::statement));
  schedule.insert(std::ranges::find(schedule, anchor, &Row::statement) + 1, row);
}

bool repeats_a_fetch(const Block& body, size_t fetch) {
  return std::ranges::any_of(std::span(body).first(fetch), [&](const Stmt& earlier) {
    return earlier.as<Copy>() != nullptr &&
           earlier.as<Copy>()->source == body[fetch].as<Copy>()->source;
  });
}

/// A commit stores a prefetched tile to shared memory. Finds the last statement before its use.
size_t before_first_use(const Block& body, size_t commit) {
  const std::string& tile = body[commit].as<Copy>()->target.buffer;
  size_t last = commit;
  while (last + 1 < body.size() && !effects_of(body[last + 1]).reads.contains(tile)) ++last;
  return last;
}

}  // namespace

void fetch_early(Schedule& schedule, const Block& body, const Kernel& kernel) {
  const Names written = changing_buffers(kernel);
  for (size_t i = 0; i + 1 < body.size(); ++i) {
    if (!is_fetch(body, i, kernel) || written.contains(body[i].as<Copy>()->source.buffer)) continue;
    place_after(schedule, repeats_a_fetch(body, i) ? before_first_use(body, i + 1) : i + 1,
                {i, -1});
  }
}

void copy_ahead(Schedule& schedule, const Block& body, const Kernel& kernel) {
  size_t last_acquire = 0;
  for (size_t i = 0; i < body.size(); ++i) {
    if (is_handoff(body[i], Handoff::Kind::Acquire)) last_acquire = i;
  }
  for (size_t i = last_acquire; i-- > 0;) {
    const auto* copy = body[i].as<Copy>();
    const int ahead = copy != nullptr ? kernel.buffer(copy->target.buffer).ahead : 0;
    if (ahead > 0) place_after(schedule, last_acquire, {i, -ahead});
  }
}

void finish_late(Schedule& schedule, const Block& body, const Kernel& /*kernel*/) {
  const auto only_accumulates = [](const Stmt& stmt) {
    return stmt.as<Copy>() != nullptr || (stmt.as<Gemm>() != nullptr && !stmt.as<Gemm>()->clear);
  };
  if (body.empty() || body.back().as<Gemm>() == nullptr ||
      !std::ranges::all_of(body, only_accumulates)) {
    return;
  }
  schedule.erase(std::ranges::find(schedule, body.size() - 1, &Row::statement));
  schedule.insert(schedule.begin(), {body.size() - 1, 1});
}

void accumulate_late(Schedule& schedule, const Block& body, const Kernel& kernel) {
  std::vector<size_t> gemms;
  for (size_t i = 0; i < body.size(); ++i) {
    if (asynchronous_gemm(body[i]) != nullptr) gemms.push_back(i);
  }
  if (gemms.size() != 2 || body[gemms[1]].as<Gemm>()->clear) return;

  // The gemm takes along the copies that fill its rings, and the releases that follow it.
  size_t first = gemms[1];
  while (kernel.fills_ring(body[first - 1])) --first;
  const auto between = std::span(body).first(first).subspan(gemms[0] + 1);
  if (std::ranges::all_of(between, [](const Stmt& stmt) { return stmt.as<Handoff>() != nullptr; }))
    return;
  for (size_t i = gemms[1] + 1; i < body.size(); ++i) {
    if (body[i].as<Handoff>() == nullptr) return;
  }
  for (size_t i = first, anchor = gemms[0]; i < body.size(); anchor = i++)
    place_after(schedule, anchor, {i, 1});
}

}  // namespace tlt
