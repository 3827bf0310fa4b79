
// Atomic adds of 64-bit integers. The simulator's own templates serve for them.
#if defined(__CUDA_ARCH__) || defined(__AMDGCN__)
DEVICE i64 atomic_add_global(i64* to, i64 value, bool in_range) {
  if (!in_range) return 0;
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<u64*>(to), static_cast<u64>(value));
#else
  return __hip_atomic_fetch_add(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#endif
}
DEVICE i64 atomic_add_shared(Shared<i64> to, i64 value) {
#ifdef __CUDA_ARCH__
  return atomic_add_global(static_cast<i64*>(pointer_to(to)), value, true);
#else
  return atomic_add_global(reinterpret_cast<i64*>(shared_memory + to.offset), value, true);
#endif
}
#endif
