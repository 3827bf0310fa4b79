#include "ir/verifier.h"

#include "ir/merges.h"
#include "ir/printer.h"
#include "ir/reshapes.h"
#include "ir/visit.h"
#include "support/error.h"

namespace tlt {
namespace {

/// A tile of more elements fits no target's registers or shared memory.
constexpr int64_t kLargestTile = int64_t{1} << 24;

class Verifier {
 public:
  Verifier(const Kernel& kernel, Level level) : kernel_(kernel), level_(level) {}

  void run() {
    location_ = kernel_.location;
    check_count(kernel_.threads, "the number of threads");
    if (kernel_.band) check_count(kernel_.band->width, "the width of a band");
    for (const Symbol& symbol : kernel_.signature->symbols) scope_.insert(symbol.name);
    for (const TensorMap& map : kernel_.maps) scope_.insert(map.name);
    for (const Index& index : kernel_.grid) {
      check_index(index.extent);
      scope_.insert(index.name);
    }
    scope_.insert(kernel_.thread);
    for (const Buffer& tensor : kernel_.signature->tensors) check_buffer(tensor);
    for (const Buffer& buffer : kernel_.buffers) check_buffer(buffer);
    check_block(kernel_.body);
    check_block(kernel_.producer);
  }

 private:
  template <class... Pieces>
  void check(bool condition, const Pieces&... message) const {
    require(condition, location_, message...);
  }

  void check_count(const Expr& count, std::string_view what) const {
    check(count.constant() > 0 && count.constant() <= kLargestTile, what, " is `", count,
          "`; it must be a number from 1 to ", kLargestTile, " that is known at compile time");
  }

  void check_index(const Expr& index) const {
    check(is_integer(index->type), "the index `", index, "` is a ", index->type,
          "; cast it to an integer");
  }

  void check_tile(const Exprs& extents, const std::string& what) const {
    int64_t elements = 1;
    for (const Expr& extent : extents) {
      check_count(extent, "an extent of " + what);
      elements *= extent->integer;
      check(elements <= kLargestTile, what, " has more than ", kLargestTile,
            " elements; use a smaller tile");
    }
  }

  void check_buffer(const Buffer& buffer) {
    location_ = buffer.location;
    check(buffer.dtype() <= DType::Float32, "`", buffer.name, "` must hold numbers");
    check(level_ == Level::Tile || buffer.space != Space::Fragment, "the fragment `", buffer.name,
          "` remains at the thread level");
    if (buffer.space == Space::Global) {
      check(buffer.strides.size() == buffer.sizes.size(), "`", buffer.name, "` has ", buffer.rank(),
            " dimensions but ", buffer.strides.size(), " strides");
      return;
    }
    check_tile(buffer.sizes, cat("`", buffer.name, "`"));
    if (buffer.layout) check_layout(*buffer.layout, buffer.shape());
  }

  void check_layout(const Layout& layout, const std::vector<int64_t>& shape) const {
    bool covers = layout.rank() == static_cast<int>(shape.size());
    for (int i = 0; covers && i < layout.rank(); ++i) covers = layout.extent(i) >= shape[i];
    check(covers, "the layout ", layout, " does not cover the shape ", shape_text(shape));
  }

  void check_access(const std::string& name, const Exprs& indices) const {
    const Buffer* buffer = kernel_.find_buffer(name);
    if (buffer == nullptr) fail(location_, "`", name, "` is not declared");
    const size_t rank = level_ == Level::Tile ? buffer->sizes.size() : 1;
    check(indices.size() == rank, "`", name, "` takes ", rank, " indices, but got ",
          indices.size());
    for (const Expr& index : indices) check_index(index);
  }

  void check_region(const Region& region) const {
    Exprs starts;
    Exprs extents;
    for (const Range& range : region.ranges) {
      starts.push_back(range.start);
      if (range.extent) extents.push_back(range.extent);
      if (range.end) check_index(range.end);
    }
    check_access(region.buffer, starts);
    check_tile(extents, cat("the slice of `", region.buffer, "`"));
    const Buffer& buffer = kernel_.buffer(region.buffer);
    if (buffer.space == Space::Global) return;
    for (int i = 0; i < buffer.rank(); ++i) {
      const auto& [start, extent, end] = region.ranges[i];
      check(!end, "`", buffer.name, "` is a ", buffer.space,
            "; only a tensor's rows can end early");
      const int64_t room = buffer.sizes[i]->integer - (extent ? extent->integer : 1);
      check(room >= 0 && start->facts.max >= 0 && start->facts.min <= room, "the slice at `", start,
            "` leaves dimension ", i, " of `", buffer.name, "`, which has shape ",
            shape_text(buffer.shape()), ". Shrink the slice or enlarge the tile.");
    }
  }

