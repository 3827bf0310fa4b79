// The matrix unit queues only a few instructions, whatever their width, and a warp that finds the
// queue full can do nothing else. So neighbouring gemms of one left operand are issued as one:
//
//     gemm p, v1 -> o1      =>      gemm p, [v1 v2] -> [o1 o2]
//     gemm p, v2 -> o2
//
// No tile moves. Each right operand is one panel, and a descriptor gives the distance between two.
#pragma once

#include <map>

#include "ir/program.h"

namespace tlt {

class WideGemms {
 public:
  /// Wraps each pair that `share_instructions` in one statement. Requires: `insert_awaits`.
  explicit WideGemms(Kernel& kernel);

  /// A statement's asynchronous gemm, or its pair from left to right.
  static std::vector<const Gemm*> issued_by(const Stmt& stmt);

  /// At the thread level, puts each right accumulator's registers after its left one's.
  void join_accumulators(Block& lowered) const;

 private:
  Kernel& kernel_;
  std::map<std::string, std::string> left_of_;
};

}  // namespace tlt
