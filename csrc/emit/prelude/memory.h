
// Memory helpers of the GPU targets, written on top of their instructions.
template <class T>
DEVICE Shared<T> operator+(Shared<T> tile, i32 elements) {
  return {tile.offset + elements * static_cast<u32>(sizeof(T))};
}

template <class T>
DEVICE T read_global(const T* from, bool in_range) {
  T value;
  load_global<1>(&value, from, in_range);
  return value;
}
template <class T>
DEVICE void write_global(T* to, T value, bool in_range) {
  store_global<1>(to, &value, in_range);
}
template <class T>
DEVICE T read_shared(Shared<T> from) {
  T value;
  load_shared<1>(&value, from);
  return value;
}
template <class T>
DEVICE void write_shared(Shared<T> to, T value) {
  store_shared<1>(to, &value);
}

// For a vector that may straddle the end of a row: only its first `count` elements are in range.
template <int N, class T>
DEVICE void load_global_prefix(T* to, const T* from, i32 count) {
  if (count >= N) {
    load_global<N>(to, from, true);
  } else {
    UNROLL
    for (int i = 0; i < N; ++i) load_global<1>(to + i, from + i, i < count);
  }
}
template <int N, class T>
DEVICE void store_global_prefix(T* to, const T* from, i32 count) {
  if (count >= N) {
    store_global<N>(to, from, true);
  } else {
    UNROLL
    for (int i = 0; i < N; ++i) store_global<1>(to + i, from + i, i < count);
  }
}
