#include "backends/cuda/tickets.h"

#include <utility>

#include "analysis/bounds.h"

namespace tlt {
namespace {

constexpr int kServedWarps = 4;

Expr offset_of(const Copy::Ticket& ticket, const Kernel& kernel) {
  return tensor_offset(kernel.buffer(ticket.counter.buffer), ticket.counter.indices({}));
}

Stmt wait_for(const Copy::Ticket& ticket, const Threads& threads) {
  const Expr counter = address(ticket.counter.buffer, offset_of(ticket, threads.kernel));
  return evaluate("counter_wait", {counter, ticket.number * threads.warps});
}

Block count_warps(const std::string& counters, const Expr& offset, int warps) {
  return {evaluate("tma_wait_written"),
          evaluate("counter_raise", {address(counters, offset), warps})};
}

}  // namespace

Block by_ticket(const Copy::Ticket& ticket, Block addition, const Threads& threads) {
  const Block counted = count_warps(ticket.counter.buffer, offset_of(ticket, threads.kernel), 1);
  return joined({{wait_for(ticket, threads), evaluate("sync_warp")},
                 std::move(addition),
                 {evaluate("sync_warp")},
                 when(equal(threads.lane.variable(), 0), counted),
                 {evaluate("sync_warp")}});
}

ServedTickets::ServedTickets(std::string counters, Threads& threads)
    : counters_(std::move(counters)),
      threads_(threads),
      owed_(threads.add_registers("owed", DType::Int64, 1).name) {}

Block ServedTickets::admit(const Copy::Ticket& ticket) const {
  // The last addition arrives during the wait.
  return joined({{wait_for(ticket, threads_)},
                 count_last(),
                 {{Store{owed_, {0}, offset_of(ticket, threads_.kernel)}}}});
}

Block ServedTickets::around(Block server) const {
  return joined(
      {{{Store{owed_, {0}, integer(-1, DType::Int64)}}}, std::move(server), count_last()});
}

Block ServedTickets::count_last() const {
  const Expr offset = load(owed_, DType::Int64, {0});
  return when(at_most(0, offset), count_warps(counters_, offset, kServedWarps));
}

}  // namespace tlt
