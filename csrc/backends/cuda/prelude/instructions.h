
// NVIDIA's instructions. The simulator replaces this part of a kernel's source.
// The back end defines KERNEL ahead of it.
#define DEVICE __device__ __forceinline__
#define GRID_CONSTANT const __grid_constant__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define PRINT printf
#define ABORT(cause, ...) __assertfail(cause, "tilelang_torch", __LINE__, __func__, 1)

extern __shared__ __align__(1024) char shared_memory[];

template <class To, class From>
DEVICE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// ---- Threads ----

DEVICE i32 lane_index() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the value is the same across the warp.
DEVICE i32 warp_index() { return __shfl_sync(~0U, threadIdx.x / 32, 0); }
DEVICE i32 block_index() { return blockIdx.x; }
DEVICE i32 block_count() { return gridDim.x; }

// Our kernels may start before the one ahead of them in the stream has ended, and set themselves up
// meanwhile. This waits for its end, so it comes before any access to a tensor. It also lets the
// next kernel start in the same way.
DEVICE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Ends the launch with an illegal access.
DEVICE void store_to_null() { asm volatile("st.volatile.global.u32 [%0], 0;" ::"l"(0ULL)); }

DEVICE void sync_block() { __syncthreads(); }
// A barrier among all threads of the cluster, after which their mbarriers are ready for each other.
DEVICE void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::
          : "memory");
}
DEVICE void sync_warp() { __syncwarp(); }
// One of 15 barriers, which opens when `Threads` threads have come. Those that only arrive go on.
template <int Threads>
DEVICE void sync_threads(i32 barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}
template <int Threads>
DEVICE void arrive_threads(i32 barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

template <class T>
DEVICE T shuffle_xor(T value, i32 lanes) {
  return __shfl_xor_sync(~0U, value, lanes);
}
// True in one lane. Unlike under a test of the lane's number, ptxas then keeps TMA's operands in
// uniform registers.
DEVICE bool warp_leader() {
  u32 leads;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(leads));
  return leads != 0;
}
DEVICE bool warp_any(bool value) { return __any_sync(~0U, value); }

// A whole warpgroup gives registers to the block's pool, or takes them from it.
template <int Registers>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// ---- Arithmetic. Conversions round to nearest even; minimum and maximum ignore a NaN. ----

DEVICE f32 to_f32(bf16 x) { return __uint_as_float(static_cast<u32>(x.bits) << 16); }
DEVICE f32 to_f32(f16 x) {
  f32 y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
DEVICE f16 to_f16(f32 x) {
  f16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}
DEVICE bf16 to_bf16(f32 x) {
  bf16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}
#if __CUDA_ARCH__ >= 890
#define CONVERTS_F8
DEVICE f8 to_f8(f32 x) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  return {static_cast<u8>(pair)};
}
#endif
DEVICE void convert_pair(f16* to, f32 first, f32 second) {
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(*reinterpret_cast<u32*>(to)) : "f"(second), "f"(first));
}
DEVICE void convert_pair(bf16* to, f32 first, f32 second) {
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
      : "=r"(*reinterpret_cast<u32*>(to))
      : "f"(second), "f"(first));
}
#if __CUDA_ARCH__ >= 890
DEVICE void widen_pair(f16* to, const f8* from) {
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
      : "=r"(*reinterpret_cast<u32*>(to))
      : "h"(*reinterpret_cast<const u16*>(from)));
}
DEVICE f32 to_f32(f8 x) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16{x.bits}));
  return to_f32(f16{static_cast<u16>(pair)});
}
DEVICE void widen_pair(bf16* to, const f8* from) {
  alignas(4) f16 halves[2];
  widen_pair(halves, from);
  // Nothing is rounded, so the upper halves of two float32 will do.
  asm("prmt.b32 %0, %1, %2, 0x7632;"
      : "=r"(*reinterpret_cast<u32*>(to))
      : "r"(bit_cast<u32>(to_f32(halves[0]))), "r"(bit_cast<u32>(to_f32(halves[1]))));
}
#endif
// a * b + c in each half, for bfloat16 or else float16.
template <int IsBrainFloat>
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (IsBrainFloat) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}
// value & mask | bits, in one instruction. Given two constants, the compiler would take two.
DEVICE u32 mask_and_set(u32 value, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
  return value;
}
template <class T>
DEVICE u32 to_pair(T low, T high) {
  u32 pair;
  asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(low.bits), "h"(high.bits));
  return pair;
}
template <class T>
DEVICE void write_pair(T* to, u32 pair) {
  *reinterpret_cast<u32*>(to) = pair;
}

