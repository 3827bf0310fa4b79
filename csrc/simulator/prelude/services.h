
// What a simulated kernel asks of the simulator. Both sides compile this text, so it includes no
// header. The work stays on the simulator's side, where it is compiled once and optimised.
#ifndef TLT_SIMULATOR_SERVICES_H
#define TLT_SIMULATOR_SERVICES_H

namespace tlt::simulator {

/// A line of the kernel.
struct Site {
  const char* file;
  int line;
};

enum class Element : unsigned char {
  Int8,
  Float8,
  Float8Z,
  Float16,
  BFloat16,
  Float32,
  Int32,
  Int64
};

enum class MatrixShape : unsigned char {
  Mfma16x16x16,
  Mfma32x32x8,
  Mfma16x16x4,
  Mfma16x16x32,
  Mfma32x32x16,
  MmaM16N8K16,
  MmaM16N8K8,
  MmaM16N8K32,
  WmmaOfRdna3,
  WmmaOfRdna4,
  WmmaOfRdna4Bytes,
};

/// One lane's registers for c += a b.
struct MatrixOperands {
  MatrixShape shape;
  Element element;
  void* c;  ///< Integers where a and b are, and otherwise floats.
  const void* a;
  const void* b;
};

/// One lane's operands of a wgmma.
struct WgmmaOperands {
  Element element;
  int n;
  bool transpose_a;
  bool transpose_b;
  bool accumulate;
  float* c;
  const void* a_registers;  ///< Null when `a_descriptor` counts.
  unsigned long long a_descriptor;
  unsigned long long b_descriptor;
};

/// One box of a tensor, and its place in shared memory.
struct TensorCopy {
  const void* map;  ///< The simulator's TensorMap.
  unsigned address;
  int element_bytes;
  int coordinates[4];  // NOLINT(modernize-avoid-c-arrays): no header is available.
};

/// The instructions of one cluster of blocks. Each acts for the thread that calls it, and throws on
/// a fault. Addresses in shared memory count bytes from its start.
class Services {
 public:
  /// Notes where the thread is, for whatever report may follow.
  virtual void enter(const char* instruction, Site site) = 0;

  virtual int lane_index() = 0;
  virtual int warp_index() = 0;
  virtual int block_index() = 0;
  virtual int block_count() = 0;

  virtual void sync_block() = 0;
  virtual void sync_cluster() = 0;
  virtual void meet_at(int barrier, int threads, bool waits) = 0;
  virtual void sync_warp() = 0;
  virtual void shuffle_xor(void* value, int bytes, int lanes) = 0;
  virtual bool warp_any(bool value) = 0;
  virtual void set_registers(int registers, bool grow) = 0;
  virtual void abort(const char* message) = 0;

  virtual float widen_f16(unsigned short bits) = 0;
  virtual unsigned short narrow(Element element, float value, Site site) = 0;
  virtual float exp2(float x) = 0;
  virtual float fma(float a, float b, float c) = 0;
  virtual float log2(float x) = 0;
  virtual float sqrt(float x) = 0;
  virtual float floor(float x) = 0;

  virtual void load_global(void* to, const void* from, int bytes, bool in_range) = 0;
  virtual void store_global(void* to, const void* from, int bytes) = 0;
  /// An atomic add leaves what it found in `value`.
  virtual void atomic_add_global(void* to, void* value, Element element) = 0;
  virtual void load_buffer(void* to, const void* base, unsigned window, unsigned offset,
                           int bytes) = 0;
  virtual void load_shared(void* to, unsigned address, int bytes) = 0;
  virtual void store_shared(unsigned address, const void* from, int bytes) = 0;
  virtual void atomic_add_shared(unsigned address, void* value, Element element) = 0;
  /// These check an atomic that the caller then does itself, at the address that they return.
  virtual void* atomic_place_global(void* to, int bytes) = 0;
  virtual void* atomic_place_shared(unsigned address, int bytes) = 0;
  virtual void store_matrices(unsigned address, const void* from, bool transposed) = 0;
  virtual void load_matrices(void* to, unsigned address, int count, bool transposed) = 0;

  virtual void copy_async(unsigned address, const void* from, int bytes, bool in_range) = 0;
  virtual void copy_async_commit() = 0;
  virtual void copy_async_wait(int pending) = 0;
  virtual void copy_async_arrive(unsigned barrier) = 0;

  virtual void mbarrier_init(unsigned barrier, int arrivals) = 0;
  virtual void mbarrier_arrive(unsigned barrier, int expected_bytes) = 0;
  virtual void mbarrier_arrive_in(unsigned barrier, int rank) = 0;
  virtual void mbarrier_wait(unsigned barrier, int parity) = 0;
  virtual void fence_async() = 0;
  virtual void fence_copies() = 0;

  virtual void tma_load(const TensorCopy& copy, unsigned barrier) = 0;
  virtual void tma_multicast(const TensorCopy& copy, unsigned barrier, int blocks) = 0;
  virtual void tma_store(const TensorCopy& copy, bool add) = 0;
  virtual void tma_commit() = 0;
  virtual void tma_wait_read(int pending) = 0;

  virtual void multiply(const MatrixOperands& operands) = 0;
  virtual void wgmma(const WgmmaOperands& operands) = 0;
  virtual void wgmma_fence() = 0;
  virtual void wgmma_commit() = 0;
  virtual void wgmma_wait(int pending) = 0;

 protected:
  ~Services() = default;
};

}  // namespace tlt::simulator

#endif
