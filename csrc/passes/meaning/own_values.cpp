#include "passes/meaning/own_values.h"

#include <algorithm>
#include <utility>

#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {

Cell held(Kernel& kernel, const std::string& hint, const Expr& value, const Expr& active,
          Block& block) {
  Cell cell(kernel, hint + "_own", value->type);
  if (!active.is(1)) block.push_back(cell.set(0));
  append(block, when(active, {cell.set(value)}));
  return cell;
}

Block abort_unless(const Expr& condition, const Location& location, const std::string& cause) {
  return when(negation(condition), {{Print{"", {}, to_text(location) + cause}, location}});
}

bool is_arithmetic(const Expr& value) {
  bool holds = true;
  walk(value, [&](const Expr& part) {
    const Op op = part->op;
    const bool divides = op == Op::FloorDivide || op == Op::Modulo || op == Op::CeilDivide;
    holds =
        holds && op != Op::Load && op != Op::Call && (!divides || part.operand(1)->facts.min > 0);
  });
  return holds;
}

bool is_short(const Expr& value) {
  constexpr int kMostNodes = 64;
  int nodes = 0;
  walk(value, [&](const Expr& /*part*/) { ++nodes; });
  return nodes <= kMostNodes;
}

bool are_apart(const Region& a, const Region& b) {
  const auto ends_before = [](const Range& first, const Range& second) {
    return at_most(first.start + (first.extent ? first.extent : 1), second.start).is(1);
  };
  return !std::ranges::equal(a.ranges, b.ranges, [&](const Range& x, const Range& y) {
    return !ends_before(x, y) && !ends_before(y, x);
  });
}

void for_each_conjunct(const Expr& condition, const std::function<void(const Expr&)>& visit) {
  if (condition->op != Op::And || condition->type != DType::Bool) return visit(condition);
  for (const Expr& operand : condition->operands) for_each_conjunct(operand, visit);
}

bool is_of_thread(const Expr& value, const Kernel& kernel) {
  return is_arithmetic(value) && names_in(value) == Names{kernel.thread};
}

bool names_one_thread(const Expr& condition, const Kernel& kernel, const Names& divergent) {
  bool is_named = false;
  Expr on_thread = boolean(true);
  for_each_conjunct(condition, [&](const Expr& each) {
    if (is_of_thread(each, kernel)) on_thread = both(on_thread, each);
    for (int side = 0; side < 2 && each->op == Op::Equal; ++side) {
      is_named |= each.operand(side) == kernel.thread_variable() &&
                  !mentions(each.operand(1 - side), divergent);
    }
  });
  int threads = 0;
  for (int thread = 0; thread < kernel.thread_count() && threads < 2 && !is_named; ++thread)
    threads += substitute(on_thread, {{kernel.thread, thread}}).is(0) ? 0 : 1;
  return threads < 2;
}

const Node* call_in(const Stmt& stmt, std::string_view name) {
  const auto* let = stmt.as<Let>();
  const auto* evaluation = stmt.as<Evaluate>();
  if (let == nullptr && evaluation == nullptr) return nullptr;
  const Node& node = let != nullptr ? *let->value : *evaluation->call;
  return node.op == Op::Call && node.name == name ? &node : nullptr;
}

const Node* together_in(const Stmt& stmt) {
  const auto* branch = stmt.as<If>();
  const bool is_marked = branch != nullptr && branch->condition->op == Op::Call &&
                         branch->condition->name == "together";
  return is_marked ? &*branch->condition : nullptr;
}

void substitute_operands(Stmt& stmt, const Substitution& values) {
  for (Expr* expr : exprs_of(stmt)) *expr = substitute(*expr, values);
}

bool is_divided(const Stmt& stmt, const Kernel& kernel, const Names& divergent) {
  if (stmt.as<Parallel>() || stmt.as<Gemm>() || stmt.as<Reduce>()) return true;
  const std::vector<const Region*> regions = regions_of(stmt);
  const auto is_local = [&](const Region* each) { return kernel.space(*each) == Space::Local; };
  const auto is_own = [&](const Range& range) {
    return !kernel.thread.empty() && mentions(range.start, divergent);
  };
  return !regions.empty() && std::ranges::none_of(regions, is_local) &&
         std::ranges::none_of(regions.back()->ranges, is_own);
}

void write_out(Kernel& kernel, Stmt& stmt, Spread spread) {
  if (const auto* copy = stmt.as<Copy>()) stmt.node = loop_of(kernel, *copy, spread).node;
  if (const auto* fill = stmt.as<Fill>()) stmt.node = loop_of(kernel, *fill, spread).node;
}

For share_of(Kernel& kernel, Parallel loop, const Expr& thread, int64_t count) {
  const int64_t iterations = product(loop.shape());
  For turns{kernel.fresh_name("turn"), 0, ceil_div(iterations, count)};
  const Expr position = turns.variable() * count + thread;
  Substitution indices;
  int64_t stride = iterations;
  for (const auto& [name, extent] : loop.indices) {
    stride /= extent->integer;
    indices[name] = position / stride % extent;
  }
  turns.body = when(less(position, iterations), substitute(std::move(loop.body), indices));
  return turns;
}

void share_among(Kernel& kernel, Stmt& stmt, int64_t first, int64_t count, const Names& divergent) {
  if (!is_divided(stmt, kernel, divergent)) return;
  require(first >= 0, stmt.location,
          "scattered threads share this work, which uses their own values. Give it to a range of "
          "threads.");
  write_out(kernel, stmt, Spread::Parallel);
  if (auto* loop = stmt.as<Parallel>())
    stmt.node = share_of(kernel, std::move(*loop), kernel.thread_variable() - first, count);
}

}  // namespace tlt
