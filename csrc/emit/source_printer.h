// Thread-level IR as C++, for every back end. It only prints: each decision is already in the IR.
//
// A prelude gives the text its meaning. It defines the macros UNROLL, NO_UNROLL and VECTORIZE that
// go before loops, the conversions to_f32, to_f16 and to_bf16, bit_cast, and what
// emit/prelude/scalar.h builds on.
#pragma once

#include <string>

#include "ir/program.h"

namespace tlt {

/// An author's name, changed where C++ or a prelude has a use for it.
std::string identifier(const std::string& name);

std::string print_source(const Expr& expr);
std::string print_source(const Block& block, const std::string& indent);

std::string print_locals(const Kernel& kernel, const std::string& indent);

}  // namespace tlt
