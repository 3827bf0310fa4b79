#include "tuning/estimate.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "support/arithmetic.h"
#include "tuning/even_step.h"
#include "tuning/tunable.h"

namespace tlt {
namespace {

/// What differs between kinds of loop, fitted to an H100's timings.
struct Fit {
  /// A step lasts this norm of its units' loads: 1 would add them up, and infinity take the
  /// largest.
  double overlap;
  double memory_overlap;  ///< Likewise for all steps together, and the memory's time.
  double written_share;   ///< How much a byte that arrives in shared memory delays its readers.
  double cluster_wait;    ///< The share of a handoff that each step waits for the other block.
  double early_start;     ///< The share of a launch that a free place hides behind the last kernel.
};
constexpr Fit kAnyLoop{4, 8, 1, 0.1, 0};
constexpr Fit kAccumulatingLoop{6, 4, 0.6, 0, 0.4};

double norm(double power, const auto& values) {
  double sum = 0;
  for (const double value : values) sum += std::pow(value, power);
  return std::pow(sum, 1 / power);
}

struct Load {
  std::string_view unit;
  double cycles;
};

double multiply_adds(const Work& work) {
  double total = 0;
  for (const Work::Product& product : work.products) total += product.m * product.n * product.k;
  return total;
}

/// A gemm is turned if only its columns are whole runs of 64.
double columns_of_wgmma(double m, double n) {
  return std::fmod(m, 64) != 0 && std::fmod(n, 64) == 0 ? m : n;
}

class Estimator {
 public:
  Estimator(const Workload& workload, const Configuration& configuration, const Problem& problem,
            const Target& target)
      : work_(workload),
        chosen_(configuration),
        problem_(problem),
        target_(target),
        rates_(target.rates),
        habits_(problem.program->habits(problem, configuration, target)),
        fit_(habits_.only_accumulates ? kAccumulatingLoop : kAnyLoop) {}

  /// A core does one thing at a time: packing, multiplying and the softmax add up.
  [[nodiscard]] Estimate on_cpu(int threads) const {
    const double elements = work_.step.loaded_bytes / size_in_bytes(problem_.dtype);
    const double multiplying = multiply_adds(work_.step) / rates_.products;
    const std::array loads{
        Load{"multiplying", habits_.mean_filling * multiplying},
        Load{"the softmax", vector_cycles(work_.step)},
        Load{"packing", 4 * elements / rates_.cache_bytes + habits_.missed_rows * rates_.latency}};
    double step = 0;
    for (const Load& load : loads) step += load.cycles;
    const double fullest = step + (habits_.most_filling - habits_.mean_filling) * multiplying;
    const double cycles = std::max(steps_in_turn(threads) * step, work_.most_steps * fullest);
    return {.microseconds = cycles / rates_.megahertz,
            .limit = std::ranges::max(loads, {}, &Load::cycles).unit,
            .waves = blocks() / threads};
  }

  [[nodiscard]] Estimate on_gpu(int processors) const {
    const int places = processors * chosen_.occupancy;
    const Load step =
        target_.platform == Platform::Hip ? modelled_step() : roofline_step(processors);
    const double held =
        target_.tensor_copies && chosen_.held_operands != 0 ? work_.resident_bytes : 0;
    const double ends = rates_.latency / 2 + held / rates_.shared_bytes +
                        habits_.store_slowdown * work_.once.stored_bytes / rates_.store_bytes;
    // The last tile's ends overlap nothing, not even the memory's time.
    const double busy = steps_in_turn(places) * step.cycles * habits_.slowdown +
                        (std::ceil(blocks() / places) - 1) * ends;
    const double memory = starvation(processors) *
                          std::max(work_.tensor_bytes, reloaded_bytes(places)) /
                          memory_rate(work_.tensor_bytes);
    const bool has_room = 2 * blocks() <= places && work_.other_kernels == 0;
    // A further kernel also waits for the last block of the one before.
    const double launches = (1 + 2 * work_.other_kernels + (is_clustered() ? 0.6 : 0) -
                             (has_room ? fit_.early_start : 0)) *
                            rates_.launch;
    Estimate result = footprint();
    result.microseconds = (norm(fit_.memory_overlap, std::array{busy, memory}) + ends + launches +
                           work_.other_tensor_bytes / memory_rate(work_.other_tensor_bytes)) /
                          rates_.megahertz;
    result.limit = memory > busy ? "memory" : step.unit;
    result.waves = blocks() / places;
    return result;
  }

