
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

// ---- The micro-kernel ----

// c[r, :] += scalars[r, k] * vectors[k, :] for every k, with c held in Rows x Width registers.
template <int Rows, int Width, int Depth, int CRow, int ScalarRow, int ScalarStep, int VectorStep,
          int Clear, class T>
ROUTINE void multiply_block(T* c, const T* scalars, const T* vectors) {
  using V = Simd<T>;
  typename V::Register sums[Rows][Width];
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int w = 0; w < Width; ++w) {
      sums[r][w] = Clear ? typename V::Register{} : V::load(c + r * CRow + w * V::kLanes);
    }
  }
  NO_UNROLL for (int k = 0; k < Depth; ++k, scalars += ScalarStep, vectors += VectorStep) {
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      UNROLL
      for (int w = 0; w < Width; ++w) {
        sums[r][w] += scalars[r * ScalarRow] * V::load(vectors + w * V::kLanes);
      }
    }
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int w = 0; w < Width; ++w) V::store(c + r * CRow + w * V::kLanes, sums[r][w]);
  }
}

// ---- Copies of `rows` x `columns` source elements, all of them in range ----

template <class From>
DEVICE From to_number(From x) {
  return x;
}
DEVICE f32 to_number(f16 x) { return to_f32(x); }
DEVICE f32 to_number(bf16 x) { return to_f32(x); }

template <class To, class From>
DEVICE void store_converted(To* to, const From* from) {
  if constexpr (__is_same(To, From)) {
    *to = *from;
  } else if constexpr (__is_same(From,
                                 bool)) {  // Loads of bytes vectorise, and those of bools not.
    store_converted(to, reinterpret_cast<const u8*>(from));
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

// Rows are contiguous on both sides.
template <class To, class From>
ROUTINE void copy_rows(To* to, i64 to_row, const From* from, i64 from_row, i32 rows, i32 columns) {
  for (i32 r = 0; r < rows; ++r, to += to_row, from += from_row) {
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
  f32 lanes[V::kLanes];
  V::store(lanes, partial);
  UNROLL
  for (int half = V::kLanes / 2; half > 0; half /= 2) {
    UNROLL
    for (int i = 0; i < half; ++i) lanes[i] = merge(lanes[i], lanes[i + half]);
  }
  for (int i = kWhole; i < Count; ++i) lanes[0] = step(lanes[0], row[i]);
  return lanes[0];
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
