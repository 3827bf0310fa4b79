#include <map>
#include <utility>

#include "analysis/effects.h"
#include "backends/hip/passes.h"

namespace tlt {
namespace {

constexpr int64_t kAgprs = 256;
constexpr int kOperandBytes = 8;

struct Uses {
  explicit Uses(const Block& body) {
    Effects others;
    walk(body, [&](const Stmt& stmt) {
      const auto* evaluation = stmt.as<Evaluate>();
      if (evaluation == nullptr || !evaluation->call->name.starts_with("mfma_")) {
        return others.include(own_effects(stmt));
      }
      const Expr& mfma = evaluation->call;
      results.insert(mfma.operand(0)->name);
      constants.insert({mfma.operand(1)->name, mfma.operand(2)->name});
      only_accumulates &= mfma->name.starts_with("mfma_32x32");
    });
    only_accumulates &= !intersect(results, others.reads) && !intersect(results, others.writes);
    std::erase_if(constants, [&](const std::string& name) {
      return others.touches(name) || results.contains(name);
    });
  }

  Names results;
  Names constants;
  bool only_accumulates = true;  ///< With large MFMAs, whose results nothing else touches.
};

int64_t registers_of(const Names& names, const Kernel& kernel) {
  int64_t bytes = 0;
  for (const std::string& name : names) bytes += kernel.buffer(name).dense_bytes();
  return bytes / 4;
}

Block pins(const std::string& wrapper, const Names& names, int64_t bytes, Kernel& kernel,
           Context& context) {
  Block block;
  for (const std::string& name : names) {
    const Buffer& buffer = kernel.buffer(name);
    const int64_t width = bytes / size_in_bytes(buffer.dtype());
    For loop{kernel.fresh_name("part"), 0, buffer.elements() / width, For::Kind::Unrolled};
    loop.body = {evaluate(wrapper, {address(name, loop.variable() * width)})};
    block.push_back({std::move(loop)});
    context.note(buffer.location, "`", name, "` stays in AGPRs");
  }
  return block;
}

/// A tile that goes from memory straight on to shared memory can wait in AGPRs too. Its pin stands
/// where it is stored, since a pin waits for the load.
void pin_fetched_tiles(Block& body, const Kernel& kernel) {
  const auto call_of = [](const Stmt& stmt, const std::string& wrapper) {
    const auto* evaluation = stmt.as<Evaluate>();
    return evaluation != nullptr && evaluation->call->name == wrapper ? evaluation->call : Expr();
  };
  std::map<std::string, int64_t> widths;
  walk(body, [&](const Stmt& stmt) {
    if (const Expr fetch = call_of(stmt, "load_buffer"))
      widths[fetch.operand(0)->name] = fetch->template_arguments[0];
  });
  rewrite(body, [&](Stmt stmt) -> Block {
    constexpr int64_t kWidth = 8;  // Of two operands.
    const Expr commit = call_of(stmt, "store_shared");
    if (!commit || !is_half(kernel.buffer(commit.operand(1)->name).dtype()) ||
        commit->template_arguments[0] != kWidth || widths[commit.operand(1)->name] != kWidth)
      return {std::move(stmt)};
    const Expr& first = commit.operand(1);
    return {
        evaluate("store_operand_in_agprs", {first}),
        evaluate("store_operand_in_agprs", {address(first->name, first.operand(0) + kWidth / 2)}),
        std::move(stmt)};
  });
}

}  // namespace

void pin_registers(Kernel& kernel, Context& context) {
  if (context.warps(kernel) > kSimds) return;
  Names pinned;
  rewrite(kernel.body, [&](Stmt stmt) -> Block {
    auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->kind == For::Kind::Unrolled) return {std::move(stmt)};
    const Uses uses(loop->body);
    const int64_t results = registers_of(uses.results, kernel);
    const int64_t constants = registers_of(uses.constants, kernel);
    Block block;
    if (uses.only_accumulates && results > kAgprs / 2 && results <= kAgprs) {
      Block start = pins("store_result_in_agprs", uses.results, 4 * kLargeResult, kernel, context);
      loop->body.insert(loop->body.begin(), start.begin(), start.end());
    } else if (results + constants > kAgprs * 3 / 4 && constants > 0 &&
               !intersect(uses.constants, pinned)) {
      block = pins("store_operand_in_agprs", uses.constants, kOperandBytes, kernel, context);
      pin_fetched_tiles(loop->body, kernel);
      pinned.insert(uses.constants.begin(), uses.constants.end());
    }
    block.push_back(std::move(stmt));
    return block;
  });
}

}  // namespace tlt
