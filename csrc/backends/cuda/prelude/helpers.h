// The field of a matrix descriptor that gives the distance from one panel to the next.
template <class T>
DEVICE u64 leading_bytes(Shared<T> panel, Shared<T> next) {
  return (next.offset - panel.offset) >> 4 << 16;
}

// What depends only on the divisor is computed once for all its quotients. A correctly rounded
// reciprocal and one exact remainder give the correctly rounded quotient.
DEVICE f32 divide_f32(f32 x, f32 divisor) {
  const f32 size = absolute(divisor);
  const f32 scale = size < 0x1p-100F ? 0x1p32F : size > 0x1p100F ? 0x1p-32F : 1;
  const f32 scaled = divisor * scale;  // Its reciprocal is a normal number.
  const f32 reciprocal = 1 / scaled;
  const f32 guess = x * reciprocal;
  const f32 better = fma_f32(fma_f32(-scaled, guess, x), reciprocal, guess);
  return (absolute(better) > 0 ? better : guess) * scale;  // Infinities and zeros need the guess.
}

// The tensor cores would truncate, which errs twice as much and always the same way.
DEVICE f32 nearest_tf32(f32 x) { return bit_cast<f32>((bit_cast<u32>(x) + 0x1000U) & 0xffffe000U); }

// A float32 product to float32 accuracy, from three TF32 products. Each operand is split into a
// part that TF32 holds exactly and a remainder, and only remainder times remainder is left out.
template <int N>
struct SplitOperand {
  alignas(16) f32 high[N];
  alignas(16) f32 finite_high[N];  // Infinity times a remainder of zero must not make a NaN.
  alignas(16) f32 low[N];

  DEVICE explicit SplitOperand(const f32* values) {
    UNROLL
    for (int i = 0; i < N; ++i) {
      const bool finite = absolute(values[i]) < 0x1.ffep127F;  // Even once it is rounded.
      const f32 safe = finite ? values[i] : 0;
      finite_high[i] = nearest_tf32(safe);
      high[i] = finite ? finite_high[i] : values[i];
      low[i] = nearest_tf32(safe - finite_high[i]);
    }
  }
};

DEVICE void mma_m16n8k8(f32* c, const f32* a, const f32* b) {
  const SplitOperand<4> left(a);
  const SplitOperand<2> right(b);
  // Tensor cores truncate as they add, so the running sum is kept outside them.
  alignas(16) f32 product[4] = {};
  mma_m16n8k8_tf32(product, left.low, right.finite_high);
  mma_m16n8k8_tf32(product, left.finite_high, right.low);
  mma_m16n8k8_tf32(product, left.high, right.high);
  UNROLL
  for (int i = 0; i < 4; ++i) c[i] += product[i];
}
