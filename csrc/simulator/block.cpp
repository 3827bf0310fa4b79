#include "simulator/block.h"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "simulator/async_copies.h"
#include "simulator/barrier.h"
#include "simulator/elements.h"
#include "simulator/matrix.h"
#include "simulator/mbarriers.h"
#include "simulator/tensor_map.h"
#include "simulator/warpgroups.h"
#include "simulator/wgmma.h"
#include "support/error.h"

namespace tlt::simulator {
namespace {

using Lanes = std::span<const Thread>;
constexpr int kMaxLanes = 64;
constexpr int kBarriers = 16;

void store_or_add(std::byte* to, const std::byte* from, uint32_t bytes,
                  std::optional<Element> added) {
  if (!added) {
    std::memcpy(to, from, bytes);
    return;
  }
  for (uint32_t byte = 0; byte < bytes; byte += bytes_of(*added)) {
    uint64_t addend = 0;
    std::memcpy(&addend, from + byte, bytes_of(*added));
    add_atomically(*added, to + byte, &addend);
  }
}

/// What each block has to itself.
struct Block {
  Block(const Launch& launch, int rank, Scheduler& scheduler, Ordering& ordering)
      : threads(scheduler.threads().subspan(static_cast<size_t>(rank) * launch.threads,
                                            launch.threads)),
        shared(launch.shared[rank]),
        copies(ordering),
        tma_stores(ordering),
        mbarriers(scheduler, ordering, shared),
        warpgroups(scheduler, threads, launch.lanes, launch.occupancy) {
    shared.forget();
  }

  std::span<Thread> threads;
  SharedMemory& shared;
  std::array<Barrier, kBarriers> barriers;  ///< The first is the whole block's.
  AsyncCopies copies;
  AsyncCopies tma_stores;
  Mbarriers mbarriers;
  Warpgroups warpgroups;
};

class Cluster final : public Services {
 public:
  Cluster(const Launch& launch, int first_block)
      : launch_(launch),
        first_block_(first_block),
        scheduler_(launch.threads * launch.cluster, launch.lanes),
        ordering_(launch.threads * launch.cluster) {
    for (int rank = 0; rank < launch.cluster; ++rank)
      blocks_.emplace_back(launch, rank, scheduler_, ordering_);
    for (int warp = 0; warp < scheduler_.warps(); ++warp) {
      wgmmas_.emplace_back(ordering_, launch.shared[warp * launch.lanes / launch.threads]);
    }
  }

  void run() {
    scheduler_.run([this] {
      launch_.kernel(*this);
      own_wgmmas().require_idle();
    });
    for (const Block& each : blocks_) {
      each.copies.finish("cp.async",
                         "has arrived; a copy_async_commit or a copy_async_wait is missing");
      for (const Barrier& barrier : each.barriers) barrier.finish();
      each.mbarriers.finish();
      each.tma_stores.finish(
          "TMA store", "has read its shared memory; a tma_commit or a tma_wait_read is missing");
      each.warpgroups.finish();
    }
    for (int warp = 0; warp < scheduler_.warps(); ++warp) launch_.banks.tally(warp);
  }

  // ---- Threads ----

  void enter(const char* instruction, Site site) override {
    scheduler_.current().instruction = instruction;
    scheduler_.current().site = site;
  }

  int lane_index() override { return scheduler_.current().lane; }
  int warp_index() override { return scheduler_.current().warp - block().threads.front().warp; }
  int block_index() override { return first_block_ + rank(); }
  int block_count() override { return launch_.blocks; }

  void sync_block() override { meet(block().barriers[0], launch_.threads, true); }

  void sync_cluster() override { meet(cluster_barrier_, launch_.threads * launch_.cluster, true); }

  void meet_at(int barrier, int threads, bool waits) override {
    require(barrier > 0 && barrier < kBarriers, "there is no barrier ", barrier);
    require(threads % launch_.lanes == 0 && threads <= launch_.threads, "a barrier among ", threads,
            " of ", launch_.threads, " threads needs whole warps");
    meet(block().barriers.at(barrier), threads, waits);
  }

  void sync_warp() override {
    with_warp(nullptr, [&](Lanes lanes) { synchronize(lanes); });
  }

