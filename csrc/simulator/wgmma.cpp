#include "simulator/wgmma.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "simulator/elements.h"
#include "simulator/matrix.h"
#include "support/error.h"

namespace tlt::simulator {
namespace {

constexpr int kRows = 16;   // Of one warp.
constexpr int kDepth = 16;  // Of 16-bit elements. Addresses count 8-bit ones in pairs.
constexpr int kMaxColumns = 256;
constexpr int kChunkElements = 8;

// Arithmetic sets a NaN's quiet bit and keeps its payload, which no 16-bit input can have.
constexpr uint32_t kPoison = 0x7fa5c3e1;
constexpr uint32_t kSignAndQuietBits = 0x80400000;

/// A 64-bit matrix descriptor, decoded.
struct Descriptor {
  explicit Descriptor(uint64_t bits)
      : start((bits & 0x3fff) << 4),
        leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4),
        width(bits >> 62 == 0 ? kChunkBytes : 256 >> (bits >> 62)) {
    require((bits & ~0xc0003fff3fff3fffULL) == 0,
            "a matrix descriptor's address has overflowed, or it has a base offset");
  }

  /// The address of element (r, k), where r counts along M or N: PTX's canonical layouts.
  [[nodiscard]] uint32_t address(bool mn_major, uint32_t r, uint32_t k) const {
    const bool is_swizzled = width > kChunkBytes;
    uint32_t offset = 0;
    if (mn_major) {
      offset = 2 * r % width + 2 * r / width * (is_swizzled ? leading : stride) + k % 8 * width +
               k / 8 * (is_swizzled ? stride : leading);
    } else {
      offset = r % 8 * width + r / 8 * stride + (is_swizzled ? 2 * k : k / 8 * leading);
    }
    return swizzled(start + offset, width);
  }

  /// The chunks of `count` rows or columns. Their elements come with k fastest if the operand is
  /// K-major, and with r fastest if not.
  [[nodiscard]] std::vector<uint32_t> chunks(bool mn_major, int first, int count) const {
    std::vector<uint32_t> result;
    result.reserve(count * kDepth / kChunkElements);
    for (int slow = 0; slow < (mn_major ? kDepth : count); ++slow) {
      for (int fast = 0; fast < (mn_major ? count : kDepth); fast += kChunkElements) {
        result.push_back(mn_major ? address(true, first + fast, slow)
                                  : address(false, first + slow, fast));
      }
    }
    return result;
  }

  uint32_t start;
  uint32_t leading;
  uint32_t stride;
  uint32_t width;  // Of the swizzle, or one chunk without.
};

/// The element that a lane holds in a slot of the accumulator, or of a in registers, as an index
/// into 16 rows stored column by column.
int fragment_index(int lane, int slot) {
  const int row = lane / 4 + slot / 2 % 2 * 8;
  const int column = slot / 4 * 8 + lane % 4 * 2 + slot % 2;
  return column * kRows + row;
}

}  // namespace

bool is_poisoned(float value) {
  return (std::bit_cast<uint32_t>(value) & ~kSignAndQuietBits) == kPoison;
}

void WgmmaQueue::fence() {
  ever_fenced_ = true;
  retired_since_fence_.clear();
}

void WgmmaQueue::issue(std::span<const Thread> lanes) {
  const Thread& leader = lanes.front();
  const auto& operands = leader.brought<WgmmaOperands>();
  require(operands.n >= 8 && operands.n <= kMaxColumns && operands.n % 8 == 0,
          "a wgmma has 8 to 256 columns in steps of 8, not ", operands.n);
  require(ever_fenced_ && std::ranges::count(retired_since_fence_, operands.c) == 0,
          "a wgmma_fence is missing before this accumulator's first wgmma");

  Instruction& instruction = in_flight_.emplace_back();
  instruction.operands = operands;
  instruction.site = leader.site;
  instruction.group = committed_ + 1;
  for (const Thread& lane : lanes) {
    const auto& own = lane.brought<WgmmaOperands>();
    require(own.a_descriptor == operands.a_descriptor &&
                own.b_descriptor == operands.b_descriptor && own.accumulate == operands.accumulate,
            "divergent warp: threads ", leader.index, " and ", lane.index,
            " give a wgmma different descriptors or flags");
    if (own.a_registers == nullptr) continue;
    instruction.a_registers[lane.lane] = own.a_registers;
    std::memcpy(&instruction.a_at_issue[lane.lane], own.a_registers, sizeof(Fragment));
  }
  if (operands.a_registers == nullptr) {
    instruction.a_chunks = Descriptor(operands.a_descriptor)
                               .chunks(operands.transpose_a, leader.warp % 4 * kRows, kRows);
  }
  instruction.b_chunks =
      Descriptor(operands.b_descriptor).chunks(operands.transpose_b, 0, operands.n);

  const Access access = access_by(leader, Access::Kind::Wgmma, {agent_, instruction.group});
  const Past past = ordering_.common_past(leader.index, kLanes);
  for (const uint32_t chunk : instruction.a_chunks) shared_.read(access, past, chunk, kChunkBytes);
  for (const uint32_t chunk : instruction.b_chunks) shared_.read(access, past, chunk, kChunkBytes);

  instruction.accumulator = &take_accumulator(lanes);
  ++instruction.accumulator->instructions;
}

