#include "backends/cpu/operand_facts.h"

#include "backends/cpu/clip.h"
#include "backends/cpu/copy_lifetime.h"
#include "backends/cpu/tiles.h"
#include "ir/visit.h"

namespace tlt::cpu {

PackedOperands::PackedOperands(Kernel& kernel) {
  Names operands;
  for (const Gemm* gemm : find_all<Gemm>(kernel.body))
    operands.insert({gemm->a.buffer, gemm->b.buffer});
  for (const std::string& name : operands) {
    const Copy* copy = sole_copy_into(kernel, name);
    if (copy == nullptr) continue;
    const std::string local =
        kernel.add_buffer(name + "_notes", Space::Local, DType::Int32, {kLowestBitNote + 1}).name;
    const auto note = [&](int place, int64_t first_value) {
      start_.push_back({Store{local, {place}, first_value}});
      return load(local, DType::Int32, {place});
    };
    const std::vector<int64_t> shape = copy->target.shape();
    Clip clip(shape);
    clip.narrow_to(kernel.buffer(copy->source.buffer), copy->source);
    OperandFacts facts;
    for (const int d : {0, 1}) {
      const Expr end = note(d, shape[d]);
      facts.ends.at(d) = clip.end[d].is(shape[d]) ? shape[d] : end;
    }
    if (holds_pairs(kernel.buffer(name))) facts.lowest_bit = note(kLowestBitNote, 0);
    tiles_[name] = {local, facts};
  }
}

Stmt PackedOperands::noted(Stmt stmt) const {
  auto* copy = stmt.as<Copy>();
  if (copy != nullptr && tiles_.contains(copy->target.buffer))
    copy->staging = tiles_.at(copy->target.buffer).local;
  return stmt;
}

OperandFacts PackedOperands::facts_of(const Region& operand) const {
  const auto found = tiles_.find(operand.buffer);
  if (found != tiles_.end()) return found->second.facts;
  return {.ends = {operand.shape()[0], operand.shape()[1]}};
}

}  // namespace tlt::cpu