  void shuffle_xor(void* value, int bytes, int distance) override {
    struct Shuffle {
      void* value;
      size_t source;
    };
    const Thread& thread = scheduler_.current();
    const Shuffle own{value, static_cast<size_t>(thread.lane ^ distance)};
    with_warp(&own, [&](Lanes lanes) {
      std::array<uint64_t, kMaxLanes> values{};
      for (const Thread& lane : lanes) {
        std::memcpy(&values[lane.lane], lane.brought<Shuffle>().value, bytes);
      }
      for (const Thread& lane : lanes) {
        const auto& [to, source] = lane.brought<Shuffle>();
        require(source < lanes.size(), "the warp has no lane ", source);
        std::memcpy(to, &values[source], bytes);
      }
    });
  }

  bool warp_any(bool value) override {
    bool* const vote = &value;
    with_warp(static_cast<const void*>(&vote), [](Lanes lanes) {
      bool any = false;
      for (const Thread& lane : lanes) any = any || *lane.brought<bool*>();
      for (const Thread& lane : lanes) *lane.brought<bool*>() = any;
    });
    return value;
  }

  void set_registers(int registers, bool grow) override {
    with_warpgroup(nullptr, registers,
                   [&](Lanes) { block().warpgroups.set_registers(registers, grow); });
  }

  void abort(const char* message) override { fail(message); }

  // ---- Arithmetic ----

  float widen_f16(uint16_t bits) override { return widen_float16(bits); }

  uint16_t narrow(Element element, float value, Site site) override {
    if (is_poisoned(value)) {
      enter("a conversion", site);
      fail("the value comes from a wgmma's accumulator in flight; a wgmma_wait is missing");
    }
    return simulator::narrow(element, value);
  }

  float exp2(float x) override {
    // Both GPUs flush this instruction's subnormal results.
    return x < std::numeric_limits<float>::min_exponent - 1 ? 0 : std::exp2(x);
  }
  float fma(float a, float b, float c) override { return std::fma(a, b, c); }
  float log2(float x) override { return std::log2(x); }
  float sqrt(float x) override { return std::sqrt(x); }
  float floor(float x) override { return std::floor(x); }

  // ---- Memory ----

  void load_global(void* to, const void* from, int bytes, bool in_range) override {
    if (in_range) {
      launch_.global.check_load(from, bytes);
      std::memcpy(to, from, bytes);
    } else {
      std::memset(to, 0, bytes);
    }
  }

  void store_global(void* to, const void* from, int bytes) override {
    launch_.global.check_store(to, bytes);
    std::memcpy(to, from, bytes);
  }

  void atomic_add_global(void* to, void* value, Element element) override {
    add_atomically(element, atomic_place_global(to, static_cast<int>(bytes_of(element))), value);
  }

  void* atomic_place_global(void* to, int bytes) override {
    launch_.global.check_store(to, bytes);
    return to;
  }

  void load_buffer(void* to, const void* base, uint32_t window, uint32_t offset,
                   int bytes) override {
    require(offset >= window || uint64_t{offset} + bytes <= window, bytes, " bytes at offset ",
            offset, " straddle the end of a window of ", window);
    load_global(to, static_cast<const std::byte*>(base) + offset, bytes, offset < window);
  }

  void load_shared(void* to, uint32_t address, int bytes) override {
    load(scheduler_.current(), to, address, bytes);
  }

  void store_shared(uint32_t address, const void* from, int bytes) override {
    store(scheduler_.current(), address, from, bytes);
  }

  void atomic_add_shared(uint32_t address, void* value, Element element) override {
    add_atomically(element, atomic_place_shared(address, static_cast<int>(bytes_of(element))),
                   value);
  }

  void* atomic_place_shared(uint32_t address, int bytes) override {
    const Thread& thread = scheduler_.current();
    block().shared.write(access_by(thread, Access::Kind::AtomicAdd, ordering_.now(thread.index)),
                         ordering_.past(thread.index), address, bytes);
    return block().shared.at(address);
  }

  void load_matrices(void* to, uint32_t address, int count, bool transposed) override {
    struct Operands {
      uint16_t* to;
      uint32_t address;
    };
    const Operands own{static_cast<uint16_t*>(to), address};
    with_warp(&own, [&](Lanes lanes) {
      for (int named = 0; named < 8 * count; ++named) {
        std::array<uint16_t, 8> row;
        load(lanes[named], &row, lanes[named].brought<Operands>().address, sizeof(row));
        for (int i = 0; i < 8; ++i) {
          const auto [across, along] =
              transposed ? std::pair(i, named % 8) : std::pair(named % 8, i);
          std::memcpy(
              lanes[4 * across + along / 2].brought<Operands>().to + (named / 8 * 2 + along % 2),
              &row[i], sizeof(row[i]));
        }
      }
    });
  }

