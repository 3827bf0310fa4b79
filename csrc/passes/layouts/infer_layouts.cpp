#include <algorithm>
#include <tuple>

#include "analysis/accesses.h"
#include "analysis/vectors.h"
#include "passes/layouts/gemm_plans.h"
#include "passes/layouts/passes.h"
#include "passes/layouts/reshapes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

class Inference {
 public:
  Inference(Kernel& kernel, Context& context) : kernel_(kernel), context_(context) {
    collect(kernel.body, 0);
    std::ranges::stable_sort(gemms_, std::greater(), &PlacedGemm::depth);
  }

  void run() {
    for (const Buffer& buffer : kernel_.buffers) {
      if (buffer.layout) fixed_.insert(buffer.name);
    }
    propagate();
    for (const PlacedGemm& gemm : gemms_) {
      seed_gemm(*gemm.stmt);
      propagate();
    }
    while (seed_largest()) propagate();
  }

 private:
  struct PlacedGemm {
    Stmt* stmt;
    int depth;
  };
  struct Loop {
    Stmt* stmt;
    std::map<std::string, FragmentUse> uses;
  };

  void collect(Block& block, int depth) {
    for (Stmt& stmt : block) {
      if (const auto* loop = stmt.as<Parallel>())
        loops_.push_back({&stmt, fragment_uses(*loop, kernel_)});
      if (stmt.as<Gemm>() != nullptr) gemms_.push_back({&stmt, depth});
      if (stmt.as<Reduce>() != nullptr) reductions_.push_back(&stmt);
      if (const auto* copy = stmt.as<Copy>()) {
        copies_.push_back(copy);
        if (is_reshape(*copy, kernel_)) reshapes_.push_back(&stmt);
      }
      for (Block* inner : blocks_of(stmt))
        collect(*inner, depth + (stmt.as<For>() != nullptr ? 1 : 0));
    }
  }

  std::optional<Layout>& layout_of(const std::string& fragment) {
    return kernel_.own_buffer(fragment).layout;
  }

  /// Gives a fragment the layout if it has none yet, and returns whether it did.
  bool offer(const std::string& fragment, const Layout& layout, const Location& location,
             std::string_view reason) {
    if (layout_of(fragment)) return false;
    layout_of(fragment) = layout;
    context_.note(location, "`", fragment, "` is ", layout, ": ", reason);
    return true;
  }

  // ---- Propagation ----

  void propagate() {
    for (bool changed = true; changed;) {
      changed = false;
      for (const Loop& loop : loops_) changed |= propagate(loop);
      for (const Stmt* stmt : reshapes_) {
        const Buffer& from = kernel_.buffer(stmt->as<Copy>()->source.buffer);
        const Buffer& to = kernel_.buffer(stmt->as<Copy>()->target.buffer);
        for (const auto& [known, other] : {std::pair(&from, &to), std::pair(&to, &from)}) {
          if (const auto layout = reshaped_layout(*known, *other))
            changed |= offer(other->name, *layout, stmt->location,
                             cat("it is `", known->name, "`, reshaped"));
        }
      }
      for (const Stmt* stmt : reductions_) {
        const Reduce& reduce = *stmt->as<Reduce>();
        if (!layout_of(reduce.source.buffer)) continue;
        changed |= offer(reduce.result.buffer, reduced_layout(reduce, kernel_), stmt->location,
                         cat("it is `", reduce.source.buffer, "`, reduced"));
      }
    }
  }

