#include "passes/meaning/bind.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/printer.h"
#include "ir/visit.h"
#include "support/error.h"

namespace tlt {
namespace {

constexpr int kVectorBytes = 16;

/// Turns ranges of extent 1 into indices, from the front, until the tile has `rank` dimensions.
void squeeze(Region& region, size_t rank = 0) {
  for (Range& range : region.ranges) {
    if (range.extent.is(1) && region.dimensions().size() > rank) range.extent = {};
  }
}

bool same_extents(const Region& a, const Region& b) {
  const auto extent_in = [](const Region& region) {
    return [&](int dimension) { return region.ranges[dimension].extent; };
  };
  return std::ranges::equal(a.dimensions(), b.dimensions(), {}, extent_in(a), extent_in(b));
}

class Binder {
 public:
  Program run(const Program& program, const Specialization& specialization) {
    auto signature = std::make_shared<Signature>(*program.signature);
    bind_constants(*signature, specialization);
    for (size_t i = 0; i < std::min(signature->tensors.size(), specialization.tensors.size());
         ++i) {
      classify(signature->tensors[i], specialization.tensors[i], signature->symbols);
    }
    std::erase_if(signature->symbols,
                  [&](const Symbol& symbol) { return values_.contains(symbol.name); });
    for (const Symbol& symbol : signature->symbols) values_[symbol.name] = symbol.variable();
    for (Buffer& tensor : signature->tensors) bind_buffer(tensor);

    Program bound{signature, {}};
    for (Kernel kernel : program.kernels) {
      kernel.signature = signature;
      if (is_wanted(kernel)) bound.kernels.push_back(bind_kernel(std::move(kernel)));
    }
    return bound;
  }

  Location location;

 private:
  void bind_constants(const Signature& signature, const Specialization& specialization) {
    for (const auto& [name, value] : specialization.constants) {
      const auto symbol = std::ranges::find(signature.symbols, name, &Symbol::name);
      require(symbol != signature.symbols.end() && symbol->kind != Symbol::Kind::Scalar, "`",
              signature.name, "` has no constant or size named `", name, "`");
      require(symbol->type != DType::Type ||
                  (value >= 0 && value <= static_cast<int64_t>(DType::Float32)),
              "`", name, "` is ", value, ", which is the number of no type");
      values_[name] = symbol->type == DType::Type ? type_name(static_cast<DType>(value))
                                                  : cast(value, symbol->type);
    }
    for (const Symbol& symbol : signature.symbols) {
      require(symbol.kind != Symbol::Kind::Constant || values_.contains(symbol.name), "`",
              signature.name, "` needs a value for its constant `", symbol.name, "`");
    }
  }

  void classify(Buffer& tensor, const TensorClass& known, std::vector<Symbol>& symbols) {
    const int element = std::max(1, size_in_bytes(named_type(bind(tensor.element))));
    const auto symbol_of = [&](const Expr& expr) {
      const auto symbol = std::ranges::find(symbols, expr->name, &Symbol::name);
      return expr->op != Op::Variable || symbol == symbols.end() ? nullptr : &*symbol;
    };
    const auto promise_multiple = [&](const Expr& expr) {
      if (Symbol* symbol = symbol_of(expr))
        symbol->multiple = std::lcm(symbol->multiple, kVectorBytes / element);
    };
    if (known.aligned) tensor.alignment = kVectorBytes;
    if (known.memory > 0) std::tie(tensor.memory, tensor.view) = std::tie(known.memory, known.view);
    for (int i = 0; i < std::min<int>(tensor.rank(), static_cast<int>(tensor.strides.size()));
         ++i) {
      const Expr& stride = tensor.strides[i];
      if (i == known.unit_dimension) {
        if (stride->op == Op::Variable) values_.emplace(stride->name, integer(1, stride->type));
        if (known.whole_vectors) promise_multiple(tensor.sizes[i]);
      } else if (known.aligned) {
        promise_multiple(stride);
      }
      Symbol* symbol = symbol_of(stride);
      if (symbol != nullptr && known.short_strides && i + 2 >= tensor.rank())
        symbol->below = TensorClass::kShortStrideBytes / element;
    }
  }

  [[nodiscard]] Expr bind(const Expr& expr) const {
    return rewrite(expr, [&](const Expr& node) {
      if (node->op == Op::Load) return load(node->name, types_.at(node->name), node->operands);
      const auto value = node->op == Op::Variable ? values_.find(node->name) : values_.end();
      return value == values_.end() ? node : value->second;
    });
  }

  void bind_buffer(Buffer& buffer) {
    location = buffer.location;
    buffer.element = bind(buffer.element);
    for (Expr& size : buffer.sizes) size = bind(size);
    for (Expr& stride : buffer.strides) stride = bind(stride);
    types_[buffer.name] = buffer.dtype();
  }