  void store_matrices(uint32_t address, const void* from, bool transposed) override {
    using Elements = std::array<uint16_t, 8>;
    struct Operands {
      uint32_t address;
      Elements held;
    };
    Operands own{address, {}};
    std::memcpy(&own.held, from, sizeof(Elements));
    with_warp(&own, [&](Lanes lanes) {
      require(lanes.size() == 32, "the instruction needs 32 lanes, and this warp has ",
              lanes.size());
      for (const Thread& lane : lanes) {
        Elements row;
        for (int i = 0; i < 8; ++i) {
          const int place = transposed ? i * 8 + lane.lane % 8 : lane.lane % 8 * 8 + i;
          row[i] = lanes[place / 2].brought<Operands>().held[lane.lane / 8 * 2 + place % 2];
        }
        store(lane, lane.brought<Operands>().address, &row, sizeof(row));
      }
    });
  }

  // ---- cp.async ----

  void copy_async(uint32_t address, const void* from, int bytes, bool in_range) override {
    const Thread& thread = scheduler_.current();
    std::array<std::byte, kChunkBytes> data;
    load_global(data.data(), from, bytes, in_range);
    SharedMemory& shared = block().shared;
    const auto arrive = [=, &shared] { std::memcpy(shared.at(address), data.data(), bytes); };
    shared.write(block().copies.issue(thread, Access::Kind::AsyncCopy, arrive),
                 ordering_.past(thread.index), address, bytes);
    launch_.banks.note(thread, address, bytes, false);
  }

  void copy_async_commit() override { block().copies.commit(scheduler_.current()); }
  void copy_async_wait(int pending) override { block().copies.wait(scheduler_.current(), pending); }

  void copy_async_arrive(uint32_t barrier) override {
    auto [stamp, land] = block().copies.hand_over(scheduler_.current());
    block().mbarriers.arrive_with_copies(barrier, stamp, std::move(land));
  }

  // ---- Transaction barriers ----

  void mbarrier_init(uint32_t barrier, int arrivals) override {
    block().mbarriers.init(barrier, arrivals);
  }

  void mbarrier_arrive(uint32_t barrier, int expected_bytes) override {
    block().mbarriers.arrive(barrier, expected_bytes);
  }

  void mbarrier_arrive_in(uint32_t barrier, int other) override {
    require(other >= 0 && other < launch_.cluster, "the cluster has no block ", other);
    blocks_[other].mbarriers.arrive(barrier, 0, other != rank());
  }

  void mbarrier_wait(uint32_t barrier, int parity) override {
    block().mbarriers.wait(barrier, parity);
  }

  void fence_async() override {
    ordering_.fence_async(scheduler_.current().index);
    fence_copies();
  }

  void fence_copies() override {
    block().copies.fence(scheduler_.current());
    block().mbarriers.fence_copies();
  }

  // ---- TMA ----
  // A copy is checked when it is issued, and moves its data as late as is legal: a load when a wait
  // on its mbarrier passes, a store in the tma_wait_read that covers it.

  void tma_load(const TensorCopy& copy, uint32_t barrier) override {
    load_box(block(), copy, barrier);
    ++launch_.statistics.tensor_copies;
  }

  void tma_multicast(const TensorCopy& copy, uint32_t barrier, int blocks) override {
    require(blocks <= launch_.cluster, "the cluster has fewer than ", blocks, " blocks");
    for (int other = 0; other < blocks; ++other) load_box(blocks_[other], copy, barrier);
    ++launch_.statistics.tensor_copies;
  }

  void tma_store(const TensorCopy& copy, bool add) override {
    for (const int coordinate : copy.coordinates) {
      require(coordinate >= 0, "a TMA store cannot start at the negative coordinate ", coordinate);
    }
    const auto& map = *static_cast<const TensorMap*>(copy.map);
    std::vector<TensorMap::Chunk> chunks = map.chunks(copy);
    std::erase_if(chunks, [](const TensorMap::Chunk& chunk) { return chunk.bytes == 0; });
    const auto added = add ? std::optional(map.element_to_add()) : std::nullopt;
    SharedMemory& shared = block().shared;
    const auto complete = [=, &shared] {
      for (const auto& [global, address, bytes] : chunks)
        store_or_add(global, shared.at(address), bytes, added);
    };
    const Thread& thread = scheduler_.current();
    const Access access = block().tma_stores.issue(thread, Access::Kind::TmaStore, complete);
    const Past past = ordering_.past(thread.index);
    for (const auto& [global, address, bytes] : chunks) {
      launch_.global.check_store(global, bytes);
      shared.read(access, past, address, bytes);
    }
    ++launch_.statistics.tensor_copies;
  }