DEVICE f32 exp2_f32(f32 x) {
  f32 y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE f32 reciprocal_f32(f32 x) {
  f32 y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE f32 fma_f32(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
DEVICE f32 log2_f32(f32 x) { return log2f(x); }
DEVICE f32 sqrt_f32(f32 x) { return sqrtf(x); }
DEVICE f32 floor_f32(f32 x) { return floorf(x); }
DEVICE f32 minimum(f32 a, f32 b) { return fminf(a, b); }
DEVICE f32 maximum(f32 a, f32 b) { return fmaxf(a, b); }
DEVICE f32 absolute(f32 a) { return fabsf(a); }

// ---- Memory. N elements are 1 to 16 bytes, and their address is a multiple of their size. ----

template <int Bytes>
struct Word;
template <>
struct Word<1> {
  using type = u8;
};
template <>
struct Word<2> {
  using type = u16;
};
template <>
struct Word<4> {
  using type = u32;
};
template <>
struct Word<8> {
  using type = uint2;
};
template <>
struct Word<16> {
  using type = uint4;
};
template <class T, int N>
using Bits = typename Word<sizeof(T) * N>::type;

// Out of range, a load gives zeros and a store is dropped.
template <int N, class T>
DEVICE void load_global(T* to, const T* from, bool in_range) {
  Bits<T, N> bits{};
  if (in_range) bits = *reinterpret_cast<const Bits<T, N>*>(from);
  *reinterpret_cast<Bits<T, N>*>(to) = bits;
}
template <int N, class T>
DEVICE void store_global(T* to, const T* from, bool in_range) {
  if (in_range) *reinterpret_cast<Bits<T, N>*>(to) = *reinterpret_cast<const Bits<T, N>*>(from);
}
// An atomic add returns what it found.
template <class T>
DEVICE T atomic_add_anywhere(T* to, T value) {
  if constexpr (sizeof(T) == 4) {
    return atomicAdd(to, value);
  } else {
    for (T seen = *to;;) {
      alignas(4) T sums[2];
      convert_pair(sums, to_f32(seen) + to_f32(value), 0);
      const u16 found = atomicCAS(&to->bits, seen.bits, sums[0].bits);
      if (found == seen.bits) return seen;
      seen.bits = found;
    }
  }
}
template <class T>
DEVICE T atomic_add_global(T* to, T value, bool in_range) {
  return in_range ? atomic_add_anywhere(to, value) : T{};
}
template <class T>
DEVICE T atomic_add_shared(Shared<T> to, T value) {
  return atomic_add_anywhere(reinterpret_cast<T*>(shared_memory + to.offset), value);
}
// Where Hopper's shared memory starts. ptxas would read that from a special register, and what it
// derives from such a value costs more instructions, most of all before a wgmma.
constexpr u32 SHARED_START = 1024;
DEVICE void check_shared_start() {
  if ((__cvta_generic_to_shared(shared_memory) & 0x3FFFF) != SHARED_START) store_to_null();
}
template <class T>
DEVICE void* pointer_to(Shared<T> place) {
  // In a cluster, an address also has its block's rank.
  if constexpr (IS_LONE_HOPPER_BLOCK) return __cvta_shared_to_generic(SHARED_START + place.offset);
  return shared_memory + place.offset;
}
template <int N, class T>
DEVICE void load_shared(T* to, Shared<T> from) {
  *reinterpret_cast<Bits<T, N>*>(to) = *reinterpret_cast<Bits<T, N>*>(pointer_to(from));
}
template <int N, class T>
DEVICE void store_shared(Shared<T> to, const T* from) {
  *reinterpret_cast<Bits<T, N>*>(pointer_to(to)) = *reinterpret_cast<const Bits<T, N>*>(from);
}

template <class T>
DEVICE u32 address_of(Shared<T> place) {
  return static_cast<u32>(__cvta_generic_to_shared(shared_memory)) + place.offset;
}

// Stores four 8 x 8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, and holds
// in from[2 * m] and the next element columns 2 * (l % 4) and the next of row l / 4 of matrix m.
// Transposed, it holds two rows of column l / 4 instead.
#define STORE_MATRICES(suffix)                                               \
  asm volatile("stmatrix.sync.aligned.m8n8." suffix                          \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address_of(row)), \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])    \
               : "memory")