  bool propagate(const Loop& loop) {
    Parallel& parallel = *loop.stmt->as<Parallel>();
    // The loop takes the layout of a fragment that it covers. It prefers one that it writes, which
    // would otherwise have to be converted both before and after the loop.
    for (const bool written : {true, false}) {
      for (const auto& [name, use] : loop.uses) {
        if (parallel.layout || use.written != written || !use.spans_loop || !layout_of(name))
          continue;
        std::vector<int> inverse(parallel.indices.size(), -1);
        for (int i = 0; i < static_cast<int>(use.dimensions->size()); ++i) {
          if ((*use.dimensions)[i] >= 0) inverse[(*use.dimensions)[i]] = i;
        }
        parallel.layout = layout_of(name)->select(inverse);
      }
    }
    bool changed = false;
    for (const auto& [name, use] : loop.uses) {
      if (!parallel.layout) break;
      changed |= offer(name, parallel.layout->select(*use.dimensions), loop.stmt->location,
                       "it follows this loop");
    }
    return changed;
  }

  // ---- Seeds from gemms ----

  /// The fragments that share element-wise loops with this one, transitively.
  [[nodiscard]] Names connected_to(const std::string& fragment) const {
    Names group{fragment};
    for (size_t before = 0; before != group.size();) {
      before = group.size();
      for (const Loop& loop : loops_) {
        Names used;
        for (const auto& [name, use] : loop.uses) used.insert(name);
        if (intersect(used, group)) group.merge(used);
      }
    }
    return group;
  }

  [[nodiscard]] bool is_reduced(const Gemm& gemm) const {
    const Names group = connected_to(gemm.c.buffer);
    return std::ranges::any_of(reductions_, [&](const Stmt* stmt) {
      return stmt->as<Reduce>()->dimension == 1 &&
             group.contains(stmt->as<Reduce>()->source.buffer);
    });
  }

  [[nodiscard]] bool is_added_atomically(const Gemm& gemm) const {
    return std::ranges::any_of(copies_, [&](const Copy* copy) {
      return copy->atomic && copy->source.buffer == gemm.c.buffer;
    });
  }

  /// Whether a gemm's result becomes another's left operand.
  [[nodiscard]] bool is_multiplied(const Gemm& gemm) const {
    const Names group = connected_to(gemm.c.buffer);
    return std::ranges::any_of(gemms_, [&](const PlacedGemm& other) {
      return group.contains(other.stmt->as<Gemm>()->a.buffer);
    });
  }

  /// A result that is reduced along its rows, or is a later gemm's left operand, should have each
  /// row in one warp. Otherwise warps must exchange it through shared memory.
  [[nodiscard]] Gemm::Split wanted_split(const Gemm& gemm) const {
    if (gemm.split != Gemm::Split::Any) return gemm.split;
    const bool rows =
        is_multiplied(gemm) || is_reduced(gemm) || kernel_.space(gemm.a) == Space::Fragment;
    return rows ? Gemm::Split::Rows : Gemm::Split::Any;
  }

  [[nodiscard]] std::map<std::string, Layout> needs(const Gemm& gemm,
                                                    const Gemm::Plan& plan) const {
    const GemmLayouts layouts = gemm_layouts(gemm, plan, context_.target);
    std::map<std::string, Layout> needed{{gemm.c.buffer, layouts.c}};
    if (kernel_.space(gemm.a) == Space::Fragment) needed.emplace(gemm.a.buffer, layouts.a);
    if (kernel_.space(gemm.b) == Space::Fragment) needed.emplace(gemm.b.buffer, layouts.b);
    return needed;
  }

  /// Whether to prefer AMD's 32 x 32 MFMA to the 16 x 16, which draws less power. It takes half the
  /// issue slots, which leaves more for a softmax. And LLVM updates only its accumulators in place:
  /// the smaller one's are copied in every step once they fill the registers.
  [[nodiscard]] bool wants_large_instruction(const Gemm& gemm, const MatrixInstruction& row) const {
    constexpr int64_t kCrowded = 128;  // Registers of each thread.
    const bool tiles_all = std::ranges::all_of(gemms_, [&](const PlacedGemm& other) {
      return other.stmt->as<Gemm>()->n() % row.n() == 0;
    });
    Names sharing{gemm.c.buffer};  // The accumulators of the products with this left operand.
    for (const PlacedGemm& placed : gemms_) {
      const Gemm& other = *placed.stmt->as<Gemm>();
      if (other.a == gemm.a && !other.clear) sharing.insert(other.c.buffer);
    }
    const int64_t elements = std::ssize(sharing) * gemm.m() * gemm.n();
    const bool has_arithmetic = std::ranges::any_of(gemms_, [&](const PlacedGemm& other) {
      const Gemm& first = *other.stmt->as<Gemm>();
      return is_multiplied(first) && first.m() % (row.m() * context_.warps(kernel_)) == 0;
    });
    return tiles_all &&
           (is_reduced(gemm) || has_arithmetic || elements > kCrowded * kernel_.thread_count());
  }

