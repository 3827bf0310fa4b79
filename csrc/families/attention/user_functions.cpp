#include "families/attention/user_functions.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "ir/derivative.h"
#include "ir/expr_parser.h"
#include "ir/printer.h"
#include "jit/once_map.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

constexpr std::array kIndices{"item", "head", "query", "key"};
constexpr Facts kCount{0, INT32_MAX, 1};
// As kernels/scores.py passes them.
constexpr std::string_view kOfScore = "(score, distance, item, tile_head, row, head, query, key)";
constexpr std::string_view kOfIndices = "(unused, item, head, query, key)";
// As kernels/captured.py does.
constexpr std::string_view kOfSlope =
    "(score, distance, item, tile_head, row, head, query, key, which)";
constexpr std::string_view kOfPlace = "(which, item, head, query, key)";

std::string tensor_name(size_t number) { return cat("captured_", number); }

std::string number_name(size_t number, const Captures& captures) {
  return number < captures.integers ? cat("integer_", number)
                                    : cat("real_", number - captures.integers);
}

DType number_type(size_t number, const Captures& captures) {
  return number < captures.integers ? DType::Int32 : DType::Float32;
}

Expr size_of(const std::string& tensor, size_t dimension) {
  return variable(cat(tensor, "_size_", dimension), DType::Int32, kCount);
}

std::string declaration_of(const Captures& captures) {
  std::string text;
  for (size_t i = 0; i < captures.tensors.size(); ++i) {
    const std::string name = tensor_name(i);
    std::vector<std::string> sizes;
    std::vector<std::string> strides;
    for (int dimension = 0; dimension < captures.tensors[i].rank; ++dimension) {
      text += cat("dynamic ", sizes.emplace_back(size_of(name, dimension)->name), ": int32\n");
      text += cat("dynamic ", strides.emplace_back(cat(name, "_stride_", dimension)), ": int64\n");
    }
    text += cat("tensor ", name, ": ", captures.tensors[i].dtype, "[", join(sizes, ", "),
                "] strides [", join(strides, ", "), "]\n");
  }
  for (size_t i = 0; i < captures.numbers.size(); ++i)
    text += cat("scalar ", number_name(i, captures), ": ", number_type(i, captures), "\n");
  return text + "(unused) = unused";
}

/// Only a score function may use `score`.
Expr parse(const std::string& text, const Captures& captures, DType result, Parts& parts) {
  ExprParser parser(text);
  if (result != DType::Bool) parser.variables["score"] = variable("score", DType::Float32);
  for (const char* name : kIndices) parser.variables[name] = variable(name, DType::Int32, kCount);
  for (size_t i = 0; i < captures.numbers.size(); ++i) {
    const std::string name = number_name(i, captures);
    parser.variables[name] = variable(name, number_type(i, captures));
  }
  std::map<std::string, int> ranks;
  for (size_t i = 0; i < captures.tensors.size(); ++i) {
    Buffer& tensor = parser.buffers[tensor_name(i)];
    tensor.name = tensor_name(i);
    tensor.element = type_name(captures.tensors[i].dtype);
    ranks[tensor.name] = captures.tensors[i].rank;
  }
  Substitution defined;
  const auto checked = [&](const Expr& node) {
    if (node->op == Op::Variable && defined.contains(node->name)) return defined[node->name];
    require(node->op != Op::Call && node->op != Op::Address, "`", node, "` is no arithmetic");
    if (node->op == Op::Load) {
      require(std::ssize(node->operands) == ranks.at(node->name), "`", node, "` needs ",
              ranks.at(node->name), " indices");
      require(!parts.mentions(node, "score"), "an index depends on the score");
    }
    return parts.named_if_long(node);
  };
  while (parser.tokens.peek(1).text == "=") {
    const std::string name = parser.tokens.word();
    parser.tokens.expect("=");
    const Let let{name, rewrite(parser.expr(), checked)};
    defined[name] = let.value;
    parser.variables[name] = let.variable();
    parser.tokens.expect(";");
  }
  const Expr value = rewrite(cast(parser.expr(), result), checked);
  if (parser.tokens.peek().kind != Token::Kind::End) parser.tokens.unexpected("the end");
  require(parser.parts.empty(), "a derivative is no arithmetic");
  return value;
}

