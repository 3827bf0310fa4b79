
// What all of AMD's cards have. cdna.h or rdna.h follows, and the simulator replaces both parts.
// The back end defines the constants of the kernel ahead of it. Everything is a compiler
// builtin, so LLVM places the wait counts and the padding between matrix instructions.
#ifdef __GFX9__  // Packed float32 arithmetic cannot overlap an MFMA, so LLVM may not form it.
#define FEATURES target("no-packed-fp32-ops")
#else  // With halves of registers, LLVM takes two instructions to pack a pair.
#define FEATURES target("no-real-true16")
#endif
#define DEVICE __attribute__((device, always_inline, FEATURES)) inline
#define KERNEL(threads)                                                          \
  extern "C" __attribute__((                                                     \
      global, FEATURES, amdgpu_flat_work_group_size(threads, threads),           \
      amdgpu_waves_per_eu(kWavesPerSimd > threads / (4 * kLanes) ? kWavesPerSimd \
                                                                 : threads / (4 * kLanes)))) void
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#ifdef __HIPCC_RTC__
#define PRINT printf
#else  // printf is in ROCm's device libraries.
#define PRINT(...) static_assert(false, "T.print on an AMD GPU needs hipRTC")
#endif
// A message would need calls to the host, and a kernel with those starts only where PCIe has
// atomics.
#define ABORT(...) __builtin_trap()

__attribute__((shared, aligned(16))) char shared_memory[kSharedBytes];

template <class T, int N>
using Packed = T __attribute__((ext_vector_type(N)));

template <class To, class From>
DEVICE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}
template <class To, class T>
DEVICE To gather(const T* registers) {
  To value;
  __builtin_memcpy(&value, registers, sizeof(To));
  return value;
}
template <class T, class From>
DEVICE void scatter(T* registers, From value) {
  __builtin_memcpy(registers, &value, sizeof(From));
}

// LLVM loads a kernel's arguments in runs of up to 16 registers, and allocates each run as one
// value. Its spiller can lose parts of such a value, and a pointer then takes the place of a
// stride. A real move gives each argument registers of its own, which also spills fewer.
template <class T>
DEVICE void separate_argument(T& value) {
  if constexpr (sizeof(T) == 4) asm("s_mov_b32 %0, %1" : "=s"(value) : "s"(value));
  if constexpr (sizeof(T) == 8) asm("s_mov_b64 %0, %1" : "=s"(value) : "s"(value));
}
template <class T>
DEVICE void separate_argument(T*& pointer) {
  auto address = bit_cast<i64>(pointer);
  separate_argument(address);
  pointer = (T*)(__attribute__((address_space(1))) T*)address;  // Or its accesses would be flat.
}

// In a register. With a constant, an AND and an OR cannot become one instruction.
DEVICE u32 sign_bit() {
  u32 bit = 0x80000000U;
  separate_argument(bit);
  return bit;
}

// ---- Threads. A warp is a wave. ----

DEVICE i32 lane_index() { return __builtin_amdgcn_workitem_id_x() % kLanes; }
DEVICE i32 warp_index() {
  return __builtin_amdgcn_readfirstlane(__builtin_amdgcn_workitem_id_x() / kLanes);
}
DEVICE i32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }

DEVICE i32 shuffle_word(i32 value, i32 lanes);
// T has 32 or 64 bits.
template <class T>
DEVICE T shuffle_xor(T value, i32 lanes) {
  if constexpr (sizeof(T) == 8) {
    const auto words = bit_cast<Packed<i32, 2>>(value);
    return bit_cast<T>(Packed<i32, 2>{shuffle_xor(words.x, lanes), shuffle_xor(words.y, lanes)});
  } else {
    return bit_cast<T>(shuffle_word(bit_cast<i32>(value), lanes));
  }
}

