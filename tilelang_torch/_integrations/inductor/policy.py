"""Which calls are worth lowering. Compiling must not slow a model down.

Each function gives the reason to leave a call to PyTorch, or None. docs/performance.md has the
measurements behind the rules.
"""

import hashlib
from functools import cached_property

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from ... import _compiler
from ..._base import autocast, ranking, switch, tuning_file
from ..._base.library import Call
from ..._families.gemm.operators import FLOAT8_FORMATS, gemm
from .. import grouped, reasons
from .nodes import hint

_HOPPER = "sm_90a"
_HALVES = torch.float16, torch.bfloat16
_ALIGNMENT = 16  # The bytes that TMA wants rows to start at multiples of.

_MOST_ROWS_ON_A_CPU = 16  # At 16 rows we are 1.0 to 1.3 times as fast as MKL, and at 32, 0.95.
_LOSS_THAT_FUSION_REPAYS = 1.1

_FLOAT32_ON_HOPPER = "PyTorch is about as fast or faster in float32 on this GPU"
_UNALIGNED = f"PyTorch is faster on rows that are not aligned to {_ALIGNMENT} bytes"
_UNTIMED_NVIDIA = "no timing shows a gain on this GPU, which takes our general NVIDIA path"
_NATIVE_HALVES = "PyTorch has kernels for this processor's 16-bit instructions"


def circumstances() -> tuple[object, ...]:
    """What the decisions depend on, beside the graph and what Inductor's own keys hold."""
    path = tuning_file.default_path()
    timings = repr([entry for _, entry in tuning_file.read(path)])
    return (
        _simulated_target(),
        [_has_native_kernels(dtype) for dtype in _HALVES],
        hashlib.sha256(timings.encode()).hexdigest(),
    )


def reason_to_leave_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    force: bool,
) -> str | None:
    q, k, v, mask = map(autocast.cast, (q, k, v, mask))
    if (reason := reasons.reason_for(q, k, v, mask)) is not None:
        return reason
    if force or switch.is_routed:
        return None
    trains = reasons.may_need_gradient(q, k, v, mask)
    target = _target(q.device)
    if target == _HOPPER:
        if q.dtype not in _HALVES:
            return _FLOAT32_ON_HOPPER
        if not all(map(_is_aligned, (q, k, v))):
            return _UNALIGNED
    elif target == "cpu":
        if _has_native_kernels(q.dtype):
            return _NATIVE_HALVES
        if trains and q.dtype not in _HALVES and not (causal or dropout_p or mask is not None):
            return "PyTorch's backward is faster on a CPU when every query sees every key"
    elif target.startswith("sm_"):
        return _UNTIMED_NVIDIA
    return None