template <int Transposed = 0, class T>
DEVICE void store_matrices(Shared<T> row, const T* from) {
  const u32* words = reinterpret_cast<const u32*>(from);
  if constexpr (Transposed) {
    STORE_MATRICES("x4.trans");
  } else {
    STORE_MATRICES("x4");
  }
}

// The reverse, for Count matrices.
#define LOAD_MATRICES(suffix, registers, ...)                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8." suffix ".shared.b16 " registers ";" \
               : __VA_ARGS__                                                     \
               : "r"(address_of(row))                                            \
               : "memory")
template <int Count, int Transposed, class T>
DEVICE void load_matrices(T* to, Shared<T> row) {
  u32* w = reinterpret_cast<u32*>(to);
  if constexpr (Count == 4 && Transposed) {
    LOAD_MATRICES("x4.trans", "{%0, %1, %2, %3}, [%4]", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]),
                  "=r"(w[3]));
  } else if constexpr (Count == 4) {
    LOAD_MATRICES("x4", "{%0, %1, %2, %3}, [%4]", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]));
  } else if constexpr (Transposed) {
    LOAD_MATRICES("x2.trans", "{%0, %1}, [%2]", "=r"(w[0]), "=r"(w[1]));
  } else {
    LOAD_MATRICES("x2", "{%0, %1}, [%2]", "=r"(w[0]), "=r"(w[1]));
  }
}

// ---- cp.async: 4, 8 or 16 bytes, or zeros, that arrive while the thread goes on ----

template <int N, class T>
DEVICE void copy_async(Shared<T> to, const T* from, bool in_range) {
  constexpr int bytes = sizeof(T) * N;
  if constexpr (bytes == 16) {  // Only this size can pass the first-level cache by.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address_of(to)), "l"(from),
                 "r"(in_range ? bytes : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address_of(to)), "l"(from),
                 "r"(in_range ? bytes : 0), "n"(bytes)
                 : "memory");
  }
}
DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Returns once all but this thread's newest `Pending` groups have arrived.
template <int Pending>
DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// ---- Transaction barriers ----

DEVICE void mbarrier_init(Shared<u64> barrier, i32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(barrier)), "r"(arrivals)
               : "memory");
}
DEVICE void mbarrier_arrive(Shared<u64> barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(barrier)) : "memory");
}
// Arrives once the thread's cp.async copies so far have. The thread goes on.
DEVICE void copy_async_arrive(Shared<u64> barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address_of(barrier))
               : "memory");
}
// Arrives at the same barrier in the cluster's block `rank`.
DEVICE void mbarrier_arrive_in(Shared<u64> barrier, i32 rank) {
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address_of(barrier)),
      "r"(rank)
      : "memory");
}
// Arrives, and makes the phase last until `bytes` more have been copied.
DEVICE void mbarrier_expect(Shared<u64> barrier, i32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(barrier)),
               "r"(bytes)
               : "memory");
}
// Returns once the phase of that parity has ended. A new barrier passes parity 1.
DEVICE void mbarrier_wait(Shared<u64> barrier, i32 parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      " @!done bra.uni again; }" ::"r"(address_of(barrier)),
      "r"(parity)
      : "memory");
}
// Orders this thread's ordinary stores to shared memory before reads by TMA and wgmma.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// The same for the cp.async of other threads, whose mbarrier this one has waited for. Unlike the
// full fence, it does not wait for the thread's own loads. CUDA has it from 12.7 on.
DEVICE void fence_copies() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1207
  asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::
                   : "memory");
#else
  fence_async();
#endif
}

// ---- TMA. Coordinates come innermost first. ----

struct alignas(64) TensorMap {
  u64 words[16];
};

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}
template <class T>
DEVICE void tma_load(Shared<T> to, const TensorMap& map, Shared<u64> barrier, i32 x, i32 y, i32 z,
                     i32 w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(address_of(to)),
      "l"(&map), "r"(address_of(barrier)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}
// Delivers the box, and its bytes' count, to the same places in each of the cluster's blocks.
template <int Blocks, class T>
DEVICE void tma_multicast(Shared<T> to, const TensorMap& map, Shared<u64> barrier, i32 x, i32 y,
                          i32 z, i32 w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(address_of(to)),
      "l"(&map), "r"(address_of(barrier)), "r"(x), "r"(y), "r"(z), "r"(w),
      "h"(u16{(1 << Blocks) - 1})
      : "memory");
}
template <class T>
DEVICE void tma_store(const TensorMap& map, Shared<T> from, i32 x, i32 y, i32 z, i32 w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          &map),
      "r"(address_of(from)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}