// Hints to LLVM's scheduler, which change no result. No instruction crosses a schedule_barrier,
// and a schedule_result keeps the arithmetic for one register on its own side of the next.
DEVICE void schedule_barrier() {
  asm volatile("" : : : "memory");  // Older LLVMs would sink a load past it, towards its user.
  __builtin_amdgcn_sched_barrier(0);
}
template <class T>
DEVICE void schedule_result(T* value) {
  if constexpr (sizeof(T) >= 4) {
    asm volatile("" : : "v"(*value));
  } else {  // Or LLVM would pack the parts again for their user.
    auto word = gather<u32>(value);
    asm volatile("" : "+v"(word));
    scatter(value, word);
  }
}
// The wait for a load stands here at the latest.
template <class T>
DEVICE void schedule_use(const T* registers) {
  asm volatile("" : : "v"(gather<u32>(registers)));
}
// After a branch that sets a result, LLVM would otherwise keep a second copy of its registers.
template <int N, class T>
DEVICE void schedule_whole_result(T* registers) {
  auto value = gather<Packed<f32, N>>(registers);
  asm volatile("" : "+v"(value));
  scatter(registers, value);
}
// Copies whose values LLVM does not know.
template <class T>
DEVICE T schedule_scalar_copy(T argument) {
  separate_argument(argument);
  return argument;
}
template <int Value>
DEVICE i32 schedule_fresh() {
  i32 value = Value;
  asm volatile("" : "+s"(value));
  return value;
}
DEVICE i32 schedule_fresh_lane(i32 value) {
  asm volatile("" : "+v"(value));
  __builtin_assume(value >= 0 && value < kLanes);
  return value;
}
DEVICE i32 schedule_vector_copy(i32 value) {
  asm("" : "+v"(value));
  return value;
}
template <int Level>
DEVICE void schedule_priority() {
  __builtin_amdgcn_s_setprio(Level);
}
#define schedule_rarely(condition) __builtin_expect(condition, false)

// ---- Arithmetic. Conversions round to nearest even; minimum and maximum ignore a NaN. ----

DEVICE f32 to_f32(f16 x) { return bit_cast<_Float16>(x); }
DEVICE f32 to_f32(bf16 x) { return bit_cast<f32>(u32{x.bits} << 16); }
DEVICE f16 to_f16(f32 x) { return bit_cast<f16>(static_cast<_Float16>(x)); }
DEVICE void convert_pair(f16* to, f32 first, f32 second) {
  scatter(to, Packed<_Float16, 2>{static_cast<_Float16>(first), static_cast<_Float16>(second)});
}
#ifdef __gfx950__
DEVICE bf16 to_bf16(f32 x) { return bit_cast<bf16>(static_cast<__bf16>(x)); }
DEVICE void convert_pair(bf16* to, f32 first, f32 second) {
  scatter(to, __builtin_convertvector(Packed<f32, 2>{first, second}, Packed<__bf16, 2>));
}
#else
// The bfloat16 nearest to x, in the upper half of the result.
DEVICE u32 round_to_bf16(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7fc00000U : bits + 0x7fff + (bits >> 16 & 1);
}
DEVICE bf16 to_bf16(f32 x) { return {static_cast<u16>(round_to_bf16(x) >> 16)}; }
DEVICE void convert_pair(bf16* to, f32 first, f32 second) {
  scatter(to, __builtin_amdgcn_perm(round_to_bf16(second), round_to_bf16(first), 0x07060302));
}
#endif

DEVICE f32 exp2_f32(f32 x) { return __builtin_amdgcn_exp2f(x); }
DEVICE f32 reciprocal_f32(f32 x) { return __builtin_amdgcn_rcpf(x); }
DEVICE f32 log2_f32(f32 x) { return __builtin_log2f(x); }
DEVICE f32 sqrt_f32(f32 x) { return __builtin_sqrtf(x); }
DEVICE f32 floor_f32(f32 x) { return __builtin_floorf(x); }
DEVICE f32 minimum(f32 a, f32 b) { return __builtin_fminf(a, b); }
DEVICE f32 maximum(f32 a, f32 b) { return __builtin_fmaxf(a, b); }
DEVICE f32 absolute(f32 a) { return __builtin_fabsf(a); }

// ---- Memory. N elements are 1 to 16 bytes, and their address is a multiple of their size. ----

template <int Bytes>
struct Word {
  using type = Packed<u32, Bytes / 4>;
};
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
template <class T, int N>
using Bits = typename Word<sizeof(T) * N>::type;