  /// wgmma takes rows 64 at a time, but columns 8 at a time. So it may fit only the transpose.
  [[nodiscard]] bool should_turn(const Gemm& gemm) const {
    const auto suits_wgmma = [&](const Gemm& each) {
      return std::ranges::any_of(gemm_plans(each, kernel_, context_.target),
                                 &Gemm::Plan::asynchronous);
    };
    if (!gemm.plan && turns_held_operand(gemm, kernel_, context_.target))
      return suits_wgmma(gemm.turned()) || gemm_plans(gemm, kernel_, context_.target).empty();
    Gemm unsplit = gemm;  // Warps that were to divide the columns divide the transpose's rows.
    if (gemm.split == Gemm::Split::Columns) unsplit.split = Gemm::Split::Any;
    return context_.target.warpgroup_gemm && !gemm.plan &&
           wanted_split(unsplit) == Gemm::Split::Any && kernel_.space(gemm.b) == Space::Shared &&
           !suits_wgmma(gemm) && suits_wgmma(gemm.turned());
  }

  void seed_gemm(Stmt& stmt) {
    Gemm& gemm = *stmt.as<Gemm>();
    Gemm::Split split = wanted_split(gemm);
    if (should_turn(gemm)) {
      gemm = gemm.turned();
      if (split == Gemm::Split::Columns) split = gemm.split = Gemm::Split::Rows;
    }
    const auto merit = [&](const Gemm::Plan& plan) {
      int conflicts = 0;
      for (const auto& [name, layout] : needs(gemm, plan)) {
        conflicts += static_cast<int>(layout_of(name) && !layout_of(name)->same_threads(layout));
      }
      // wgmma reads b once for four warps that divide the rows, so it prefers that split too.
      const bool by_rows =
          split == Gemm::Split::Rows || (split == Gemm::Split::Any && plan.asynchronous);
      const int preferred = by_rows                         ? plan.warps_m
                            : split == Gemm::Split::Columns ? plan.warps_n
                                                            : 0;
      const int64_t loaded = gemm.m() / plan.warps_m + gemm.n() / plan.warps_n;
      const MatrixInstruction& row = instruction_of(plan, context_.target);
      const int asked = context_.options.matrix_size;
      const bool favoured = asked != 0 ? row.m() == asked : wants_large_instruction(gemm, row);
      const int64_t size = favoured ? row.m() : 0;
      const bool coalesces = is_added_atomically(gemm) && row.c.run(1, Axis::Lane) > 1;
      // In order of priority. `loaded` is the rows of a and columns of b that one warp reads.
      return std::tuple(plan.warps_m * plan.warps_n, plan.asynchronous, -conflicts, preferred, size,
                        -loaded, coalesces);
    };
    if (!gemm.plan) {
      gemm.plan = std::ranges::max(gemm_plans(gemm, kernel_, context_.target), {}, merit);
    }
    const Gemm::Plan& plan = *gemm.plan;
    context_.note(stmt.location, "gemm into `", gemm.c.buffer, "` uses ",
                  plan.asynchronous ? "wgmma" : plan.instruction, " on ", plan.warps_m, " x ",
                  plan.warps_n, " warps", gemm.transpose_c ? ", as its transpose" : "");
    for (const auto& [name, layout] : needs(gemm, plan)) {
      offer(name, layout, stmt.location, "this gemm needs it");
      // Only matrix instructions fix the order of a thread's registers, so the first gemm may
      // renumber those of a layout that came by propagation.
      if (layout_of(name)->same_threads(layout) && fixed_.insert(name).second)
        layout_of(name) = layout;
    }
  }

