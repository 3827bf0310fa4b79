"""PyTorch's `grouped_mm` on our grouped product, while the drop-in is enabled.

We take the call after autograd, whose formulas for both gradients are the same operator.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .._base import fallbacks
from .._base.library import Call, named
from .._families.gemm.operators import MOST_GROUPS, grouped_gemm
from . import reasons
from .hooks import BEFORE_THE_BACKEND, is_off_in_this_thread

grouped_mm = torch.ops.aten._grouped_mm.default


def install(undo: ExitStack, register: Callable[..., None]) -> None:
    """`register` adds a kernel to a library."""
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    register(library, grouped_mm, _before_backend, BEFORE_THE_BACKEND.name, with_keyset=True)


def reason_for(call: Call, holds: Callable[[Any], bool] = bool) -> str | None:
    """Why our kernels do not run this call. None if they do, or if they will reject it.

    `holds` decides a comparison of sizes, which may be symbolic.
    """
    a, b, offs = call["self"], call["mat2"], call["offs"]
    if a.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"the dtype is {str(a.dtype).removeprefix('torch.')}"
    if call["bias"] is not None or call["out_dtype"] not in (None, a.dtype):
        return "grouped_mm has a bias, or a result of another dtype"
    if offs is not None and offs.numel() > MOST_GROUPS:
        return f"grouped_mm has more than {MOST_GROUPS} groups"
    if a.dim() == b.dim() == 2 and not holds(a.shape[1] == b.shape[0]):
        return "grouped_mm's operands differ in the size that offs cuts"
    return reasons.reason_for_device(a)


def _before_backend(keys: Any, *arguments: Any) -> Any:
    call = named(grouped_mm, arguments)
    if not (call["self"].is_meta or is_off_in_this_thread()):
        if (reason := reason_for(call)) is None:
            with torch._C._DisableAutocast():  # PyTorch's operator casts nothing.
                return _with_padded_rows(grouped_gemm(call["self"], call["mat2"], call["offs"]))
        fallbacks.record(reason)
    return grouped_mm.redispatch(keys.remove(BEFORE_THE_BACKEND), *arguments)


def _with_padded_rows(out: Tensor) -> Tensor:
    """As PyTorch's kernels give them, except under ROCm. Compiled code relies on those strides."""
    *outer, columns = out.shape
    padding = -columns % (16 // out.element_size())
    if not padding or torch.version.hip:
        return out
    strides = torch.empty(*outer, columns + padding, device="meta").stride()
    return out.new_empty_strided(out.shape, strides).copy_(out)
