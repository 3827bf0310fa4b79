#include "backends/hip/order/frames.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <span>
#include <utility>

#include "backends/hip/order/price.h"

namespace tlt {
namespace {

constexpr int kQuickSweeps = 2;
constexpr int kFinalSweeps = 12;
constexpr size_t kKeptOrders = 6;
constexpr size_t kRefinedOrders = 3;
constexpr int kPlaces = 10;  // At which barriers are first tried.
constexpr size_t kMostBarriers = 4;
constexpr size_t kMostEffort = 600'000;  // In operations that were placed.
constexpr double kLagLoss = 0.015;       // The share of a step that pays for a copy of the loop.

Frame as_written(const StepGraph& graph) {
  Frame frame{{}, graph.barriers};
  for (int number = 0; number < std::ssize(graph.gemms); ++number) frame.gemms.push_back({number});
  return frame;
}

int products_of(const StepGraph& graph) {
  int products = 0;
  for (const std::vector<int>& gemm : graph.gemms) products += static_cast<int>(gemm.size());
  return products;
}

/// One gemm goes elsewhere, or to another step. The first one stays, since a loop has no start.
std::vector<Frame> with_gemm_moved(const Frame& frame, int most_lag) {
  std::vector<Frame> frames;
  for (ptrdiff_t from = 1; from < std::ssize(frame.gemms); ++from) {
    for (ptrdiff_t to = 1; to < std::ssize(frame.gemms); ++to) {
      for (int lag = 0; lag <= most_lag; ++lag) {
        std::vector<Frame::Gemm>& gemms = frames.emplace_back(frame).gemms;
        gemms.erase(gemms.begin() + from);
        gemms.insert(gemms.begin() + to, {frame.gemms[from].number, lag});
      }
    }
  }
  // A gemm that runs late can take its followers along.
  for (size_t first = 1; first + 1 < frame.gemms.size() && most_lag > 0; ++first) {
    for (Frame::Gemm& gemm : std::span(frames.emplace_back(frame).gemms).subspan(first))
      gemm.lag = 1;
  }
  return frames;
}

/// One barrier goes `distance` MFMAs either way, or goes altogether.
std::vector<Frame> with_barrier_moved(const Frame& frame, int distance, int products) {
  std::vector<Frame> frames;
  for (ptrdiff_t i = 0; i < std::ssize(*frame.barriers); ++i) {
    for (const int move : {distance, products - distance, 0}) {
      std::vector<int>& barriers = *frames.emplace_back(frame).barriers;
      barriers[i] = (barriers[i] + move) % products;
      if (move == 0) barriers.erase(barriers.begin() + i);
      std::ranges::sort(barriers);
    }
  }
  return frames;
}

class Search {
 public:
  Search(const StepGraph& graph, const Limits& limits)
      : graph_(graph), limits_(limits), timings_(limits.timings), products_(products_of(graph)) {
    // These are guesses, and hold only at rest. An order must stay good under load.
    timings_.load_latency *= 2;
    timings_.store_latency *= 2;
    timings_.shared_latency *= 2;
  }

  /// The rough cost finds a few good frames. The model of the unit then tells them apart.
  Placement run() {
    std::vector<Frame> found{as_written(graph_)};
    for (const Frame& order : best_orders()) found.push_back(with_barriers(order));
    const auto rough = [&](const Frame& frame) { return cost_of(frame); };
    const auto exact = [&](const Frame& frame) { return price_of(frame); };
    const int first = std::max(products_ / kPlaces / 2, 1);
    for (Frame& frame : found) frame = move_barriers(frame, first, first, rough);
    std::multimap<double, Frame> ranked;
    for (const Frame& frame : found) ranked.emplace(exact(frame), frame);
    for (const auto& [cycles, frame] : ranked | std::views::take(kRefinedOrders))
      move_barriers(frame, first, 1, exact);
    const Frame best =
        std::ranges::min_element(prices_, {}, [](const auto& each) { return each.second; })->first;
    // The weights are rough too, so each in turn tries other values.
    for (int round = 0; round < 2; ++round) {
      vary(best, &Limits::evenness, {0.03, 0.07, 0.3, 0.6, 1.2});
      vary(best, &Limits::haste, {0.05, 0.12, 0.6, 1.2});
      vary(best, &Limits::thrift, {0.25, 2, 4, 16});
    }
    if (limits_.most_lag > 0) {
      limits_.most_lag = 0;
      weigh(place(graph_, best, limits_, kFinalSweeps));
    }
    if (limits_.waves > 1 && timings_.matrix_overlaps && !best.barriers->empty() &&
        !best_.anchors.empty()) {
      for (const int priorities : {2, 3, 4}) {
        Placement fair = best_;
        fair.priorities = priorities;
        weigh(std::move(fair));
      }
    }
    return std::move(best_);
  }

