#include "schedule/loop_graph.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/dataflow.h"
#include "passes/forms/pieces.h"
#include "schedule/passes.h"

namespace tlt {
namespace {

using Kind = Task::Kind;

constexpr int kSchedulers = 4;   // Of a processor.
constexpr int kForScalars = 24;  // The registers of addresses, and of fragments smaller than this:
constexpr int kLeastRegisters = 4;
/// Memory is slower under load than at rest, and a schedule must stay good then.
constexpr double kLoadedLatency = 1.5;
constexpr double kAnchorShare = 0.02;
const char* const kOutput = "the order of output";
const char* const kMeeting = "a barrier";

class GraphBuilder {
 public:
  GraphBuilder(const For& loop, Kernel& kernel, const Context& context)
      : loop_(loop), kernel_(kernel), context_(context), unstable_(unstable_variables(kernel)) {}

  LoopGraph build() {
    graph_.groups = std::max(context_.warps(kernel_) / kSchedulers, 1);
    is_asynchronous_ = std::ranges::any_of(
        loop_.body, [](const Stmt& stmt) { return asynchronous_gemm(stmt) != nullptr; });
    for (const Stmt& stmt : loop_.body) {
      if (const auto* let = stmt.as<Let>(); let != nullptr && !unstable_.contains(let->name)) {
        graph_.lets.push_back(stmt);
        continue;
      }
      for (Stmt& piece : is_asynchronous_ ? pieces_of(stmt, kernel_) : Block{stmt})
        add_task(std::move(piece));
    }
    Names written;
    for (const Effects& each : effects_) written.insert(each.writes.begin(), each.writes.end());
    for (const std::string& buffer : written) order_uses(buffer);
    for (size_t task = 0; task < graph_.tasks.size(); ++task) {
      if (graph_.tasks[task].kind == Kind::Stream) order_stream(task);
      for (size_t other = 0; graph_.tasks[task].is_asynchronous && other < effects_.size();
           ++other) {
        if (share_instructions(graph_.tasks[other].stmt, graph_.tasks[task].stmt, kernel_))
          graph_.tasks[task].partners.push_back(other);
      }
    }
    for (const auto& [task, operands] : put_off_) graph_.tasks[task].uses |= operands;
    choose_anchors();

    const Options& options = context_.options;
    const int blocks = std::max(options.occupancy, options.waves_per_simd);
    graph_.most_registers =
        context_.target.registers_for(kernel_.thread_count(), blocks) - kForScalars;
    graph_.only_accumulates = is_asynchronous_ && only_accumulates(loop_, kernel_) &&
                              context_.options.schedule != Options::kAsWritten;
    graph_.is_frugal = options.schedule == Options::kFrugal;
    graph_.clamps_fetches = context_.target.platform == Platform::Hip;
    graph_.doubt = doubt();
    graph_.rates = &context_.target.rates;
    return std::move(graph_);
  }

 private:
  /// One warp's path says less where barriers tie it to others, and least where the vendor's
  /// compiler will mix arithmetic and matrix instructions as it sees fit.
  [[nodiscard]] double doubt() const {
    if (!is_asynchronous_) return contains<Parallel>(Stmt{loop_}) ? 0.2 : 0;
    const auto meets = [](const Task& task) { return task.stores != 0 || task.kind == Kind::Meet; };
    return std::ranges::any_of(graph_.tasks, meets) ? 0.08 : 0;
  }