// Out of range, a load gives zeros and a store is dropped.
template <int N, class T>
DEVICE void load_global(T* to, const T* from, bool in_range) {
  Bits<T, N> bits{};
  if (in_range) bits = *reinterpret_cast<const Bits<T, N>*>(from);
  scatter(to, bits);
}
template <int N, class T>
DEVICE void store_global(T* to, const T* from, bool in_range) {
  if (in_range) *reinterpret_cast<Bits<T, N>*>(to) = gather<Bits<T, N>>(from);
}
// An atomic add returns what it found.
template <class T>
DEVICE T atomic_add_anywhere(T* to, T value) {
  if constexpr (sizeof(T) == 4) {
    return __hip_atomic_fetch_add(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  } else {
    T seen = *to;
    T sums[2];
    do {
      convert_pair(sums, to_f32(seen) + to_f32(value), 0);
    } while (!__hip_atomic_compare_exchange_strong(&to->bits, &seen.bits, sums[0].bits,
                                                   __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                                   __HIP_MEMORY_SCOPE_AGENT));
    return seen;
  }
}
template <class T>
DEVICE T atomic_add_global(T* to, T value, bool in_range) {
  return in_range ? atomic_add_anywhere(to, value) : T{};
}

DEVICE __amdgpu_buffer_rsrc_t window_at(void* base, u32 bytes);

// Loads from `offset + common` bytes into a window of `bytes` at `base`, with no branch. That must
// lie inside the window, unless `offset` alone is beyond it, which gives zeros. Only `offset`
// differs between lanes.
template <int N, class T>
DEVICE void load_buffer(T* to, const T* base, u32 bytes, u32 offset, u32 common = 0) {
  const auto window = window_at(const_cast<T*>(base), bytes);
  constexpr int size = sizeof(T) * N;
  if constexpr (size == 1) {
    scatter(to, __builtin_amdgcn_raw_buffer_load_b8(window, offset, common, 0));
  } else if constexpr (size == 2) {
    scatter(to, __builtin_amdgcn_raw_buffer_load_b16(window, offset, common, 0));
  } else if constexpr (size == 4) {
    scatter(to, __builtin_amdgcn_raw_buffer_load_b32(window, offset, common, 0));
  } else if constexpr (size == 8) {
    scatter(to, __builtin_amdgcn_raw_buffer_load_b64(window, offset, common, 0));
  } else {
    scatter(to, __builtin_amdgcn_raw_buffer_load_b128(window, offset, common, 0));
  }
}

DEVICE i32 first_lane(i32 value) { return __builtin_amdgcn_readfirstlane(value); }

// Stores in the same way, and drops what lies beyond the window.
template <int N, class T>
DEVICE void store_buffer(const T* from, T* base, u32 bytes, u32 offset, u32 common) {
  const auto window = window_at(base, bytes);
  const auto bits = gather<Bits<T, N>>(from);
  if constexpr (sizeof(bits) == 1) {
    __builtin_amdgcn_raw_buffer_store_b8(bits, window, offset, common, 0);
  } else if constexpr (sizeof(bits) == 2) {
    __builtin_amdgcn_raw_buffer_store_b16(bits, window, offset, common, 0);
  } else if constexpr (sizeof(bits) == 4) {
    __builtin_amdgcn_raw_buffer_store_b32(bits, window, offset, common, 0);
  } else if constexpr (sizeof(bits) == 8) {
    __builtin_amdgcn_raw_buffer_store_b64(bits, window, offset, common, 0);
  } else {
    __builtin_amdgcn_raw_buffer_store_b128(bits, window, offset, common, 0);
  }
}

// Adds in the same way. Clang 19 has no builtin for it.
extern "C" __attribute__((device)) f32 atomic_add_intrinsic(
    f32, __amdgpu_buffer_rsrc_t, u32, u32, u32) __asm("llvm.amdgcn.raw.ptr.buffer.atomic.fadd.f32");
DEVICE void atomic_add_buffer(f32 value, f32* base, u32 bytes, u32 offset, u32 common) {
#ifdef __gfx950__
  if (offset >= bytes) return;  // This card is reported to fault instead.
#endif
  atomic_add_intrinsic(value, window_at(base, bytes), offset, common, 0);
}

template <class T>
DEVICE T atomic_add_shared(Shared<T> to, T value) {
  return atomic_add_anywhere(reinterpret_cast<T*>(shared_memory + to.offset), value);
}
template <int N, class T>
DEVICE void load_shared(T* to, Shared<T> from) {
  scatter(to, *reinterpret_cast<Bits<T, N>*>(shared_memory + from.offset));
}
template <int N, class T>
DEVICE void load_shared_beyond(T* to, Shared<T> from, i32 elements) {
  scatter(to, *reinterpret_cast<Bits<T, N>*>(reinterpret_cast<T*>(shared_memory + from.offset) +
                                             elements));
}
template <int N, class T>
DEVICE void store_shared(Shared<T> to, const T* from) {
  *reinterpret_cast<Bits<T, N>*>(shared_memory + to.offset) = gather<Bits<T, N>>(from);
}
