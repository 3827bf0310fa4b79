
// Packing bfloat16 in pairs. Each routine takes `rows` x `columns` source elements, all of them in
// range, and returns their lowest bit.

// The exponent of the lowest bit that any of the values seen can have. Every sum of products of two
// tiles is a multiple of the power of two that their exponents add up to. It is very low if a value
// is subnormal.
struct LowestBit {
  // Twice the least magnitude, less one, so that a zero counts as the largest.
  Simd<u16>::Register lanes = ~Simd<u16>::Register{};
  u16 alone = 0xffff;

  template <class T>
  DEVICE T lower(T x, T y) {
    return x < y ? x : y;
  }
  Words::Register see(Words::Register pairs) {
    lanes = lower(lanes, bit_cast<Simd<u16>::Register>(pairs) * 2 - 1);
    return pairs;
  }
  bf16 see(bf16 x) {
    alone = lower<u16>(alone, x.bits * 2 - 1);
    return x;
  }
  i32 exponent() const {
    const Words::Register pairs = bit_cast<Words::Register>(lanes);
    const u32 least = fold_lanes<u32>(lower(pairs >> 16, pairs & 0xffff),
                                      [](auto x, auto y) { return lower(x, y); });
    const i32 biased = (lower<u32>(least, alone) + 1) >> 8;
    return biased == 0 ? -1000 : biased - 127 - 7;
  }
};

DEVICE bf16 to_bf16(bf16 x) { return x; }

template <class From>
DEVICE Words::Register pairs_of(const From* first, const From* second) {
  return upper_halves(first) >> 16 | (upper_halves(second) & 0xffff0000U);
}

// For a tensor that is read in place.
ROUTINE i32 reduce_lowest_bit(const bf16* from, i64 from_row, i32 rows, i32 columns) {
  LowestBit lowest;
  for (i32 r = 0; r < rows; ++r, from += from_row) {
    i32 c =
        by_vectors<2 * Words::kLanes>(columns, [&](i32 at) { lowest.see(Words::load(from + at)); });
    NO_UNROLL for (; c < columns; ++c) lowest.see(from[c]);
  }
  return lowest.exponent();
}

// Pairs lie along the rows of both sides.
template <class From>
ROUTINE i32 store_pairs_along(bf16* to, i64 to_row, const From* from, i64 from_row, i32 rows,
                              i32 columns) {
  LowestBit lowest;
  for (i32 r = 0; r < rows; ++r, to += to_row, from += from_row) {
    const i64 ahead = r + kRowsAhead < rows ? kRowsAhead * from_row : 0;
    i32 c = by_vectors<2 * Words::kLanes>(columns, [&](i32 at) {
      Words::store(to + at, lowest.see(neighbours_at(from + at)));
      if constexpr (__is_same(From, bf16)) __builtin_prefetch(from + ahead + at);
    });
    NO_UNROLL for (; c < columns; ++c) to[c] = lowest.see(to_bf16(from[c]));
  }
  return lowest.exponent();
}

// Each two rows become one of pairs, and `to_row` is half the distance between those. The partner
// of an odd last row is left as it was.
template <class From>
ROUTINE i32 store_pairs_across(bf16* to, i64 to_row, const From* from, i64 from_row, i32 rows,
                               i32 columns) {
  LowestBit lowest;
  for (i32 r = 0; r < rows; r += 2, to += 2 * to_row, from += 2 * from_row) {
    const i64 ahead = r + kRowsAhead + 1 < rows ? kRowsAhead * from_row : 0;
    i32 c = by_vectors<Words::kLanes>(r + 1 < rows ? columns : 0, [&](i32 at) {
      Words::store(to + 2 * at, lowest.see(pairs_of(from + at, from + from_row + at)));
      if constexpr (__is_same(From, bf16)) {
        __builtin_prefetch(from + ahead + at);
        __builtin_prefetch(from + ahead + from_row + at);
      }
    });
    NO_UNROLL for (; c < columns; ++c) {
      to[2 * c] = lowest.see(to_bf16(from[c]));
      if (r + 1 < rows) to[2 * c + 1] = lowest.see(to_bf16(from[from_row + c]));
    }
  }
  return lowest.exponent();
}

// The same target, from a source whose pairs lie along its rows.
template <class T>
ROUTINE i32 store_pairs_transposed(T* to, i64 to_row, const T* from, i64 from_row, i32 rows,
                                   i32 columns) {
  LowestBit lowest;
  transpose_rows<true>(to, to_row, from, from_row, rows, columns,
                       [&](auto x) { return lowest.see(x); });
  return lowest.exponent();
}