 private:
  /// A step of the blocks that share a processor, and its busiest unit.
  [[nodiscard]] Load roofline_step(int processors) const {
    if (habits_.fitted_step > 0) return {"the vector units", habits_.fitted_step};
    const double sharing = std::min<double>(chosen_.occupancy, std::ceil(blocks() / processors));
    const double products = is_narrow_float(problem_.dtype)
                                ? rates_.products * 2 / size_in_bytes(problem_.dtype)
                                : rates_.float32_products;
    const double matrix = multiply_adds(work_.step) / products;
    const double vector = vector_cycles(work_.step);
    const double warps = chosen_.threads / (4.0 * target_.lanes);  // On each of four schedulers.
    const std::array loads{
        Load{"the matrix cores", sharing * matrix},
        Load{"the vector units", sharing * vector},
        Load{"shared memory", sharing * shared_traffic() / rates_.shared_bytes},
        Load{"the L2 cache",
             sharing * cache_traffic(processors) / rates_.cache_bytes + habits_.slow_load_cycles},
        Load{"latency", rates_.latency / steps_ahead()},
        Load{"one warp's pace", rates_.handoff + (matrix + vector) / warps}};
    // Blocks that share a processor, or a ring, also wait for each other.
    const double step = norm(fit_.overlap, loads | std::views::transform(&Load::cycles)) +
                        rates_.handoff * (sharing - 1 + (is_clustered() ? fit_.cluster_wait : 0));
    return {std::ranges::max(loads, {}, &Load::cycles).unit, step};
  }

  /// One block has the unit to itself. Several small ones would hide each other's stalls, but they
  /// pay in power and in cache misses, which the model does not see.
  [[nodiscard]] Load modelled_step() const {
    constexpr double kBusy = 0.8;  // Below this share, the largest stall is named as the limit.
    constexpr std::array<std::string_view, kStalls> kUnits{
        // For each Stall.
        "the vector units", "issue slots", "shared memory", "shared memory",
        "the L2 cache",     "latency",     "barriers",      "too few waves"};
    const LoopPrice price = price_even_step(work_, problem_, chosen_.threads, target_);
    const size_t cause = std::ranges::max_element(price.idle) - price.idle.begin();
    return {price.matrix_share() >= kBusy ? "the matrix cores" : kUnits.at(cause), price.cycles};
  }

  [[nodiscard]] bool is_clustered() const { return chosen_.cluster_x * chosen_.cluster_y > 1; }

  [[nodiscard]] double blocks() const {
    return static_cast<double>(round_up(work_.grid[0], chosen_.cluster_x)) *
           static_cast<double>(round_up(work_.grid[1], chosen_.cluster_y)) *
           static_cast<double>(work_.grid[2]);
  }

  /// Power sets an AMD card's clock. After a few waves, the energy that smaller tiles would spend
  /// in every one matters more than the last one's idle processors.
  [[nodiscard]] double waves_paid_for(int places) const {
    const double waves = blocks() / places;
    return target_.platform == Platform::Hip && waves > 3 ? waves : std::ceil(waves);
  }

  /// The steps that the busiest of `places` takes. Uneven tiles fill the last wave's gaps.
  [[nodiscard]] double steps_in_turn(int places) const {
    if (work_.mean_steps == work_.most_steps) return waves_paid_for(places) * work_.most_steps;
    return std::max(work_.most_steps, (blocks() / places + 0.25) * work_.mean_steps);
  }

  [[nodiscard]] int steps_ahead() const { return std::max(chosen_.stages - habits_.busy_slots, 1); }

  /// What tensors that exceed the last cache cost, if only the blocks that run together share their
  /// loads. It matters where memory is slow, as on Ryzen AI. NVIDIA's rates were fitted without it.
  [[nodiscard]] double reloaded_bytes(int places) const {
    if (target_.platform != Platform::Hip || work_.tensor_bytes < rates_.cached_bytes) return 0;
    const auto [along_x, along_y] = work_.step.common_bytes;
    const auto [columns, rows, items] = work_.grid;
    const auto limited = [](double blocks, int64_t most) {
      return std::clamp<double>(blocks, 1, std::max<int64_t>(most, 1));
    };
    const double high = along_y > 0 ? limited(std::sqrt(places), rows) : 1;
    const double wide = limited(places / high, columns);
    const double tall = limited(places / wide, rows);
    return blocks() * work_.mean_steps * (along_x / wide + along_y / tall);
  }

  /// How much longer the memory takes where only some of the processors draw on it. They come in
  /// pairs, which get equal shares. So a few pairs with two blocks finish long after the rest.
  [[nodiscard]] double starvation(int processors) const {
    const double drawing = std::clamp<double>(blocks(), 1, processors);
    const double needed = rates_.memory_bytes / rates_.drawn_bytes;  // For the full rate.
    const bool streams = habits_.only_accumulates && work_.tensor_bytes >= rates_.cached_bytes;
    const bool has_pairs = streams && 2 * drawing > processors;
    return std::max(1.0, (has_pairs ? (processors + needed) / 2 : needed) / drawing);
  }

  /// Tensors that fit the last cache are most likely still there.
  [[nodiscard]] double memory_rate(double bytes) const {
    return rates_.memory_bytes * (bytes < rates_.cached_bytes ? 2 : 1);
  }

