// The simulator as a device.
#pragma once

#include <string>

#include "runtime/launcher.h"
#include "simulator/simulator.h"
#include "target/target.h"

namespace tlt::jit {

/// Tile sizes are chosen for the flagship card, so that we simulate the kernels that ship. They are
/// launched on this few processors, so that a persistent block takes several tiles of a small call.
inline constexpr int kSimulatedProcessors = 3;

/// `code` is the compiled `simulator::host_source` of `kernel`, which must outlive the launcher.
runtime::Launcher load_simulated_kernel(const KernelPlan& kernel, const std::string& code,
                                        const Target& target);

/// The totals of this thread's simulated launches since it last asked.
simulator::Statistics take_simulator_statistics();

}  // namespace tlt::jit
