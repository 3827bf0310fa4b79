#include "ir/printer.h"

#include <charconv>
#include <cmath>

#include "ir/foreign.h"
#include "ir/operators.h"
#include "ir/visit.h"
#include "support/text.h"

namespace tlt {
namespace {

template <class Keywords, class Enum>
std::string keyword(const Keywords& keywords, Enum value) {
  return std::string(keywords.at(static_cast<size_t>(value)));
}

/// " word", or nothing.
std::string flag(bool present, const std::string& word) {
  return present && !word.empty() ? " " + word : "";
}

std::string quoted(const std::string& plain) {
  std::string text = "\"";
  for (const char c : plain) {
    if (c == '"' || c == '\\') text += '\\';
    text += c;
  }
  return text + '"';
}

std::string literal_text(const Node& node) {
  if (node.op == Op::Real) return real_text(node.real);
  if (node.op == Op::TypeName) return to_text(static_cast<DType>(node.integer));
  if (node.type == DType::Bool) return node.integer != 0 ? "true" : "false";
  const bool natural = Expr(node.integer)->type == node.type;
  return natural ? to_text(node.integer) : cat("cast(", node.integer, ", ", node.type, ")");
}

std::string expr_text(const Expr& expr, Precedence context) {
  const Node& node = *expr;
  if (node.op <= Op::TypeName) return literal_text(node);
  if (node.op == Op::Variable) return node.name;
  if (node.op == Op::Load) return cat(node.name, "[", join(node.operands), "]");
  if (node.op == Op::Address) return cat("&", node.name, "[", join(node.operands), "]");
  if (node.op == Op::Call) {
    const auto& statics = node.template_arguments;
    const auto foreign = foreign_of(expr);
    const std::string callee =
        foreign ? cat("foreign ", quoted(foreign->function), " ", quoted(foreign->source), " ")
                : node.name;
    return cat("$", callee, statics.empty() ? "" : cat("<", join(statics), ">"), "(",
               join(node.operands), ")", node.type == DType::Handle ? "" : cat(": ", node.type));
  }
  const Operator row = operator_of(node);
  if (row.precedence == Precedence::Atom) return cat(row.spelling, "(", join(node.operands), ")");
  std::string text = expr_text(node.operands.back(), tighter(row.precedence));
  if (row.arity == 1) {
    text = cat(row.spelling, text);
  } else {
    const bool chains = row.precedence != Precedence::Comparison;
    const Precedence left = chains ? row.precedence : tighter(row.precedence);
    text = cat(expr_text(node.operands[0], left), " ", row.spelling, " ", text);
  }
  return row.precedence < context ? cat("(", text, ")") : text;
}

std::string location_text(const Location& location) {
  return location.file.empty() ? "" : cat(" @", quoted(location.file), ":", location.line);
}

std::string indices_text(const std::vector<Index>& indices) {
  return join(indices, ", ", [](const Index& index) {
    return cat(index.name, " < ", expr_text(index.extent, tighter(Precedence::Comparison)));
  });
}

std::string buffer_text(const Buffer& buffer) {
  return cat(
      buffer.space, " ", buffer.name, ": ", buffer.element, "[", join(buffer.sizes), "]",
      flag(buffer.space == Space::Global, cat("strides [", join(buffer.strides), "]")),
      flag(buffer.alignment > 0, cat("align ", buffer.alignment)),
      flag(buffer.memory > 0, cat("memory ", buffer.memory, " view ", buffer.view)),
      buffer.layout ? cat(" layout ", *buffer.layout) : "",
      flag(buffer.ring > 0, cat("ring ", buffer.ring)), flag(buffer.multicast, "multicast"),
      flag(buffer.alternates, "alternates"), flag(buffer.ahead > 0, cat("ahead ", buffer.ahead)),
      flag(buffer.transient, "transient"), flag(buffer.offset >= 0, cat("offset ", buffer.offset)),
      location_text(buffer.location));
}

std::string range_text(const Range& range) {
  return cat(range.start, range.extent ? cat(" +: ", range.extent) : "",
             range.end ? cat(" until ", range.end) : "");
}

/// A statement's text up to its block.
struct Headline {
  const Kernel& kernel;

  [[nodiscard]] std::string text(const Region& region) const {
    const Buffer* buffer = kernel.find_buffer(region.buffer);
    if (buffer != nullptr && buffer->whole() == region) return region.buffer;
    return cat(region.buffer, "[", join(region.ranges, ", ", range_text), "]");
  }

