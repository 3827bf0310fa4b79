// One block of a launch, or one cluster of them: the threads, and the units to which their
// instructions go. A cluster's threads are numbered through, block after block.
#pragma once

#include <functional>

#include "simulator/bank_counter.h"
#include "simulator/global_memory.h"
#include "simulator/shared_memory.h"
#include "simulator/simulator.h"

namespace tlt::simulator {

/// What a launch's blocks have in common.
struct Launch {
  int blocks;
  int threads;
  int lanes;
  int cluster;
  int occupancy;
  std::function<void(Services&)> kernel;  ///< Runs one thread.
  const GlobalMemory& global;
  std::span<SharedMemory> shared;  ///< For each block of a cluster.
  BankCounter& banks;
  Statistics& statistics;
};

/// Throws a UserError at the first fault.
void run_cluster(const Launch& launch, int first_block);

}  // namespace tlt::simulator
