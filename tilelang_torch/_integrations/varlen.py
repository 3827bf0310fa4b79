"""PyTorch's `varlen_attn` on our packed operator, while the drop-in is enabled.

It calls an operator of its own, `torch_attn::_varlen_attn`, and we take the call there. Below that
PyTorch chooses between cuDNN and a provider of FlashAttention, both of which we thus leave alone.
We take it before autograd does, so a backward belongs to whoever ran the forward.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base import fallbacks
from .._base.library import Call, named
from . import reasons
from .flash_attn import flash_attn_varlen_func
from .hooks import BEFORE_THE_BACKEND, is_off_in_this_thread

_SMALLEST_PAGE = 16


def install(undo: ExitStack, register: Callable[..., None]) -> None:
    """`register` adds a kernel to a library."""
    from torch.nn.attention import varlen  # It is slow to import.

    def take_over(definition: Any, ours: Callable[[Call], Any], *autograd_keys: str) -> None:
        operator, their_fake = definition._opoverload, definition._abstract_fn
        route = _Route(operator, ours)
        library = torch.library.Library("torch_attn", "IMPL")
        undo.callback(operator._dispatch_cache.clear)  # Tracers remember which keys have kernels.
        undo.callback(library._destroy)
        undo.callback(definition.register_fake, their_fake)

        for key in autograd_keys:
            kernel = partial(route.before_autograd, torch.library.get_kernel(operator, key))
            register(library, operator, kernel, key, with_keyset=True)
        key = BEFORE_THE_BACKEND.name
        register(library, operator, route.before_backend, key, with_keyset=True)
        definition.register_fake(partial(route.fake, their_fake))
        operator._dispatch_cache.clear()

    take_over(varlen._varlen_attn, _attend, "AutogradCPU", "AutogradCUDA")
    if hasattr(varlen, "_varlen_attn_out"):  # Older releases lack it. It has no gradient.
        take_over(varlen._varlen_attn_out, _attend_in_place)


@dataclass(frozen=True)
class _Route:
    """A call that we hand over stays PyTorch's operator, in compiled code too. It is counted where
    it is about to run."""

    operator: Any
    ours: Callable[[Call], Any]

    def before_autograd(self, theirs: Any, keys: Any, *arguments: Any) -> Any:
        if is_off_in_this_thread():
            return theirs.call_boxed(keys, *arguments)
        call = named(self.operator, arguments)
        reason = _reason_for(call)
        if reason is None and not _trains_on_a_cache(call):
            return self.ours(call)
        query, *others = arguments
        if reason == reasons.WIDE_GRADIENT or (reason and hasattr(query, "__tensor_flatten__")):
            # The backend sees neither gradients nor subclasses, and would take the call after all.
            # So the operator's body runs here, and autograd records the operators inside it.
            body = torch.DispatchKey.CompositeExplicitAutograd
            return self.operator._op_dk(body, fallbacks.recorded(query, reason), *others)
        return theirs.call_boxed(keys, *arguments)

    def before_backend(self, keys: Any, *arguments: Any) -> Any:
        call = named(self.operator, arguments)
        if not (call["query"].is_meta or is_off_in_this_thread()):
            if (reason := _reason_for(call)) is None:
                return self.ours(call)
            fallbacks.record(reason)
        return self.operator.redispatch(keys.remove(BEFORE_THE_BACKEND), *arguments)

    def fake(self, theirs: Callable[..., Any], *arguments: Any) -> Any:
        """Without autograd, compiled code holds the operator, and relies on these shapes.

        A decomposition would not do: Inductor keeps for good those that exist at its import.
        """
        call = named(self.operator, arguments)
        return (
            theirs(*arguments) if is_off_in_this_thread() or _reason_for(call) else self.ours(call)
        )


def _reason_for(call: Call) -> str | None:
    """Here and below, an argument that `get` reads is absent from older releases."""
    query, key = call["query"], call["key"]
    if type(query).__name__ == "DTensor":
        return "the query of varlen_attn is a DTensor"
    if call.get("block_table") is not None and key.dim() == 4 and key.shape[1] % _SMALLEST_PAGE:
        return f"a page's size is no multiple of {_SMALLEST_PAGE}"
    # Our tiles follow the whole batch. On a CPU there is no other kernel that could do better.
    if call.get("num_splits") == 1 and not query.is_cpu:
        return "num_splits=1 asks for bits that do not depend on the batch"
    return reasons.reason_for(query, key, call["value"], None)


def _trains_on_a_cache(call: Call) -> bool:
    """PyTorch's autograd refuses that, in its own words."""
    has_cache = call.get("seqused_k") is not None or call.get("block_table") is not None
    return has_cache and reasons.may_need_gradient(call["query"], call["key"], call["value"])


def _attend(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The last result is a generator's state, for a dropout that `varlen_attn` does not offer."""
    out, lse = _out_and_lse(call)
    return out, lse, out.new_zeros(2, dtype=torch.uint64)


def _attend_in_place(call: Call) -> Tensor:
    given, query = call["out"], call["query"]
    shape = (*query.shape[:-1], *call["value"].shape[-1:])
    if (given.shape, given.dtype, given.device) != (shape, query.dtype, query.device):
        raise RuntimeError(
            f"varlen_attn_out: out is {given.dtype} {tuple(given.shape)} on {given.device}. "
            f"Give it the result's, {query.dtype} {shape} on {query.device}."
        )
    out, lse = _out_and_lse(call)
    given.copy_(out)
    return lse


def _out_and_lse(call: Call) -> tuple[Tensor, Tensor]:
    window = call.get("window_size")
    if window is not None and len(window) != 2:
        raise ValueError(
            f"varlen_attn: window_size is {tuple(window)}. "
            "Give (left, right), with -1 for no bound."
        )
    with torch._C._DisableAutocast():  # PyTorch's operator casts nothing.
        out, lse, _ = flash_attn_varlen_func(
            *(call["query"], call["key"], call["value"]),
            *_offsets(call),
            max_seqlen_q=call["max_q"],
            max_seqlen_k=call["max_k"],
            softmax_scale=call.get("scale"),
            causal=call["is_causal"],
            window_size=window or (-1, -1),
            return_attn_probs=True,
            block_table=call.get("block_table"),
        )
    return out, lse


def _offsets(call: Call) -> tuple[Tensor, Tensor]:
    """Those of the queries and of the keys, which take in `seqused_k` without reading it."""
    queries, keys, used = call["cu_seq_q"], call["cu_seq_k"], call.get("seqused_k")
    if used is not None:
        _check_integers("seqused_k", used, queries.numel() - 1)
        if call["block_table"] is not None:
            return queries, F.pad(used.cumsum(0, dtype=torch.int32), (1, 0))
    if keys is None:
        raise RuntimeError(
            "varlen_attn: cu_seq_k is None. Pass it, or both block_table and seqused_k."
        )
    if used is None:
        return queries, keys
    # The unused slots after each sequence become one more, which has keys and no queries.
    _check_integers("cu_seq_k", keys, queries.numel())
    queries = torch.stack([queries, queries], 1)
    keys = torch.stack([keys, keys + F.pad(used, (0, 1))], 1)
    return queries.flatten()[1:], keys.flatten()[:-1]


def _check_integers(name: str, tensor: Tensor, count: int) -> None:
    if tensor.dtype != torch.int32 or tensor.shape != (count,):
        raise RuntimeError(
            f"varlen_attn: {name} is {tensor.dtype} {tuple(tensor.shape)}. "
            f"To suit cu_seq_q, give it torch.int32 ({count},)."
        )
