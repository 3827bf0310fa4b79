#include <algorithm>
#include <optional>
#include <utility>

#include "backends/hip/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

/// The masks of LLVM's sched_group_barrier.
enum class Unit : uint16_t { None = 0, Matrix = 0x8, Fetch = 0x20, Read = 0x100, Write = 0x200 };

/// The instructions that one statement issues.
struct Burst {
  Unit unit = Unit::None;
  int64_t count = 0;
};

std::optional<Unit> unit_of(const std::string& wrapper) {
  if (wrapper.starts_with("mfma_")) return Unit::Matrix;
  if (wrapper.ends_with("_buffer")) return Unit::Fetch;
  if (wrapper == "load_shared") return Unit::Read;
  if (wrapper == "store_shared") return Unit::Write;
  if (wrapper.find("_global") != std::string::npos) return std::nullopt;  // It has a branch.
  return Unit::None;
}

/// Nothing where the statement branches, since LLVM schedules each basic block alone.
std::optional<Burst> burst_of(const Stmt& stmt) {
  if (const auto* evaluation = stmt.as<Evaluate>()) {
    const std::optional<Unit> unit = unit_of(evaluation->call->name);
    return unit ? std::optional(Burst{*unit, 1}) : std::nullopt;
  }
  if (blocks_of(stmt).empty()) return Burst{};
  const auto* loop = stmt.as<For>();
  if (loop == nullptr || loop->kind != For::Kind::Unrolled) return std::nullopt;
  const std::optional<int64_t> trips = (loop->end - loop->start).constant();
  Burst total;
  for (const Stmt& inner : loop->body) {
    const std::optional<Burst> part = burst_of(inner);
    if (!part || !trips) return std::nullopt;
    if (part->unit != Unit::None) total = {part->unit, total.count + part->count * *trips};
  }
  return total;
}

/// A gemm slice, and the memory instructions between it and the next.
class Phase {
 public:
  void add(const Burst& burst) {
    if (burst.unit == Unit::Matrix) matrix_ = burst.count;
    if (burst.unit != Unit::Matrix && burst.unit != Unit::None) memory_.push_back(burst);
  }

  /// The last quarter of the matrix instructions is left to cover the last access's latency.
  Block hints(Kernel& kernel) const {
    int64_t accesses = 0;
    for (const Burst& burst : memory_) accesses += burst.count;
    const int64_t usable = std::max<int64_t>(1, matrix_ * 3 / 4);
    const int64_t batch = ceil_div(accesses, usable);
    const int64_t spacing = std::max<int64_t>(1, usable / std::max<int64_t>(1, accesses));

    Block block;
    int64_t left = matrix_;
    for (const auto& [unit, count] : memory_) {
      const int64_t turns = std::min(count / batch, left / spacing);
      if (turns > 0) {
        block.push_back({For{kernel.fresh_name("turn"),
                             0,
                             turns,
                             For::Kind::Unrolled,
                             {group(unit, batch), group(Unit::Matrix, spacing)}}});
      }
      if (count > turns * batch) block.push_back(group(unit, count - turns * batch));
      left -= turns * spacing;
    }
    if (left > 0) block.push_back(group(Unit::Matrix, left));
    return block;
  }

 private:
  static Stmt group(Unit unit, int64_t count) {
    return evaluate("schedule_group", {}, {static_cast<int64_t>(unit), count});
  }

  int64_t matrix_ = 0;
  std::vector<Burst> memory_;
};

bool multiplies(const Stmt& stmt) {
  const std::optional<Burst> burst = burst_of(stmt);
  return burst && burst->unit == Unit::Matrix;
}

Block with_hints(Block body, Kernel& kernel) {
  Block result;
  Phase phase;
  for (Stmt& stmt : body) {
    const std::optional<Burst> burst = burst_of(stmt);
    if (!burst || burst->unit == Unit::Matrix)
      append(result, std::exchange(phase, {}).hints(kernel));
    if (burst) phase.add(*burst);
    result.push_back(std::move(stmt));
  }
  append(result, phase.hints(kernel));
  return result;
}

}  // namespace

void interleave(Kernel& kernel, Context& /*context*/) {
  update(kernel.body, [&](Stmt& stmt) {
    auto* loop = stmt.as<For>();
    if (loop != nullptr && loop->kind != For::Kind::Unrolled &&
        std::ranges::any_of(loop->body, multiplies)) {
      loop->body = with_hints(std::move(loop->body), kernel);
    }
  });
}

}  // namespace tlt
