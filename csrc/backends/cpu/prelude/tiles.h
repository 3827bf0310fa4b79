
// What the CPU does to a piece of a tile, on the host compiler's vector extensions.
// The back end defines kVectorBytes ahead of this. Strides count elements.
#define ROUTINE static __attribute__((noinline, unused))

template <class T, int Bytes = kVectorBytes>
struct Simd {
  static constexpr int kLanes = Bytes / sizeof(T);
  typedef T Register __attribute__((vector_size(Bytes)));
  typedef T Unaligned __attribute__((vector_size(Bytes), aligned(sizeof(T)), may_alias));

  DEVICE Register load(const T* from) { return *reinterpret_cast<const Unaligned*>(from); }
  DEVICE void store(T* to, Register value) { *reinterpret_cast<Unaligned*>(to) = value; }
};

// Combines the lanes of a vector, by halves.
template <class T, int Bytes = kVectorBytes, class Merge>
DEVICE T fold_lanes(typename Simd<T, Bytes>::Register x, Merge merge) {
  if constexpr (Bytes == 16) {
    return merge(merge(x[0], x[2]), merge(x[1], x[3]));
  } else {
    struct Halves {
      typename Simd<T, Bytes / 2>::Register low, high;
    };
    const auto halves = __builtin_bit_cast(Halves, x);
    return fold_lanes<T, Bytes / 2>(merge(halves.low, halves.high), merge);
  }
}

// ---- Micro-kernels: c += a b, on Rows x Width registers. Each matrix comes with two strides. ----
// The products are summed apart from c, so that a long sum rounds against its total once a call.

// Vectors lie along the rows of c and b, and an element of a is broadcast.
template <int Rows, int Width, int Depth, int Clear, class T>
ROUTINE void multiply_block(T* c, i64 c_row, i64 /*one*/, const T* a, i64 a_row, i64 a_column,
                            const T* b, i64 b_row, i64 /*one*/) {
  using V = Simd<T>;
  typename V::Register sums[Rows][Width];
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int w = 0; w < Width; ++w) sums[r][w] = typename V::Register{};
  }
  NO_UNROLL for (int k = 0; k < Depth; ++k, a += a_column, b += b_row) {
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      UNROLL
      for (int w = 0; w < Width; ++w) sums[r][w] += a[r * a_row] * V::load(b + w * V::kLanes);
    }
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int w = 0; w < Width; ++w) {
      T* const total = c + r * c_row + w * V::kLanes;
      V::store(total, Clear ? sums[r][w] : V::load(total) + sums[r][w]);
    }
  }
}

// Vectors lie along the rows of a and the columns of b, and each register ends as one element of c.
template <int Rows, int Width, int Depth, int Clear, class T>
ROUTINE void multiply_dots(T* c, i64 c_row, i64 c_column, const T* a, i64 a_row, i64 /*one*/,
                           const T* b, i64 /*one*/, i64 b_column) {
  using V = Simd<T>;
  typename V::Register sums[Rows][Width] = {};
  NO_UNROLL for (int k = 0; k < Depth; k += V::kLanes) {
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      UNROLL
      for (int w = 0; w < Width; ++w) {
        sums[r][w] += V::load(a + r * a_row + k) * V::load(b + w * b_column + k);
      }
    }
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int w = 0; w < Width; ++w) {
      const T sum = fold_lanes<T>(sums[r][w], [](auto x, auto y) { return x + y; });
      T& element = c[r * c_row + w * c_column];
      element = Clear ? sum : element + sum;
    }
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

// Rows are contiguous on both sides.
template <class To, class From>
ROUTINE void copy_rows(To* to, i64 to_row, const From* from, i64 from_row, i32 rows, i32 columns) {
  for (i32 r = 0; r < rows; ++r, to += to_row, from += from_row) {
    if (r + kRowsAhead < rows) prefetch_row(from + kRowsAhead * from_row, columns);
    i32 c = 0;
    if constexpr (__is_same(To, From) && sizeof(To) == 4) {
      using V = Simd<To>;
      for (; c + V::kLanes <= columns; c += V::kLanes) V::store(to + c, V::load(from + c));
    }
    for (; c < columns; ++c) store_converted(to + c, from + c);
  }
}

// The source's contiguous rows become the target's columns. T has 32 bits.
template <class T>
ROUTINE void copy_transposed(T* to, i64 to_row, const T* from, i64 from_row, i32 rows,
                             i32 columns) {
  using V = Simd<T, 16>;
  using Quad = typename V::Register;
  const i32 whole_rows = rows & -4;
  const i32 whole_columns = columns & -4;
  for (i32 r = 0; r < whole_rows; r += 4) {
    for (i32 ahead = r + kRowsAhead; ahead < r + kRowsAhead + 4 && ahead < rows; ++ahead) {
      prefetch_row(from + ahead * from_row, columns);
    }
    for (i32 c = 0; c < whole_columns; c += 4) {
      Quad x[4];
      UNROLL
      for (int i = 0; i < 4; ++i) x[i] = V::load(from + (r + i) * from_row + c);
      // Interleaving the first half of the rows with the second, twice, transposes them.
      UNROLL
      for (int round = 0; round < 2; ++round) {
        const Quad y[4] = {x[0], x[1], x[2], x[3]};
        UNROLL
        for (int i = 0; i < 2; ++i) {
          x[2 * i] = Quad{y[i][0], y[i + 2][0], y[i][1], y[i + 2][1]};
          x[2 * i + 1] = Quad{y[i][2], y[i + 2][2], y[i][3], y[i + 2][3]};
        }
      }
      UNROLL
      for (int i = 0; i < 4; ++i) V::store(to + (c + i) * to_row + r, x[i]);
    }
  }
  copy_strided(to + whole_columns * to_row, 1, to_row, from + whole_columns, from_row, 1,
               whole_columns < columns ? whole_rows : 0, columns - whole_columns);
  copy_strided(to + whole_rows, 1, to_row, from + whole_rows * from_row, from_row, 1,
               rows - whole_rows, columns);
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
