// A register that holds several values in a step ties their order. Each gets a place of its own:
//
//     load_shared(&slice[0], ..); mfma(.., &slice[0])      load_shared(&slice_versions[0], ..); ..
//     load_shared(&slice[0], ..); mfma(.., &slice[0])  =>  load_shared(&slice[0], ..); ..
//
// A step's last value keeps the name, since the next step or the code after the loop may read it.
#pragma once

#include "backends/hip/order/work.h"

namespace tlt {

/// What the name of a buffer for such values ends in.
inline constexpr std::string_view kVersions = "_versions";

/// Requires: `straighten`.
void rename_registers(Block& body, Kernel& kernel, const Target& target, WorkCounter& counter);

}  // namespace tlt
