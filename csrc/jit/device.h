// The places where a kernel can run.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "target/target.h"

namespace tlt::jit {

struct Device {
  const Target* target = nullptr;
  int index = 0;           ///< Of a GPU, as its runtime numbers them.
  bool simulated = false;  ///< A GPU target's source runs on the host.
  int processors = 1;      ///< SMs, compute units or threads: what tile sizes are chosen for.
  bool offloaded = false;  ///< A real GPU, to which each launch stages its tensors from the host.
  bool absent = false;     ///< A card that this thread fills a bundle for. Nothing runs.
};

/// A real GPU. Throws a UserError if we have no target for it.
Device gpu_device(Platform platform, int index);

/// The best that the processor runs, unless TILELANG_TORCH_CPU_TARGET names another.
const Target& cpu_target();

/// Where this thread's CPU tensors go: to the card that it warms for, to the simulator while that
/// is on, to the GPU that it offloads to, or else to `threads` threads of the CPU.
Device host_device(int threads);

/// A target's flagship card, to compile for when it is absent.
Device flagship_device(const Target& target);

/// Turns the simulator on for this thread, or off with null. Returns the previous setting.
const Target* exchange_simulated_target(const Target* target);

/// Sends this thread's CPU tensors to a real GPU, which PyTorch need not know about, or with none
/// stops that. Returns the previous setting.
std::optional<Device> exchange_offload(const std::optional<Device>& gpu);

/// The target named `architecture`. An NVIDIA card also runs the code of earlier ones with its
/// major number, unless that is for one card alone, as a final "a" says: it gets the latest of
/// those, or the one that TILELANG_TORCH_CUDA_TARGET names. Null if it runs none.
const Target* target_for_gpu(const std::string& architecture,
                             std::span<const Target> targets = all_targets());

}  // namespace tlt::jit
