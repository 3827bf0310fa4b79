#include "backends/cpu/prefetch.h"

#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "backends/cpu/clip.h"
#include "backends/cpu/tiles.h"
#include "support/arithmetic.h"

namespace tlt::cpu {
namespace {

/// A loop that uses its tiles less often waits for memory in any case, and requests only add work.
constexpr int64_t kFewestUsesAhead = 4;
/// The loads of a smaller tile all wait together.
constexpr int64_t kFewestElements = 1024;

/// How many micro-kernels a block calls, where no tile is clipped.
int64_t calls_in(const Block& block) {
  int64_t calls = 0;
  for (const Stmt& stmt : block) {
    if (stmt.as<Evaluate>() != nullptr) ++calls;
    if (const auto* branch = stmt.as<If>())
      calls += std::max(calls_in(branch->then), calls_in(branch->otherwise));
    if (const auto* loop = stmt.as<For>())
      calls += (loop->end - loop->start).constant().value_or(1) * calls_in(loop->body);
  }
  return calls;
}

/// Whether a value of the next step can be computed in this one, even if there is no next.
bool is_predictable(const Expr& value, const Kernel& kernel, const Names& unknown) {
  bool may_trap = false;
  walk(value, [&](const Expr& node) {
    const bool divides = node->op == Op::FloorDivide || node->op == Op::Modulo;
    may_trap |= divides && node.operand(1)->facts.min <= 0;
  });
  return !may_trap && is_stable(value, kernel) && !mentions(value, unknown);
}

/// The boxes of tensors that the loop's next step copies, where those are others than this step's.
std::vector<Region> next_sources(const Kernel& kernel, const For& loop) {
  // The loop's own variable promises a value before the end.
  const Expr step = loop.variable();
  Substitution next{{loop.name, maximum(minimum(step + 1, loop.end - 1), step)}};
  const Names inner_names = declared_names(loop.body);
  std::vector<Region> sources;
  for (const Stmt& stmt : loop.body) {
    if (const auto* let = stmt.as<Let>()) next[let->name] = substitute(let->value, next);
    const auto* copy = stmt.as<Copy>();
    if (copy == nullptr || kernel.space(copy->source) != Space::Global) continue;
    Region source = copy->source;
    bool is_known = source.shape().size() == 2 && inner_dimension(kernel, source) >= 0;
    bool moves = false;
    for (Range& range : source.ranges) {
      for (Expr* value : {&range.start, &range.end}) {
        if (!*value) continue;
        *value = substitute(*value, next);
        is_known = is_known && is_predictable(*value, kernel, inner_names);
        moves = moves || mentions(*value, {loop.name});
      }
    }
    const bool is_large = product(source.shape()) >= kFewestElements;
    if (is_known && moves && is_large && std::ranges::count(sources, source) == 0)
      sources.push_back(source);
  }
  return sources;
}

}  // namespace

Block with_prefetches(Kernel& kernel, const For& loop, Block lowered) {
  const auto reuses = [](const Gemm* gemm) {
    return std::min(gemm->m(), gemm->n()) >= kFewestUsesAhead;
  };
  if (loop.kind != For::Kind::Pipelined || std::ranges::none_of(find_all<Gemm>(loop.body), reuses))
    return lowered;
  // Requests among the other gemms too would take longer to compile.
  Stmt& busiest =
      *std::ranges::max_element(lowered, {}, [](const Stmt& stmt) { return calls_in({stmt}); });
  const int64_t calls = calls_in({busiest});
  if (calls == 0) return lowered;
  Block start;
  Block requests;
  const auto name = [&](const std::string& hint, const Expr& value) {
    const Let let{kernel.fresh_name(hint), value};
    start.push_back({let});
    return let.variable();
  };
  for (const Region& source : next_sources(kernel, loop)) {
    const Buffer& tensor = kernel.buffer(source.buffer);
    const int inner = inner_dimension(kernel, source);
    const int64_t rows_a_call = ceil_div(source.shape()[1 - inner], calls);
    Clip clip(source.shape());
    clip.narrow_to(tensor, source);
    const auto count = [&](int d) { return cast(clip.end[d] - clip.first[d], DType::Int32); };
    // The hardware sees rows coming that follow one another.
    const Expr stride = stride_of(tensor, source.dimensions()[1 - inner]);
    const Expr is_wanted = both(both(less(loop.variable(), loop.end - 1), clip.keeps({1, 1})),
                                less(source.shape()[inner], stride));
    const Expr rows = name("next_rows", select(is_wanted, count(1 - inner), 0));
    const Expr columns = name("next_columns", count(inner));
    const Expr corner = name("next_corner", offset_of(tensor, source.indices(clip.first)));
    const std::string asked = kernel.add_buffer("asked_rows", Space::Local, DType::Int32, {1}).name;
    start.push_back({Store{asked, {0}, 0}});

    const Expr first = load(asked, DType::Int32, {0});
    const Expr end = minimum(first + rows_a_call, rows);
    const Stmt request =
        evaluate("load_ahead", {address(tensor.name, corner), stride, first, end, columns});
    append(requests, when(less(first, rows), {request, {Store{asked, {0}, end}}}));
  }
  for (Block* inner : blocks_of(busiest))
    replace_all<Evaluate>(*inner, [&](const Stmt& call) { return joined({requests, {call}}); });
  return joined({start, lowered});
}

}  // namespace tlt::cpu
