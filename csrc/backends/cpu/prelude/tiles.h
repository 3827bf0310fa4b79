
// What the CPU does to a piece of a tile, on the host compiler's vector extensions.
// The back end defines kVectorBytes and kLocks ahead of this. Strides count elements.
#define ROUTINE static __attribute__((noinline, unused))

template <class T, int Bytes = kVectorBytes>
struct Simd {
  static constexpr int kLanes = Bytes / sizeof(T);
  typedef T Register __attribute__((vector_size(Bytes)));
  typedef T Unaligned __attribute__((vector_size(Bytes), aligned(1), may_alias));

  DEVICE Register load(const void* from) { return *static_cast<const Unaligned*>(from); }
  DEVICE void store(void* to, Register value) { *static_cast<Unaligned*>(to) = value; }
};

using Words = Simd<u32>;

// Lanes of x, and of y, whose numbers follow those of x.
template <u32... Lanes>
DEVICE Words::Register pick_words(Words::Register x, Words::Register y) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, Lanes...);
#else
  return __builtin_shuffle(x, y, Words::Register{Lanes...});
#endif
}

// Combines the lanes of a vector, by halves. If its halves were taken apart, GCC would keep the
// vector on the stack from the start.
template <class T, u32 Half = Words::kLanes / 2, u32... Lanes, class Merge>
DEVICE T fold_lanes(typename Simd<T>::Register x, Merge merge) {
  if constexpr (Half == 0) {
    return x[0];
  } else if constexpr (sizeof...(Lanes) < Words::kLanes) {
    return fold_lanes<T, Half, Lanes..., sizeof...(Lanes)>(x, merge);
  } else {
    const auto words = bit_cast<Words::Register>(x);
    const auto others = bit_cast<decltype(x)>(pick_words<Lanes ^ Half...>(words, words));
    return fold_lanes<T, Half / 2, Lanes...>(merge(x, others), merge);
  }
}

// ---- Copies of `rows` x `columns` source elements, all of them in range ----

template <class From>
DEVICE From to_number(From x) {
  return x;
}
DEVICE f32 to_number(f8 x) { return to_f32(x); }
DEVICE f32 to_number(f8z x) { return to_f32(x); }
DEVICE f32 to_number(f16 x) { return to_f32(x); }
DEVICE f32 to_number(bf16 x) { return to_f32(x); }

template <class To, class From>
DEVICE void store_converted(To* to, const From* from) {
  if constexpr (__is_same(To, From)) {
    *to = *from;
  } else if constexpr (__is_same(From,
                                 bool)) {  // Loads of bytes vectorise, and those of bools not.
    store_converted(to, reinterpret_cast<const u8*>(from));
  } else if constexpr (__is_same(To, f8)) {
    to->bits = to_f8(to_number(*from)).bits;
  } else if constexpr (__is_same(To, f8z)) {
    to->bits = to_f8z(to_number(*from)).bits;
  } else if constexpr (__is_same(To, f16)) {
    to->bits = to_f16(to_number(*from)).bits;
  } else if constexpr (__is_same(To, bf16)) {
    to->bits = to_bf16(to_number(*from)).bits;
  } else {
    *to = static_cast<To>(to_number(*from));
  }
}

template <class To, class From>
ROUTINE void copy_strided(To* to, i64 to_row, i64 to_column, const From* from, i64 from_row,
                          i64 from_column, i32 rows, i32 columns) {
  for (i32 r = 0; r < rows; ++r, to += to_row, from += from_row) {
    for (i32 c = 0; c < columns; ++c) store_converted(to + c * to_column, from + c * from_column);
  }
}

// A tile's rows are too short and too far apart for the hardware to see them coming.
constexpr int kRowsAhead = 8;
template <class T>
DEVICE void prefetch_row(const T* row, i32 columns) {
  for (i32 c = 0; c < columns; c += 64 / sizeof(T)) __builtin_prefetch(row + c);
}

// One vector of values, each as a bfloat16 in the upper half of a word. The lower half is any.
DEVICE Words::Register upper_halves(const bf16* from) {
  return __builtin_convertvector((Simd<u16, kVectorBytes / 2>::load(from)), Words::Register) << 16;
}
DEVICE Words::Register upper_halves(const f32* from) {
  const Words::Register bits = Words::load(from);
  const Simd<f32>::Register x = Simd<f32>::load(from);
  return x != x ? 0x7fc00000U : bits + 0x7fff + (bits >> 16 & 1);
}