  void check_atomic(const std::string& name) const {
    const Buffer& target = kernel_.buffer(name);
    const DType type = target.dtype();
    check(type >= DType::Float16 || type == DType::Int32 || type == DType::Int64,
          "an atomic's target `", name, "` is ", type,
          ". Use float32, float16, bfloat16, int32 or int64.");
  }

  void check_node(const auto& /*any_other*/) const {}

  void check_node(const Store& store) const {
    check_access(store.buffer, store.indices);
    const std::optional<Merge> merge = merge_of(store.value);
    const bool is_unsigned =
        store.value->type == DType::UInt32 || store.value->type == DType::UInt64;
    if (store.atomic && !(merge && is_unsigned)) check_atomic(store.buffer);
    if (merge) {
      check(store.value.operand(0)->type == store.value->type, "`", store.value,
            "` needs an operand of its own type");
      check(merge != Merge::Or || is_integer(store.value->type), "atomic_or: `", store.buffer,
            "` is ", store.value->type, ". Use integers of 32 or 64 bits.");
    }
    if (!store.previous.empty()) {
      const Buffer& previous = kernel_.buffer(store.previous);
      check(previous.space == Space::Local && previous.elements() == 1, "atomic_add: `",
            previous.name, "` must be a local of one element, to take the earlier value");
    }
    check(store.value->type == kernel_.buffer(store.buffer).dtype(), "a store to `", store.buffer,
          "` has the type ", store.value->type);
  }

  void check_node(const For& loop) const {
    check_index(loop.start);
    check_index(loop.end);
  }

  void check_node(const Parallel& loop) const {
    Exprs extents;
    for (const Index& index : loop.indices) extents.push_back(index.extent);
    check_tile(extents, "the parallel loop");
    if (loop.layout) check_layout(*loop.layout, loop.shape());
  }

  void check_node(const Copy& copy) const {
    if (is_reshape(copy, kernel_)) return;
    check(copy.source.shape() == copy.target.shape(), "copy: `", copy.source.buffer,
          "` gives a tile of shape ", shape_text(copy.source.shape()), ", but `",
          copy.target.buffer, "` takes ", shape_text(copy.target.shape()), ". Make the two agree.");
    if (copy.atomic) check_atomic(copy.target.buffer);
    if (!copy.ticket) return;
    const Region& counter = copy.ticket->counter;
    check_index(copy.ticket->number);
    check(kernel_.space(counter) == Space::Global && kernel_.dtype(counter) == DType::Int32 &&
              counter.shape().empty(),
          "a ticket's counter must be one element of an int32 tensor");
    for (const Copy* other : find_all<Copy>(kernel_.body)) {
      check(!other->ticket || other->ticket->counter.buffer == counter.buffer,
            "a kernel's tickets must have their counters in one tensor");
    }
    check(kernel_.space(copy.source) == Space::Fragment &&
              copy.source == kernel_.buffer(copy.source.buffer).whole() &&
              kernel_.space(copy.target) == Space::Global && !kernel_.band,
          "a ticket needs a whole fragment that is added to a tensor, and a grid with no band");
  }

