"""Our way to each attention call, and every rival's.

An entrant takes a shape and its inputs, does untimed whatever a model would have done beforehand,
and gives the function to time. That function's result is laid out like the queries.
"""

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from attention_shapes import AttentionShape, Inputs, in_pages
from contest import FA4, OURS, TRITON, Setting, preferring
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilelang_torch as tlt

MOST_SCORES_FOR_MATH = 2**26  # That backend holds them all, and wins only where they are few.
HIDDEN = torch.finfo(torch.float16).min  # cuDNN's kernels are not safe with -inf.
aten = torch.ops.aten


class Attention(NamedTuple):
    function: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]  # Its arguments, each of which has a gradient in training.


Entrant = Callable[[AttentionShape, Inputs], Attention]


def entrants(shape: AttentionShape, setting: Setting) -> dict[str, Entrant]:
    found: dict[str, Entrant] = {OURS: ours}
    if setting.flash_attention_4:
        found[FA4] = flash_attention_4
    if setting.on_gpu:
        found |= {"cuDNN": cudnn, "flash": flash, "efficient": efficient}
    else:
        found["PyTorch"] = one_by_one if shape.lengths else sdpa
    if setting.on_rocm:  # There the others are AOTriton's.
        found["CK"] = composable_kernel
    scores = shape.heads * sum(shape.query_lengths) * shape.length
    if scores < MOST_SCORES_FOR_MATH and shape.heads == shape.kv_heads and not shape.lengths:
        found["math"] = partial(sdpa, backend=SDPBackend.MATH)
    if setting.triton and not (shape.mask or shape.lengths or shape.queries):
        found[TRITON] = flex_attention
    return found


def by_head(function: Callable[..., Any], inputs: Inputs, *more: Tensor) -> Attention:
    """For a function on (batch, heads, length, size). The views cost a GPU nothing."""

    def attend(q: Tensor, k: Tensor, v: Tensor, *more: Tensor) -> Tensor:
        out: Tensor = function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *more)
        return out.transpose(1, 2)

    return Attention(attend, (*inputs[:3], *more))


def with_sdpa_signature(
    function: Callable[..., Tensor], shape: AttentionShape, inputs: Inputs
) -> Attention:
    is_causal = shape.causal and not shape.is_lower_right
    is_grouped = shape.heads != shape.kv_heads
    attend = partial(function, dropout_p=shape.dropout, is_causal=is_causal, enable_gqa=is_grouped)
    if shape.mask == "learned bias" and inputs.mask is not None:
        return by_head(attend, inputs, inputs.mask)
    return by_head(partial(attend, attn_mask=inputs.mask), inputs)


def over_pages(function: Callable[..., Tensor], shape: AttentionShape, inputs: Inputs) -> Attention:
    """`function` takes queries of rank 4, the two pools, the table and the lengths."""
    k, v, table = in_pages(shape, inputs)
    lengths, batched = inputs.key_offsets.diff(), (shape.batch, -1, shape.heads, shape.size)

    def attend(q: Tensor) -> Tensor:
        return function(q.view(batched), k, v, table, lengths).view(*q.shape[:-1], -1)

    return Attention(attend, (inputs.q,))


def packing(shape: AttentionShape, inputs: Inputs) -> tuple[Tensor | None, Tensor | None, int, int]:
    """The offsets of the queries and the keys, if they are packed, and the longest of each."""
    queries, keys = (inputs.query_offsets, inputs.key_offsets) if shape.lengths else (None, None)
    return queries, keys, max(shape.query_lengths), shape.length


def ours(shape: AttentionShape, inputs: Inputs) -> Attention:
    def decode(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> Any:
        return tlt.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=lengths, block_table=table, causal=shape.causal
        )

    if shape.page:
        return over_pages(decode, shape, inputs)
    options: Any = {
        "dropout_p": shape.dropout,
        "causal": shape.causal,
        "deterministic": shape.deterministic,
    }
    if shape.lengths:
        layout: Any = packing(shape, inputs)
        return Attention(
            lambda q, k, v: tlt.flash_attn_varlen_func(q, k, v, *layout, **options), inputs[:3]
        )
    if shape.is_lower_right:
        return Attention(partial(tlt.flash_attn_func, **options), inputs[:3])
    return with_sdpa_signature(tlt.scaled_dot_product_attention, shape, inputs)