  bool is_wanted(const Kernel& kernel) {
    location = kernel.location;
    if (!kernel.condition) return true;
    const Expr wanted = cast(bind(kernel.condition), DType::Bool);
    require(wanted.constant().has_value(), "the condition around a kernel is `", wanted,
            "`; it must be known at compile time. Move it inside the kernel.");
    return wanted.is(1);
  }

  Kernel bind_kernel(Kernel kernel) {
    kernel.condition = {};
    kernel.threads = bind(kernel.threads);
    if (!kernel.thread.empty()) declare(kernel.thread, kernel.thread_variable());
    if (kernel.band) kernel.band->width = bind(kernel.band->width);
    for (Index& index : kernel.grid) {
      index.extent = bind(index.extent);
      declare(index.name, index.variable());
    }
    for (const Buffer& buffer : kernel.buffers)
      types_[buffer.name] = named_type(bind(buffer.element));
    kernel.body = bind_block(std::move(kernel.body));
    kernel.producer = bind_block(std::move(kernel.producer));

    Names used = names_in(kernel.body);
    used.merge(names_in(kernel.producer));
    std::erase_if(kernel.buffers,
                  [&](const Buffer& buffer) { return !used.contains(buffer.name); });
    for (Buffer& buffer : kernel.buffers) {
      bind_buffer(buffer);
    }
    return kernel;
  }

  void declare(const std::string& name, const Expr& value) {
    values_[name] = value;
    definitions_.erase(name);
  }

  Block bind_block(Block block) {
    Block result;
    for (Stmt& stmt : block) append(result, bind_statement(std::move(stmt)));
    return result;
  }

  Block bind_statement(Stmt stmt) {
    if (!stmt.location.file.empty()) location = stmt.location;
    for (Expr* expr : exprs_of(stmt)) *expr = bind(*expr);
    for (Region* region : regions_of(stmt)) {
      // `stop - start` may be constant only once the lets in it are seen through.
      for (Range& range : region->ranges) {
        if (range.extent) range.extent = substitute(range.extent, definitions_);
      }
    }
    if (auto* let = stmt.as<Let>()) {
      const bool is_literal = let->value->op <= Op::TypeName;
      declare(let->name, is_literal ? let->value : let->variable());
      if (is_literal) return {};
      if (let->value->type == DType::Int32) {
        const Expr definition = substitute(let->value, definitions_);
        if (size_of(definition) <= kLargestDefinition) definitions_[let->name] = definition;
      }
    }
    if (auto* branch = stmt.as<If>()) {
      branch->condition = cast(branch->condition, DType::Bool);
      if (branch->condition.is(1)) return bind_block(std::move(branch->then));
      if (branch->condition.is(0)) return bind_block(std::move(branch->otherwise));
    }
    std::visit([&](auto& node) { settle(node); }, stmt.node);
    for (Block* inner : blocks_of(stmt)) *inner = bind_block(std::move(*inner));
    return {std::move(stmt)};
  }

  void settle(For& loop) {
    if (loop.condition) loop.condition = cast(loop.condition, DType::Bool);
    declare(loop.name, loop.variable());
  }
  void settle(Parallel& loop) {
    for (const Index& index : loop.indices) declare(index.name, index.variable());
  }
  void settle(Store& store) { store.value = cast(store.value, types_.at(store.buffer)); }
  void settle(Fill& fill) { fill.value = cast(fill.value, types_.at(fill.target.buffer)); }
  static void settle(Copy& copy) {
    if (same_extents(copy.source, copy.target)) return;
    squeeze(copy.source);
    squeeze(copy.target);
  }
  static void settle(Gemm& gemm) {
    for (Region* operand : {&gemm.a, &gemm.b, &gemm.c}) squeeze(*operand, 2);
  }
  static void settle(Reduce& reduce) {
    if (reduce.dimension < 0)
      reduce.dimension += static_cast<int>(reduce.source.dimensions().size());
  }
  static void settle(auto& /*other*/) {}

  static int size_of(const Expr& expr) {
    int nodes = 0;
    walk(expr, [&](const Expr& /*node*/) { ++nodes; });
    return nodes;
  }

  /// Keeps a chain of lets from growing exponentially.
  static constexpr int kLargestDefinition = 64;

  Substitution values_;
  Substitution definitions_;
  std::map<std::string, DType> types_;
};

}  // namespace

Program bind(const Program& program, const Specialization& specialization) {
  Binder binder;
  try {
    return binder.run(program, specialization);
  } catch (const UserError& error) {
    fail(binder.location, error.what());
  }
}

}  // namespace tlt
