#include "families/attention/user_functions.h"

#include <algorithm>
#include <memory>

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

/// With every negative index wrapped. Only a score function may use `score`.
Expr parse(const std::string& text, const Captures& captures, DType result) {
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
  const Expr value = parser.expr();
  if (parser.tokens.peek().kind != Token::Kind::End) parser.tokens.unexpected("the end");
  return rewrite(cast(value, result), [&](const Expr& node) {
    require(node->op != Op::Call && node->op != Op::Address, "`", node, "` is no arithmetic");
    if (node->op != Op::Load) return node;
    Exprs indices = node->operands;
    require(std::ssize(indices) == ranks.at(node->name), "`", node, "` needs ",
            ranks.at(node->name), " indices");
    for (size_t i = 0; i < indices.size(); ++i) {
      require(!names_in(indices[i]).contains("score"), "an index depends on the score");
      indices[i] = indices[i] + select(less(indices[i], 0), size_of(node->name, i), 0);
    }
    return with_operands(node, std::move(indices));
  });
}

/// With room for the program's own expressions around it, and for the product that `score` stands
/// for.
void require_fit(const Expr& value) {
  constexpr int kAround = 128;
  constexpr int kOfProduct = 4;
  int parts = kAround;
  walk(value, [&](const Expr& node) {
    parts += node->op == Op::Variable && node->name == "score" ? 1 + kOfProduct : 1;
    require(parts <= kMaxNodes, "an expression, or a derivative, of more than ",
            kMaxNodes - kAround, " parts");
  });
}

void add_once(Exprs& all, const Expr& value) {
  if (std::ranges::count(all, value) == 0) all.push_back(value);
}

Exprs loads_in(const Expr& value) {
  Exprs found;
  walk(value, [&](const Expr& node) {
    if (node->op == Op::Load) add_once(found, node);
  });
  return found;
}

Expr any_outside(const Exprs& loads) {
  Exprs ways;
  for (const Expr& load : loads) {
    for (size_t i = 0; i < load->operands.size(); ++i) {
      add_once(ways, less(load.operand(i), 0));
      add_once(ways, at_most(size_of(load->name, i), load.operand(i)));
    }
  }
  Expr any = boolean(false);
  for (const Expr& way : ways) any = either(any, way);
  return any;
}

/// `substitute`, which also sees that wrapping brings an index from -size on into range.
Expr with_wraps_bounded(const Expr& value, const Substitution& known) {
  if (value->op == Op::Variable) return substitute(value, known);
  if (value->op < Op::Add) return value;
  const auto bounded = [&](const Expr& part) { return with_wraps_bounded(part, known); };
  if (value->op == Op::Add && value.operand(1)->op == Op::Select &&
      value.operand(1).operand(0) == less(value.operand(0), 0) &&
      value.operand(1).operand(2).is(0)) {
    const Facts index = bounded(value.operand(0))->facts;
    const auto size = bounded(value.operand(1).operand(1)).constant();
    if (size && *size > 0 && index.min >= -*size && index.max < *size)
      return variable(to_text(value), value->type, Facts::below(*size));
  }
  Exprs operands;
  for (const Expr& operand : value->operands) operands.push_back(bounded(operand));
  return with_operands(value, std::move(operands));
}

}  // namespace

UserFunctions::UserFunctions(const std::string& declared, const std::string& score_text,
                             const std::string& mask_text, const Captures& captures)
    : declaration{"captures", {}, Function::Takes::Many} {
  declaration.ir = texts_.emplace_back(declared);
  const Expr changed = parse(score_text, captures, DType::Float32);
  const Expr kept = parse(mask_text, captures, DType::Bool);
  const Expr by_score = any_outside(loads_in(changed));
  const Expr by_mask = any_outside(loads_in(kept));
  score = define(kOfScore, changed);
  keeps = define(kOfIndices, kept);
  score_strays = define(kOfIndices, by_score);
  mask_strays = define(kOfIndices, by_mask);
  strays_ = either(by_score, by_mask);
  changes_scores = score_text != "score";  // As Python decides, for the unit of the maxima.
  walk(changed, [&](const Expr& /*part*/) { ++score_parts; });
  const Expr slope = derivative(changed, "score");
  require_fit(slope);
  has_slope = slope->op != Op::Real;
  mask_loads = !loads_in(kept).empty();
  bool divides = false;
  walk(kept,
       [&](const Expr& node) { divides |= node->op == Op::FloorDivide || node->op == Op::Modulo; });
  mask_follows_item = mentions(kept, {"item"});
  mask_suits_bits = (mask_loads || divides) && !mentions(kept, {"head"});
  add_loads(changed, captures);
}

Function UserFunctions::define(std::string_view parameters, const Expr& value) {
  require_fit(value);
  return {"user", texts_.emplace_back(cat(parameters, " = ", value)), Function::Takes::Nothing};
}

void UserFunctions::add_loads(const Expr& changed, const Captures& captures) {
  for (const Expr& load : loads_in(changed)) {
    if (!is_float(load->type)) continue;
    const Expr loaded = variable("loaded", load->type);
    const Expr open =
        rewrite(changed, [&](const Expr& part) { return part == load ? loaded : part; });
    Expr offset = zero(DType::Int64);
    for (size_t i = 0; i < load->operands.size(); ++i)
      offset = offset * size_of(load->name, i) + load.operand(i);
    size_t tensor = 0;
    while (tensor + 1 < captures.tensors.size() && tensor_name(tensor) != load->name) ++tensor;
    loads.push_back({tensor,
                     define(kOfScore, substitute(derivative(open, "loaded"), {{"loaded", load}})),
                     define(kOfIndices, select(any_outside({load}), -1, offset)),
                     names_in(load).contains("query"), names_in(load).contains("key")});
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
  return with_wraps_bounded(strays_, known).is(0);
}

}  // namespace tlt::jit