  void check_node(const Gemm& gemm) const {
    for (const Region* operand : {&gemm.a, &gemm.b, &gemm.c}) {
      check(operand->shape().size() == 2, "gemm: `", operand->buffer, "` has shape ",
            shape_text(operand->shape()), "; an operand needs two dimensions");
      check(kernel_.space(*operand) == Space::Shared || kernel_.space(*operand) == Space::Fragment,
            "gemm: `", operand->buffer, "` is a ", kernel_.space(*operand),
            ". Copy it to a shared tile or a fragment first.");
    }
    const auto a = gemm.a.shape();
    const auto b = gemm.b.shape();
    check(a[1 - gemm.k_of_a()] == gemm.m() && b[1 - gemm.k_of_b()] == gemm.n() &&
              b[gemm.k_of_b()] == gemm.k(),
          "gemm: cannot multiply `", gemm.a.buffer, "` ", shape_text(a), " by `", gemm.b.buffer,
          "` ", shape_text(b), " into `", gemm.c.buffer, "` ", shape_text(gemm.c.shape()),
          ". Check the tile shapes and the transpose flags.");
    check(kernel_.dtype(gemm.a) == kernel_.dtype(gemm.b), "gemm: `", gemm.a.buffer, "` is ",
          kernel_.dtype(gemm.a), " but `", gemm.b.buffer, "` is ", kernel_.dtype(gemm.b),
          ". Copy one to a tile of the other's type.");
  }

  void check_node(const Reduce& reduce) const {
    auto shape = reduce.source.shape();
    check(reduce.dimension >= 0 && reduce.dimension < static_cast<int>(shape.size()), "reduce: `",
          reduce.source.buffer, "` has no dimension ", reduce.dimension);
    auto kept = shape;
    kept[reduce.dimension] = 1;
    shape.erase(shape.begin() + reduce.dimension);
    check(reduce.result.shape() == shape || reduce.result.shape() == kept, "reduce: `",
          reduce.result.buffer, "` has shape ", shape_text(reduce.result.shape()), "; it needs ",
          shape_text(shape));
  }

  void check_node(const Print& print) const {
    size_t places = 0;
    for (size_t at = 0; (at = print.text.find("{}", at)) != std::string::npos; ++at) ++places;
    check(places == print.values.size(), "print: the text has ", places, " places for ",
          print.values.size(), " values. Write `{}` once for each.");
    for (const Expr& value : print.values)
      check(value->type <= DType::Float32, "print: `", value, "` is no number");
  }

  void check_expr(const Expr& root, const Store* store) const {
    walk(root, [&](const Expr& expr) {
      check(!merge_of(expr) || (store != nullptr && store->atomic && expr == store->value), "`",
            expr, "` must be the whole value of an atomic store");
      check(expr->type != DType::Unknown, "`", expr, "` depends on a constant that has no value");
      if (expr->op == Op::Variable)
        check(scope_.contains(expr->name), "`", expr, "` is out of scope");
      if (expr->op == Op::Load) check_access(expr->name, expr->operands);
    });
  }

  void check_placement(const Stmt& stmt) const {
    if (is_scalar(stmt)) return;
    check(!in_parallel_, "`", headline(kernel_, stmt),
          "` needs the whole block. Move it out of the parallel loop.");
    check(level_ == Level::Tile || stmt.as<Evaluate>(), "`", headline(kernel_, stmt),
          "` remains at the thread level");
  }

  void check_block(const Block& block) {
    Names lets;
    for (const Stmt& stmt : block) {
      if (!stmt.location.file.empty()) location_ = stmt.location;
      check_placement(stmt);
      for (const Expr* expr : exprs_of(stmt)) check_expr(*expr, stmt.as<Store>());
      for (const Region* region : regions_of(stmt)) check_region(*region);
      std::visit([&](const auto& node) { check_node(node); }, stmt.node);
      if (const auto* let = stmt.as<Let>()) declare(let->name, lets);
      check_inside(stmt);
    }
    for (const std::string& name : lets) scope_.erase(name);
  }

  void check_inside(const Stmt& stmt) {
    Names indices;
    if (const auto* loop = stmt.as<For>()) declare(loop->name, indices);
    const auto* parallel = stmt.as<Parallel>();
    if (parallel != nullptr) {
      for (const Index& index : parallel->indices) declare(index.name, indices);
      in_parallel_ = true;
    }
    for (const Block* inner : blocks_of(stmt)) check_block(*inner);
    if (parallel != nullptr) in_parallel_ = false;
    for (const std::string& name : indices) scope_.erase(name);
  }

  void declare(const std::string& name, Names& declared) {
    check(scope_.insert(name).second, "`", name, "` is declared twice");
    declared.insert(name);
  }

  const Kernel& kernel_;
  Level level_;
  Location location_;
  Names scope_;
  bool in_parallel_ = false;
};

}  // namespace

void verify(const Kernel& kernel, Level level) { Verifier(kernel, level).run(); }

}  // namespace tlt
