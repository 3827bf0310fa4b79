
// The instructions of RDNA3 and RDNA4, whose waves have 32 lanes.

// A block may lie on two compute units, each with a cache of its own. So its fence waits for every
// load in flight and then empties that cache. Where only LDS must be ordered, a wait for LDS does
// that, and a wave's own fence keeps the compiler from moving accesses past the barrier.
#define FENCE_BLOCK(order)                      \
  if constexpr (kBarriersOrderTensors) {        \
    __builtin_amdgcn_fence(order, "workgroup"); \
  } else {                                      \
    __builtin_amdgcn_fence(order, "wavefront"); \
  }
DEVICE void sync_block() {
  FENCE_BLOCK(__ATOMIC_RELEASE)
#ifdef __GFX12__
  asm volatile("s_wait_dscnt 0" : : : "memory");
#else
  __builtin_amdgcn_s_waitcnt(0xfc07);  // lgkmcnt(0)
#endif
  __builtin_amdgcn_s_barrier();
  FENCE_BLOCK(__ATOMIC_ACQUIRE)
}

DEVICE i32 shuffle_word(i32 value, i32 lanes) {
  if (lanes == 16)
    return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, true, false);
  return __builtin_amdgcn_ds_bpermute(4 * (lane_index() ^ lanes), value);
}
DEVICE bool warp_any(bool value) { return __builtin_amdgcn_ballot_w32(value) != 0; }

// The last word asks for a plain check of the offset against the size.
DEVICE __amdgpu_buffer_rsrc_t window_at(void* base, u32 bytes) {
  return __builtin_amdgcn_make_buffer_rsrc(base, 0, bytes, 0x31004000);
}

// ---- WMMA: d += a b, with each operand's registers in the order of AMD's manual ----

#ifdef __GFX12__
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32_gfx12
constexpr int kOperandElements = 8;
#else
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32
constexpr int kOperandElements = 16;
#endif

// Without the pin, LLVM puts a WMMA off until after the next branch, and holds its operands so
// long.
#define DEFINE_WMMA(name, T, Operand, types)                                                    \
  DEVICE void name(f32* d, const T* a, const T* b) {                                            \
    scatter(d, WMMA(types)(gather<Operand>(a), gather<Operand>(b), gather<Packed<f32, 8>>(d))); \
    schedule_whole_result<8>(d);                                                                \
  }
using Halves = Packed<_Float16, kOperandElements>;
using Shorts = Packed<i16, kOperandElements>;
using Bytes = Packed<i32, kOperandElements / 4>;
DEFINE_WMMA(wmma_16x16x16, f16, Halves, f32_16x16x16_f16)
DEFINE_WMMA(wmma_16x16x16, bf16, Shorts, f32_16x16x16_bf16)
#ifdef __GFX12__
DEFINE_WMMA(wmma_16x16x16_f8, f8, Bytes, f32_16x16x16_fp8_fp8)
#endif
DEVICE void wmma_16x16x16_i8(i32* d, const i8* a, const i8* b) {
  constexpr bool is_signed = true;
  scatter(d, WMMA(i32_16x16x16_iu8)(is_signed, gather<Bytes>(a), is_signed, gather<Bytes>(b),
                                    gather<Packed<i32, 8>>(d), false));
}
