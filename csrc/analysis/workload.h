// What a program asks of the hardware, counted from its tile operations without compiling it.
//
//     for step in 0 .. ceildiv(k, 64) pipelined 4 {      steps         64, for k = 4096
//       copy a[row +: 128, step * 64 +: 64] -> a_tile    loaded_bytes  16,384 + 32,768
//       copy b[step * 64 +: 64, column +: 256] -> b_tile
//       gemm a_tile, b_tile -> total                     products      128 x 256 x 64
//     }
//
// It runs the program's scalar code for the first and the last block, so it takes microseconds.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "ir/program.h"

namespace tlt {

/// What one block does.
struct Work {
  struct Product {
    double m = 0;
    double n = 0;
    double k = 0;
    bool a_is_fragment = false;
    bool a_is_resident = false;  ///< It is loaded once, before the loop.
  };

  std::vector<Product> products;
  double operations = 0;  ///< On single elements, apart from the exponentials.
  double exponentials = 0;
  double conversions = 0;  ///< The elements that go from one fragment to another.
  bool reduces = false;
  double loaded_bytes = 0;
  /// The loaded bytes that are the same for all blocks along the first and the second grid index.
  std::array<double, 2> common_bytes{};
  double stored_bytes = 0;
  double added_bytes = 0;  ///< Those of the stored bytes that are added atomically.
};

/// Describes the program's first kernel that multiplies. The others only pass over their tensors.
struct Workload {
  std::array<int64_t, 3> grid{1, 1, 1};
  double mean_steps = 0;  ///< Of the pipelined loop.
  double most_steps = 0;
  Work step;
  Work once;  ///< Outside the loop.

  double streamed_bytes = 0;   ///< Of the shared tiles that each step loads.
  double resident_bytes = 0;   ///< Of those that are loaded once.
  double exchanged_bytes = 0;  ///< Of those that carry a fragment from warp to warp.
  double carried_bytes = 0;    ///< Of the fragments that live from step to step.
  double passing_bytes = 0;    ///< The most that a step's other fragments hold at one time.

  double tensor_bytes = 0;  ///< Of every tensor that the kernel touches.
  int other_kernels = 0;
  double other_tensor_bytes = 0;
};

/// `values` gives the constants and the sizes. One that it leaves out is zero.
Workload measure_workload(const Program& program, const std::map<std::string, int64_t>& values);

}  // namespace tlt
