
// Atomic maxima (0), minima (1) and bitwise ors (2). Each returns what it found.
#if defined(__CUDA_ARCH__) || defined(__AMDGCN__)
template <class T>
DEVICE T* atomic_place(T* to) {
  return to;
}
template <class T>
DEVICE T* atomic_place(Shared<T> to) {
#ifdef __CUDA_ARCH__
  return static_cast<T*>(pointer_to(to));
#else
  return reinterpret_cast<T*>(shared_memory + to.offset);
#endif
}
#endif

template <int kHow, class T>
DEVICE T atomic_result(T held, T value) {
  if constexpr (kHow == 2) {
    return held | value;
  } else if constexpr (sizeof(T) == 2) {
    const f32 result = atomic_result<kHow>(to_f32(held), to_f32(value));
    return result == to_f32(held) ? held : value;
  } else {
    return (kHow == 0 ? held < value : value < held) || held != held ? value : held;
  }
}

// Most values change nothing, and then it only reads.
template <int kHow, class T, class Word>
DEVICE T atomic_merge_word(Word* to, T value) {
  for (Word seen = *static_cast<volatile Word*>(to);;) {
    const Word held = seen;
    const Word wanted = bit_cast<Word>(atomic_result<kHow>(bit_cast<T>(held), value));
    if (wanted == held) return bit_cast<T>(held);
#if defined(__CUDA_ARCH__)
    seen = atomicCAS(to, held, wanted);
#elif defined(__AMDGCN__)
    __hip_atomic_compare_exchange_strong(to, &seen, wanted, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                         __HIP_MEMORY_SCOPE_AGENT);
#else
    __atomic_compare_exchange_n(to, &seen, wanted, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
#endif
    if (seen == held) return bit_cast<T>(held);
  }
}
template <int kHow, class T>
DEVICE T atomic_merge(T* to, T value) {
  if constexpr (sizeof(T) == 2) {
    return atomic_merge_word<kHow>(reinterpret_cast<u16*>(to), value);
  } else if constexpr (sizeof(T) == 4) {
    return atomic_merge_word<kHow>(reinterpret_cast<u32*>(to), value);
  } else {
    return atomic_merge_word<kHow>(reinterpret_cast<u64*>(to), value);
  }
}
#ifdef KERNEL
template <int kHow, class T>
DEVICE T atomic_merge_global(T* to, T value, bool in_range) {
  return in_range ? atomic_merge<kHow>(atomic_place(to), value) : T{};
}
template <int kHow, class T>
DEVICE T atomic_merge_shared(Shared<T> to, T value) {
  return atomic_merge<kHow>(atomic_place(to), value);
}
#endif
