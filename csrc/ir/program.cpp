#include "ir/program.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ir/visit.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt {

Region Buffer::whole() const {
  Region region{name, {}};
  for (const Expr& size : sizes) region.ranges.push_back({0, size});
  return region;
}

int64_t Buffer::elements() const { return product(shape()); }

int64_t Buffer::slot_elements() const { return layout ? layout->size(Axis::Offset) : elements(); }

int64_t Buffer::bytes() const {
  return slot_elements() * size_in_bytes(dtype()) * std::max({ring, ahead + 1, alternates ? 2 : 1});
}

Expr Symbol::variable() const {
  Facts facts;
  if (kind == Kind::Dynamic) facts = {0, below > 0 ? below - 1 : facts.max, multiple};
  return tlt::variable(name, type, facts);
}

const Buffer* Kernel::find_buffer(const std::string& buffer_name) const {
  const auto own = std::ranges::find(buffers, buffer_name, &Buffer::name);
  if (own != buffers.end()) return &*own;
  const auto tensor = std::ranges::find(signature->tensors, buffer_name, &Buffer::name);
  return tensor != signature->tensors.end() ? &*tensor : nullptr;
}

const Buffer& Kernel::buffer(const std::string& buffer_name) const {
  const Buffer* found = find_buffer(buffer_name);
  if (found == nullptr) internal_error("no buffer is named ", buffer_name);
  return *found;
}

const Copy* Kernel::copy_between(const Stmt& stmt, Space from, Space to) const {
  const auto* copy = stmt.as<Copy>();
  return copy != nullptr && space(copy->source) == from && space(copy->target) == to ? copy
                                                                                     : nullptr;
}

bool Kernel::fills_ring(const Stmt& stmt) const {
  return stmt.as<Copy>() != nullptr && buffer(stmt.as<Copy>()->target.buffer).ring > 0;
}

Buffer& Kernel::own_buffer(const std::string& buffer_name) {
  const auto own = std::ranges::find(buffers, buffer_name, &Buffer::name);
  invariant(own != buffers.end(), "the kernel has no buffer named ", buffer_name);
  return *own;
}

Buffer& Kernel::add_buffer(const std::string& hint, Space space, DType dtype,
                           const std::vector<int64_t>& shape, std::optional<Layout> layout) {
  return buffers.emplace_back(Buffer{.name = fresh_name(hint),
                                     .space = space,
                                     .element = type_name(dtype),
                                     .sizes = Exprs(shape.begin(), shape.end()),
                                     .layout = std::move(layout)});
}

Buffer& Kernel::add_buffer_like(const Region& region, const std::string& suffix, Space space) {
  return add_buffer(region.buffer + suffix, space, dtype(region), region.shape());
}

void Kernel::remove_buffer(const std::string& buffer_name) {
  std::erase_if(buffers, [&](const Buffer& each) { return each.name == buffer_name; });
}

void Kernel::reserve_names() {
  taken_names_.merge(declared_names(body));
  taken_names_.merge(declared_names(producer));
  taken_names_.insert({name, thread});
  for (const Symbol& symbol : signature->symbols) taken_names_.insert(symbol.name);
  for (const Buffer& tensor : signature->tensors) taken_names_.insert(tensor.name);
  for (const Buffer& own : buffers) taken_names_.insert(own.name);
  for (const TensorMap& map : maps) taken_names_.insert(map.name);
  for (const Index& index : grid) taken_names_.insert(index.name);
}

std::string Kernel::fresh_name(const std::string& hint) {
  std::string fresh = hint;
  for (int number = 2; !taken_names_.insert(fresh).second; ++number) fresh = cat(hint, "_", number);
  return fresh;
}

std::string to_text(Space space) {
  static constexpr std::array kNames{"tensor", "shared", "fragment", "local"};
  return kNames.at(static_cast<size_t>(space));
}

std::string shape_text(const std::vector<int64_t>& shape) { return cat("(", join(shape), ")"); }

}  // namespace tlt
