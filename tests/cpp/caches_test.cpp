// The caches in memory, under threads and forks.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <latch>
#include <thread>

#include "check.h"
#include "families/gemm/calls.h"
#include "jit/launch.h"
#include "jit/once_map.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

void in_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < count; ++thread) threads.emplace_back(work, thread);
}

TEST(a_slow_key_keeps_no_other_waiting_and_is_made_once) {
  OnceMap<int, int> map;
  std::latch started(1);
  std::latch other_done(1);
  std::jthread slow([&] {
    map.get(1, [&] {
      started.count_down();
      other_done.wait();
      return 10;
    });
  });
  started.wait();
  const int other = map.get(2, [] { return 20; });
  other_done.count_down();
  CHECK_EQUAL(other, 20);
  CHECK_EQUAL(map.get(1, [] { return -1; }), 10);
}

TEST(a_failure_is_not_remembered) {
  OnceMap<int, int> map;
  CHECK_THROWS(map.get(1, []() -> int { fail("no compiler"); }), "no compiler");
  CHECK_EQUAL(map.get(1, [] { return 10; }), 10);
}

TEST(many_threads_make_each_key_once) {
  constexpr int kKeys = 200;
  OnceMap<int, int> map;
  std::atomic<int> made = 0;
  std::atomic<int> total = 0;
  in_threads(8, [&](int thread) {
    for (int step = 0; step < kKeys; ++step) {
      const int key = (step + thread) % kKeys;
      total += map.get(key, [&] { return ++made, key; });
    }
  });
  CHECK_EQUAL(made.load(), kKeys);
  CHECK_EQUAL(total.load(), 8 * kKeys * (kKeys - 1) / 2);
}

TEST(a_child_forked_while_a_key_is_made_makes_it_itself) {
  OnceMap<int, int> map;
  std::latch started(1);
  std::latch forked(1);
  std::jthread slow([&] {
    map.get(1, [&] {
      started.count_down();
      forked.wait();
      return 10;
    });
  });
  started.wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(map.get(1, [] { return 11; }) + map.get(2, [] { return 20; }));
  }
  forked.count_down();
  int status = 0;
  waitpid(child, &status, 0);
  CHECK(WIFEXITED(status));
  CHECK_EQUAL(WEXITSTATUS(status), 31);
  CHECK_EQUAL(map.get(1, [] { return -1; }), 10);
}

/// Runs a call's kernels on the calling thread.
struct OnThisThread final : Executor {
  [[nodiscard]] const Device& device() const override { return cpu; }
  void allocate(TensorArgument& /*workspace*/) override { throw std::bad_alloc(); }
  void launch(const Call& call) override { jit::launch(call, cpu, {}); }

  Device cpu = host_device(1);
};

TEST(threads_that_multiply_at_once_compile_each_key_once) {
  setenv("TILELANG_TORCH_CACHE_MB", "0", 1);
  const int64_t before = counters().compiles;
  std::atomic<int> right = 0;
  in_threads(6, [&](int thread) {
    std::vector<float> ones(64, 1);
    std::vector<float> result(64);
    const TensorArgument a{ones.data(), DType::Float32, 2, {8, 8}, {8, 1}};
    const TensorArgument out{result.data(), DType::Float32, 2, {8, 8}, {8, 1}};
    const int bias = thread % 2;
    OnThisThread executor;
    launch_gemm({.tensors = {&a, &a, bias != 0 ? &a : nullptr, &out}}, executor);
    right += static_cast<int>(std::ranges::count(result, 8 + bias));
  });
  unsetenv("TILELANG_TORCH_CACHE_MB");
  CHECK_EQUAL(right.load(), 6 * 64);
  CHECK_EQUAL(counters().compiles - before, 2);
}

}  // namespace
}  // namespace tlt::jit