  void add_task(Stmt stmt) {
    Task task{.stmt = std::move(stmt)};
    Effects effects = with_aliases(effects_of(task.stmt), kernel_);
    task.kind = kind_of(task.stmt);
    task.cost = cost_of(task.stmt, kernel_, context_.target);
    task.is_asynchronous = asynchronous_gemm(task.stmt) != nullptr;
    task.branches = task.stmt.as<If>() != nullptr || task.stmt.as<For>() != nullptr;
    if (const Gemm* gemm = asynchronous_gemm(task.stmt)) {  // Each takes 16 rows by 32 bytes of k.
      task.reads_registers = kernel_.space(gemm->a) == Space::Fragment;
      task.instructions = static_cast<int>(gemm->m() / gemm->plan->warps_m / 16 * gemm->k() *
                                           size_in_bytes(kernel_.dtype(gemm->a)) / 32);
    }
    // A warp's step is longer than it would be alone, so it covers that much more of a latency.
    if (task.kind == Kind::Release || task.kind == Kind::Fetch || task.kind == Kind::Stream)
      task.cost.latency = context_.target.rates.latency * kLoadedLatency / graph_.groups;
    task.is_cached =
        task.kind == Kind::Fetch && std::ranges::any_of(graph_.tasks, [&](const Task& earlier) {
          return earlier.kind == Kind::Fetch &&
                 earlier.stmt.as<Copy>()->source == task.stmt.as<Copy>()->source;
        });
    if (task.kind == Kind::Stream) {
      task.least_lag = task.most_lag = -kernel_.buffer(task.stmt.as<Copy>()->target.buffer).ahead;
      graph_.tasks.push_back(std::move(task));
      effects_.emplace_back();
      return;
    }
    if (loop_.overlaps_steps() && task.kind != Kind::Meet && !only_accumulates(loop_, kernel_)) {
      task.least_lag = task.kind == Kind::Fetch ? -1 : 0;
      // Beside arithmetic, a synchronous gemm that runs late makes LLVM copy registers in each
      // step.
      task.most_lag = is_asynchronous_ || !contains<Parallel>(Stmt{loop_}) ? 1 : 0;
    }
    mark_buffers(task, effects);

    // Lets, printing and barriers order statements too, so they count as buffers.
    const auto is_memory = [&](const std::string& name) {
      return kernel_.buffer(name).space <= Space::Shared;
    };
    if (std::ranges::any_of(effects.reads, is_memory) ||
        std::ranges::any_of(effects.writes, is_memory)) {
      if (task.kind != Kind::Fetch) effects.reads.insert(kMeeting);
      effects.reads.insert(kOutput);  // A failed check must come before the access that it guards.
    }
    if (task.kind == Kind::Meet || contains<Barrier>(task.stmt)) effects.writes.insert(kMeeting);
    if (contains<Print>(task.stmt)) effects.writes.insert(kOutput);
    for (const std::string& name : names_in(task.stmt)) {
      if (unstable_.contains(name)) effects.reads.insert(name);
    }
    if (const auto* let = task.stmt.as<Let>()) effects.writes.insert(let->name);
    graph_.tasks.push_back(std::move(task));
    effects_.push_back(std::move(effects));
  }

  [[nodiscard]] Kind kind_of(const Stmt& stmt) const {
    if (stmt.as<Gemm>() != nullptr) return Kind::Multiply;
    if (const auto* handoff = stmt.as<Handoff>())
      return kernel_.buffer(handoff->buffer).ring > 0 ? Kind::Release : Kind::Meet;
    if (stmt.as<Barrier>() != nullptr || stmt.as<Evaluate>() != nullptr) return Kind::Meet;
    const auto* copy = stmt.as<Copy>();
    if (copy == nullptr) return Kind::Compute;
    if (kernel_.fills_ring(stmt)) return Kind::Acquire;
    // The first copies of an inner loop are not this loop's to start early.
    const auto acquires = [&](const Stmt& other) {
      return is_handoff(other, Handoff::Kind::Acquire) &&
             other.as<Handoff>()->buffer == copy->target.buffer;
    };
    if (std::ranges::any_of(loop_.body, acquires)) return Kind::Stream;
    return may_fetch_early(stmt) ? Kind::Fetch : Kind::Move;
  }

