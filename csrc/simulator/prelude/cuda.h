
// The simulator's version of the instructions that only NVIDIA has.
#define GRID_CONSTANT const

// ---- Threads ----

DEVICE i32 block_count() { return simulator::block().block_count(); }
DEVICE void follow_previous_kernel() {}
DEVICE void sync_cluster(SITE) { simulator::block().sync_cluster(site); }
DEVICE void sync_warp(SITE) { simulator::block().sync_warp(site); }
template <int Threads>
DEVICE void sync_threads(SITE) {
  simulator::block().sync_threads(Threads, site);
}
template <int Registers>
DEVICE void shrink_registers(SITE) {
  simulator::block().set_registers(Registers, false, site);
}
template <int Registers>
DEVICE void grow_registers(SITE) {
  simulator::block().set_registers(Registers, true, site);
}

// ---- Shared memory ----

template <class T>
DEVICE u32 address_of(Shared<T> place) {
  return place.offset;
}
template <class T>
DEVICE void store_matrices(Shared<T> row, const T* from, SITE) {
  static_assert(sizeof(T) == 2);
  simulator::block().store_matrices(row.offset, from, site);
}

template <int Count, int Transposed, class T>
DEVICE void load_matrices(T* to, Shared<T> row, SITE) {
  static_assert(sizeof(T) == 2 || !Transposed);
  simulator::block().load_matrices(to, row.offset, Count, Transposed != 0, site);
}

// ---- cp.async ----

template <int N, class T>
DEVICE void copy_async(Shared<T> to, const T* from, bool in_range, SITE) {
  static_assert(sizeof(T) * N >= 4);
  simulator::block().copy_async(to.offset, from, simulator::access_bytes<T, N>(), in_range, site);
}
DEVICE void copy_async_commit() { simulator::block().copy_async_commit(); }
template <int Pending>
DEVICE void copy_async_wait() {
  simulator::block().copy_async_wait(Pending);
}

// ---- Transaction barriers ----

DEVICE void mbarrier_init(Shared<u64> barrier, i32 arrivals, SITE) {
  simulator::block().mbarrier_init(barrier.offset, arrivals, site);
}
DEVICE void mbarrier_arrive(Shared<u64> barrier, SITE) {
  simulator::block().mbarrier_arrive(barrier.offset, 0, site);
}
DEVICE void mbarrier_arrive_in(Shared<u64> barrier, i32 rank, SITE) {
  simulator::block().mbarrier_arrive_in(barrier.offset, rank, site);
}
DEVICE void mbarrier_expect(Shared<u64> barrier, i32 bytes, SITE) {
  simulator::block().mbarrier_arrive(barrier.offset, bytes, site);
}
DEVICE void mbarrier_wait(Shared<u64> barrier, i32 parity, SITE) {
  simulator::block().mbarrier_wait(barrier.offset, parity, site);
}
DEVICE void fence_async() { simulator::block().fence_async(); }

// ---- TMA ----

struct TensorMap {
  const simulator::TensorMap* encoded;
};

DEVICE void prefetch_map(const TensorMap&) {}
template <class T>
DEVICE void tma_load(Shared<T> to, const TensorMap& map, Shared<u64> barrier, i32 x, i32 y, i32 z,
                     i32 w, SITE) {
  simulator::block().tma_load({map.encoded, to.offset, sizeof(T), {x, y, z, w}}, barrier.offset,
                              site);
}
template <int Blocks, class T>
DEVICE void tma_multicast(Shared<T> to, const TensorMap& map, Shared<u64> barrier, i32 x, i32 y,
                          i32 z, i32 w, SITE) {
  simulator::block().tma_multicast({map.encoded, to.offset, sizeof(T), {x, y, z, w}},
                                   barrier.offset, Blocks, site);
}
template <class T>
DEVICE void tma_store(const TensorMap& map, Shared<T> from, i32 x, i32 y, i32 z, i32 w, SITE) {
  simulator::block().tma_store({map.encoded, from.offset, sizeof(T), {x, y, z, w}}, false, site);
}
template <class T>
DEVICE void tma_add(const TensorMap& map, Shared<T> from, i32 x, i32 y, i32 z, i32 w, SITE) {
  simulator::block().tma_store({map.encoded, from.offset, sizeof(T), {x, y, z, w}}, true, site);
}
DEVICE void tma_commit() { simulator::block().tma_commit(); }
template <int Pending>
DEVICE void tma_wait_read(SITE) {
  simulator::block().tma_wait_read(Pending, site);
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
DEVICE void wgmma_fence(SITE) { simulator::block().wgmma_fence(site); }
DEVICE void wgmma_commit(SITE) { simulator::block().wgmma_commit(site); }
template <int Pending>
DEVICE void wgmma_wait(SITE) {
  simulator::block().wgmma_wait(Pending, site);
}
template <int N, class T>
DEVICE void pin(T*) {}
template <int N>
DEVICE void keep_operand(const void*) {}

#define DEFINE_WGMMA(T, element)                                                                  \
  template <int N, int TransposeA, int TransposeB>                                                \
  DEVICE void wgmma_ss_##T(f32* c, u64 a, u64 b, bool accumulate, SITE) {                         \
    simulator::block().wgmma(                                                                     \
        {element, N, TransposeA != 0, TransposeB != 0, accumulate, c, nullptr, a, b}, site);      \
  }                                                                                               \
  template <int N, int TransposeB>                                                                \
  DEVICE void wgmma_rs_##T(f32* c, const T* a, u64 b, bool accumulate, SITE) {                    \
    simulator::block().wgmma({element, N, false, TransposeB != 0, accumulate, c, a, 0, b}, site); \
  }
DEFINE_WGMMA(f16, simulator::Element::Float16)
DEFINE_WGMMA(bf16, simulator::Element::BFloat16)
template <int N>
DEVICE void wgmma_ss_f8(f32* c, u64 a, u64 b, bool accumulate, SITE) {
  simulator::block().wgmma(
      {simulator::Element::Float8, N, false, false, accumulate, c, nullptr, a, b}, site);
}
