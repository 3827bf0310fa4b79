// Statements of both levels. docs/ir.md gives their text and their meaning.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/expr.h"
#include "layout/layout.h"

namespace tlt {

/// A line of the author's source.
struct Location {
  std::string file{};
  int line = 0;

  bool operator==(const Location&) const = default;
};

/// A start and an extent, or one index where there is no extent.
struct Range {
  Expr start;
  Expr extent{};
  /// In a copy, a tensor counts as ending here, if that is before its own end.
  Expr end{};

  bool operator==(const Range&) const = default;
};

/// A box in a buffer. The dimensions with an extent are the dimensions of the tile.
struct Region {
  std::string buffer;
  std::vector<Range> ranges;

  /// The buffer's dimension for each of the tile's.
  [[nodiscard]] std::vector<int> dimensions() const;
  /// The tile's extents. Requires a bound program.
  [[nodiscard]] std::vector<int64_t> shape() const;
  /// The buffer's indices for an element of the tile.
  [[nodiscard]] Exprs indices(const Exprs& within) const;
  /// Part of one of the tile's dimensions.
  [[nodiscard]] Region slice(int dimension, const Expr& start, int64_t extent) const;

  bool operator==(const Region&) const = default;
};

struct Stmt;
using Block = std::vector<Stmt>;

/// One index of a grid or of a parallel loop, from 0 up to `extent`.
struct Index {
  std::string name;
  Expr extent;

  [[nodiscard]] Expr variable() const;
};

struct Let {
  std::string name;
  Expr value;

  [[nodiscard]] Expr variable() const;
};

struct Store {
  std::string buffer;
  Exprs indices;
  Expr value;
  bool atomic = false;     ///< Adds instead.
  std::string previous{};  ///< The local that takes what an atomic add found, if any.
};

struct If {
  Expr condition;
  Block then;
  Block otherwise;
};

struct For {
  /// An independent loop is serial, but no step is meant to see what another stores.
  enum class Kind : uint8_t { Serial, Unrolled, Vectorized, Pipelined, Independent };

  std::string name;
  Expr start;
  Expr end;
  Kind kind = Kind::Serial;
  Block body;
  Expr stages{};     ///< Of a pipelined loop.
  Expr condition{};  ///< If given, the loop also ends when this is false before an iteration.

  [[nodiscard]] Expr variable() const;
  [[nodiscard]] bool overlaps_steps() const {
    return kind == Kind::Pipelined && stages.constant() > 1;
  }
};

struct Parallel {
  std::vector<Index> indices;
  Block body;
  std::optional<Layout> layout{};  ///< Which thread runs each iteration, once inferred.

  [[nodiscard]] std::vector<int64_t> shape() const;
};

struct Copy {
  /// An atomic copy's place in a queue of blocks: it waits until `number` of them have added, and
  /// is then counted itself. The counter is an element of an int32 tensor, which starts as zero.
  struct Ticket {
    Expr number;
    Region counter;
  };

  Region source;
  Region target;
  bool atomic = false;  ///< Adds instead.
  /// Set by a back end. A store's is the shared buffer through which the copy engine carries it.
  /// A load's is the fragment whose threads copy it asynchronously.
  std::string staging{};
  std::optional<Ticket> ticket{};
};

struct Fill {
  Region target;
  Expr value;
};

struct Gemm {
  enum class Split : uint8_t { Any, Rows, Columns };

  /// How the warps share the work. Inference chooses it.
  struct Plan {
    std::string instruction;
    int warps_m = 1;
    int warps_n = 1;
    /// Four warps multiply together, from shared memory, and finish at an Await.
    bool asynchronous = false;
    /// It reads a, or b, from the slot before the one that was last acquired.
    bool a_behind = false;
    bool b_behind = false;
  };

  Region a;
  Region b;
  Region c;
  bool transpose_a = false;
  bool transpose_b = false;
  bool clear = false;
  Split split = Split::Any;
  std::optional<Plan> plan{};
  bool transpose_c = false;  ///< Only inference sets it.
  bool tf32 = false;         ///< Operands of float32 may lose their last 13 bits.

