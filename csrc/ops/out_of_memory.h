// The error that PyTorch's allocator raises, which programs catch to retry with a smaller batch.
#pragma once

#include <string>

namespace tlt::ops {

/// Throws a c10::OutOfMemoryError, which Python sees as a `torch.OutOfMemoryError`.
[[noreturn]] void throw_out_of_memory(const std::string& message);

}  // namespace tlt::ops
