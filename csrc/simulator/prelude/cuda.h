
// The simulator's version of the instructions that only NVIDIA has.
#define GRID_CONSTANT const
// CUDA's library differs from these only in the last bits.
#define expf exp_f32
#define logf log_f32

// ---- Threads ----

DEVICE i32 block_count() { return simulator::block().block_count(); }
DEVICE void follow_previous_kernel() {}
DEVICE void check_shared_start() {}
DEVICE void sync_cluster(SITE) { SIMULATOR.sync_cluster(); }
DEVICE void sync_warp(SITE) { SIMULATOR.sync_warp(); }
template <int Threads>
DEVICE void sync_threads(i32 barrier, SITE) {
  SIMULATOR.meet_at(barrier, Threads, true);
}
template <int Threads>
DEVICE void arrive_threads(i32 barrier, SITE) {
  SIMULATOR.meet_at(barrier, Threads, false);
}
template <int Registers>
DEVICE void shrink_registers(SITE) {
  SIMULATOR.set_registers(Registers, false);
}
template <int Registers>
DEVICE void grow_registers(SITE) {
  SIMULATOR.set_registers(Registers, true);
}

// ---- Pairs of 16-bit floats ----

DEVICE u32 mask_and_set(u32 value, u32 mask, u32 bits) { return (value & mask) | bits; }
template <class T>
DEVICE u32 to_pair(T low, T high) {
  return low.bits | u32{high.bits} << 16;
}
template <class T>
DEVICE void write_pair(T* to, u32 pair) {
  to[0].bits = static_cast<u16>(pair);
  to[1].bits = static_cast<u16>(pair >> 16);
}
// It rounds twice, which is right for a plain product or a plain sum.
template <int IsBrainFloat>
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) -> u32 {
    const auto wide = [&](u32 pair) {
      const auto bits = static_cast<u16>(pair >> shift);
      return IsBrainFloat ? to_f32(bf16{bits}) : to_f32(f16{bits});
    };
    const f32 result = fma_f32(wide(a), wide(b), wide(c));
    return IsBrainFloat ? to_bf16(result).bits : to_f16(result).bits;
  };
  return half(0) | half(16) << 16;
}

// ---- Shared memory ----

template <class T>
DEVICE u32 address_of(Shared<T> place) {
  return place.offset;
}
template <int Transposed = 0, class T>
DEVICE void store_matrices(Shared<T> row, const T* from, SITE) {
  static_assert(sizeof(T) == 2);
  SIMULATOR.store_matrices(row.offset, from, Transposed != 0);
}

template <int Count, int Transposed, class T>
DEVICE void load_matrices(T* to, Shared<T> row, SITE) {
  static_assert(sizeof(T) == 2 || !Transposed);
  SIMULATOR.load_matrices(to, row.offset, Count, Transposed != 0);
}

// ---- cp.async ----

template <int N, class T>
DEVICE void copy_async(Shared<T> to, const T* from, bool in_range, SITE) {
  static_assert(sizeof(T) * N >= 4);
  SIMULATOR.copy_async(to.offset, from, simulator::access_bytes<T, N>(), in_range);
}
DEVICE void copy_async_commit() { simulator::block().copy_async_commit(); }
template <int Pending>
DEVICE void copy_async_wait() {
  simulator::block().copy_async_wait(Pending);
}

// ---- Transaction barriers ----

DEVICE void mbarrier_init(Shared<u64> barrier, i32 arrivals, SITE) {
  SIMULATOR.mbarrier_init(barrier.offset, arrivals);
}
DEVICE void mbarrier_arrive(Shared<u64> barrier, SITE) {
  SIMULATOR.mbarrier_arrive(barrier.offset, 0);
}
DEVICE void copy_async_arrive(Shared<u64> barrier, SITE) {
  SIMULATOR.copy_async_arrive(barrier.offset);
}
DEVICE void mbarrier_arrive_in(Shared<u64> barrier, i32 rank, SITE) {
  SIMULATOR.mbarrier_arrive_in(barrier.offset, rank);
}
DEVICE void mbarrier_expect(Shared<u64> barrier, i32 bytes, SITE) {
  SIMULATOR.mbarrier_arrive(barrier.offset, bytes);
}
DEVICE void mbarrier_wait(Shared<u64> barrier, i32 parity, SITE) {
  SIMULATOR.mbarrier_wait(barrier.offset, parity);
}
DEVICE bool warp_leader() { return simulator::block().lane_index() == 0; }
DEVICE void fence_async() { simulator::block().fence_async(); }
DEVICE void fence_copies() { simulator::block().fence_copies(); }

// ---- TMA ----

struct TensorMap {
  u64 encoded[16];
};