  [[nodiscard]] double vector_cycles(const Work& work) const {
    return work.operations / rates_.operations + work.exponentials / rates_.exponentials;
  }

  /// The bytes that a step moves to and from the L2 cache. Blocks that only accumulate keep in
  /// step, so the hardware merges their requests for a tile, unless it is multicast. But they all
  /// ask at once, and the cache cannot give every processor its full rate.
  [[nodiscard]] double cache_traffic(int processors) const {
    const double crowding = std::max(1.0, 1.8 * std::min(blocks() / processors, 1.0));
    const double places = processors * chosen_.occupancy;
    // Later waves drift apart, and so do the parts of a split sum.
    const double never_merged = blocks() > places || chosen_.splits > 1 ? 0.45 : 0.3;
    const auto columns = static_cast<double>(std::max<int64_t>(work_.grid[0], 1));
    const double high =
        std::clamp<double>(work_.grid[1], 1, std::max<double>(chosen_.band, places / columns));
    const std::array readers{std::clamp(places / high, 1.0, columns), high};
    const std::array cluster{chosen_.cluster_x, chosen_.cluster_y};
    double bytes = work_.step.loaded_bytes + work_.step.stored_bytes;
    for (const size_t i : {0, 1}) {
      const double share = habits_.only_accumulates && cluster.at(i) == 1
                               ? std::lerp(1 / std::sqrt(readers.at(i)), 1.0, never_merged)
                               : 1.0 / cluster.at(i);
      bytes -= work_.step.common_bytes.at(i) * (1 - share);
    }
    return bytes * (habits_.only_accumulates ? crowding : 1);
  }

  /// The bytes that a step writes to shared memory and reads from it.
  [[nodiscard]] double shared_traffic() const {
    const double warps = static_cast<double>(chosen_.threads) / target_.lanes;
    double elements = 0;
    for (const auto& [m, n, k, a_is_fragment, a_is_resident] : work_.step.products) {
      const bool a_is_held = a_is_fragment || (a_is_resident && chosen_.held_operands != 0);
      if (target_.warpgroup_gemm) {
        const double columns = columns_of_wgmma(m, n);
        const double rows = m * n / columns;
        elements += rows / 64 * columns * k + (a_is_held ? 0 : rows * k);
      } else {  // Warps split the rows, or else take squares.
        elements += a_is_held ? warps * n * k : 2 * std::sqrt(warps * m * n) * k;
      }
    }
    return elements * size_in_bytes(problem_.dtype) + fit_.written_share * work_.streamed_bytes +
           work_.exchanged_bytes;
  }

  /// ptxas holds each single wgmma to the registers that a thread has before the warpgroups trade.
  [[nodiscard]] bool fits_at_launch() const {
    const int at_launch = target_.registers / chosen_.occupancy / (chosen_.threads + 128);
    return !target_.warpgroup_gemm || !problem_.is_plain() ||
           std::ranges::all_of(work_.step.products, [&](const Work::Product& product) {
             return columns_of_wgmma(product.m, product.n) / 2 + 26 <= at_launch;
           });
  }

  /// Tiles wait in slots where they are copied asynchronously, and otherwise in registers.
  [[nodiscard]] Estimate footprint() const {
    constexpr int kForAddresses = 24;
    constexpr int kForStores = 64;  // Bytes a thread, through which results leave.
    const bool rings = target_.async_copies && problem_.aligned;
    const double held = chosen_.held_operands != 0 ? work_.resident_bytes : 0;
    const double in_registers = work_.carried_bytes +
                                habits_.register_growth * work_.passing_bytes + held +
                                (rings ? 0 : work_.streamed_bytes);
    const double in_shared = work_.streamed_bytes * (rings ? chosen_.stages : 1) +
                             work_.resident_bytes - (target_.tensor_copies ? 0 : held) +
                             work_.exchanged_bytes +
                             (rings && target_.tensor_copies ? kForStores * chosen_.threads : 0);
    Estimate result{
        .registers = static_cast<int>(in_registers / 4 / chosen_.threads) + kForAddresses,
        .shared_bytes = static_cast<int64_t>(in_shared)};
    const int blocks = std::max(chosen_.occupancy, chosen_.waves_per_simd);
    if (result.registers > target_.registers_for(chosen_.threads, blocks) || !fits_at_launch())
      result.objection = "too many registers";
    if (result.shared_bytes > target_.shared_bytes_for(blocks))
      result.objection = "too much shared memory";
    return result;
  }

  const Workload& work_;
  const Configuration& chosen_;
  const Problem& problem_;
  const Target& target_;
  const Rates& rates_;
  Habits habits_;
  const Fit& fit_;
};

}  // namespace

Estimate estimate(const Workload& workload, const Configuration& configuration, const Task& task) {
  const Estimator estimator(workload, configuration, task.problem, *task.target);
  return task.target->platform == Platform::Cpu ? estimator.on_cpu(task.processors)
                                                : estimator.on_gpu(task.processors);
}

}  // namespace tlt
