// The types that an author's own CUDA functions may name. The narrow floats have no arithmetic.
#ifndef __CUDA_ARCH__
#define __device__
#define __forceinline__ inline
#endif
namespace foreign {
using int8_t = i8;
using uint8_t = u8;
using int16_t = i16;
using uint16_t = u16;
using int32_t = i32;
using uint32_t = u32;
using uint = u32;
using int64_t = i64;
using uint64_t = u64;
using half = f16;
using half_t = f16;
using bfloat16_t = bf16;
}  // namespace foreign
