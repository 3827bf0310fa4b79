// An operation's programs compile side by side, so its first call waits only for the longest.
#pragma once

#include <future>
#include <vector>

#include "jit/executor.h"

namespace tlt::jit {

/// Passes launches on until it meets a new key. From then on they wait for `finish`, in order, and
/// each new key compiles on a thread of its own.
class CompileTogether final : public Executor {
 public:
  explicit CompileTogether(Executor& destination) : destination_(destination) {}

  [[nodiscard]] const Device& device() const override { return destination_.device(); }
  void allocate(TensorArgument& workspace) override { destination_.allocate(workspace); }
  void launch(const Call& call) override;
  void finish();

 private:
  Executor& destination_;
  std::vector<Call> waiting_;
  std::vector<std::future<void>> builds_;  ///< Their destructors wait for the threads.
};

}  // namespace tlt::jit
