#include "tuning/even_step.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "support/arithmetic.h"

namespace tlt {
namespace {

using Kind = Instruction::Kind;
using Loop = std::vector<Instruction>;

constexpr int kWidest = 4;  // The dwords that one access moves for a lane.

// What the tile program does not show, as counted in compiled loops.
constexpr int kScalarsOfAStep = 16;
constexpr int kVectorsOfASoftmax = 32;  // For the rows' statistics, and to transpose an operand.
constexpr int kVectorsOfAnOption = 8;   // For each score. Dropout takes 16, and a mask far fewer.

/// The instructions of one wave.
struct Counts {
  int waves = 0;
  int mfmas = 0;
  int mfma_cycles = 0;
  int vectors = 0;
  int exponentials = 0;
  int reads = 0;
  int writes = 0;
  int loads = 0;
  int load_dwords = 0;
  int stores = 0;  ///< With the atomics, which take as long for a single dword.

  auto operator<=>(const Counts&) const = default;
};

/// As layout inference chooses: the large MFMA beside a softmax or a crowded accumulator.
int mfma_rows(const Work& step, DType dtype, int threads, int waves) {
  constexpr double kCrowded = 128;  // Registers of each thread.
  if (!is_narrow_float(dtype) || step.products.empty()) return 16;
  double results = 0;
  for (const Work::Product& product : step.products) {
    if (std::fmod(product.n, 32) != 0) return 16;
    results += product.m * product.n;
  }
  if (step.reduces || step.exponentials > 0) return step.products.front().m >= 32 * waves ? 32 : 16;
  return results > kCrowded * threads ? 32 : 16;
}

/// The elements that a wave reads from LDS. The waves divide the rows of a left operand that they
/// hold, and otherwise take the squarest parts that consist of whole MFMAs.
double elements_read(const Work::Product& product, int waves, int rows) {
  if (product.a_is_fragment || product.a_is_resident) return product.n * product.k;
  double fewest = product.m + product.n;
  for (int down = 1; down <= waves; down *= 2) {
    const double m = product.m / down;
    const double n = product.n * down / waves;
    if (std::fmod(m, rows) == 0 && std::fmod(n, rows) == 0) fewest = std::min(fewest, m + n);
  }
  return fewest * product.k;
}

Counts count(const Workload& workload, const Problem& problem, int threads, const Target& target) {
  const Work& step = workload.step;
  const DType operands = target.multiplied_as(problem.dtype);
  const int element = size_in_bytes(operands);
  const int waves = threads / target.lanes;
  const MatrixInstruction& row =
      *target.instruction_for(operands, mfma_rows(step, operands, threads, waves));
  const auto for_a_thread = [&](double total) {
    return static_cast<int>(std::ceil(total / threads));
  };

  double products = 0;
  double read = 0;
  for (const Work::Product& product : step.products) {
    products += product.m * product.n * product.k;
    read += waves * elements_read(product, waves, static_cast<int>(row.m())) *
            (row.doubles_operands ? 2 : 1);
  }
  const int load_bytes = problem.aligned ? 4 * kWidest : element;
  Counts counts{
      .waves = waves,
      .mfmas =
          for_a_thread(products * target.lanes / static_cast<double>(row.m() * row.n() * row.k())),
      .mfma_cycles = row.cycles,
      .vectors = for_a_thread(step.operations),
      .exponentials = for_a_thread(step.exponentials),
      .reads = for_a_thread(read * element / (4 * kWidest)),
      .writes = for_a_thread((workload.streamed_bytes + workload.exchanged_bytes) / (4 * kWidest)),
      .loads = for_a_thread(step.loaded_bytes / load_bytes),
      .load_dwords = problem.aligned ? kWidest : 1,
      .stores = for_a_thread(step.added_bytes / 4 +
                             (step.stored_bytes - step.added_bytes) / (4 * kWidest))};
  counts.vectors += counts.loads + counts.stores;  // Their addresses.
  if (problem.dtype == DType::BFloat16 && !target.rounds_bfloat16)
    counts.vectors += for_a_thread(step.conversions);
  if (counts.exponentials > 0)
    counts.vectors +=
        kVectorsOfASoftmax + (problem.elaborate ? kVectorsOfAnOption * counts.exponentials : 0);
  return counts;
}

/// Keeps the order within each part, and spreads each over the whole.
Loop spread(const std::vector<Loop>& parts) {
  std::vector<std::pair<double, Instruction>> placed;
  for (const Loop& part : parts) {
    for (size_t i = 0; i < part.size(); ++i)
      placed.emplace_back(static_cast<double>(i) / static_cast<double>(part.size()), part[i]);
  }
  std::ranges::stable_sort(placed, {}, [](const auto& each) { return each.first; });
  Loop loop;
  for (const auto& [place, instruction] : placed) loop.push_back(instruction);
  return loop;
}

/// LDS holds one step's tiles. They are read, and then replaced by those loaded a step before.
Loop accesses(const Counts& counts) {
  constexpr int kReadsAhead = 4;
  const Instruction await_read{.kind = Kind::Wait, .shared_left = kReadsAhead};
  const auto for_a_write = static_cast<int>(ceil_div(counts.loads, std::max(counts.writes, 1)));
  const Instruction await_load{.kind = Kind::Wait,
                               .memory_left = counts.loads + counts.stores - for_a_write};
  Loop loop = spread({Loop(counts.reads, {Kind::SharedRead, kWidest}),
                      Loop(counts.reads / 2, await_read), Loop(counts.stores, {Kind::Store})});
  const Loop refill =
      spread({Loop(counts.writes, await_load), Loop(counts.writes, {Kind::SharedWrite, kWidest}),
              Loop(counts.loads, {Kind::Load, counts.load_dwords})});
  loop.insert(loop.end(), refill.begin(), refill.end());
  return loop;
}

/// The waves meet as soon as the last access of a kind is done, and nothing hides that wait.
void meet_after(Kind access, Loop& loop) {
  const auto last = std::ranges::find(loop.rbegin(), loop.rend(), access, &Instruction::kind);
  loop.insert(last.base(), {{.kind = Kind::Wait, .shared_left = 0}, {Kind::Barrier}});
}

Loop even_step(const Counts& counts) {
  Loop loop = spread({Loop(counts.mfmas, {Kind::Matrix, counts.mfma_cycles}), accesses(counts),
                      Loop(counts.vectors, {Kind::Vector}),
                      Loop(counts.exponentials, {Kind::Transcendental}),
                      Loop(kScalarsOfAStep + counts.loads, {Kind::Scalar})});
  meet_after(Kind::SharedRead, loop);
  meet_after(Kind::SharedWrite, loop);
  loop.push_back({Kind::Jump});
  return loop;
}

}  // namespace

LoopPrice price_even_step(const Workload& workload, const Problem& problem, int threads,
                          const Target& target) {
  // Most knobs, and all lengths, leave a step as it is, so few steps are ever priced.
  thread_local std::map<std::pair<const Target*, Counts>, LoopPrice> known;
  const Counts counts = count(workload, problem, threads, target);
  const auto found = known.find({&target, counts});
  if (found != known.end()) return found->second;
  return known[{&target, counts}] =
             price_loop(even_step(counts), counts.waves, unit_timings(target));
}

}  // namespace tlt