  // ---- Seeds from memory ----

  /// The dimension of a shared tile that gemms want contiguous, which is their k, or -1 for any.
  [[nodiscard]] int loaded_along(const Region& shared) const {
    if (context_.target.matrix_loads && is_half(kernel_.dtype(shared)))
      return -1;  // ldmatrix can transpose.
    for (const PlacedGemm& placed : gemms_) {
      const Gemm& gemm = *placed.stmt->as<Gemm>();
      if (gemm.plan->asynchronous || shared.shape().size() != 2) continue;
      if (gemm.a.buffer == shared.buffer) return gemm.k_of_a();
      if (gemm.b.buffer == shared.buffer) return gemm.k_of_b();
    }
    return -1;
  }

  [[nodiscard]] Layout coalesced(const Buffer& fragment) const {
    const int element = size_in_bytes(fragment.dtype());
    Run along{fragment.rank() - 1, 16 / element};
    int next_use = -1;
    for (const Copy* copy : copies_) {
      if (copy->source.buffer != fragment.name && copy->target.buffer != fragment.name) continue;
      const Region& memory = copy->source.buffer == fragment.name ? copy->target : copy->source;
      const Buffer& buffer = kernel_.buffer(memory.buffer);
      if (buffer.space == Space::Global) along = global_run(buffer, memory);
      if (buffer.space == Space::Shared && memory == copy->target) next_use = loaded_along(memory);
    }
    const bool transposes = next_use >= 0 && next_use != along.dimension;
    return coalesced_layout(fragment.shape(), context_.target.lanes, context_.warps(kernel_), along,
                            transposes ? Run{next_use, 8 / element} : Run{});
  }

  /// Returns false when nothing is left without a layout.
  bool seed_largest() {
    int64_t largest = 0;
    std::function<void()> seed;
    for (const Buffer& buffer : kernel_.buffers) {
      if (buffer.space != Space::Fragment || buffer.layout || buffer.elements() <= largest)
        continue;
      largest = buffer.elements();
      seed = [&] { offer(buffer.name, coalesced(buffer), buffer.location, "coalesced access"); };
    }
    for (const Loop& loop : loops_) {
      Parallel& parallel = *loop.stmt->as<Parallel>();
      const int64_t iterations = product(parallel.shape());
      if (parallel.layout || iterations <= largest) continue;
      largest = iterations;
      seed = [&] {
        parallel.layout =
            coalesced_layout(parallel.shape(), context_.target.lanes, context_.warps(kernel_),
                             {static_cast<int>(parallel.indices.size()) - 1, 1});
      };
    }
    if (seed) seed();
    return largest > 0;
  }

  Kernel& kernel_;
  Context& context_;
  std::vector<PlacedGemm> gemms_;
  std::vector<Loop> loops_;
  std::vector<const Stmt*> reductions_;
  std::vector<const Stmt*> reshapes_;
  std::vector<const Copy*> copies_;
  Names fixed_;  ///< Fragments whose register numbers may not change.
};

}  // namespace

void infer_layouts(Kernel& kernel, Context& context) { Inference(kernel, context).run(); }

Layout reduced_layout(const Reduce& reduce, const Kernel& kernel) {
  const Layout& source = kernel.buffer(reduce.source.buffer).layout.value();
  const bool keeps = kernel.buffer(reduce.result.buffer).rank() == source.rank();
  std::vector<int> dimensions;
  for (int i = 0; i < source.rank(); ++i) {
    if (i != reduce.dimension || keeps) dimensions.push_back(i == reduce.dimension ? -1 : i);
  }
  return source.select(dimensions);
}

}  // namespace tlt