/// Of a load's index, which counts from the end if it is negative.
Expr wrapped(const Expr& load, size_t dimension) {
  const Expr& index = load.operand(dimension);
  return index + select(less(index, 0), size_of(load->name, dimension), 0);
}

/// The function as a kernel computes it.
Expr with_wrapped_indices(const Expr& value, Parts& parts) {
  return parts.rewrite(value, [&](const Expr& node) {
    if (node->op != Op::Load) return parts.named_if_long(node);
    Exprs indices;
    for (size_t i = 0; i < node->operands.size(); ++i) indices.push_back(wrapped(node, i));
    return parts.named_if_long(with_operands(node, std::move(indices)));
  });
}

/// Its nodes, which every score of a thread repeats in the kernel.
int64_t checked_size(const Expr& value, const Parts& parts) {
  int64_t nodes = 0;
  parts.walk(value, [&](const Expr& /*node*/) { ++nodes; });
  require(nodes <= kMostFunctionParts, "more than ", kMostFunctionParts, " parts");
  return nodes;
}

void add_once(Exprs& all, const Expr& value) {
  if (std::ranges::count(all, value) == 0) all.push_back(value);
}

Exprs loads_in(const Expr& value, const Parts& parts) {
  Exprs found;
  parts.walk(value, [&](const Expr& node) {
    if (node->op == Op::Load) add_once(found, node);
  });
  return found;
}

/// For indices that are yet to be wrapped.
Expr any_outside(const Exprs& loads, Parts& parts) {
  Exprs ways;
  for (const Expr& load : loads) {
    for (size_t i = 0; i < load->operands.size(); ++i) {
      add_once(ways, less(load.operand(i), size_of(load->name, i) * -1));
      add_once(ways, at_most(size_of(load->name, i), load.operand(i)));
    }
  }
  Expr any = boolean(false);
  for (const Expr& way : ways) any = parts.named_if_long(either(any, way));
  return any;
}

/// Of the element that `loads[which]` reads, in a packed tensor. Negative if it is outside.
Expr place_of(const Exprs& loads, const Expr& which, Parts& parts) {
  Expr place;
  for (size_t number = 0; number < loads.size(); ++number) {
    const Expr& load = loads[number];
    Expr offset = zero(DType::Int64);
    for (size_t i = 0; i < load->operands.size(); ++i)
      offset = offset * size_of(load->name, i) + wrapped(load, i);
    offset = select(any_outside({load}, parts), -1, offset);
    const Expr is_its = equal(which, static_cast<int64_t>(number));
    place = place ? parts.named_if_long(select(is_its, offset, place)) : offset;
  }
  return place;
}

}  // namespace

UserFunctions::UserFunctions(const std::string& declared, const std::string& score_text,
                             const std::string& mask_text, const Captures& captures)
    : declaration{"captures", {}, Function::Takes::Many} {
  declaration.ir = texts_.emplace_back(declared);
  Parts parts;
  const Expr changed = parse(score_text, captures, DType::Float32, parts);
  const Expr kept = parse(mask_text, captures, DType::Bool, parts);
  score_parts = checked_size(with_wrapped_indices(changed, parts), parts);
  checked_size(with_wrapped_indices(kept, parts), parts);
  const Expr by_score = any_outside(loads_in(changed, parts), parts);
  const Expr by_mask = any_outside(loads_in(kept, parts), parts);
  score = define(kOfScore, changed, parts);
  keeps = define(kOfIndices, kept, parts);
  score_strays = define(kOfIndices, by_score, parts);
  mask_strays = define(kOfIndices, by_mask, parts);
  strays_ = either(by_score, by_mask);
  lets_of_strays_ = parts.lets_of(strays_);
  changes_scores = score_text != "score";  // As Python decides, for the unit of the maxima.
  has_slope = derivative(changed, "score", parts)->op != Op::Real;
  mask_loads = !loads_in(kept, parts).empty();
  bool divides = false;
  parts.walk(kept, [&](const Expr& node) {
    divides |= node->op == Op::FloorDivide || node->op == Op::Modulo;
  });
  mask_follows_item = parts.mentions(kept, "item");
  mask_suits_bits = (mask_loads || divides) && !parts.mentions(kept, "head");
  add_load_groups(changed, captures, parts);
}