def flash_attention_4(shape: AttentionShape, inputs: Inputs) -> Attention:
    """Its functions give (out, lse), and their fourth positional argument is not flash_attn's."""
    if shape.mask or shape.dropout:
        raise NotImplementedError("it has no argument for a dense mask, a bias or dropout")
    library = importlib.import_module("flash_attn.cute")
    options: Any = {"causal": shape.causal, "deterministic": shape.deterministic}

    def decode(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> Any:
        paging = {"page_table": table, "seqused_k": lengths, "max_seqlen_k": shape.length}
        return library.flash_attn_varlen_func(q, k, v, **paging, **options)[0]

    if shape.page:
        return over_pages(decode, shape, inputs)
    function = library.flash_attn_func
    if shape.lengths:
        function = library.flash_attn_varlen_func
        names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
        options |= dict(zip(names, packing(shape, inputs), strict=True))
    return Attention(lambda q, k, v: function(q, k, v, **options)[0], inputs[:3])


def flex_attention(shape: AttentionShape, inputs: Inputs) -> Attention:
    from torch.nn.attention import flex_attention as flex

    def sees(item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return query >= key

    torch.compiler.reset()  # Or a few shapes would use up its recompilations.
    sizes = None, None, shape.length, shape.length
    mask = flex.create_block_mask(sees, *sizes, inputs.q.device) if shape.causal else None
    compiled: Any = torch.compile(flex.flex_attention, dynamic=False)
    is_grouped = shape.heads != shape.kv_heads
    return by_head(partial(compiled, block_mask=mask, enable_gqa=is_grouped), inputs)


# ---- PyTorch's kernels. They read no pages, so they get the same keys in one piece. ----


def sdpa(shape: AttentionShape, inputs: Inputs, backend: SDPBackend | None = None) -> Attention:
    """A mask is additive already, which saves SDPA a conversion in each call."""

    def attend(*arguments: Any, **options: Any) -> Tensor:
        with nullcontext() if backend is None else sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*arguments, **options)

    mask = inputs.mask
    if shape.is_lower_right:
        everything = inputs.q.new_ones(1, 1, shape.queries, shape.length, dtype=torch.bool)
        mask = everything.tril(shape.length - shape.queries)
    if mask is not None and mask.dtype == torch.bool:
        mask = inputs.q.new_zeros(mask.shape).masked_fill(~mask, HIDDEN)
    if mask is not None and backend == SDPBackend.EFFICIENT_ATTENTION:  # It needs aligned rows.
        mask = F.pad(mask, (0, -shape.length % 16))[..., : shape.length]
    return with_sdpa_signature(attend, shape, inputs._replace(mask=mask))


def one_by_one(shape: AttentionShape, inputs: Inputs) -> Attention:
    """On the CPU, PyTorch has no kernel for a packed batch."""
    alone = (replace(shape, batch=1, length=length, lengths=()) for length in shape.lengths)
    functions = [sdpa(each, inputs).function for each in alone]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries = q[None].split(list(shape.query_lengths), 1)
        keys, values = (each[None].split(list(shape.lengths), 1) for each in (k, v))
        sequences = zip(functions, queries, keys, values, strict=True)
        return torch.cat([function(*tensors) for function, *tensors in sequences], 1).squeeze(0)

    return Attention(attend, inputs[:3])


def flash(shape: AttentionShape, inputs: Inputs) -> Attention:
    """Below SDPA, its causal flag is lower-right."""
    if not (shape.lengths or shape.is_lower_right):
        return sdpa(shape, inputs, SDPBackend.FLASH_ATTENTION)
    rest = *packing(shape, inputs), shape.dropout, shape.causal, False
    return Attention(lambda *qkv: aten._flash_attention_forward(*qkv, *rest)[0], inputs[:3])


def composable_kernel(shape: AttentionShape, inputs: Inputs) -> Attention:
    function, tensors = flash(shape, inputs)
    choice = preferring(torch.backends.cuda.preferred_rocm_fa_library, "ck")
    return Attention(choice(function), tensors)


def cudnn(shape: AttentionShape, inputs: Inputs) -> Attention:
    if not shape.lengths:
        return sdpa(shape, inputs, SDPBackend.CUDNN_ATTENTION)
    if shape.is_lower_right or shape.deterministic:
        raise NotImplementedError("its packed batches are upper-left, and not deterministic")
    if shape.queries:
        raise NotImplementedError("it hangs on packed keys with few queries, in 9.19")
    rest = None, *packing(shape, inputs), True, shape.dropout, shape.causal
    return Attention(lambda *qkv: aten._cudnn_attention_forward(*qkv, *rest)[0], inputs[:3])


def efficient(shape: AttentionShape, inputs: Inputs) -> Attention:
    if not shape.lengths:
        return sdpa(shape, inputs, SDPBackend.EFFICIENT_ATTENTION)
    lower_right = 2
    rest = None, *packing(shape, inputs), shape.dropout, lower_right * shape.causal

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        results = aten._efficient_attention_forward(
            q[None], k[None], v[None], *rest, q.requires_grad
        )
        return results[0].squeeze(0)

    return Attention(attend, inputs[:3])
