#include "emit/source_printer.h"

#include <array>
#include <bit>
#include <cmath>

#include "ir/foreign.h"
#include "ir/operators.h"
#include "ir/printer.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {
namespace {

/// C++'s keywords, the preludes' unprefixed names and the vendors' built-in ones.
constexpr std::string_view kReserved =
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl"
    " concept const consteval constexpr constinit const_cast continue decltype default delete do"
    " double dynamic_cast else enum explicit export extern false float for friend goto if inline"
    " int long main mutable namespace new noexcept not not_eq nullptr operator or or_eq private"
    " protected public register reinterpret_cast requires return short signed sizeof static"
    " static_assert static_cast struct switch template this thread_local throw true try typedef"
    " typeid typename typeof union unsigned using virtual void volatile while xor xor_eq linux unix"
    " i8 u8 i16 u16 i32 u32 i64 u64 f8 f8z f16 bf16 f32 PRINT Shared TensorMap DEVICE KERNEL"
    " UNROLL NO_UNROLL ABORT VECTORIZE GRID_CONSTANT INFINITY_F32 NAN_F32 NULL minimum maximum"
    " absolute floor_div floor_mod bit_cast pin keep_operand convert_pair shuffle_xor lane_index"
    " warp_index warp_any warp_leader block_index block_count nearest_tf32 both_hold quotient"
    " widen_pair follow_previous_kernel prefetch_map kSharedBytes kWavesPerSimd fence_async"
    " fence_copies fma_pairs mask_and_set CONVERTS_F8 SHARED_START IS_LONE_HOPPER_BLOCK "
    "check_shared_start expf logf"
    " pointer_to matrix_descriptor shared_memory threadIdx blockIdx blockDim gridDim warpSize"
    " ROUTINE Simd run_task multiply_block multiply_dots copy_rows copy_strided copy_transposed ";

/// Families of the preludes' names.
constexpr std::array<std::string_view, 19> kReservedPrefixes{
    "counter_",  "_",       "load_", "store_",  "read_",     "write_", "atomic_",
    "sync_",     "to_",     "wgmma", "mma_",    "mfma_",     "tma_",   "mbarrier_",
    "schedule_", "shrink_", "grow_", "reduce_", "copy_async"};

std::string function_text(std::string_view name, const Exprs& operands) {
  return cat(name, "(", join(operands, ", ", [](const Expr& e) { return print_source(e); }), ")");
}

/// A scalar goes as a copy, since no pass would see a store through a reference.
std::string foreign_text(const Foreign& foreign, const Exprs& arguments) {
  const auto text = [](const Expr& each) {
    return each->op == Op::Load ? function_text(source_name(each->type), {each})
                                : print_source(each);
  };
  return cat("foreign::", foreign.function, "(", join(arguments, ", ", text), ")");
}

std::string literal_text(const Node& node) {
  if (node.op == Op::Real) {
    if (std::isnan(node.real)) return "NAN_F32";
    if (std::isinf(node.real)) return node.real > 0 ? "INFINITY_F32" : "-INFINITY_F32";
    return real_text(node.real) + "F";
  }
  const int64_t value = node.integer;
  if (node.type == DType::Bool) return value != 0 ? "true" : "false";
  if (node.type == DType::UInt32) return cat(value, "U");
  if (node.type == DType::UInt64) return cat(static_cast<uint64_t>(value), "ULL");
  if (node.type == DType::Int32 && value != INT32_MIN) return to_text(value);
  if (node.type == DType::Int64 && value != INT64_MIN) return cat(value, "LL");
  return cat("static_cast<", source_name(node.type), ">(", static_cast<uint64_t>(value), "ULL)");
}

std::string cast_text(const Expr& value, DType type) {
  if (is_narrow_float(type))
    return function_text("to_" + source_name(type), {cast(value, DType::Float32)});
  const Expr wide =
      is_narrow_float(value->type) ? call("to_f32", {value}, {}, DType::Float32) : value;
  if (wide->type == type) return print_source(wide);
  return function_text(cat("static_cast<", source_name(type), ">"), {wide});
}

/// Operators that are functions in C++.
std::string function_name(const Node& node) {
  switch (node.op) {
    case Op::FloorDivide:
      return "floor_div";
    case Op::Modulo:
      return "floor_mod";
    case Op::Min:
      return "minimum";
    case Op::Max:
      return "maximum";
    case Op::Abs:
      return "absolute";
    default:
      return cat(operator_of(node.op).spelling, "_f32");
  }
}

std::string expr_text(const Expr& expr, Precedence context);

/// C++ ranks comparisons and the bitwise operators unlike the IR, so those bracket any operator.
std::string infix_text(const Expr& a, std::string_view spelling, const Expr& b,
                       Precedence precedence, Precedence context) {
  const bool bitwise = precedence >= Precedence::Or && precedence <= Precedence::Shift;
  const Precedence left = bitwise                                ? Precedence::Prefix
                          : precedence == Precedence::Comparison ? Precedence::Sum
                          : precedence == Precedence::LogicalOr  ? Precedence::Comparison
                                                                 : precedence;
  const std::string text = cat(expr_text(a, left), " ", spelling, " ",
                               expr_text(b, std::max(left, tighter(precedence))));
  return precedence < context ? cat("(", text, ")") : text;
}

std::string division_text(const Node& node, Precedence context) {
  const Expr& a = node.operands[0];
  const Expr& b = node.operands[1];
  const bool quotient = node.op == Op::FloorDivide;
  if (const int64_t divisor = b.constant().value_or(0); is_power_of_two(divisor)) {
    const int shift = std::countr_zero(static_cast<uint64_t>(divisor));
    return quotient ? infix_text(a, ">>", shift, Precedence::Shift, context)
                    : infix_text(a, "&", integer(divisor - 1, a->type), Precedence::And, context);
  }
  if (is_unsigned(node.type) || (a->facts.min >= 0 && b->facts.min >= 0)) {
    return infix_text(a, quotient ? "/" : "%", b, Precedence::Product, context);
  }
  return function_text(function_name(node), node.operands);
}

std::string expr_text(const Expr& expr, Precedence context) {
  const Node& node = *expr;
  switch (node.op) {
    case Op::Integer:
    case Op::Real:
      return literal_text(node);
    case Op::Variable:
      return identifier(node.name);
    case Op::Load:
      return cat(identifier(node.name), "[", print_source(expr.operand(0)), "]");
    case Op::Address:
      if (expr.operand(0).is(0)) return identifier(node.name);
      return cat(identifier(node.name), " + ", expr_text(expr.operand(0), Precedence::Product));
    case Op::Call: {
      if (const auto foreign = foreign_of(expr)) return foreign_text(*foreign, node.operands);
      const auto& statics = node.template_arguments;
      return function_text(cat(node.name, statics.empty() ? "" : cat("<", join(statics), ">")),
                           node.operands);
    }
    case Op::Cast:
      return cast_text(expr.operand(0), node.type);
    case Op::Reinterpret:
      return function_text(cat("bit_cast<", source_name(node.type), ">"), {expr.operand(0)});
    case Op::Select: {
      const auto part = [&](int i) { return expr_text(expr.operand(i), Precedence::LogicalOr); };
      const std::string text = cat(part(0), " ? ", part(1), " : ", part(2));
      return context == Precedence::Any ? text : cat("(", text, ")");
    }
    case Op::FloorDivide:
    case Op::Modulo:
      return division_text(node, context);
    default:
      break;
  }
  const Operator row = operator_of(node);
  if (row.precedence == Precedence::Atom) return function_text(function_name(node), node.operands);
  if (row.arity == 2) {
    return infix_text(expr.operand(0), row.spelling, expr.operand(1), row.precedence, context);
  }
  const std::string text = cat(row.spelling, expr_text(expr.operand(0), Precedence::Atom));
  return context == Precedence::Atom ? cat("(", text, ")") : text;
}

/// Text for a string literal or a comment. Whatever could end either is an octal escape.
std::string escaped(std::string_view plain) {
  std::string text;
  for (const unsigned char c : plain) {
    const bool is_safe = c >= ' ' && c <= '~' && c != '"' && c != '\\' && c != '?';
    text += is_safe ? std::string(1, static_cast<char>(c)) : cat("\\", c / 64, c / 8 % 8, c % 8);
  }
  return text;
}

/// The same for printf.
std::string format_text(std::string_view plain) {
  std::string text;
  for (const char c : escaped(plain)) text.append(c == '%' ? 2 : 1, c);
  return text;
}

std::string block_text(const Block& block, const std::string& indent, Location current);

struct StatementText {
  const std::string& indent;
  const Location& location;