Function UserFunctions::define(std::string_view parameters, const Expr& value, Parts& parts) {
  const Expr result = with_wrapped_indices(value, parts);
  std::string& text = texts_.emplace_back(cat(parameters, " = "));
  for (const Let& let : parts.lets_of(result))
    text += cat("let ", let.name, " = ", let.value, "; ");
  text += to_text(result);
  return {"user", text, Function::Takes::Nothing};
}

void UserFunctions::add_load_groups(const Expr& changed, const Captures& captures, Parts& parts) {
  std::map<std::pair<bool, bool>, Exprs> by_sides;
  for (const Expr& load : loads_in(changed, parts)) {
    if (is_float(load->type))
      by_sides[{parts.mentions(load, "query"), parts.mentions(load, "key")}].push_back(load);
  }
  const Expr which = variable("which", DType::Int32);
  for (const auto& [sides, loads] : by_sides) {
    std::vector<size_t> tensors;
    for (const Expr& load : loads) {
      size_t& tensor = tensors.emplace_back(0);
      while (tensor + 1 < captures.tensors.size() && tensor_name(tensor) != load->name) ++tensor;
    }
    load_groups.push_back(
        {std::move(tensors), define(kOfSlope, derivative(changed, loads, which, parts), parts),
         define(kOfPlace, place_of(loads, which, parts), parts), sides.first, sides.second});
  }
}

const UserFunctions& UserFunctions::of(const std::string& score, const std::string& mask,
                                       const Captures& captures) {
  require(captures.tensors.size() <= kMostCapturedTensors &&
              captures.numbers.size() <= kMostCapturedNumbers,
          "the functions capture ", captures.tensors.size(), " tensors and ",
          captures.numbers.size(), " numbers; the limits are ", kMostCapturedTensors, " and ",
          kMostCapturedNumbers);
  std::string key = cat(score.size(), " ", mask.size(), " ", score, mask, " ", captures.integers,
                        " ", captures.numbers.size());
  for (const Operand& tensor : captures.tensors) key += cat(" ", tensor.dtype, " ", tensor.rank);
  static auto& known = *new OnceMap<std::string, std::unique_ptr<const UserFunctions>>;
  return *known.get(key, [&] {
    return std::unique_ptr<const UserFunctions>(
        new UserFunctions(declaration_of(captures), score, mask, captures));
  });
}

bool UserFunctions::stay_in_range(const Captures& captures,
                                  const std::array<int64_t, 4>& scores_shape) const {
  if (strays_.is(0)) return true;
  Substitution known;
  for (size_t i = 0; i < kIndices.size(); ++i) {
    known[kIndices.at(i)] = variable(kIndices.at(i), DType::Int32,
                                     Facts::below(std::max<int64_t>(scores_shape.at(i), 1)));
  }
  for (size_t i = 0; i < captures.integers; ++i)
    known[number_name(i, captures)] = integer(captures.numbers[i].integer, DType::Int32);
  for (size_t i = 0; i < captures.tensors.size(); ++i) {
    for (int dimension = 0; dimension < captures.tensors[i].rank; ++dimension)
      known[size_of(tensor_name(i), dimension)->name] = captures.tensors[i].sizes.at(dimension);
  }
  for (const Let& let : lets_of_strays_) {
    const Let narrowed{let.name, substitute(let.value, known)};
    known[let.name] = narrowed.value.constant() ? narrowed.value : narrowed.variable();
  }
  return substitute(strays_, known).is(0);
}

}  // namespace tlt::jit
