// What a thread-level statement reads and writes: registers one by one, and memory by its name.
#pragma once

#include <compare>
#include <string>
#include <vector>

#include "passes/context.h"

namespace tlt {

/// One element of a local buffer, or all of a tile or a tensor.
struct Cell {
  std::string buffer;
  int64_t element = 0;

  auto operator<=>(const Cell&) const = default;
};

struct Touch {
  Cell cell;
  bool reads = false;  ///< Also set by a write that may not happen, which keeps the old value.
  bool writes = false;
  bool is_memory = false;
};

/// The cell that a `print` writes and every access to a tensor reads, since a failed check must
/// come before the access that it guards.
inline constexpr const char* kOutput = "the order of output";

/// Each cell once. A write to memory also writes whatever may share its bytes.
std::vector<Touch> touches_of(const Block& block, const Kernel& kernel, const Target& target);

bool conflict(const std::vector<Touch>& first, const std::vector<Touch>& second);

/// Whether computing a value does no harm where the program would not have.
bool is_harmless(const Expr& value, const Kernel& kernel);

/// The call that a statement evaluates, or nothing.
Expr call_of(const Stmt& stmt);
bool is_matrix_call(const Expr& call);
/// In this folder "MFMA" stands for RDNA's WMMA too.
bool is_mfma(const Stmt& stmt);
bool is_barrier(const Stmt& stmt);

/// The target's description of an MFMA's call.
const MatrixInstruction& instruction_of(const Expr& mfma, const Target& target);

/// A block without its outermost unrolled loops. Their lets may then share a name.
Block unrolled(const Block& block);

}  // namespace tlt