 private:
  double cost_of(const Frame& frame) {
    if (const auto known = costs_.find(frame); known != costs_.end()) return known->second;
    std::optional<Placement> placed;
    if (effort_ < kMostEffort || frame == as_written(graph_))
      placed = place(graph_, frame, limits_, kQuickSweeps);
    effort_ += graph_.operations.size() / (placed ? 1 : 8);
    return costs_[frame] = placed ? placed->cost : INFINITY;
  }

  double price_of(const Frame& frame) {
    const auto [known, is_new] = prices_.try_emplace(frame, INFINITY);
    if (is_new) known->second = weigh(place(graph_, frame, limits_, kFinalSweeps / 2));
    return known->second;
  }

  void vary(const Frame& frame, double Limits::* weight, std::initializer_list<double> values) {
    Limits limits = limits_;
    for (const double value : values) {
      limits.*weight = value;
      const double least = best_.cost;
      if (weigh(place(graph_, frame, limits, kFinalSweeps)) < least) limits_ = limits;
    }
  }

  /// Keeps the cheapest placement.
  double weigh(std::optional<Placement> placed) {
    if (!placed) return INFINITY;
    const double cycles = price(graph_, *placed, limits_, timings_).cycles;
    const double cost = cycles * (placed->needs_copy(graph_) ? 1 + kLagLoss : 1) +
                        kSpilledRegister * std::max(placed->registers - limits_.registers, 0);
    placed->cost = cost;
    if (best_.anchors.empty() || cost < best_.cost) best_ = std::move(*placed);
    return cost;
  }

  Frame cheapest(const std::vector<Frame>& frames) {
    return std::ranges::min(frames, {}, [&](const Frame& frame) { return cost_of(frame); });
  }

  static Frame descend(Frame frame, const auto& neighbours, const auto& cost) {
    double least = cost(frame);
    for (bool gains = true; std::exchange(gains, false);) {
      for (const Frame& other : neighbours(frame)) {
        if (cost(other) >= least) continue;
        least = cost(frame = other);
        gains = true;
      }
    }
    return frame;
  }

  Frame move_barriers(Frame frame, int most, int least, const auto& cost) const {
    for (int distance = most; distance >= least; distance /= 2) {
      const auto moves = [&](const Frame& each) {
        return with_barrier_moved(each, distance, products_);
      };
      frame = descend(frame, moves, cost);
    }
    return frame;
  }

  std::vector<Frame> best_orders() {
    descend(
        {as_written(graph_).gemms},
        [&](const Frame& frame) { return with_gemm_moved(frame, limits_.most_lag); },
        [&](const Frame& frame) { return cost_of(frame); });
    std::multimap<double, const Frame*> ranked;
    for (const auto& [frame, cost] : costs_) ranked.emplace(cost, &frame);
    std::vector<Frame> orders;
    for (const auto& [cost, frame] : ranked) {
      if (cost < INFINITY && orders.size() < kKeptOrders) orders.push_back(*frame);
    }
    return orders;
  }

  /// Tries every set of evenly spaced places, from the smallest up to the first size that works.
  Frame with_barriers(Frame order) {
    order.barriers.emplace();
    std::vector<Frame> frames{order};
    while (cost_of(cheapest(frames)) == INFINITY && frames[0].barriers->size() < kMostBarriers) {
      std::vector<Frame> larger;
      for (const Frame& frame : frames) {
        for (int place = 0; place < kPlaces; ++place) {
          const int barrier = (2 * place + 1) * products_ / (2 * kPlaces);
          if (frame.barriers->empty() || barrier > frame.barriers->back())
            larger.emplace_back(frame).barriers->push_back(barrier);
        }
      }
      if (larger.empty()) break;
      frames = std::move(larger);
    }
    return cheapest(frames);
  }

  const StepGraph& graph_;
  Limits limits_;
  UnitTimings timings_;
  int products_;
  Placement best_;
  std::map<Frame, double> prices_;
  std::map<Frame, double> costs_;
  size_t effort_ = 0;
};

}  // namespace

std::optional<Placement> best_placement(const StepGraph& graph, const Limits& limits) {
  Placement best = Search(graph, limits).run();
  return best.anchors.empty() ? std::nullopt : std::optional(std::move(best));
}

std::optional<Placement> random_placement(const StepGraph& graph, const Limits& limits, int seed) {
  constexpr int kMoves = 24;
  std::minstd_rand draw(seed);
  const int products = products_of(graph);
  Frame frame = as_written(graph);
  std::optional<Placement> placed = place_at_random(graph, frame, limits, draw);
  for (int move = 0; move < kMoves; ++move) {
    const std::vector<Frame> frames =
        draw() % 2 == 0
            ? with_gemm_moved(frame, limits.most_lag)
            : with_barrier_moved(frame, 1 + static_cast<int>(draw() % products), products);
    if (frames.empty()) continue;
    const Frame& moved = frames[draw() % frames.size()];
    if (std::optional<Placement> other = place_at_random(graph, moved, limits, draw)) {
      placed = std::move(other);
      frame = moved;
    }
  }
  return placed;
}

}  // namespace tlt
