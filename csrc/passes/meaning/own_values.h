// What the passes over code for single threads share.
#pragma once

#include "ir/program.h"
#include "ir/visit.h"
#include "passes/layouts/tile_loops.h"

namespace tlt {

/// A new local of one element.
class Cell {
 public:
  Cell(Kernel& kernel, const std::string& hint, DType type)
      : name_(kernel.add_buffer(hint, Space::Local, type, {1}).name), type_(type) {}

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] Expr get() const { return load(name_, type_, {0}); }
  [[nodiscard]] Stmt set(const Expr& value, const Location& location = {}) const {
    return {Store{name_, {0}, cast(value, type_)}, location};
  }

 private:
  std::string name_;
  DType type_;
};

/// A cell that has the value where a thread is active, and zero elsewhere.
Cell held(Kernel& kernel, const std::string& hint, const Expr& value, const Expr& active,
          Block& block);

/// Fails the launch with the line and the cause.
Block abort_unless(const Expr& condition, const Location& location, const std::string& cause);

/// Whether a value can be computed anywhere: it has no load, no call, and no division that may
/// fail.
bool is_arithmetic(const Expr& value);

/// Whether a value is short enough to repeat at each use.
bool is_short(const Expr& value);

/// Whether two regions of one buffer evidently share no element.
bool are_apart(const Region& a, const Region& b);

void for_each_conjunct(const Expr& condition, const std::function<void(const Expr&)>& visit);

/// Whether a value is arithmetic on the thread's index alone.
bool is_of_thread(const Expr& value, const Kernel& kernel);

/// Whether a condition evidently holds in at most one thread.
bool names_one_thread(const Expr& condition, const Kernel& kernel, const Names& divergent);

/// Null unless the statement is a `call`, or a `let` of one, with that name.
const Node* call_in(const Stmt& stmt, std::string_view name);

/// The call in an `if $together(...)`, and null for any other statement.
const Node* together_in(const Stmt& stmt);

/// Replaces variables in a statement's own expressions, and not in the statements inside it.
void substitute_operands(Stmt& stmt, const Substitution& values);

/// Whether threads divide the statement's work among them. Each runs all of a copy or a fill
/// instead if it uses a local buffer, or if its target depends on the thread.
bool is_divided(const Stmt& stmt, const Kernel& kernel, const Names& divergent);

/// Makes a copy or a fill a loop over its elements.
void write_out(Kernel& kernel, Stmt& stmt, Spread spread);

/// The iterations that one of `count` threads takes, when they take them in turn.
For share_of(Kernel& kernel, Parallel loop, const Expr& thread, int64_t count);

/// If threads divide the statement's work, makes it the share of each of `count` from `first` on.
/// Throws a UserError if `first` is negative, which stands for scattered threads.
void share_among(Kernel& kernel, Stmt& stmt, int64_t first, int64_t count, const Names& divergent);

}  // namespace tlt