DEVICE void prefetch_map(const TensorMap&) {}
template <class T>
DEVICE void tma_load(Shared<T> to, const TensorMap& map, Shared<u64> barrier, i32 x, i32 y, i32 z,
                     i32 w, SITE) {
  SIMULATOR.tma_load({map.encoded, to.offset, sizeof(T), {x, y, z, w}}, barrier.offset);
}
template <int Blocks, class T>
DEVICE void tma_multicast(Shared<T> to, const TensorMap& map, Shared<u64> barrier, i32 x, i32 y,
                          i32 z, i32 w, SITE) {
  SIMULATOR.tma_multicast({map.encoded, to.offset, sizeof(T), {x, y, z, w}}, barrier.offset,
                          Blocks);
}
template <class T>
DEVICE void tma_store(const TensorMap& map, Shared<T> from, i32 x, i32 y, i32 z, i32 w, SITE) {
  SIMULATOR.tma_store({map.encoded, from.offset, sizeof(T), {x, y, z, w}}, false);
}
template <class T>
DEVICE void tma_add(const TensorMap& map, Shared<T> from, i32 x, i32 y, i32 z, i32 w, SITE) {
  SIMULATOR.tma_store({map.encoded, from.offset, sizeof(T), {x, y, z, w}}, true);
}
DEVICE void tma_commit() { simulator::block().tma_commit(); }
template <int Pending>
DEVICE void tma_wait_read(SITE) {
  SIMULATOR.tma_wait_read(Pending);
}
DEVICE void tma_wait_written(SITE) { SIMULATOR.tma_wait_read(0); }

// ---- Counters ----

// Blocks run one after another, so a count that is too low stays so.
DEVICE void counter_wait(const i32* counter, i32 least, SITE) {
  i32 count;
  SIMULATOR.load_global(&count, counter, sizeof(count), true);
  if (count < least) SIMULATOR.abort("this waits for a block that has yet to start");
}
DEVICE void counter_raise(i32* counter, i32 by, SITE) {
  SIMULATOR.atomic_add_global(counter, &by, simulator::Element::Int32);
}

// ---- mma.sync ----

DEFINE_MATRIX_INSTRUCTION(mma_m16n8k16, f16, MmaM16N8K16)
DEFINE_MATRIX_INSTRUCTION(mma_m16n8k16, bf16, MmaM16N8K16)
DEFINE_MATRIX_INSTRUCTION(mma_m16n8k32_f8, f8, MmaM16N8K32)
DEFINE_MATRIX_INSTRUCTION(mma_m16n8k32_i8, i8, MmaM16N8K32)
DEFINE_MATRIX_INSTRUCTION(mma_m16n8k8_tf32, f32, MmaM16N8K8)

// ---- wgmma ----

template <int SwizzleBytes, int LeadingBytes, int StrideBytes, class T>
DEVICE u64 matrix_descriptor(Shared<T> start) {
  static_assert(SwizzleBytes == 32 || SwizzleBytes == 64 || SwizzleBytes == 128);
  static_assert(LeadingBytes % 16 == 0 && StrideBytes % 16 == 0);
  constexpr u64 mode = SwizzleBytes == 128 ? 1 : SwizzleBytes == 64 ? 2 : 3;
  return (address_of(start) & 0x3FFFF) >> 4 | u64{LeadingBytes >> 4} << 16 |
         u64{StrideBytes >> 4} << 32 | mode << 62;
}
DEVICE void wgmma_fence(SITE) { SIMULATOR.wgmma_fence(); }
DEVICE void wgmma_commit(SITE) { SIMULATOR.wgmma_commit(); }
DEVICE void end_overlap() {}
template <int Pending>
DEVICE void wgmma_wait(SITE) {
  SIMULATOR.wgmma_wait(Pending);
}
template <int N, class T>
DEVICE void pin(T*) {}
template <int N>
DEVICE void keep_operand(const void*) {}

#define DEFINE_WGMMA(T, element)                                                                   \
  template <int N, int TransposeA, int TransposeB>                                                 \
  DEVICE void wgmma_ss_##T(f32* c, u64 a, u64 b, bool accumulate, SITE) {                          \
    SIMULATOR.wgmma({element, N, TransposeA != 0, TransposeB != 0, accumulate, c, nullptr, a, b}); \
  }                                                                                                \
  template <int N, int TransposeB>                                                                 \
  DEVICE void wgmma_rs_##T(f32* c, const T* a, u64 b, bool accumulate, SITE) {                     \
    SIMULATOR.wgmma({element, N, false, TransposeB != 0, accumulate, c, a, 0, b});                 \
  }
DEFINE_WGMMA(f16, simulator::Element::Float16)
DEFINE_WGMMA(bf16, simulator::Element::BFloat16)
template <int N>
DEVICE void wgmma_ss_f8(f32* c, u64 a, u64 b, bool accumulate, SITE) {
  SIMULATOR.wgmma({simulator::Element::Float8, N, false, false, accumulate, c, nullptr, a, b});
}
