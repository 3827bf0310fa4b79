#include "backends/hip/order/rename.h"

#include <map>

#include "backends/hip/order/touches.h"

namespace tlt {
namespace {

/// How often each register has been set afresh.
using Versions = std::map<Cell, int>;

/// A store may read the register that it sets. Any other statement that does so updates it.
bool sets(const Stmt& stmt, const Touch& touch) {
  const auto* store = stmt.as<Store>();
  return touch.writes &&
         (store != nullptr ? store->indices[0].constant().has_value() : !touch.reads);
}

class Renamer {
 public:
  Renamer(Block& body, Kernel& kernel, const Target& target) : body_(body), kernel_(kernel) {
    for (const Stmt& stmt : body) {
      std::vector<Touch>& touches = touches_.emplace_back(touches_of({stmt}, kernel, target));
      std::erase_if(touches, [](const Touch& touch) { return touch.is_memory; });
      advance(stmt, touches, last_);
    }
  }

  void run(WorkCounter& counter) {
    const Names tangled = tangled_buffers();
    std::map<std::string, int> most;
    for (const auto& [cell, versions] : last_)
      most[cell.buffer] = std::max(most[cell.buffer], versions);
    for (const auto& [name, versions] : most) {
      if (versions < 2 || tangled.contains(name)) continue;
      const Buffer& buffer = kernel_.buffer(name);
      spares_[name] = kernel_
                          .add_buffer(cat(name, kVersions), Space::Local, buffer.dtype(),
                                      {(versions - 1) * buffer.elements()})
                          .name;
      counter.note_local(spares_[name], counter.is_vector(load(name, DType::Int32, {0})));
    }
    Versions now;
    for (size_t i = 0; i < body_.size(); ++i) rename(body_[i], touches_[i], now);
  }

 private:
  static void advance(const Stmt& stmt, const std::vector<Touch>& touches, Versions& versions) {
    for (const Touch& touch : touches) versions[touch.cell] += static_cast<int>(sets(stmt, touch));
  }

  /// Zero for the buffer itself.
  [[nodiscard]] int place_of(const Cell& cell, Versions& now) const {
    return now[cell] == last_.at(cell) ? 0 : now[cell];
  }

  /// Only a store of single registers can take each from a different place.
  [[nodiscard]] Names tangled_buffers() const {
    Names tangled;
    Versions now;
    for (size_t i = 0; i < body_.size(); ++i) {
      advance(body_[i], touches_[i], now);
      if (is_elementwise(body_[i])) continue;
      std::map<std::string, int> places;
      for (const Touch& touch : touches_[i]) {
        const int place = place_of(touch.cell, now);
        const bool rereads = touch.reads && sets(body_[i], touch);
        if (rereads || places.try_emplace(touch.cell.buffer, place).first->second != place)
          tangled.insert(touch.cell.buffer);
      }
    }
    return tangled;
  }

  static bool is_elementwise(const Stmt& stmt) {
    bool is_known = stmt.as<Store>() != nullptr && stmt.as<Store>()->indices[0].constant();
    walk_exprs(stmt, [&](const Expr& node) {
      is_known &= node->op != Op::Load || node.operand(0).constant().has_value();
    });
    return is_known;
  }

  void rename(Stmt& stmt, const std::vector<Touch>& touches, Versions& now) {
    const bool elementwise = is_elementwise(stmt);
    if (!elementwise) advance(stmt, touches, now);
    std::map<std::string, Cell> samples;
    for (const Touch& touch : touches) samples[touch.cell.buffer] = touch.cell;
    const auto move = [&](std::string& name, Expr& index) {
      if (!spares_.contains(name) || !samples.contains(name)) return;
      const int place = place_of(elementwise ? Cell{name, index->integer} : samples[name], now);
      if (place == 0) return;
      index = index + (place - 1) * kernel_.buffer(name).elements();
      name = spares_[name];
    };

    Block block{std::move(stmt)};
    rewrite_exprs(block, [&](const Expr& expr) {
      if (expr->op != Op::Load && expr->op != Op::Address) return expr;
      Node node = *expr;
      move(node.name, node.operands[0]);
      return node.name == expr->name ? expr : Expr(std::move(node));
    });
    if (elementwise) advance(block[0], touches, now);
    update(block, [&](Stmt& inner) {
      if (auto* store = inner.as<Store>()) move(store->buffer, store->indices[0]);
    });
    stmt = std::move(block[0]);
  }

  Block& body_;
  Kernel& kernel_;
  std::vector<std::vector<Touch>> touches_;  ///< Of each statement.
  Versions last_;
  std::map<std::string, std::string> spares_;
};

}  // namespace

void rename_registers(Block& body, Kernel& kernel, const Target& target, WorkCounter& counter) {
  Renamer(body, kernel, target).run(counter);
}

}  // namespace tlt
