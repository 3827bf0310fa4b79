
// Adds N neighbouring elements, each atomically. Their address is a multiple of their size.
template <int N>
DEVICE void atomic_add_vector(f32* to, const f32* values, bool in_range) {
#if __CUDA_ARCH__ >= 900
  if (!in_range) return;
  if constexpr (N == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[0]),
                 "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
  } else {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(values[0]), "f"(values[1])
                 : "memory");
  }
#else
  for (int i = 0; i < N; ++i) atomic_add_global(to + i, values[i], in_range);
#endif
}