  std::string operator()(const Barrier& /*barrier*/) const { return "barrier"; }
  std::string operator()(const Let& let) const { return cat("let ", let.name, " = ", let.value); }
  std::string operator()(const Store& store) const {
    return cat(store.buffer, "[", join(store.indices), store.atomic ? "] += " : "] = ", store.value,
               flag(!store.previous.empty(), "returning " + store.previous));
  }
  std::string operator()(const If& branch) const { return cat("if ", branch.condition); }
  std::string operator()(const For& loop) const {
    return cat("for ", loop.name, " in ", loop.start, " .. ", loop.end,
               flag(true, keyword(kLoopKinds, loop.kind)),
               loop.kind == For::Kind::Pipelined ? cat(" ", loop.stages) : "",
               loop.condition ? cat(" while ", loop.condition) : "");
  }
  std::string operator()(const Parallel& loop) const {
    return cat("parallel ", indices_text(loop.indices),
               loop.layout ? cat(" layout ", *loop.layout) : "");
  }
  std::string operator()(const Copy& copy) const {
    const auto& ticket = copy.ticket;
    return cat("copy ", text(copy.source), " -> ", text(copy.target), flag(copy.atomic, "atomic"),
               ticket ? cat(" ticket ", ticket->number, " at ", text(ticket->counter)) : "",
               flag(!copy.staging.empty(), "via " + copy.staging));
  }
  std::string operator()(const Fill& fill) const {
    return cat("fill ", text(fill.target), ", ", fill.value);
  }
  std::string operator()(const Gemm& gemm) const {
    std::string line =
        cat("gemm ", text(gemm.a), ", ", text(gemm.b), " -> ", text(gemm.c),
            flag(gemm.transpose_a, "transpose_a"), flag(gemm.transpose_b, "transpose_b"),
            flag(gemm.clear, "clear"), flag(gemm.tf32, "tf32"),
            flag(gemm.split != Gemm::Split::Any, "split " + keyword(kSplits, gemm.split)));
    if (const auto& plan = gemm.plan) {
      line += cat(" using ", plan->instruction, " warps [", plan->warps_m, ", ", plan->warps_n, "]",
                  flag(plan->asynchronous, "asynchronous"), flag(plan->a_behind, "a_behind"),
                  flag(plan->b_behind, "b_behind"), flag(gemm.transpose_c, "transpose_c"));
    }
    return line;
  }
  std::string operator()(const Reduce& reduce) const {
    return cat("reduce ", keyword(kReductions, reduce.kind), " ", text(reduce.source), " -> ",
               text(reduce.result), " along ", reduce.dimension,
               flag(reduce.accumulate, "accumulate"), flag(true, keyword(kScopes, reduce.scope)),
               flag(!reduce.scratch.empty(), "via " + reduce.scratch));
  }
  std::string operator()(const Handoff& handoff) const {
    return cat(keyword(kHandoffs, handoff.kind), " ", handoff.buffer,
               handoff.rows.start ? " rows " + range_text(handoff.rows) : "");
  }
  std::string operator()(const Await& await) const {
    return cat("await ", await.pending, " [", join(await.fragments), "]");
  }
  std::string operator()(const Print& print) const {
    return cat(print.cause ? cat("abort ", quoted(*print.cause)) : "print", " ", quoted(print.text),
               print.values.empty() ? "" : ", ", join(print.values));
  }
  std::string operator()(const Evaluate& evaluation) const { return cat("call ", evaluation.call); }
};

std::string block_text(const Kernel& kernel, const Block& block, const std::string& indent) {
  std::string text;
  for (const Stmt& stmt : block) {
    text += cat(indent, headline(kernel, stmt), location_text(stmt.location));
    std::string_view opening = " {\n";
    for (const Block* inner : blocks_of(stmt)) {
      if (inner->empty() && opening != " {\n") continue;
      text += cat(opening, block_text(kernel, *inner, indent + "  "), indent, "}");
      opening = " else {\n";
    }
    text += "\n";
  }
  return text;
}

std::string kernel_text(const Kernel& kernel) {
  std::string text = cat("  kernel ", kernel.name, " grid [", indices_text(kernel.grid),
                         "] threads ", kernel.threads);
  if (!kernel.thread.empty()) text += " as " + kernel.thread;
  if (kernel.condition) text += cat(" when ", kernel.condition);
  if (kernel.band)
    text += cat(" band ", kernel.band->width, " ", keyword(kBands, kernel.band->index));
  if (kernel.cluster > 1) text += cat(" cluster ", kernel.cluster);
  text += location_text(kernel.location) + " {\n";
  for (const Buffer& buffer : kernel.buffers) text += cat("    ", buffer_text(buffer), "\n");
  for (const TensorMap& map : kernel.maps) {
    text += cat("    tensor_map ", map.name, " of ", map.tensor, " order [", join(map.order),
                "] box [", join(map.box), "] swizzle ", map.swizzle_bytes, "\n");
  }
  text += block_text(kernel, kernel.body, "    ") + "  }";
  if (!kernel.producer.empty()) {
    text += cat(" producer {\n", block_text(kernel, kernel.producer, "    "), "  }");
  }
  return text + "\n";
}

std::string program_text(const Signature& signature, const std::string& kernels) {
  std::string text = cat("program ", signature.name, " {\n");
  for (const Symbol& symbol : signature.symbols) {
    text += cat("  ", keyword(kSymbolKinds, symbol.kind), " ", symbol.name, ": ", symbol.type,
                flag(symbol.multiple > 1, cat("multiple ", symbol.multiple)),
                flag(symbol.below > 0, cat("below ", symbol.below)), "\n");
  }
  for (const Buffer& tensor : signature.tensors) text += cat("  ", buffer_text(tensor), "\n");
  return text + kernels + "}\n";
}

}  // namespace

std::string real_text(double value) {
  if (std::isnan(value)) return "nan";
  std::array<char, 32> digits{};
  char* const first = digits.data();
  const std::string text(
      first, std::to_chars(first, first + digits.size(), static_cast<float>(value)).ptr);
  return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
}

std::string to_text(const Expr& expr) { return expr_text(expr, Precedence::Any); }

std::string headline(const Kernel& kernel, const Stmt& stmt) {
  return std::visit(Headline{kernel}, stmt.node);
}

std::string to_text(const Program& program) {
  return program_text(*program.signature, join(program.kernels, "", kernel_text));
}

std::string to_text(const Kernel& kernel) {
  return program_text(*kernel.signature, kernel_text(kernel));
}

}  // namespace tlt
