
// The simulator's version of the instructions that only AMD has.
DEVICE void schedule_barrier() {}
template <int Mask, int Count>
DEVICE void schedule_group() {}

template <int N, class T>
DEVICE void load_buffer(T* to, const T* base, u32 bytes, u32 offset, SITE) {
  simulator::block().load_buffer(to, base, bytes, offset, simulator::access_bytes<T, N>(), site);
}

DEFINE_MATRIX_INSTRUCTION(mfma_16x16x16, f16, Mfma16x16x16)
DEFINE_MATRIX_INSTRUCTION(mfma_16x16x16, bf16, Mfma16x16x16)
DEFINE_MATRIX_INSTRUCTION(mfma_32x32x8, f16, Mfma32x32x8)
DEFINE_MATRIX_INSTRUCTION(mfma_32x32x8, bf16, Mfma32x32x8)
DEFINE_MATRIX_INSTRUCTION(mfma_16x16x4, f32, Mfma16x16x4)
