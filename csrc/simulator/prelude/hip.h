
// The simulator's version of the instructions that only AMD has.
DEVICE void schedule_barrier() {}
DEVICE i32 first_lane(i32 value) { return value; }
DEVICE u32 sign_bit() { return 0x80000000U; }
DEVICE void schedule_agprs() {}
#define schedule_result(value)
#define schedule_use(registers)
#define schedule_scalar_copy(value) (value)
#define schedule_fresh_lane(value) (value)
#define schedule_vector_copy(value) (value)
template <int Value>
DEVICE i32 schedule_fresh() {
  return Value;
}
template <int Level>
DEVICE void schedule_priority() {}
#define schedule_memory_wait()
#define schedule_rarely(condition) (condition)
template <int N>
DEVICE void schedule_whole_result(void*) {}
DEVICE void schedule_agpr_result(void*) {}
template <int N>
DEVICE void schedule_agpr_operand(void*) {}
template <class T>
DEVICE void separate_argument(T&) {}

template <int N, class T>
DEVICE void load_buffer(T* to, const T* base, u32 bytes, u32 offset, u32 common = 0, SITE) {
  if (offset < bytes) offset += common;
  SIMULATOR.load_buffer(to, base, bytes, offset, simulator::access_bytes<T, N>());
}

template <int N, class T>
DEVICE void store_buffer(const T* from, T* base, u32 bytes, u32 offset, u32 common, SITE) {
  const u64 place = u64{offset} + common;
  store_global<N>(place + N * sizeof(T) <= bytes ? base + place / sizeof(T) : nullptr, from,
                  offset < bytes, site);
}

template <int N, class T>
DEVICE void load_shared_beyond(T* to, Shared<T> from, i32 elements, SITE) {
  load_shared<N>(to, from + elements, site);
}

DEVICE void atomic_add_buffer(f32 value, f32* base, u32 bytes, u32 offset, u32 common, SITE) {
  const u64 place = u64{offset} + common;
  atomic_add_global(place < bytes ? base + place / sizeof(f32) : nullptr, value, offset < bytes,
                    site);
}

DEFINE_MATRIX_INSTRUCTION(mfma_16x16x16, f16, Mfma16x16x16)
DEFINE_MATRIX_INSTRUCTION(mfma_16x16x16, bf16, Mfma16x16x16)
DEFINE_MATRIX_INSTRUCTION(mfma_32x32x8, f16, Mfma32x32x8)
DEFINE_MATRIX_INSTRUCTION(mfma_32x32x8, bf16, Mfma32x32x8)
DEFINE_MATRIX_INSTRUCTION(mfma_16x16x4, f32, Mfma16x16x4)
DEFINE_MATRIX_INSTRUCTION(mfma_16x16x16_i8, i8, Mfma16x16x16)
DEFINE_MATRIX_INSTRUCTION(mfma_16x16x32_i8, i8, Mfma16x16x32)
DEFINE_MATRIX_INSTRUCTION(mfma_16x16x32_f8, f8, Mfma16x16x32)
DEFINE_MATRIX_INSTRUCTION(mfma_16x16x32_f8, f8z, Mfma16x16x32)
DEFINE_MATRIX_INSTRUCTION(mfma_32x32x16_f8, f8, Mfma32x32x16)
DEFINE_MATRIX_INSTRUCTION(mfma_32x32x16_f8, f8z, Mfma32x32x16)

// CDNA4's instructions hold eight values of k in a lane. Each half of them is an older one's work.
template <class T>
DEVICE void mfma_16x16x32(f32* c, const T* a, const T* b, SITE) {
  for (int half = 0; half < 8; half += 4) mfma_16x16x16(c, a + half, b + half, site);
}
template <class T>
DEVICE void mfma_32x32x16(f32* c, const T* a, const T* b, SITE) {
  for (int half = 0; half < 8; half += 4) mfma_32x32x8(c, a + half, b + half, site);
}

#ifdef RDNA3
DEFINE_MATRIX_INSTRUCTION(wmma_16x16x16, f16, WmmaOfRdna3)
DEFINE_MATRIX_INSTRUCTION(wmma_16x16x16, bf16, WmmaOfRdna3)
DEFINE_MATRIX_INSTRUCTION(wmma_16x16x16_i8, i8, WmmaOfRdna3)
#else
DEFINE_MATRIX_INSTRUCTION(wmma_16x16x16, f16, WmmaOfRdna4)
DEFINE_MATRIX_INSTRUCTION(wmma_16x16x16, bf16, WmmaOfRdna4)
DEFINE_MATRIX_INSTRUCTION(wmma_16x16x16_i8, i8, WmmaOfRdna4Bytes)
DEFINE_MATRIX_INSTRUCTION(wmma_16x16x16_f8, f8, WmmaOfRdna4Bytes)
#endif