  /// It then also runs for a step past the loop's end, and nothing may see what that loads.
  [[nodiscard]] bool may_fetch_early(const Stmt& stmt) const {
    const Copy* copy = kernel_.copy_between(stmt, Space::Global, Space::Fragment);
    if (copy == nullptr) return false;
    const std::string& fragment = copy->target.buffer;
    const auto touches = [&](const Effects& earlier) { return earlier.touches(fragment); };
    return has_stable_operands(stmt, kernel_, unstable_) &&
           !changing_buffers(kernel_).contains(copy->source.buffer) &&
           count_uses(loop_.body, fragment) == count_uses(kernel_.body, fragment) &&
           std::ranges::none_of(effects_, touches) && !contains<Print>(Stmt{loop_});
  }

  void mark_buffers(Task& task, const Effects& effects) {
    for (const std::string& name : effects.reads) {
      task.uses |= fragment_bit(name, task.stmt);
      task.loads |= tile_bit(name);
    }
    // Under a branch, a write keeps the old values for when it is not taken.
    const bool is_whole = !contains<If>(task.stmt);
    for (const std::string& name : effects.writes) {
      (is_whole ? task.sets : task.uses) |= fragment_bit(name, task.stmt);
      task.stores |= tile_bit(name);
      task.replaces |= kernel_.buffer(name).alternates ? 0 : tile_bit(name);
    }
  }

  static Bits bit_of(const std::string& name, std::map<std::string, size_t>& numbers) {
    const size_t number = numbers.try_emplace(name, numbers.size()).first->second;
    return number < 64 ? Bits{1} << number : 0;  // Costs alone depend on these.
  }

  Bits tile_bit(const std::string& name) {
    const Buffer& tile = kernel_.buffer(name);
    return tile.space == Space::Shared && tile.ring + tile.ahead == 0 ? bit_of(name, tiles_) : 0;
  }

  Bits fragment_bit(const std::string& name, const Stmt& first_use) {
    const Buffer& fragment = kernel_.buffer(name);
    if (fragment.space != Space::Fragment) return 0;
    if (!fragments_.contains(name)) {
      const Store* store = sole_store(first_use);
      const bool is_alias =
          store != nullptr && store->buffer == name && store->value->op == Op::Reinterpret;
      const int64_t bytes = fragment.layout->size(Axis::Register) * size_in_bytes(fragment.dtype());
      graph_.registers.push_back(
          is_alias || bytes < 4 * kLeastRegisters ? 0 : static_cast<int>(bytes / 4));
    }
    return bit_of(name, fragments_);
  }

  /// Links each use of a buffer to the nearest write before it, and each read to the next write.
  void order_uses(const std::string& buffer) {
    const size_t count = graph_.tasks.size();
    for (size_t user = 0; user < count; ++user) {
      if (!effects_[user].touches(buffer)) continue;
      const auto writes = [&](size_t place) {
        return effects_[place % count].writes.contains(buffer);
      };
      size_t earlier = user + count - 1;
      while (!writes(earlier)) --earlier;
      link({earlier % count, user, earlier < count ? 1 : 0, buffer});
      if (writes(user)) continue;
      size_t later = user + 1;
      while (!writes(later)) ++later;
      link({user, later % count, later < count ? 0 : 1, buffer});
    }
  }

  void order(const Edge& edge) {
    graph_.tasks[edge.from].after.push_back(edge);
    graph_.tasks[edge.to].before.push_back(edge);
  }

  /// Whether a ring's next slot may be acquired while gemms have yet to read this one.
  [[nodiscard]] bool may_read_behind(const std::string& name) const {
    const Buffer* tile = kernel_.find_buffer(name);
    for (size_t task = 0; task < effects_.size(); ++task) {
      if (effects_[task].reads.contains(name) && !graph_.tasks[task].is_asynchronous) return false;
    }
    return tile != nullptr && tile->ring > 1 && count_writers(loop_.body, name) == 2;
  }

