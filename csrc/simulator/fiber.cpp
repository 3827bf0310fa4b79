#include "simulator/fiber.h"

#include <sys/mman.h>

#include <array>
#include <deque>
#include <new>

#include "support/error.h"

// tlt_switch_fiber pushes the registers that a callee must preserve, swaps stacks and pops them.
// A new fiber's first frame holds its entry and argument in two of those registers, and returns
// to tlt_enter_fiber, where backtraces end.
extern "C" void tlt_enter_fiber();

#define ASSEMBLY_FUNCTION(name, body)                                                     \
  asm(".pushsection .text\n.p2align 4\n.globl " #name "\n.hidden " #name "\n.type " #name \
      ", %function\n" #name ":\n" body "\n.size " #name ", . - " #name "\n.popsection")

#ifdef __x86_64__

ASSEMBLY_FUNCTION(tlt_switch_fiber, R"(
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");
ASSEMBLY_FUNCTION(tlt_enter_fiber, R"(
  .cfi_startproc
  .cfi_undefined rip
  mov %r14, %rdi
  call *%r15
  .cfi_endproc)");
constexpr size_t kFrameWords = 7;
constexpr size_t kReturnWord = 6;

#elif defined(__aarch64__)

ASSEMBLY_FUNCTION(tlt_switch_fiber, R"(
  sub sp, sp, #160
  stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16];  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64];  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96];   stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16];  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64];  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96];   ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret)");
ASSEMBLY_FUNCTION(tlt_enter_fiber, R"(
  .cfi_startproc
  .cfi_undefined x30
  mov x0, x20
  blr x19
  .cfi_endproc)");
constexpr size_t kFrameWords = 20;
constexpr size_t kReturnWord = 11;

#else
#error "The simulator's fibers need x86-64 or AArch64."
#endif

namespace tlt::simulator {
namespace {

/// Only the pages that a fiber touches take memory.
class Stack {
 public:
  Stack() : base_(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, kFlags, -1, 0)) {
    require(base_ != MAP_FAILED, "out of memory for the simulator's stacks");
    mprotect(base_, kGuardBytes, PROT_NONE);
  }
  Stack(const Stack&) = delete;
  Stack& operator=(const Stack&) = delete;
  ~Stack() {
    abandon();
    munmap(base_, kBytes);
  }

  /// The address sanitizer would go on guarding the variables of calls that never returned.
  void abandon() {
#ifdef __SANITIZE_ADDRESS__
    __asan_unpoison_memory_region(base_, kBytes);
#endif
  }

  [[nodiscard]] char* top() const { return static_cast<char*>(base_) + kBytes; }

  static constexpr size_t kBytes = size_t{512} << 10;

 private:
  static constexpr size_t kGuardBytes = size_t{64} << 10;  // Whole pages, of any size.
  static constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
  void* base_;
};

}  // namespace

void Fiber::start(size_t stack, void (*entry)(void*), void* argument) {
  thread_local std::deque<Stack> stacks;
  while (stacks.size() <= stack) stacks.emplace_back();
  stacks[stack].abandon();
  bytes_ = Stack::kBytes;
  bottom_ = stacks[stack].top() - bytes_;

  // Lanes use the same depths of their stacks. Staggering keeps those apart in the host's cache.
  char* top = stacks[stack].top() - stack % 64 * 1088;
  using Frame = std::array<void*, kFrameWords>;
  auto* frame = new (top - sizeof(Frame)) Frame{reinterpret_cast<void*>(entry), argument};
  (*frame)[kReturnWord] = reinterpret_cast<void*>(tlt_enter_fiber);
  stack_pointer_ = frame;
}

}  // namespace tlt::simulator