  [[nodiscard]] std::string braces(const Block& block) const {
    return cat("{\n", block_text(block, indent + "  ", location), indent, "}");
  }

  std::string operator()(const Let& let) const {
    return cat("const ", source_name(let.value->type), " ", identifier(let.name), " = ",
               print_source(let.value), ";");
  }
  std::string operator()(const Store& store) const {
    invariant(!store.atomic, "an atomic store was not lowered to a call");
    return cat(identifier(store.buffer), "[", print_source(store.indices[0]),
               "] = ", print_source(store.value), ";");
  }
  std::string operator()(const If& branch) const {
    return cat("if (", print_source(branch.condition), ") ", braces(branch.then),
               branch.otherwise.empty() ? "" : " else " + braces(branch.otherwise));
  }
  std::string operator()(const For& loop) const {
    static constexpr std::array kMacros{"NO_UNROLL", "UNROLL", "VECTORIZE", "NO_UNROLL",
                                        "NO_UNROLL"};
    const std::string name = identifier(loop.name);
    return cat(kMacros.at(static_cast<size_t>(loop.kind)), " for (",
               source_name(loop.variable()->type), " ", name, " = ", print_source(loop.start), "; ",
               name, " < ", expr_text(loop.end, Precedence::Sum),
               loop.condition ? " && " + expr_text(loop.condition, Precedence::Atom) : "", "; ++",
               name, ") ", braces(loop.body));
  }
  std::string operator()(const Print& print) const {
    std::string format;
    std::string arguments;
    std::string_view rest = print.text;
    for (const Expr& value : print.values) {
      const size_t place = rest.find("{}");
      const bool is_real = is_float(value->type);
      const bool is_wide = value->type == DType::UInt64;
      format += format_text(rest.substr(0, place)) + (is_real ? "%g" : is_wide ? "%llu" : "%lld");
      arguments +=
          ", " +
          print_source(is_wide ? value : cast(value, is_real ? DType::Float32 : DType::Int64));
      rest.remove_prefix(place + 2);
    }
    format += format_text(rest);
    if (!print.cause) return cat("PRINT(\"", format, "\\n\"", arguments, ");");
    // A GPU shows only the cause. A host formats the whole message.
    return cat("ABORT(\"", escaped(*print.cause), "\", \"", format_text(*print.cause),
               format.empty() ? "" : " ", format, "\"", arguments, ");");
  }
  std::string operator()(const Evaluate& evaluation) const {
    return print_source(evaluation.call) + ";";
  }
  std::string operator()(const auto& /*tile_operation*/) const {
    internal_error("a tile operation reached the source printer");
  }
};

/// A comment names the author's line wherever that changes. The simulator's reports read it.
std::string block_text(const Block& block, const std::string& indent, Location current) {
  std::string text;
  for (const Stmt& stmt : block) {
    if (!stmt.location.file.empty() && stmt.location != current) {
      current = stmt.location;
      text += cat(indent, "// ", escaped(current.file), ":", current.line, "\n");
    }
    text += cat(indent, std::visit(StatementText{indent, current}, stmt.node), "\n");
  }
  return text;
}

}  // namespace

std::string identifier(const std::string& name) {
  // Names that end like our escape are escaped too, so that no two names meet.
  bool reserved = kReserved.find(cat(" ", name, " ")) != std::string_view::npos ||
                  name.ends_with("_f32") || name.ends_with("_v");
  for (const std::string_view prefix : kReservedPrefixes) reserved |= name.starts_with(prefix);
  return reserved ? name + "_v" : name;
}

std::string print_source(const Expr& expr) { return expr_text(expr, Precedence::Any); }

std::string print_source(const Block& block, const std::string& indent) {
  return block_text(block, indent, {});
}

std::string print_locals(const Kernel& kernel, const std::string& indent) {
  std::string text;
  for (const Buffer& buffer : kernel.buffers) {
    if (buffer.space != Space::Local) continue;
    text += cat(indent, "alignas(16) ", source_name(buffer.dtype()), " ", identifier(buffer.name),
                "[", buffer.elements(), "];\n");
  }
  return text;
}

}  // namespace tlt
