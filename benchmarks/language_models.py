"""Packed batches, windows and the options of decoding, each beside what it is measured against."""

import argparse
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilelang_torch as tlt
from tilelang_torch._base import accuracy, timing
from tilelang_torch._families.attention.formulas import plain_attention

HEAD_SIZE = 128
Random = Callable[..., Tensor]
Rivals = dict[str, tuple[timing.Call, float]]
"""Our call and another, each with its floating-point operations."""
Case = tuple[str, Rivals]


def check(out: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> None:
    """One sequence's last head, by the accuracy rule. Each is (length, heads, head size)."""
    out, *inputs = (tensor[:, -1] for tensor in (out, q, k, v))
    accuracy.check(out, plain_attention, *inputs, diagonal=len(k) - len(q), **options)


def with_backward(attention: Callable[..., Tensor], *qkv: Tensor) -> object:
    leaves = [tensor.detach().requires_grad_() for tensor in qkv]
    return torch.autograd.grad(attention(*leaves), leaves, qkv[0])


def packed(randn: Random, shrink: int) -> Iterator[Case]:
    """Lengths from 512 to 8192, beside a dense batch of length 4096 with about as much work."""
    draw, heads = random.Random(0), max(16 // shrink, 2)
    lengths = [
        each // shrink for each in (512, 8192, *(draw.randint(512, 8192) for _ in range(10)))
    ]
    draw.shuffle(lengths)
    squares, longest, last = sum(each**2 for each in lengths), max(lengths), lengths[-1]
    dense_length = 4096 // shrink
    batch = round(squares / dense_length**2)
    tokens = [randn(sum(lengths), heads, HEAD_SIZE) for _ in "qkv"]
    items = [randn(batch, dense_length, heads, HEAD_SIZE) for _ in "qkv"]
    offsets = tokens[0].new_tensor([0, *accumulate(lengths)], dtype=torch.int32)

    for causal in (False, True):

        def ours(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = causal) -> Any:
            layout = offsets, offsets, longest, longest
            return tlt.flash_attn_varlen_func(q, k, v, *layout, causal=causal)

        dense = partial(tlt.flash_attn_func, causal=causal)
        check(*(tensor[-last:] for tensor in (ours(*tokens), *tokens)), is_causal=causal)
        product = 2 * heads * HEAD_SIZE / (1 + causal)
        label = f"packed{' causal' * causal}"
        work = {"ours": squares * product, "dense": batch * dense_length**2 * product}
        yield (
            label,
            {
                "ours": (partial(ours, *tokens), 2 * work["ours"]),
                "dense": (partial(dense, *items), 2 * work["dense"]),
            },
        )
        yield (
            f"{label} with backward",
            {
                "ours": (partial(with_backward, ours, *tokens), 7 * work["ours"]),
                "dense": (partial(with_backward, dense, *items), 7 * work["dense"]),
            },
        )


def paged(randn: Random, shrink: int) -> Iterator[Case]:
    """One query a head, with four heads to a KV head. The pages lie in a random order."""
    for batch, keys in ((1, 32768), (16, 4096), (64, 8192)):
        batch, keys, kv_heads = (
            max(batch // shrink, 1),
            max(keys // shrink, 256),
            max(8 // shrink, 1),
        )
        q = randn(batch, 1, 4 * kv_heads, HEAD_SIZE)
        k, v = (randn(batch, keys, kv_heads, HEAD_SIZE) for _ in "kv")
        lengths = q.new_full((batch,), keys, dtype=torch.int32)
        step = partial(tlt.flash_attn_with_kvcache, q, cache_seqlens=lengths)
        for page_size in (1, 16, 64, 256):
            order = torch.randperm(batch * keys // page_size, device=q.device)
            pools = (each.view(-1, page_size, kv_heads, HEAD_SIZE)[order] for each in (k, v))
            ours = partial(step, *pools, block_table=order.argsort().view(batch, -1).int())
            check(ours()[-1], q[-1], k[-1], v[-1])
            work = 4 * q.numel() * keys
            rivals: Rivals = {"ours": (ours, work), "contiguous": (partial(step, k, v), work)}
            yield f"paged {batch} x {keys}, pages of {page_size}", rivals


def narrow(randn: Random, shrink: int) -> Iterator[Case]:
    """Decoding from pages of 64 in E4M3, beside the same values in bfloat16."""
    for batch, keys in ((1, 131072), (16, 16384), (64, 8192)):
        batch, keys = max(batch // shrink, 1), keys // shrink
        q = randn(batch, 1, 32, HEAD_SIZE)
        pools = [randn(batch * keys // 64, 64, 8, HEAD_SIZE).to(torch.float8_e4m3fn) for _ in "kv"]
        table = torch.randperm(len(pools[0]), device=q.device).view(batch, -1).int()
        lengths = q.new_full((batch,), keys, dtype=torch.int32)
        step = partial(tlt.flash_attn_with_kvcache, q, cache_seqlens=lengths, block_table=table)
        ones, wide = torch.ones(batch, 8, device=q.device), [each.bfloat16() for each in pools]
        ours = partial(step, *pools, k_descale=ones, v_descale=ones)
        check(ours()[-1], q[-1], *(each[table[-1]].flatten(0, 1) for each in wide))
        work = 4 * q.numel() * keys
        rivals: Rivals = {"ours": (ours, work), "bfloat16": (partial(step, *wide), work)}
        yield f"E4M3 cache {batch} x {keys}", rivals


def batch_invariant(call: timing.Call) -> Any:
    before = tlt.set_batch_invariant(True)
    try:
        return call()
    finally:
        tlt.set_batch_invariant(before)


def invariant(randn: Random, shrink: int) -> Iterator[Case]:
    """Prefill, decoding and a layer's product under `set_batch_invariant`, beside the default."""

    def case(label: str, call: Callable[[], Any], work: float) -> Case:
        ours = partial(batch_invariant, call)
        accuracy.check_against(batch_invariant(call), call())
        return f"invariant {label}", {"ours": (ours, work), "default": (call, work)}

    for batch, tokens, keys in (
        (4, 4096, 4096),
        (1, 512, 8192),
        (1, 1, 8192),
        (16, 1, 4096),
        (128, 1, 2048),
    ):
        batch, tokens, keys = (max(each // shrink, 1) for each in (batch, tokens, keys))
        q, (k, v) = randn(batch, tokens, 32, HEAD_SIZE), randn(2, batch, keys, 8, HEAD_SIZE)
        step = partial(tlt.flash_attn_with_kvcache, q, k, v, causal=True)
        yield case(f"{batch} x {tokens} over {keys}", step, 4 * q.numel() * (keys - tokens / 2))
    for n, k_size in (4096, 4096), (28672, 4096), (4096, 14336):
        weight = randn(n // shrink, k_size // shrink)
        for m in 1, 128, 4096 // shrink:
            product = partial(torch.ops.tilelang.gemm, randn(m, weight.shape[1]), weight.T)
            yield case(f"{m} x {len(weight)} x {weight.shape[1]}", product, 2 * m * weight.numel())


def window(randn: Random, shrink: int) -> Iterator[Case]:
    """Each query sees its latest 1024 keys. On the CPU the rival is a dense mask."""
    length, width = 16384 // shrink, 1024 // shrink
    q, k, v = (randn(1, length, max(16 // shrink, 2), HEAD_SIZE) for _ in "qkv")
    ours = partial(tlt.flash_attn_func, q, k, v, causal=True, window_size=(width - 1, 0))
    latest = slice(-2 * width, None)
    check(ours()[0, -width:], q[0, -width:], k[0, latest], v[0, latest], window_size=(width - 1, 0))

    def sees(item: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < width)

    by_head = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if q.is_cuda:
        from torch.nn.attention import flex_attention as flex

        blocks = flex.create_block_mask(sees, None, None, length, length, q.device)
        compiled: Any = torch.compile(flex.flex_attention, dynamic=False)
        name, rival = "FlexAttention", partial(compiled, *by_head, block_mask=blocks)
    else:
        mask = sees(0, 0, torch.arange(length)[:, None], torch.arange(length))
        name, rival = "masked", partial(F.scaled_dot_product_attention, *by_head, attn_mask=mask)
    work = 4 * q.numel() * width
    yield f"window {width} of {length}", {"ours": (ours, work), name: (rival, work)}


SUITES = {
    "packed": packed,
    "paged": paged,
    "narrow": narrow,
    "invariant": invariant,
    "window": window,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}; by default all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--shrink",
        type=int,
        choices=[1, 4, 16, 64],
        help="divides the sizes; by default 1 on a GPU and 64 on the CPU",
    )
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite named {', '.join(sorted(unknown))}")

    device = torch.device(options.device)
    randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
    shrink = options.shrink or (1 if device.type == "cuda" else 64)
    for suite in options.suites or SUITES:
        for label, rivals in SUITES[suite](randn, shrink):
            calls = {name: call for name, (call, _) in rivals.items()}
            seconds = timing.race(calls, device, options.rounds)
            rates = {name: work / seconds[name] / 1e12 for name, (_, work) in rivals.items()}
            ours, other = rates.values()
            figures = (
                f"{name} {seconds[name] * 1e3:.3f} ms, {rates[name]:.3g} TFLOP/s" for name in rivals
            )
            print(f"{label:36} {ours / other:5.2f}x   {';  '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