  void link(const Edge& edge) {
    Task& from = graph_.tasks[edge.from];
    Task& to = graph_.tasks[edge.to];
    const bool keeps_slot = from.kind == Kind::Release && may_read_behind(edge.buffer);
    if (edge.from != edge.to) order({edge.from, edge.to, keeps_slot ? 2 : edge.steps, edge.buffer});
    if (const auto* let = from.stmt.as<Let>(); let != nullptr && let->name == edge.buffer)
      graph_.ties.push_back(edge);
    if (kernel_.find_buffer(edge.buffer) == nullptr || from.kind == Kind::Acquire) return;
    if (from.kind == Kind::Release) {
      from.cost.latency += to.cost.cycles[kMemory] / graph_.groups;
      to.waits.push_back({edge.from, edge.to, kernel_.buffer(edge.buffer).ring, edge.buffer});
      return;
    }
    // The matrix unit keeps the order of gemms that add to one accumulator.
    const auto* gemm = to.stmt.as<Gemm>();
    if (from.kind == Kind::Multiply && gemm != nullptr && !gemm->clear &&
        gemm->c.buffer == edge.buffer)
      return;
    const bool flows = effects_[edge.from].writes.contains(edge.buffer);
    // A compiler may put arithmetic off until its result is used, and so keep its operands.
    if (flows && edge.steps == 0 && from.kind == Kind::Compute && to.kind == Kind::Compute)
      put_off_.emplace_back(edge.to, from.uses);
    if (from.is_asynchronous || (flows && from.cost.latency > 0)) to.waits.push_back(edge);
  }

  /// `stream_tiles` has counted on this: the copy follows the barrier that frees its slot, and
  /// comes before the next step's wait.
  void order_stream(size_t copy) {
    const auto meets = [&](size_t task) {
      return task < graph_.tasks.size() && graph_.tasks[task].kind == Kind::Meet;
    };
    size_t wait = copy;
    while (!meets(wait)) ++wait;
    size_t last = wait;
    while (meets(last + 1)) ++last;
    const int ahead = -graph_.tasks[copy].most_lag;
    const std::string& tile = graph_.tasks[copy].stmt.as<Copy>()->target.buffer;
    order({last, copy, ahead, tile});
    order({copy, wait, 1 - ahead, tile});
    graph_.tasks[wait].waits.push_back({copy, wait, 0, tile});
  }

  /// Of a gemm's slices, the first and the last stand for all.
  void choose_anchors() {
    const auto weight = [](const Task& task) { return std::ranges::max(task.cost.cycles); };
    double total = 0;
    std::map<std::string, std::pair<Task*, Task*>> slices;
    for (Task& task : graph_.tasks) total += weight(task);
    for (Task& task : graph_.tasks) {
      const auto* gemm = task.stmt.as<Gemm>();
      const auto* copy = task.stmt.as<Copy>();
      if (gemm != nullptr && !task.is_asynchronous) {
        slices.try_emplace(gemm->c.buffer, &task, &task).first->second.second = &task;
      } else if (copy != nullptr) {
        task.is_anchor = task.kind == Kind::Fetch ||
                         (task.kind == Kind::Move &&
                          (is_asynchronous_ || kernel_.space(copy->source) != Space::Shared));
      } else {
        task.is_anchor =
            gemm != nullptr || weight(task) > kAnchorShare * total || task.cost.cycles[kShared] > 0;
      }
    }
    for (const auto& [result, ends] : slices) ends.first->is_anchor = ends.second->is_anchor = true;
  }

  const For& loop_;
  Kernel& kernel_;
  const Context& context_;
  Names unstable_;
  bool is_asynchronous_ = false;  ///< Some gemm is.
  LoopGraph graph_;
  std::vector<Effects> effects_;  ///< Of each task.
  std::vector<std::pair<size_t, Bits>> put_off_;
  std::map<std::string, size_t> fragments_;
  std::map<std::string, size_t> tiles_;
};

}  // namespace

LoopGraph graph_of(const For& loop, Kernel& kernel, const Context& context) {
  return GraphBuilder(loop, kernel, context).build();
}

}  // namespace tlt