void WgmmaQueue::wait(std::span<const Thread> lanes, int pending) {
  if (committed_ <= static_cast<uint32_t>(pending)) return;
  const Stamp done{agent_, committed_ - pending};
  while (!in_flight_.empty() && in_flight_.front().group <= done.time) {
    retire(in_flight_.front());
    in_flight_.pop_front();
  }
  ordering_.learn(lanes.front().index, kLanes, done);
}

void WgmmaQueue::require_idle() const {
  if (in_flight_.empty()) return;
  fail("the thread exits with the wgmma at ", in_flight_.front().site,
       " in flight; a wgmma_commit or a wgmma_wait is missing");
}

WgmmaQueue::Accumulator& WgmmaQueue::take_accumulator(std::span<const Thread> lanes) {
  const auto& operands = lanes.front().brought<WgmmaOperands>();
  const int slots = operands.n / 2;
  for (Accumulator& taken : accumulators_) {
    const float* first = taken.registers.front();
    if (first == operands.c && taken.n == operands.n) return taken;
    require(first + taken.n / 2 <= operands.c || operands.c + slots <= first,
            "the accumulator overlaps one of another shape in flight; a wgmma_wait is missing");
  }
  Accumulator& accumulator = accumulators_.emplace_back();
  accumulator.n = operands.n;
  accumulator.values.resize(static_cast<size_t>(kRows) * operands.n);
  for (const Thread& lane : lanes) {
    float* registers = accumulator.registers[lane.lane] = lane.brought<WgmmaOperands>().c;
    for (int slot = 0; slot < slots; ++slot) {
      accumulator.values[fragment_index(lane.lane, slot)] = registers[slot];
      registers[slot] = std::bit_cast<float>(kPoison);
    }
  }
  return accumulator;
}

void WgmmaQueue::give_back(Accumulator& accumulator, Site issued_at) {
  for (int lane = 0; lane < kLanes; ++lane) {
    float* registers = accumulator.registers[lane];
    for (int slot = 0; slot < accumulator.n / 2; ++slot) {
      if (std::bit_cast<uint32_t>(registers[slot]) != kPoison) {
        fail("lane ", lane, " wrote accumulator register ", slot, " of the wgmma at ", issued_at,
             " in flight; a wgmma_wait is missing");
      }
      registers[slot] = accumulator.values[fragment_index(lane, slot)];
    }
  }
  retired_since_fence_.push_back(accumulator.registers.front());
  accumulators_.remove_if([](const Accumulator& taken) { return taken.instructions == 0; });
}

void WgmmaQueue::read_chunks(Element element, const std::vector<uint32_t>& chunks,
                             float* values) const {
  std::array<uint16_t, size_t{kMaxColumns} * kDepth> halves;
  for (size_t i = 0; i < chunks.size(); ++i) {
    std::memcpy(&halves[i * kChunkElements], shared_.at(chunks[i]), kChunkBytes);
  }
  widen(element, halves.data(), values,
        static_cast<int>(chunks.size() * kChunkBytes / bytes_of(element)));
}

void WgmmaQueue::read_a(const Instruction& instruction, int depth, float* a) const {
  const WgmmaOperands& operands = instruction.operands;
  std::array<float, size_t{kRows} * 2 * kDepth> values;
  if (operands.a_registers == nullptr) {
    read_chunks(operands.element, instruction.a_chunks, values.data());
    for (int i = 0; i < kRows * depth; ++i) {
      a[operands.transpose_a ? i : i % depth * kRows + i / depth] = values[i];
    }
    return;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    const Fragment& fragment = instruction.a_at_issue[lane];
    require(std::memcmp(&fragment, instruction.a_registers[lane], sizeof(fragment)) == 0, "lane ",
            lane, " wrote the a registers of the wgmma at ", instruction.site,
            " in flight; a wgmma_wait is missing");
    widen(operands.element, fragment.data(), values.data(), kChunkElements);
    for (int slot = 0; slot < kChunkElements; ++slot) a[fragment_index(lane, slot)] = values[slot];
  }
}

void WgmmaQueue::retire(const Instruction& instruction) {
  const WgmmaOperands& operands = instruction.operands;
  std::array<float, size_t{kRows} * 2 * kDepth> a;
  std::array<float, size_t{kMaxColumns} * 2 * kDepth> b;
  const int depth = 2 * kDepth / static_cast<int>(bytes_of(operands.element));
  read_a(instruction, depth, a.data());
  read_chunks(operands.element, instruction.b_chunks, b.data());

  Accumulator& accumulator = *instruction.accumulator;
  if (!operands.accumulate) std::ranges::fill(accumulator.values, 0.F);
  const RightOperand right = operands.transpose_b ? RightOperand{b.data(), operands.n, 1}
                                                  : RightOperand{b.data(), 1, depth};
  multiply_add(accumulator.values.data(), a.data(), right, kRows, operands.n, depth);
  if (--accumulator.instructions == 0) give_back(accumulator, instruction.site);
}

}  // namespace tlt::simulator