template <class T>
DEVICE void tma_add(const TensorMap& map, Shared<T> from, i32 x, i32 y, i32 z, i32 w) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group"
      " [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
      "r"(address_of(from)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}
// Closes a group of this thread's tma_store and tma_add calls.
DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns once all but the newest `Pending` groups have read their shared memory.
template <int Pending>
DEVICE void tma_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}
// Returns once all of them have also written their tensors.
DEVICE void tma_wait_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// ---- Counters in tensors. After a wait, the thread and its TMA see what the raisers wrote. ----

DEVICE void counter_wait(const i32* counter, i32 least) {
  if (least == 0) return;
  i32 count;
  do {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  } while (count < least);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}
DEVICE void counter_raise(i32* counter, i32 by) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(by) : "memory");
}

// ---- mma.sync: c += a b, with the fragments of the PTX manual ----

#define DEFINE_MMA(name, T, Sum, sum, shape_and_types)                       \
  DEVICE void name(Sum* c, const T* a, const T* b) {                         \
    const u32* x = reinterpret_cast<const u32*>(a);                          \
    const u32* y = reinterpret_cast<const u32*>(b);                          \
    asm("mma.sync.aligned." shape_and_types                                  \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
        : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                         \
        : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1])); \
  }
DEFINE_MMA(mma_m16n8k16, f16, f32, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
DEFINE_MMA(mma_m16n8k16, bf16, f32, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(mma_m16n8k32_f8, f8, f32, "+f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")
DEFINE_MMA(mma_m16n8k32_i8, i8, i32, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
// Ignores the low 13 bits of each operand.
DEFINE_MMA(mma_m16n8k8_tf32, f32, f32, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")

// ---- wgmma ----

// Describes a swizzled operand. Adding n to the result moves it by 16 n bytes.
template <int SwizzleBytes, int LeadingBytes, int StrideBytes, class T>
DEVICE u64 matrix_descriptor(Shared<T> start) {
  constexpr u32 mode = SwizzleBytes == 128 ? 1 : SwizzleBytes == 64 ? 2 : 3;
  // Only the last term differs from step to step, and no carry leaves the lower word.
  const u32 low = (SHARED_START >> 4) + (u32{LeadingBytes >> 4} << 16) + (start.offset >> 4);
  u64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "r"(StrideBytes >> 4 | mode << 30));
  return descriptor;
}
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// ptxas moves a wait to the top of its basic block, ahead of the work that should overlap the gemm.
// A loop that never repeats starts a new block here.
DEVICE void end_overlap() {
  asm volatile(
      "{ .reg .pred never; .reg .b32 rows; again: mov.u32 rows, %nctaid.y;"
      " setp.eq.u32 never, rows, 0; @never bra.uni again; }");
}
template <int Pending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// Reads N elements, as far as ptxas can tell: the loop runs while the grid has no rows.
// The pass `keep_operands` says why. The back end appends a definition for each N in use.
template <int N>
DEVICE void keep_operand(const void* registers);

// Keeps the compiler from moving these registers' uses across a fence or a wait.
template <int N, class T>
DEVICE void pin(T* registers) {
  UNROLL
  for (int i = 0; i < N * static_cast<int>(sizeof(T)) / 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      asm volatile("" : "+f"(registers[i])::"memory");
    } else {
      asm volatile("" : "+r"(reinterpret_cast<u32*>(registers)[i])::"memory");
    }
  }
}

// One m64nNk16 instruction: c = a b + (accumulate ? c : 0). A transposed operand is MN-major.
// "ss" takes both operands from shared memory, "rs" takes a from 8 elements in registers.
// The register list differs with N, so the back end appends a definition of each one in use.
template <int N, int TransposeA, int TransposeB>
DEVICE void wgmma_ss_f16(f32* c, u64 a, u64 b, bool accumulate);
template <int N, int TransposeA, int TransposeB>
DEVICE void wgmma_ss_bf16(f32* c, u64 a, u64 b, bool accumulate);
template <int N>  // m64nNk32, with both operands K-major.
DEVICE void wgmma_ss_f8(f32* c, u64 a, u64 b, bool accumulate);
template <int N, int TransposeB>
DEVICE void wgmma_rs_f16(f32* c, const f16* a, u64 b, bool accumulate);
template <int N, int TransposeB>
DEVICE void wgmma_rs_bf16(f32* c, const bf16* a, u64 b, bool accumulate);