// The pairs of neighbours among two vectors of values.
DEVICE Words::Register neighbours_at(const bf16* from) { return Words::load(from); }
template <u32... Lanes>
DEVICE Words::Register neighbours_at(const f32* from) {
  if constexpr (sizeof...(Lanes) < Words::kLanes) {
    return neighbours_at<Lanes..., sizeof...(Lanes)>(from);
  } else {
    const Words::Register x = upper_halves(from);
    const Words::Register y = upper_halves(from + Words::kLanes);
    return pick_words<2 * Lanes...>(x, y) >> 16 |
           (pick_words<2 * Lanes + 1 ...>(x, y) & 0xffff0000U);
  }
}

// Covers a row with vectors of Count elements, the last of which overlaps the one before it.
// Returns how many elements that took care of: all, or none.
template <int Count, class Move>
DEVICE i32 by_vectors(i32 columns, Move move) {
  if (columns < Count) return 0;
  NO_UNROLL for (i32 c = 0; c < columns - Count; c += Count) move(c);
  move(columns - Count);
  return columns;
}

// Rows are contiguous on both sides.
template <class To, class From>
ROUTINE void copy_rows(To* to, i64 to_row, const From* from, i64 from_row, i32 rows, i32 columns) {
  for (i32 r = 0; r < rows; ++r, to += to_row, from += from_row) {
    if (r + kRowsAhead < rows) {
      prefetch_row(from + kRowsAhead * from_row, columns);
      prefetch_row(to + kRowsAhead * to_row, columns);
    }
    constexpr int kCount = kVectorBytes / sizeof(To);
    i32 c = 0;
    if constexpr (__is_same(To, From)) {
      c = by_vectors<kCount>(columns,
                             [&](i32 at) { Words::store(to + at, Words::load(from + at)); });
    } else if constexpr (__is_same(To, bf16) && __is_same(From, f32)) {
      c = by_vectors<kCount>(columns,
                             [&](i32 at) { Words::store(to + at, neighbours_at(from + at)); });
    }
    for (; c < columns; ++c) store_converted(to + c, from + c);
  }
}

// Transposes a square of words. Each round exchanges one bit of the row with that of the lane.
template <int Bit, u32... Lanes>
DEVICE void transpose_words(Words::Register* rows) {
  constexpr u32 kCount = Words::kLanes;
  if constexpr (sizeof...(Lanes) < kCount) {
    transpose_words<Bit, Lanes..., sizeof...(Lanes)>(rows);
  } else if constexpr (Bit < kCount) {
    UNROLL
    for (u32 i = 0; i < kCount; ++i) {
      if ((i & Bit) != 0) continue;
      const Words::Register x = rows[i];
      const Words::Register y = rows[i + Bit];
      rows[i] = pick_words<(Lanes & Bit ? kCount + Lanes - Bit : Lanes)...>(x, y);
      rows[i + Bit] = pick_words<(Lanes & Bit ? kCount + Lanes : Lanes + Bit)...>(x, y);
    }
    transpose_words<2 * Bit, Lanes...>(rows);
  }
}

// The source's contiguous rows become the target's columns, a word of 32 bits at a time. So pairs
// of 16-bit elements stay together, and `to_row` is then half the distance between their rows.
// Every value passes through `see`, in a vector or alone. If `HasRoom`, the target's rows may be
// filled up to a whole vector with zeros.
template <bool HasRoom, class T, class See>
DEVICE void transpose_rows(T* to, i64 to_row, const T* from, i64 from_row, i32 rows, i32 columns,
                           See see) {
  constexpr int kInWord = 4 / sizeof(T);
  constexpr int kHeight = Words::kLanes;
  constexpr int kWidth = kHeight * kInWord;
  // The last square of each side overlaps the one before it.
  const i32 done = columns >= kWidth && (HasRoom || rows >= kHeight) ? columns & -kInWord : 0;
  for (i32 top = 0; top < rows; top += kHeight) {
    const i32 r = HasRoom ? top : minimum(top, rows - kHeight);
    const i64 ahead = r + kHeight < rows ? kHeight * from_row : 0;
    for (i32 left = 0; left < done; left += kWidth) {
      const i32 c = minimum(left, done - kWidth);
      Words::Register square[kHeight];
      const T* source = from + r * from_row + c;
      UNROLL
      for (int i = 0; i < kHeight; ++i, source += from_row) {
        square[i] = Words::Register{};
        if (HasRoom && r + i >= rows) continue;
        square[i] = see(Words::load(source));
        __builtin_prefetch(source + ahead);
      }
      transpose_words<1>(square);
      T* target = to + c * to_row + r * kInWord;
      UNROLL
      for (int i = 0; i < kHeight; ++i, target += kInWord * to_row) Words::store(target, square[i]);
    }
  }
  for (i32 c = done; c < columns; ++c) {
    T* const target = to + (c & -kInWord) * to_row + c % kInWord;
    NO_UNROLL for (i32 r = 0; r < rows; ++r) target[r * kInWord] = see(from[r * from_row + c]);
  }
}

