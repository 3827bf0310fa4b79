// Calls of an author's own CUDA functions. Each call carries the source that defines its function:
//
//     call $foreign "unpack" "__device__ void unpack(...) {...}" (&codes[0], &values[0])
//
// Such a function sees only its arguments, which are scalars and addresses in locals.
#pragma once

#include "ir/program.h"

namespace tlt {

struct Foreign {
  std::string function;
  std::string source;
};

Expr foreign_call(const Foreign& foreign, Exprs arguments, DType result);

/// Empty for any other expression.
std::optional<Foreign> foreign_of(const Expr& expr);

/// The calls' sources, each once, with the line of its first call.
std::vector<std::pair<std::string, Location>> foreign_sources(const Kernel& kernel);

}  // namespace tlt
