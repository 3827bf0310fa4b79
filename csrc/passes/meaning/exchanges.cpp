#include "passes/meaning/exchanges.h"

#include <algorithm>

#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {
namespace {

constexpr int64_t kWarp = 32;

Expr bit_of(const Expr& holds, const Expr& thread) {
  return apply(Op::ShiftLeft, {cast(cast(holds, DType::Bool), DType::UInt32), thread % kWarp});
}

Expr without(const Expr& lanes, const Expr& others) {
  return both(lanes, apply(Op::Invert, {others}));
}

}  // namespace

bool is_exchange(const Stmt& stmt) {
  return call_in(stmt, "exchange") != nullptr || call_in(stmt, "ballot") != nullptr;
}

bool is_same_in_warp(const Expr& value, const Kernel& kernel, const Names& varying) {
  const Expr warp = variable("$warp", DType::Int32, Facts::below(kernel.thread_count()));
  const Expr lane = variable(kernel.thread, DType::Int32, Facts::below(kWarp));
  return !mentions(substitute(value, {{kernel.thread, warp * kWarp + lane}}), varying);
}

Expr Exchanger::ballot(const Expr& vote, const Expr& active, Block& block) {
  const Expr thread = kernel_.thread_variable();
  const Cell votes = held(kernel_, "votes", bit_of(vote, thread), active, block);
  divergent_.insert(votes.name());
  for (int64_t distance = 1; distance < kWarp; distance *= 2) {
    const Expr others = from_lane(votes.get(), distance, block);
    block.push_back(votes.set(either(votes.get(), others)));
  }
  // In a warp that lacks some lanes, only the first is sure to have heard of every vote.
  if (kernel_.thread_count() % kWarp != 0) {
    const Expr first = from_lane(votes.get(), thread % kWarp, block);
    block.push_back(votes.set(first));
  }
  return votes.get();
}

Block Exchanger::lowered(const Stmt& stmt, const Expr& active, const Expr& present) {
  const Let& let = *stmt.as<Let>();
  const Exprs& operands = let.value->operands;
  const bool is_ballot = let.value->name == "ballot";
  require(!kernel_.thread.empty() && operands.size() == (is_ballot ? 3 : 4), stmt.location, "`$",
          let.value->name, "` has the wrong operands");
  Block block;
  const auto own = [&](const std::string& hint, const Expr& value) {
    const Cell cell = held(kernel_, hint, value, active, block);
    divergent_.insert(cell.name());
    return cell.get();
  };
  Expr wanted = cast(operands.back(), DType::UInt32);
  if (!is_arithmetic(wanted)) wanted = own("mask", wanted);
  Expr result;
  if (is_ballot) {
    result = both(ballot(operands[0], active, block), wanted);
  } else {
    const DType type = operands[0]->type;
    const DType wide = is_float(type) ? DType::Float32 : std::max(type, DType::Int32);
    const Expr sent = own("sent", cast(operands[0], wide));
    Expr distance = cast(operands[1], DType::Int32);
    if (!is_arithmetic(distance)) distance = own("distance", distance);
    result = from_lane(sent, distance % kWarp, block);
    wanted = both(wanted, bit_of(boolean(true), kernel_.thread_variable() ^ distance));
  }
  block.push_back({Let{let.name, cast(result, let.value->type)}});
  if (present) append(block, refuse_crossing(wanted, active, present, stmt.location));
  return block;
}

Block Exchanger::prologue() const {
  return history_ ? Block{history_->first.set(0), history_->second.set(0)} : Block{};
}

/// What the thread `thread ^ distance` has as `value`.
Expr Exchanger::from_lane(const Expr& value, const Expr& distance, Block& block) {
  // RDNA's shuffle needs one distance for the whole wave.
  const bool has_shuffle =
      target_.platform == Platform::Cuda ||
      (target_.platform == Platform::Hip && (target_.lanes > kWarp || distance.constant()));
  if (has_shuffle && kernel_.thread_count() % target_.lanes == 0)
    return call("shuffle_xor", {value, distance}, {}, value->type);
  std::string& cells = cells_[value->type];
  if (cells.empty()) {
    const int64_t threads = round_up(kernel_.thread_count(), kWarp);
    cells = kernel_.add_buffer("exchanged", Space::Shared, value->type, {threads}).name;
  }
  const Expr thread = kernel_.thread_variable();
  block.push_back({Store{cells, {thread}, value}});
  const Expr other = thread ^ distance;
  return load(cells, value->type, {select(less(other, kernel_.threads), other, thread)});
}

/// CUDA pairs a lane's call with the one that another lane makes elsewhere, as in the other side of
/// a branch. Here those calls run in turn, so the launch fails where one wants the other's value.
/// A lane that makes no call at all has no value in CUDA either.
Block Exchanger::refuse_crossing(const Expr& wanted, const Expr& active, const Expr& present,
                                 const Location& location) {
  if (!history_) {
    history_.emplace(Cell(kernel_, "missed_lanes", DType::UInt32),
                     Cell(kernel_, "parted_lanes", DType::UInt32));
    divergent_.insert({history_->first.name(), history_->second.name()});
  }
  const auto& [missed, parted] = *history_;
  const Expr crossing =
      select(active, both(without(wanted, present), parted.get()), both(missed.get(), present));
  Block block = abort_unless(equal(crossing, 0), location,
                             "lanes of a warp shuffle or vote with others that make a different "
                             "call. Move both calls out of their branches.");
  block.push_back({If{active,
                      {missed.set(without(either(missed.get(), wanted), present)),
                       parted.set(without(parted.get(), present))},
                      {parted.set(either(parted.get(), present))}}});
  return block;
}

}  // namespace tlt
