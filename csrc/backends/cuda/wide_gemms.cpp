#include "backends/cuda/wide_gemms.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ir/visit.h"
#include "schedule/passes.h"

namespace tlt {
namespace {

Expr together() { return call("together", {}, {}, DType::Bool); }

/// Wraps neighbours that can share their instructions, but none that adds to one of `lone`.
void wrap_pairs(Block& block, const Names& lone, const Kernel& kernel) {
  for (size_t i = 0; i < block.size(); ++i) {
    for (Block* inner : blocks_of(block[i])) wrap_pairs(*inner, lone, kernel);
    if (i + 1 == block.size() || !share_instructions(block[i], block[i + 1], kernel)) continue;
    Block pair{block[i], block[i + 1]};
    if (mentions(pair, lone)) continue;
    std::ranges::sort(pair, {}, [&](const Stmt& each) {
      return kernel.buffer(each.as<Gemm>()->b.buffer).offset;
    });
    block[i].node = If{together(), std::move(pair)};
    block.erase(block.begin() + static_cast<ptrdiff_t>(i) + 1);
  }
}

/// Notes for each accumulator all the rows of accumulators in which it is issued.
void find_rows(const Block& block,
               std::map<std::string, std::set<std::vector<std::string>>>& rows) {
  for (const Stmt& stmt : block) {
    std::vector<std::string> row;
    for (const Gemm* gemm : WideGemms::issued_by(stmt)) row.push_back(gemm->c.buffer);
    for (const std::string& name : row) rows[name].insert(row);
    for (const Block* inner : blocks_of(stmt)) {
      if (row.empty()) find_rows(*inner, rows);
    }
  }
}

}  // namespace

WideGemms::WideGemms(Kernel& kernel) : kernel_(kernel) {
  // Instructions in flight on one accumulator must have one shape, so it is always paired or never.
  for (Names lone;;) {
    Block body = kernel.body;
    wrap_pairs(body, lone, kernel);
    std::map<std::string, std::set<std::vector<std::string>>> rows;
    find_rows(body, rows);
    const size_t known = lone.size();
    left_of_.clear();
    for (const auto& [name, each] : rows) {
      if (each.size() > 1) lone.insert(name);
      if (each.begin()->front() != name) left_of_[name] = each.begin()->front();
    }
    if (lone.size() > known) continue;
    kernel.body = std::move(body);
    return;
  }
}

std::vector<const Gemm*> WideGemms::issued_by(const Stmt& stmt) {
  const bool is_pair = stmt.as<If>() != nullptr && stmt.as<If>()->condition == together();
  if (!is_pair && asynchronous_gemm(stmt) == nullptr) return {};
  return find_all<Gemm>(stmt);
}

void WideGemms::join_accumulators(Block& lowered) const {
  for (const auto& [right, left] : left_of_) {
    Buffer& both = kernel_.own_buffer(left);
    const int64_t half = both.layout->size(Axis::Register);
    both.layout.reset();
    both.sizes = {2 * half};
    rewrite_exprs(lowered, [&, &right = right](const Expr& expr) {
      if (expr->name != right || (expr->op != Op::Load && expr->op != Op::Address)) return expr;
      const Expr at = expr.operand(0) + half;
      return expr->op == Op::Load ? load(both.name, both.dtype(), {at}) : address(both.name, at);
    });
    update(lowered, [&, &right = right](Stmt& stmt) {
      auto* store = stmt.as<Store>();
      if (store == nullptr || store->buffer != right) return;
      store->buffer = both.name;
      store->indices = {store->indices[0] + half};
    });
  }
}

}  // namespace tlt
