
// The simulator's version of the instructions that every GPU target has.
#define DEVICE inline
#define KERNEL(threads)                   \
  constexpr int kKernelThreads = threads; \
  static void
#define UNROLL
#define NO_UNROLL
extern "C" int dprintf(int file, const char* format, ...);
#define PRINT(...) dprintf(1, __VA_ARGS__)
#define ABORT(cause, ...)                                            \
  do {                                                               \
    char _message[512];                                              \
    __builtin_snprintf(_message, sizeof(_message), __VA_ARGS__);     \
    simulator::enter("abort", {__FILE__, __LINE__}).abort(_message); \
  } while (false)
// A last parameter that holds the caller's line.
#define SITE simulator::Site site = {__builtin_FILE(), __builtin_LINE()}
// The services, once they know that the thread is in this wrapper, called from that line.
#define SIMULATOR simulator::enter(__func__, site)

namespace tlt::simulator {

static thread_local Services* running_block;

// Out of line, because a kernel that spells out each access to a thread_local compiles slowly.
__attribute__((noinline)) static Services& block() { return *running_block; }
__attribute__((noinline)) static Services& enter(const char* instruction, Site site) {
  Services& services = *running_block;
  services.enter(instruction, site);
  return services;
}

constexpr Element element_of(const i8*) { return Element::Int8; }
constexpr Element element_of(const f8*) { return Element::Float8; }
constexpr Element element_of(const f8z*) { return Element::Float8Z; }
constexpr Element element_of(const f16*) { return Element::Float16; }
constexpr Element element_of(const bf16*) { return Element::BFloat16; }
constexpr Element element_of(const f32*) { return Element::Float32; }
constexpr Element element_of(const i32*) { return Element::Int32; }
constexpr Element element_of(const i64*) { return Element::Int64; }

template <class T, int N>
constexpr int access_bytes() {
  constexpr int bytes = sizeof(T) * N;
  static_assert(bytes <= 16 && (bytes & (bytes - 1)) == 0, "an access is 1, 2, 4, 8 or 16 bytes");
  return bytes;
}

template <int... Index, class... Parameters>
void launch(void (*kernel)(Parameters...), Services* services, void* const* parameters) {
  running_block = services;
  kernel(*static_cast<Parameters*>(parameters[Index])...);
}

}  // namespace tlt::simulator

namespace simulator = tlt::simulator;

// The host would end the process on an integer division by zero. The compiler's check calls this.
extern "C" void __ubsan_handle_divrem_overflow(void* site, void*, void*) {
  simulator::enter("a division", *static_cast<simulator::Site*>(site))
      .abort("the integer divisor is zero");
}

template <class To, class From>
DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// ---- Threads ----

DEVICE i32 lane_index() { return simulator::block().lane_index(); }
DEVICE i32 warp_index() { return simulator::block().warp_index(); }
DEVICE i32 block_index() { return simulator::block().block_index(); }
DEVICE void sync_block(SITE) { SIMULATOR.sync_block(); }

template <class T>
DEVICE T shuffle_xor(T value, i32 lanes, SITE) {
  static_assert(sizeof(T) <= 8);
  SIMULATOR.shuffle_xor(&value, sizeof(T), lanes);
  return value;
}
DEVICE bool warp_any(bool value, SITE) { return SIMULATOR.warp_any(value); }

// ---- Arithmetic ----

DEVICE f32 to_f32(f16 x) { return simulator::block().widen_f16(x.bits); }
DEVICE f32 to_f32(bf16 x) { return bit_cast<f32>(u32{x.bits} << 16); }
DEVICE f16 to_f16(f32 x, SITE) {
  return {simulator::block().narrow(simulator::Element::Float16, x, site)};
}
DEVICE bf16 to_bf16(f32 x, SITE) {
  return {simulator::block().narrow(simulator::Element::BFloat16, x, site)};
}
template <class T>
DEVICE void convert_pair(T* to, f32 first, f32 second, SITE) {
  to[0].bits = simulator::block().narrow(simulator::element_of(to), first, site);
  to[1].bits = simulator::block().narrow(simulator::element_of(to), second, site);
}
DEVICE f32 to_f32(f8 x);
template <class T>
DEVICE void widen_pair(T* to, const f8* from, SITE) {
  convert_pair(to, to_f32(from[0]), to_f32(from[1]), site);
}

DEVICE f32 exp2_f32(f32 x) { return simulator::block().exp2(x); }
DEVICE f32 reciprocal_f32(f32 x) { return 1 / x; }
DEVICE f32 fma_f32(f32 a, f32 b, f32 c) { return simulator::block().fma(a, b, c); }
DEVICE f32 log2_f32(f32 x) { return simulator::block().log2(x); }
DEVICE f32 sqrt_f32(f32 x) { return simulator::block().sqrt(x); }
DEVICE f32 floor_f32(f32 x) { return simulator::block().floor(x); }
DEVICE f32 minimum(f32 a, f32 b) { return b < a || a != a ? b : a; }
DEVICE f32 maximum(f32 a, f32 b) { return a < b || a != a ? b : a; }
DEVICE f32 absolute(f32 a) { return __builtin_fabsf(a); }

// ---- Memory ----

template <int N, class T>
DEVICE void load_global(T* to, const T* from, bool in_range, SITE) {
  SIMULATOR.load_global(to, from, simulator::access_bytes<T, N>(), in_range);
}
template <int N, class T>
DEVICE void store_global(T* to, const T* from, bool in_range, SITE) {
  if (in_range) SIMULATOR.store_global(to, from, simulator::access_bytes<T, N>());
}
template <class T>
DEVICE T atomic_add_global(T* to, T value, bool in_range, SITE) {
  if (!in_range) return {};
  SIMULATOR.atomic_add_global(to, &value, simulator::element_of(to));
  return value;
}
template <class T>
DEVICE T atomic_add_shared(Shared<T> to, T value, SITE) {
  SIMULATOR.atomic_add_shared(to.offset, &value, simulator::element_of(&value));
  return value;
}
template <class T>
DEVICE T* atomic_place(T* to, SITE) {
  return static_cast<T*>(SIMULATOR.atomic_place_global(to, sizeof(T)));
}
template <class T>
DEVICE T* atomic_place(Shared<T> to, SITE) {
  return static_cast<T*>(SIMULATOR.atomic_place_shared(to.offset, sizeof(T)));
}
template <int N, class T>
DEVICE void load_shared(T* to, Shared<T> from, SITE) {
  SIMULATOR.load_shared(to, from.offset, simulator::access_bytes<T, N>());
}
template <int N, class T>
DEVICE void store_shared(Shared<T> to, const T* from, SITE) {
  SIMULATOR.store_shared(to.offset, from, simulator::access_bytes<T, N>());
}

#define DEFINE_MATRIX_INSTRUCTION(name, T, shape)                                           \
  DEVICE void name(void* c, const T* a, const T* b, SITE) {                                 \
    SIMULATOR.multiply({simulator::MatrixShape::shape, simulator::element_of(a), c, a, b}); \
  }
