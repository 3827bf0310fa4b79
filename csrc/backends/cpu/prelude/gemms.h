
// The micro-kernels: c += a b, on Rows x Width registers. Each matrix comes with two strides.
// The products are summed apart from c, so that a long sum rounds against its total once a call.

// ---- Ways to multiply. A lane holds kDepth consecutive values of k. ----

template <class T>
struct Singly {
  static constexpr int kDepth = 1;
  using Lane = T;
  using Sums = typename Simd<T>::Register;
  DEVICE Sums add_products(Sums sums, Sums a, Sums b) { return sums + a * b; }
};

// Pairs of bfloat16, taken apart and multiplied as float32.
struct SplitPairs {
  static constexpr int kDepth = 2;
  using Lane = u32;
  using Sums = Simd<f32>::Register;
  DEVICE Sums add_products(Sums sums, Words::Register a, Words::Register b) {
    return sums + (bit_cast<Sums>(a << 16) * bit_cast<Sums>(b << 16) +
                   bit_cast<Sums>(a & 0xffff0000U) * bit_cast<Sums>(b & 0xffff0000U));
  }
};

// The same in one instruction, which takes subnormal operands and results for zero.
struct WholePairs : SplitPairs {
#ifdef __AVX512BF16__
  DEVICE Sums add_products(Sums sums, Words::Register a, Words::Register b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
#endif
};

// ---- The two loops. Past `depth`, a and b must have room for one whole step. ----

// Vectors lie along the rows of c and b, and an element of a is broadcast.
template <class Way, int Rows, int Width, int Clear, class Sum, class T>
ROUTINE void multiply_rows(Sum* c, i64 c_row, const T* a, i64 a_row, i64 a_column, const T* b,
                           i64 b_row, i32 depth) {
  using V = Simd<Sum>;
  using Operands = Simd<typename Way::Lane>;
  typename V::Register sums[Rows][Width];
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int w = 0; w < Width; ++w) sums[r][w] = typename V::Register{};
  }
  NO_UNROLL for (int k = 0; k < depth; k += Way::kDepth) {
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      typename Way::Lane value;
      __builtin_memcpy(&value, a + r * a_row, sizeof(value));
      UNROLL
      for (int w = 0; w < Width; ++w) {
        sums[r][w] = Way::add_products(sums[r][w], value - typename Operands::Register{},
                                       Operands::load(b + w * V::kLanes * Way::kDepth));
      }
    }
    a += Way::kDepth * a_column;
    b += Way::kDepth * b_row;
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int w = 0; w < Width; ++w) {
      Sum* const total = c + r * c_row + w * V::kLanes;
      V::store(total, Clear ? sums[r][w] : V::load(total) + sums[r][w]);
    }
  }
}

// Vectors lie along the rows of a and the columns of b, and each register ends as one element of c.
template <class Way, int Rows, int Width, int Clear, class Sum, class T>
ROUTINE void multiply_along(Sum* c, i64 c_row, i64 c_column, const T* a, i64 a_row, const T* b,
                            i64 b_column, i32 depth) {
  using Operands = Simd<typename Way::Lane>;
  typename Simd<Sum>::Register sums[Rows][Width] = {};
  NO_UNROLL for (int k = 0; k < depth; k += Operands::kLanes * Way::kDepth) {
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      UNROLL
      for (int w = 0; w < Width; ++w) {
        sums[r][w] = Way::add_products(sums[r][w], Operands::load(a + r * a_row + k),
                                       Operands::load(b + w * b_column + k));
      }
    }
  }
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int w = 0; w < Width; ++w) {
      const Sum sum = fold_lanes<Sum>(sums[r][w], [](auto x, auto y) { return x + y; });
      Sum& element = c[r * c_row + w * c_column];
      element = Clear ? sum : element + sum;
    }
  }
}

// ---- What a kernel calls. `stays_normal` promises that no operand and no sum is subnormal. ----

template <int Rows, int Width, int Clear, class Sum, class T>
DEVICE void multiply_block(Sum* c, i64 c_row, i64 /*one*/, const T* a, i64 a_row, i64 a_column,
                           const T* b, i64 b_row, i64 /*one*/, i32 depth, bool stays_normal) {
  if constexpr (!__is_same(T, bf16)) {
    multiply_rows<Singly<T>, Rows, Width, Clear>(c, c_row, a, a_row, a_column, b, b_row, depth);
  } else if (stays_normal) {
    multiply_rows<WholePairs, Rows, Width, Clear>(c, c_row, a, a_row, a_column, b, b_row, depth);
  } else {
    NO_UNROLL for (int r = 0; r < Rows; ++r, c += c_row, a += a_row) {
      multiply_rows<SplitPairs, 1, Width, Clear>(c, 0, a, 0, a_column, b, b_row, depth);
    }
  }
}

template <int Rows, int Width, int Clear, class Sum, class T>
DEVICE void multiply_dots(Sum* c, i64 c_row, i64 c_column, const T* a, i64 a_row, i64 /*one*/,
                          const T* b, i64 /*one*/, i64 b_column, i32 depth, bool stays_normal) {
  if constexpr (!__is_same(T, bf16)) {
    multiply_along<Singly<T>, Rows, Width, Clear>(c, c_row, c_column, a, a_row, b, b_column, depth);
  } else if (stays_normal) {
    multiply_along<WholePairs, Rows, Width, Clear>(c, c_row, c_column, a, a_row, b, b_column,
                                                   depth);
  } else {
    NO_UNROLL for (int r = 0; r < Rows; ++r, c += c_row, a += a_row) {
      multiply_along<SplitPairs, 1, Width, Clear>(c, 0, c_column, a, 0, b, b_column, depth);
    }
  }
}
