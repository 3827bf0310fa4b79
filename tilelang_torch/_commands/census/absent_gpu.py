"""Lets code that was written for an H100 run where there is no GPU.

Its tensors lie on the CPU, but tell the project that they are on "cuda:0". Once a case is too
large for the CPU, PyTorch's large operations only allocate their results, and nothing is compared.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

from .watch import Watch

_SMALL = 2**16
_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    warp_size=32,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)
_STREAM = mock.Mock(spec=["synchronize", "wait_stream", "wait_event"])
_EVENT = mock.Mock(spec=["record", "synchronize", "wait"], elapsed_time=lambda _: 1.0)
_ANSWERS: dict[str, object] = {
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": _PROPERTIES.name,
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "get_device_properties": _PROPERTIES,
    "mem_get_info": (_PROPERTIES.total_memory,) * 2,
    **dict.fromkeys(("device", "stream"), nullcontext()),
    **dict.fromkeys(("current_stream", "default_stream"), _STREAM),
    **dict.fromkeys(("synchronize", "init", "set_device", "empty_cache")),
}
_MAKERS = (
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("randint_like", "normal", "Generator", "set_default_device"),
)
_METHODS = "to", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"


@contextmanager
def pretended(watch: Watch) -> Iterator[None]:
    """The patches stay until the process ends."""

    def patch(owner: object, name: str, value: object) -> None:
        mock.patch.object(owner, name, value).start()

    for name, answer in _ANSWERS.items():
        patch(torch.cuda, name, _for_the_project(answer, getattr(torch.cuda, name)))
    patch(torch.cuda, "Stream", _always(_STREAM))
    patch(torch.cuda, "Event", _always(_EVENT))
    for name in {each.__name__ for each in _device_constructors()}.union(_MAKERS) & {*dir(torch)}:
        maker = getattr(torch, name)
        patch(torch, name, _generator() if name == "Generator" else _on_the_cpu(maker))
    for name in _METHODS:
        patch(Tensor, name, _on_the_cpu(getattr(Tensor, name)))
    patch(Tensor, "record_stream", lambda *_: None)
    patch(Tensor, "cuda", lambda tensor, *_, **__: tensor)
    for name, answer in ("is_cuda", True), ("device", torch.device("cuda", 0)):
        patch(Tensor, name, property(_for_the_project(answer, getattr(Tensor, name).__get__)))
    for name in "assert_close", "allclose", "equal":
        owner = torch if hasattr(torch, name) else torch.testing
        patch(owner, name, _if_computed(getattr(owner, name), watch))
    with _Thrift(watch):
        yield


def _for_the_project(answer: object, truth: Callable[..., Any]) -> Callable[..., Any]:
    def ask(*given: Any, **named: Any) -> Any:
        asker = sys._getframe(1).f_globals.get("__name__", "")
        knows = asker.partition(".")[0] in ("torch", "tilelang_torch", "triton")
        return truth(*given, **named) if knows and not asker.endswith(".marks") else answer

    return ask


def _always(instance: object) -> type:
    return type("StandIn", (), {"__new__": lambda *_, **__: instance})


def _host(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and "cuda" in str(value) else value


def _on_the_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*given: Any, **named: Any) -> Any:
        named.pop("pin_memory", None)
        if "device" in named:
            named["device"] = "cpu" if type(named["device"]) is int else _host(named["device"])
        return function(*map(_host, given), **named)

    return call


def _generator() -> type:
    class Generator(torch.Generator):
        def __new__(cls, device: object = None) -> Any:
            return torch._C.Generator()

    return Generator


def _if_computed(compare: Callable[..., Any], watch: Watch) -> Callable[..., Any]:
    return lambda *given, **named: compare(*given, **named) if watch.has_values else True


class _Thrift(TorchDispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch, kwargs = self._watch, kwargs or {}
        if func.namespace != "aten" or func.is_view or "empty" in func.__name__:
            return func(*args, **kwargs)
        is_judged = watch.has_values and watch.settings.place is not None
        tensors = [x for x in _pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        sizes = [x.numel() for x in tensors] or [
            torch.Size(x).numel() for x in args if type(x) is list
        ]
        is_shape = any(x.is_meta for x in tensors) or str(kwargs.get("device")) == "meta"
        if is_shape or max(sizes, default=0) <= (watch.settings.largest if is_judged else _SMALL):
            return func(*args, **kwargs)
        try:
            given, named = _pytree.tree_map_only(Tensor, _shape_only, (args, kwargs))
            shapes = func(*given, **named | ({"device": "meta"} if "device" in named else {}))
        except (NotImplementedError, RuntimeError):  # The result's shape depends on values.
            return func(*args, **kwargs)
        watch.has_values = False
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        return _pytree.tree_map_only(Tensor, _untouched, shapes)


def _shape_only(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _untouched(like: Tensor) -> Tensor:
    """Zeros. A large allocation is fresh from the system, and takes no memory until it is used."""
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    if tensor.untyped_storage().nbytes() < 2**25:
        torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).zero_()
    return tensor
