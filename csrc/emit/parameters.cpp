#include "emit/parameters.h"

#include <algorithm>
#include <map>

#include "emit/source_printer.h"
#include "ir/printer.h"
#include "ir/visit.h"
#include "support/error.h"

namespace tlt {
namespace {

using Kind = Formula::Kind;

int tensor_index(const Signature& signature, const std::string& name) {
  return static_cast<int>(std::ranges::find(signature.tensors, name, &Buffer::name) -
                          signature.tensors.begin());
}

/// Where the launcher reads a symbol.
std::vector<Formula::Step> source_of(const Expr& symbol, const Signature& signature) {
  int scalars = 0;
  for (const Symbol& each : signature.symbols) {
    if (each.kind != Symbol::Kind::Scalar) continue;
    if (each.name == symbol->name) return {{Kind::Scalar, scalars}};
    ++scalars;
  }
  for (const Buffer& tensor : signature.tensors) {
    for (int i = 0; i < tensor.rank(); ++i) {
      const int index = tensor_index(signature, tensor.name);
      if (tensor.sizes[i] == symbol) return {{Kind::Size, index, i}};
      if (tensor.strides[i] == symbol) return {{Kind::Stride, index, i}};
    }
  }
  for (const Buffer& tensor : signature.tensors) {  // Offsets, for instance, are one more.
    for (int i = 0; i < tensor.rank(); ++i) {
      const std::optional<int64_t> more = (tensor.sizes[i] - symbol).constant();
      if (!more) continue;
      return {{Kind::Size, tensor_index(signature, tensor.name), i},
              {Kind::Constant, *more},
              {Kind::Subtract},
              {Kind::Constant, 0},
              {Kind::Max}};
    }
  }
  fail("`", symbol, "` has no value at launch. Use it, alone, as a size or a stride of a tensor.");
}

void append_steps(const Expr& value, const Signature& signature, Formula& formula) {
  static const std::map<Op, Kind> kBinary{
      {Op::Add, Kind::Add},           {Op::Subtract, Kind::Subtract},
      {Op::Multiply, Kind::Multiply}, {Op::FloorDivide, Kind::Divide},
      {Op::Modulo, Kind::Modulo},     {Op::Min, Kind::Min},
      {Op::Max, Kind::Max},
  };
  if (value->op == Op::Integer) {
    formula.steps.push_back({Kind::Constant, value->integer});
  } else if (value->op == Op::Variable) {
    std::ranges::copy(source_of(value, signature), std::back_inserter(formula.steps));
  } else if (value->op == Op::Call && value->name == "processors") {
    formula.steps.push_back({Kind::Processors});
  } else if (value->op == Op::Call && value->name == "first_block") {
    formula.steps.push_back({Kind::FirstBlock});
  } else if (value->op == Op::Cast && is_integer(value->type)) {
    append_steps(value.operand(0), signature, formula);
    if (value->type == DType::Int32 && value.operand(0)->type == DType::Int64)
      formula.steps.insert(formula.steps.end(), {{Kind::Constant, INT32_MAX}, {Kind::Limit}});
  } else {
    const auto binary = kBinary.find(value->op);
    require(binary != kBinary.end() && !is_float(value->type), "`", value,
            "` cannot be computed at launch. A grid may use sizes, integer scalars, + - * // %, "
            "min and max.");
    for (const Expr& operand : value->operands) append_steps(operand, signature, formula);
    formula.steps.push_back({binary->second});
  }
}

TensorMapPlan plan_of(const TensorMap& map, const Kernel& kernel) {
  const Buffer& tensor = kernel.buffer(map.tensor);
  const auto size_of = [&](int64_t i) {  // A dimension that the map leaves out counts in the next.
    const bool takes_more = i > 0 && std::ranges::count(map.order, i - 1) == 0;
    return takes_more ? tensor.sizes[i - 1] * tensor.sizes[i] : tensor.sizes[i];
  };
  TensorMapPlan plan;
  plan.swizzle_bytes = static_cast<int>(map.swizzle_bytes);
  for (size_t i = 0; i < plan.sizes.size(); ++i) {
    const bool padding = i >= map.order.size();
    plan.sizes[i] = formula_of(padding ? 1 : size_of(map.order[i]), *kernel.signature);
    if (!padding) plan.box[i] = static_cast<int>(map.box[i]);
    if (i == 0) continue;
    const Expr bytes = padding ? 16 : tensor.strides[map.order[i]] * size_in_bytes(tensor.dtype());
    plan.byte_strides[i - 1] = formula_of(bytes, *kernel.signature);
  }
  return plan;
}

std::vector<Parameter> take_host_values(Kernel& kernel) {
  Exprs calls;
  std::vector<Parameter> parameters;
  rewrite_exprs(kernel.body, [&](const Expr& expr) {
    if (expr->op != Op::Call || expr->name != "on_host") return expr;
    const size_t place = std::ranges::find(calls, expr) - calls.begin();
    if (place == calls.size()) {
      calls.push_back(expr);
      ParameterPlan plan{ParameterPlan::Kind::Integer, expr->type};
      plan.value = formula_of(expr.operand(0), *kernel.signature);
      parameters.push_back({source_name(expr->type), kernel.fresh_name("from_host"), plan});
    }
    return variable(parameters[place].name, expr->type, expr->facts);
  });
  return parameters;
}

std::vector<Parameter> parameters_of(const Kernel& kernel, const Names& written) {
  const Signature& signature = *kernel.signature;
  Names used = names_in(kernel.body);
  used.merge(names_in(kernel.producer));
  std::vector<Parameter> parameters;
  using Passed = ParameterPlan::Kind;
  const auto tensor_plan = [&](Passed kind, const Buffer& tensor) {
    return ParameterPlan{kind, tensor.dtype(), tensor_index(signature, tensor.name),
                         written.contains(tensor.name)};
  };

  for (const TensorMap& map : kernel.maps) {
    ParameterPlan plan = tensor_plan(Passed::TensorMap, kernel.buffer(map.tensor));
    plan.map = plan_of(map, kernel);
    parameters.push_back({"GRID_CONSTANT TensorMap", identifier(map.name), plan});
  }
  for (const Buffer& tensor : signature.tensors) {
    if (!used.contains(tensor.name)) continue;
    const ParameterPlan plan = tensor_plan(Passed::Pointer, tensor);
    const std::string type = cat(plan.written ? "" : "const ", source_name(plan.dtype), "*");
    parameters.push_back({type, identifier(tensor.name), plan});
  }
  for (const Symbol& symbol : signature.symbols) {
    if (!used.contains(symbol.name)) continue;
    const std::vector<Formula::Step> source = source_of(symbol.variable(), signature);
    ParameterPlan plan{Passed::Real, symbol.type, static_cast<int>(source[0].value)};
    if (!is_float(symbol.type))
      plan = {.kind = Passed::Integer, .dtype = symbol.type, .value = {source}};
    parameters.push_back({source_name(symbol.type), identifier(symbol.name), plan});
  }
  return parameters;
}

}  // namespace

Formula formula_of(const Expr& value, const Signature& signature) {
  Formula formula;
  append_steps(value, signature, formula);
  return formula;
}

std::vector<Parameter> take_parameters(Kernel& kernel, const Names& written) {
  const std::vector<Parameter> from_host = take_host_values(kernel);
  std::vector<Parameter> parameters = parameters_of(kernel, written);
  parameters.insert(parameters.end(), from_host.begin(), from_host.end());
  return parameters;
}

}  // namespace tlt