  /// The same product, as c' = b' a'.
  [[nodiscard]] Gemm turned() const {
    return {b, a, c, !transpose_b, !transpose_a, clear, split, {}, !transpose_c, tf32};
  }
  [[nodiscard]] int64_t m() const { return c.shape()[transpose_c ? 1 : 0]; }
  [[nodiscard]] int64_t n() const { return c.shape()[transpose_c ? 0 : 1]; }
  [[nodiscard]] int64_t k() const { return a.shape()[k_of_a()]; }
  /// Which dimension of each operand's tile is k.
  [[nodiscard]] int k_of_a() const { return transpose_a ? 0 : 1; }
  [[nodiscard]] int k_of_b() const { return transpose_b ? 1 : 0; }
};

struct Reduce {
  enum class Kind : uint8_t { Sum, Max, Min, AbsMax };
  /// A result may be kept as a part in each thread, and combined across them later.
  /// `Across` then has those parts as its result, and takes only its layout from the source.
  enum class Scope : uint8_t { Whole, Within, Across };

  Kind kind = Kind::Sum;
  Region source;
  Region result;
  int dimension = 0;
  bool accumulate = false;
  Scope scope = Scope::Whole;
  /// The shared buffer in which warps meet, where they share the dimension.
  std::string scratch{};
};

struct Barrier {};

/// Writes a line to the standard output. Each `{}` in the text takes a value.
struct Print {
  std::string text;
  Exprs values;
  /// If given, the statement is an `abort`: it fails the launch, and the text only adds details.
  std::optional<std::string> cause{};
};

/// The consumers' side of a ring buffer: take its next filled slot, or give back the oldest.
struct Handoff {
  enum class Kind : uint8_t { Acquire, Release };

  Kind kind = Kind::Acquire;
  std::string buffer;
  /// The tile's rows that one copy fills, if that has an end: those from there on are cleared.
  /// Only an acquire of the first rows takes a slot.
  Range rows{};
};

/// Waits until at most the newest `pending` asynchronous gemms are unfinished.
struct Await {
  int pending = 0;
  std::vector<std::string> fragments{};  ///< Those that it makes safe to touch.
};

/// Thread level: a call of a wrapper, for its effect.
struct Evaluate {
  Expr call;
};

struct Stmt {
  std::variant<Barrier, Let, Store, If, For, Parallel, Copy, Fill, Gemm, Reduce, Handoff, Await,
               Print, Evaluate>
      node;
  Location location{};

  /// The node if it is of that kind, or null.
  template <class Kind>
  Kind* as() {
    return std::get_if<Kind>(&node);
  }
  template <class Kind>
  [[nodiscard]] const Kind* as() const {
    return std::get_if<Kind>(&node);
  }
};

/// Combines lambdas for `std::visit`.
template <class... Handlers>
struct Cases : Handlers... {
  using Handlers::operator()...;
};
template <class... Handlers>
Cases(Handlers...) -> Cases<Handlers...>;

/// "file:line: ", to go before a message, or nothing where the place is unknown.
std::string to_text(const Location& location);

void append(Block& block, Block more);
Block joined(std::initializer_list<Block> parts);

bool is_call(const Stmt& stmt, std::string_view name);
bool is_handoff(const Stmt& stmt, Handoff::Kind kind);
/// Null for any other statement.
const Gemm* asynchronous_gemm(const Stmt& stmt);

/// Whether one thread can run the statement itself, though perhaps not those inside it.
bool is_scalar(const Stmt& stmt);

/// `body` under `condition`, with no `if` where the condition is known.
Block when(const Expr& condition, Block body);

Stmt evaluate(std::string name, Exprs arguments = {}, std::vector<int64_t> template_arguments = {});

/// The value that a reduction starts from, and the step that takes in one more.
Expr identity(Reduce::Kind kind, DType type);
Expr combine(Reduce::Kind kind, const Expr& so_far, const Expr& value);

}  // namespace tlt
