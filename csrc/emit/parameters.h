// A kernel's parameters, and how the launcher finds their values.
#pragma once

#include <string>
#include <vector>

#include "ir/program.h"
#include "support/plan.h"

namespace tlt {

struct Parameter {
  std::string type;  ///< As the source declares it, such as "const bf16*".
  std::string name;
  ParameterPlan plan;
};

/// The tensor maps, tensors and scalars that a thread-level kernel uses, in that order. Then one
/// for each `$on_host(value)`, which takes that call's place in the body. `written` names the
/// tensors that the kernel stores to.
std::vector<Parameter> take_parameters(Kernel& kernel, const std::set<std::string>& written);

/// An integer over the program's sizes, strides and scalars, for the host to evaluate.
/// `$processors()` stands for the device's count of them.
Formula formula_of(const Expr& value, const Signature& signature);

}  // namespace tlt
