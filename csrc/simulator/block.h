// One block of a launch: its threads, and the units to which their instructions go.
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
  std::function<void(Services&)> kernel;  ///< Runs one thread.
  const GlobalMemory& global;
  SharedMemory& shared;
  BankCounter& banks;
  Statistics& statistics;
};

/// Throws a UserError at the block's first fault.
void run_block(const Launch& launch, int index);

}  // namespace tlt::simulator
