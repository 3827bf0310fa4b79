
// The instructions of CDNA, whose waves have 64 lanes.

DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  // lgkmcnt(0). LLVM 23 can drop the fence's own wait for a read from the step before.
  __builtin_amdgcn_s_waitcnt(0xc07f);
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE i32 shuffle_word(i32 value, i32 lanes) {
  return __builtin_amdgcn_ds_bpermute(4 * (lane_index() ^ lanes), value);
}
DEVICE bool warp_any(bool value) { return __builtin_amdgcn_ballot_w64(value) != 0; }

DEVICE __amdgpu_buffer_rsrc_t window_at(void* base, u32 bytes) {
  return __builtin_amdgcn_make_buffer_rsrc(base, 0, bytes, 0x00020000);
}

DEVICE void schedule_memory_wait() { __builtin_amdgcn_s_waitcnt(0x0f70); }  // vmcnt(0)

// Hints to LLVM's register allocator. It keeps MFMAs' results in AGPRs only in a kernel that names
// some. An operand that no step changes can stay there too.
DEVICE void schedule_agprs() {
  Packed<f32, 16> any;
  asm volatile("" : "=a"(any));
}
template <class Value, class T>
DEVICE void keep_in_agprs(T* registers) {
  auto value = gather<Value>(registers);
  asm("" : "+a"(value));
  scatter(registers, value);
}
template <class T>
DEVICE void schedule_agpr_result(T* registers) {
  keep_in_agprs<Packed<f32, 16>>(registers);
}
template <int N, class T>
DEVICE void schedule_agpr_operand(T* registers) {
  if constexpr (sizeof(T) * N >= 8) keep_in_agprs<Packed<i16, sizeof(T) * N / 2>>(registers);
}

// ---- MFMA: d += a b, with each operand's registers in the order of AMD's manual ----

#define DEFINE_MFMA(name, T, Operand, results, builtin)                                            \
  template <class Sum>                                                                             \
  DEVICE void name(Sum* d, const T* a, const T* b) {                                               \
    scatter(d, builtin(gather<Operand>(a), gather<Operand>(b), gather<Packed<Sum, results>>(d), 0, \
                       0, 0));                                                                     \
  }
using FourHalves = Packed<_Float16, 4>;
using FourShorts = Packed<i16, 4>;
DEFINE_MFMA(mfma_16x16x16, f16, FourHalves, 4, __builtin_amdgcn_mfma_f32_16x16x16f16)
DEFINE_MFMA(mfma_16x16x16, bf16, FourShorts, 4, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k)
DEFINE_MFMA(mfma_32x32x8, f16, FourHalves, 16, __builtin_amdgcn_mfma_f32_32x32x8f16)
DEFINE_MFMA(mfma_32x32x8, bf16, FourShorts, 16, __builtin_amdgcn_mfma_f32_32x32x8bf16_1k)
DEFINE_MFMA(mfma_16x16x4, f32, f32, 4, __builtin_amdgcn_mfma_f32_16x16x4f32)
#ifdef __gfx90a__
DEFINE_MFMA(mfma_16x16x16_i8, i8, i32, 4, __builtin_amdgcn_mfma_i32_16x16x16i8)
#else
#ifdef __gfx950__
using MatrixFloat8 = f8;
#else
using MatrixFloat8 = f8z;
#endif
DEFINE_MFMA(mfma_16x16x32_i8, i8, i64, 4, __builtin_amdgcn_mfma_i32_16x16x32_i8)
DEFINE_MFMA(mfma_16x16x32_f8, MatrixFloat8, i64, 4, __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8)
DEFINE_MFMA(mfma_32x32x16_f8, MatrixFloat8, i64, 16, __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8)
#endif
#ifdef __gfx950__
using EightHalves = Packed<_Float16, 8>;
using EightBrainFloats = Packed<__bf16, 8>;
DEFINE_MFMA(mfma_16x16x32, f16, EightHalves, 4, __builtin_amdgcn_mfma_f32_16x16x32_f16)
DEFINE_MFMA(mfma_16x16x32, bf16, EightBrainFloats, 4, __builtin_amdgcn_mfma_f32_16x16x32_bf16)
DEFINE_MFMA(mfma_32x32x16, f16, EightHalves, 16, __builtin_amdgcn_mfma_f32_32x32x16_f16)
DEFINE_MFMA(mfma_32x32x16, bf16, EightBrainFloats, 16, __builtin_amdgcn_mfma_f32_32x32x16_bf16)
#endif
