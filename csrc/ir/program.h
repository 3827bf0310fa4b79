// Programs, their kernels and their buffers.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/stmt.h"

namespace tlt {

enum class Space : uint8_t { Global, Shared, Fragment, Local };

struct Buffer {
  std::string name;
  Space space = Space::Global;
  Expr element;  ///< A TypeName, once bound.
  Exprs sizes;
  Exprs strides{};    ///< Of a global tensor.
  int alignment = 0;  ///< Of its address, in bytes, where more is known than the type's.
  int memory = 0;     ///< Tensors with one number above 0 may overlap.
  int view = 0;       ///< Those that also share this number have the same elements.
  std::optional<Layout> layout{};  ///< Of a fragment or of a shared tile.
  int ring = 0;                    ///< The slots of a shared tile that a producer fills.
  bool multicast = false;          ///< Each block of a cluster loads part of a slot, for them all.
  bool alternates = false;  ///< A shared tile has two slots, and each write goes to the other.
  int ahead = 0;  ///< Threads fill a shared tile this many steps early, so it has one slot more.
  bool transient = false;  ///< A shared tile keeps nothing between runs of the block that uses it.
  int64_t offset = -1;     ///< Of a shared tile, in bytes, once planned.
  Location location{};

  [[nodiscard]] DType dtype() const { return named_type(element); }
  [[nodiscard]] int rank() const { return static_cast<int>(sizes.size()); }
  [[nodiscard]] Region whole() const;
  /// The rest require sizes that are known at compile time.
  [[nodiscard]] std::vector<int64_t> shape() const { return whole().shape(); }
  [[nodiscard]] int64_t elements() const;
  [[nodiscard]] int64_t dense_bytes() const { return elements() * size_in_bytes(dtype()); }
  /// What a shared tile occupies: one slot, and all of them.
  [[nodiscard]] int64_t slot_elements() const;
  [[nodiscard]] int64_t bytes() const;
};

/// A named scalar that comes from outside the kernels.
struct Symbol {
  enum class Kind : uint8_t { Constant, Dynamic, Scalar };

  Kind kind = Kind::Constant;
  std::string name;
  DType type = DType::Int32;
  int64_t multiple = 1;  ///< Divides a dynamic size.
  int64_t below = 0;     ///< Exceeds a dynamic size, unless it is zero.

  [[nodiscard]] Expr variable() const;
};

struct Signature {
  std::string name;
  std::vector<Symbol> symbols;
  std::vector<Buffer> tensors;
};

/// A view of a global tensor for the copy engine.
struct TensorMap {
  std::string name;
  std::string tensor;
  std::vector<int64_t> order;  ///< The tensor's dimensions, innermost first.
  std::vector<int64_t> box;    ///< What one copy moves, in that order.
  int64_t swizzle_bytes = 0;

  bool operator==(const TensorMap&) const = default;
};

struct Kernel {
  /// Blocks start in bands of `width` along one of the first two grid indices.
  struct Band {
    Expr width;
    int index = 0;
  };

  std::string name;
  std::shared_ptr<const Signature> signature;
  std::vector<Index> grid{};
  Expr threads{};        ///< Those that run `body`.
  std::string thread{};  ///< The variable that numbers them, if the author addresses single ones.
  Expr condition{};
  std::optional<Band> band{};
  int cluster = 1;  ///< Consecutive blocks that run together, and reach each other's rings.
  std::deque<Buffer> buffers{};  ///< References to them outlive `add_buffer`.
  std::vector<TensorMap> maps{};
  Block body{};
  /// What one further thread runs to fill the ring buffers, on a target with a copy engine.
  Block producer{};
  Location location{};

  [[nodiscard]] int thread_count() const { return static_cast<int>(threads->integer); }

  [[nodiscard]] Expr thread_variable() const { return Index{thread, threads}.variable(); }

  /// One of the kernel's buffers or of the program's tensors.
  [[nodiscard]] const Buffer* find_buffer(const std::string& buffer_name) const;
  [[nodiscard]] const Buffer& buffer(const std::string& buffer_name) const;
  [[nodiscard]] Space space(const Region& region) const { return buffer(region.buffer).space; }
  [[nodiscard]] DType dtype(const Region& region) const { return buffer(region.buffer).dtype(); }
  /// Null unless the statement copies from the one space to the other.
  [[nodiscard]] const Copy* copy_between(const Stmt& stmt, Space from, Space to) const;
  [[nodiscard]] bool fills_ring(const Stmt& stmt) const;
  /// One of the kernel's own buffers, to change.
  Buffer& own_buffer(const std::string& buffer_name);

  /// Declares a buffer, under a fresh name like `hint`.
  Buffer& add_buffer(const std::string& hint, Space space, DType dtype,
                     const std::vector<int64_t>& shape, std::optional<Layout> layout = {});
  /// One that can hold a copy of `region`, named after its buffer.
  Buffer& add_buffer_like(const Region& region, const std::string& suffix, Space space);
  void remove_buffer(const std::string& buffer_name);
  /// Notes the names in use. A pass may take the body apart, so this comes before the first one.
  void reserve_names();
  /// Reserves `hint`, with a number after it if the kernel has such a name already.
  std::string fresh_name(const std::string& hint);

 private:
  std::set<std::string> taken_names_;
};

struct Program {
  std::shared_ptr<const Signature> signature;
  std::vector<Kernel> kernels;
};

/// Whether the two are one buffer, or tensors that may share memory.
inline bool may_overlap(const Buffer& a, const Buffer& b) {
  return a.name == b.name || (a.memory > 0 && a.memory == b.memory);
}
/// Whether equal indices name the same element in both.
inline bool are_same_view(const Buffer& a, const Buffer& b) {
  return may_overlap(a, b) && a.view == b.view;
}

std::string to_text(Space space);

/// Such as "(128, 64)".
std::string shape_text(const std::vector<int64_t>& shape);

}  // namespace tlt
