// Types of every generated kernel.
using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;

// The narrow floats are for storage. Arithmetic on them happens in f32.
struct f8 {
  u8 bits;
};
struct f8z {
  u8 bits;
};
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// A place in the block's shared memory, in bytes from its start.
template <class T>
struct Shared {
  u32 offset;
};

// N elements that move as one access.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T elements[N];
};