class ProductJudge:
    """Judges one graph's products, by the tuning file where it has timed one, or else by rule."""

    def __init__(self, force: bool) -> None:
        self.force = force

    def __call__(self, a: Tensor, b: Tensor, fuses: bool) -> str | None:
        if (reason := reasons.reason_for_device(a)) is not None:
            return reason
        if a.dtype not in (*_HALVES, torch.float32):
            return f"the dtype is {_name(a.dtype)}"
        if 0 in map(hint, (*a.shape, *b.shape)):
            return "it is empty"
        if self.force:
            return None
        if (loss := self._measured_loss(a, b)) is not None:
            limit = _LOSS_THAT_FUSION_REPAYS if fuses else 1
            return None if loss < limit else f"the tuning file has PyTorch {loss:.2f}x as fast"
        return _by_rule(a, b, fuses)

    def scaled(self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> str | None:
        """For `torch._scaled_mm`."""
        if (reason := reasons.reason_for_device(a)) is not None:
            return reason
        target = _target(a.device)
        formats = FLOAT8_FORMATS.values() if target == "cpu" else [FLOAT8_FORMATS.get(target)]
        if a.dtype != b.dtype or a.dtype not in formats:
            return f"we do not multiply {_name(a.dtype)} by {_name(b.dtype)} on this device"
        across = (*scale_a.shape[-1:], *scale_b.shape[-2:-1])  # These run along K.
        if scale_a.dtype != torch.float32 or any(hint(size) != 1 for size in across):
            return "its scales are for blocks"
        return None if self.force else "no timing shows a gain in FP8"

    def grouped(self, call: Call, result: Tensor) -> str | None:
        """For `grouped_mm`."""
        if (reason := grouped.reason_for(call, statically_known_true)) is not None:
            return reason
        if not result.is_contiguous():
            return "the graph relies on the padding of its result's rows"
        if call["offs"] is None:
            return self(call["self"], call["mat2"], fuses=False)
        if self.force:
            return None
        target = _target(result.device)
        if target == "cpu" and _has_native_kernels(result.dtype):
            return _NATIVE_HALVES
        # Except there and on Hopper, PyTorch waits for the offsets and loops over `mm`.
        if target.startswith("sm_10"):
            return "PyTorch has a fused kernel for this GPU, and no timing shows a gain"
        return None

    @cached_property
    def _losses(self) -> dict[str, float]:
        """Our time over PyTorch's, for each task that the tuner timed both of."""
        return {
            _key(task): entry["microseconds"] / entry["pytorch_microseconds"]
            for task, entry in tuning_file.read(tuning_file.default_path())
            if all(_is_time(entry.get(name)) for name in ("microseconds", "pytorch_microseconds"))
        }

    def _measured_loss(self, a: Tensor, b: Tensor) -> float | None:
        if not self._losses:
            return None
        # Only the operator knows which task a call comes to. No kernel runs.
        with _disable_current_modes():
            operands = _uninitialised_like(a), _uninitialised_like(b)
            return self._losses.get(_key(ranking.task_of(lambda: gemm(*operands))))


def _by_rule(a: Tensor, b: Tensor, fuses: bool) -> str | None:
    target = _target(a.device)
    if target == _HOPPER:
        if a.dtype not in _HALVES:
            return _FLOAT32_ON_HOPPER
        if not (_is_aligned(a) and _is_aligned(b)):
            return _UNALIGNED
    elif target == "cpu":
        if _has_native_kernels(a.dtype):
            return _NATIVE_HALVES
        is_short = statically_known_true(a.shape[-2] <= _MOST_ROWS_ON_A_CPU)
        if a.dtype not in _HALVES and not (fuses or is_short):
            return f"nothing fuses, and PyTorch is faster above {_MOST_ROWS_ON_A_CPU} rows"
    elif target.startswith("sm_"):
        return _UNTIMED_NVIDIA
    elif not fuses:
        return "nothing fuses, and the tuning file has no timing of it on this GPU"
    return None


def _target(device: torch.device) -> str:
    if device.type == "cuda":
        return reasons._architecture(device.index).replace("sm_90", _HOPPER)
    return _simulated_target() or "cpu"


def _simulated_target() -> str | None:
    target = _compiler.exchange_simulated_target(None)
    _compiler.exchange_simulated_target(target)
    return target


def _has_native_kernels(dtype: torch.dtype) -> bool:
    """Without oneDNN's, PyTorch's 16-bit kernels for a CPU are far slower than ours."""
    if dtype not in _HALVES or not torch.backends.mkldnn.is_available():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


def _is_aligned(tensor: Tensor) -> bool:
    """In every call, if a stride is dynamic."""
    step = _ALIGNMENT // tensor.element_size()
    strides = [
        stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if not statically_known_true(size == 1)
    ]
    others = [stride for stride in strides if not statically_known_true(stride == 1)]
    return len(others) < max(len(strides), 1) and all(
        statically_known_true(each % step == 0) for each in (*others, tensor.storage_offset())
    )


def _uninitialised_like(tensor: Tensor) -> Tensor:
    sizes, strides = (list(map(hint, each)) for each in (tensor.shape, tensor.stride()))
    return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _key(task: _compiler.Task) -> str:
    return repr(task.rounded().fields())


def _is_time(field: object) -> bool:
    return isinstance(field, int | float) and field > 0