template <bool HasRoom, class T>
ROUTINE void copy_transposed(T* to, i64 to_row, const T* from, i64 from_row, i32 rows,
                             i32 columns) {
  transpose_rows<HasRoom>(to, to_row, from, from_row, rows, columns, [](auto x) { return x; });
}

template <class T>
DEVICE void store_zeros(T* to, i64 count) {
  __builtin_memset(to, 0, count * sizeof(T));
}

// Asks the second-level cache for some rows.
template <class T>
ROUTINE void load_ahead(const T* from, i64 from_row, i32 first, i32 end, i32 columns) {
  NO_UNROLL for (i32 r = first; r < end; ++r) {
    const T* const row = from + r * from_row;
    NO_UNROLL for (i32 c = 0; c < columns; c += 64 / sizeof(T)) __builtin_prefetch(row + c, 0, 2);
    __builtin_prefetch(row + columns - 1, 0, 2);  // A row that is not aligned has one more line.
  }
}

// ---- Atomic adds of `rows` x `columns` elements, contiguous in their rows ----

// The process has kLocks locks, a cache line apart, and each guards some pages of memory.
extern "C" int sched_yield();
#define atomic_add_rows(...) add_under_locks(_locks, __VA_ARGS__)
ROUTINE void add_under_locks(char* locks, f32* to, i64 to_row, const f32* from, i64 from_row,
                             i32 rows, i32 columns) {
  using V = Simd<f32>;
  constexpr u64 kPage = 4096;
  char* held = nullptr;
  for (i32 r = 0; r < rows; ++r, to += to_row, from += from_row) {
    for (i32 c = 0; c < columns;) {
      const u64 address = reinterpret_cast<u64>(to + c);
      if (char* const lock = locks + address / kPage % kLocks * 64; lock != held) {
        if (held != nullptr) __atomic_clear(held, __ATOMIC_RELEASE);
        while (__atomic_test_and_set(lock, __ATOMIC_ACQUIRE)) sched_yield();
        held = lock;
      }
      const i32 end = minimum(columns, c + static_cast<i32>(kPage - address % kPage + 3) / 4);
      for (; c + V::kLanes <= end; c += V::kLanes)
        V::store(to + c, V::load(to + c) + V::load(from + c));
      for (; c < end; ++c) to[c] += from[c];
    }
  }
  if (held != nullptr) __atomic_clear(held, __ATOMIC_RELEASE);
}

// ---- Reductions of one contiguous row ----

// Each lane keeps a partial result. `step` takes one more value in, and `merge` another result.
template <int Count, class Step, class Merge>
DEVICE f32 reduce_row(const f32* row, f32 identity, Step step, Merge merge) {
  using V = Simd<f32>;
  typename V::Register partial = identity + typename V::Register{};
  constexpr int kWhole = Count / V::kLanes * V::kLanes;
  for (int i = 0; i < kWhole; i += V::kLanes) partial = step(partial, V::load(row + i));
  f32 result = fold_lanes<f32>(partial, merge);
  for (int i = kWhole; i < Count; ++i) result = step(result, row[i]);
  return result;
}

template <int Count>
DEVICE f32 reduce_row_sum(const f32* row) {
  const auto add = [](auto so_far, auto x) { return so_far + x; };
  return reduce_row<Count>(row, 0, add, add);
}
template <int Count>
DEVICE f32 reduce_row_min(const f32* row) {
  const auto lower = [](auto so_far, auto x) { return x < so_far ? x : so_far; };
  return reduce_row<Count>(row, INFINITY_F32, lower, lower);
}
template <int Count>
DEVICE f32 reduce_row_max(const f32* row) {
  const auto higher = [](auto so_far, auto x) { return x > so_far ? x : so_far; };
  return reduce_row<Count>(row, -INFINITY_F32, higher, higher);
}
template <int Count>
DEVICE f32 reduce_row_absmax(const f32* row) {
  const auto higher = [](auto so_far, auto x) { return x > so_far ? x : so_far; };
  const auto step = [=](auto so_far, auto x) { return higher(higher(so_far, x), -x); };
  return reduce_row<Count>(row, 0, step, higher);
}
