#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <new>

#include "backends/cpu/tasks.h"
#include "runtime/launcher.h"
#include "runtime/library.h"
#include "runtime/parameters.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt::runtime {
namespace {

using EntryPoint = void(void* const* parameters, int64_t first_block, int64_t end_block,
                        void* workspace, char* failure, char* locks);

/// The message of a task that aborted, as the prelude's ABORT writes it. Otherwise it is empty.
using Failure = std::array<char, 512>;

/// The calling thread's stand-in for shared memory. It only ever grows.
void* workspace(int64_t bytes) {
  struct alignas(64) CacheLine {
    std::array<std::byte, 64> bytes;
  };
  thread_local std::vector<CacheLine> lines;
  const auto needed = static_cast<size_t>(ceil_div(bytes, sizeof(CacheLine)));
  if (lines.size() < needed) lines = std::vector<CacheLine>(needed);
  return lines.data();
}

/// For atomic adds of tiles. Calls that run at once may add to one tensor, so all share them.
char* locks() {
  alignas(64) static std::array<char, size_t{64} * cpu::kLocks> all{};
  // A child has none of the threads that held one.
  [[maybe_unused]] static const int hooked = pthread_atfork(nullptr, nullptr, [] { all.fill(0); });
  return all.data();
}

/// One launch. Blocks differ in cost (under a causal mask, widely), so a thread takes the next few
/// whenever it is free.
struct SharedWork {
  EntryPoint* entry_point;
  void* const* parameters;
  int64_t workspace_bytes;
  int64_t blocks;
  int64_t blocks_a_turn;
  std::atomic<int64_t> next_block = 0;
  std::atomic<bool> out_of_memory = false;
  std::atomic<bool> aborted = false;
  Failure first_failure{};

  /// Throws nothing, since it runs in somebody else's thread pool.
  void take_turns() {
    try {
      void* memory = workspace(workspace_bytes);
      Failure failure{};
      for (int64_t first = 0; !aborted && (first = next_block.fetch_add(blocks_a_turn)) < blocks;) {
        entry_point(parameters, first, std::min(first + blocks_a_turn, blocks), memory,
                    failure.data(), locks());
        if (failure[0] != 0 && !aborted.exchange(true)) first_failure = failure;
      }
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  }
};

}  // namespace

std::vector<std::string> runnable_cpu_targets() {
  std::vector<std::string> names;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.emplace_back("avx512");
    // Intel's processors have the dot product too, but take longer over it than over float32.
    if (__builtin_cpu_supports("avx512bf16"))
      names.emplace(__builtin_cpu_is("amd") ? names.begin() : names.end(), "avx512_bf16");
  }
  // Every processor with these two has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) names.emplace_back("avx2");
#elif defined(__aarch64__)
  names.emplace_back("neon");
#endif
  names.emplace_back("generic");
  return names;
}

Launcher load_cpu_kernel(const KernelPlan& kernel, const std::string& code) {
  auto* entry_point = Library::from_image(code).function<EntryPoint>(kernel.symbol());
  return [&kernel, entry_point](int64_t blocks, const Arguments& arguments, const Queue& queue) {
    constexpr int64_t kTurnsEach = 32;
    const int64_t workers = std::min<int64_t>(blocks, arguments.processors);
    Parameters parameters(kernel, arguments);
    SharedWork work{entry_point, parameters.addresses(), kernel.shared_bytes, blocks,
                    ceil_div(blocks, workers * kTurnsEach)};
    if (workers > 1 && queue.run_on_threads != nullptr) {
      const auto take_turns = [](void* shared) { static_cast<SharedWork*>(shared)->take_turns(); };
      queue.run_on_threads(static_cast<int>(workers), take_turns, &work);
    } else {
      work.take_turns();
    }
    require(!work.out_of_memory, kernel.name, ": out of memory for a workspace of ",
            kernel.shared_bytes, " bytes. Free some memory, or use fewer threads.");
    if (work.aborted) fail(std::string(work.first_failure.data()));
  };
}

}  // namespace tlt::runtime