  void tma_commit() override { block().tma_stores.commit(scheduler_.current()); }

  void tma_wait_read(int pending) override {
    block().tma_stores.wait(scheduler_.current(), pending);
  }

  // ---- Matrix instructions ----

  void multiply(const MatrixOperands& operands) override {
    with_warp(&operands, [&](Lanes lanes) {
      multiply_fragments(lanes);
      ++launch_.statistics.matrix_instructions;
    });
  }

  void wgmma(const WgmmaOperands& operands) override {
    const uint64_t addresses = operands.a_descriptor << 32 | (operands.b_descriptor & 0xffffffff);
    with_warpgroup(&operands, addresses, [&](Lanes lanes) {
      own_wgmmas().issue(lanes);
      ++launch_.statistics.matrix_instructions;
    });
  }

  void wgmma_fence() override {
    with_warpgroup(nullptr, 0, [&](Lanes) { own_wgmmas().fence(); });
  }

  void wgmma_commit() override {
    with_warpgroup(nullptr, 0, [&](Lanes) { own_wgmmas().commit(); });
  }

  void wgmma_wait(int pending) override {
    with_warpgroup(nullptr, pending, [&](Lanes lanes) { own_wgmmas().wait(lanes, pending); });
  }

 private:
  [[nodiscard]] int rank() const { return scheduler_.current().index / launch_.threads; }
  Block& block() { return blocks_[rank()]; }

  template <class Execute>
  void with_warp(const void* operands, Execute execute) {
    scheduler_.with_warp(operands, [&](Lanes lanes) {
      launch_.banks.tally(lanes.front().warp);
      execute(lanes);
    });
  }

  /// `uniform` stands for the operands that the whole warpgroup must agree on.
  template <class Execute>
  void with_warpgroup(const void* operands, uint64_t uniform, Execute execute) {
    with_warp(operands, [&](Lanes lanes) {
      block().warpgroups.note(lanes, uniform);
      execute(lanes);
    });
  }

  WgmmaQueue& own_wgmmas() { return wgmmas_[scheduler_.current().warp]; }

  void synchronize(Lanes threads) {
    ordering_.synchronize(threads.front().index, static_cast<int>(threads.size()));
  }

  void meet(Barrier& barrier, int threads, bool waits) {
    with_warp(nullptr,
              [&](Lanes lanes) { barrier.arrive(lanes, threads, waits, scheduler_, ordering_); });
  }

  void load(const Thread& thread, void* to, uint32_t address, int bytes) {
    SharedMemory& shared = block().shared;
    shared.read(access_by(thread, Access::Kind::Load, ordering_.now(thread.index)),
                ordering_.past(thread.index), address, bytes);
    launch_.banks.note(thread, address, bytes, true);
    std::memcpy(to, shared.at(address), bytes);
  }

  void store(const Thread& thread, uint32_t address, const void* from, int bytes) {
    SharedMemory& shared = block().shared;
    shared.write(access_by(thread, Access::Kind::Store, ordering_.now(thread.index)),
                 ordering_.past(thread.index), address, bytes);
    launch_.banks.note(thread, address, bytes, false);
    std::memcpy(shared.at(address), from, bytes);
  }

  void load_box(Block& into, const TensorCopy& copy, uint32_t barrier) {
    const auto chunks = static_cast<const TensorMap*>(copy.map)->chunks(copy);
    const auto land = [chunks, &shared = into.shared] {
      for (const auto& [global, address, bytes] : chunks) {
        std::memset(shared.at(address), 0, kChunkBytes);
        if (bytes > 0) std::memcpy(shared.at(address), global, bytes);
      }
    };
    const Stamp end =
        into.mbarriers.add_load(barrier, static_cast<int>(chunks.size() * kChunkBytes), land);
    const Thread& thread = scheduler_.current();
    const Access access = access_by(thread, Access::Kind::TmaLoad, end);
    const Past past = ordering_.past(thread.index);
    for (const auto& [global, address, bytes] : chunks) {
      if (bytes > 0) launch_.global.check_load(global, bytes);
      into.shared.write(access, past, address, kChunkBytes);
    }
  }

  const Launch& launch_;
  int first_block_;
  Scheduler scheduler_;
  Ordering ordering_;
  Barrier cluster_barrier_;
  std::deque<Block> blocks_;
  std::deque<WgmmaQueue> wgmmas_;  // By warp.
};

}  // namespace

void run_cluster(const Launch& launch, int first_block) { Cluster(launch, first_block).run(); }

}  // namespace tlt::simulator
