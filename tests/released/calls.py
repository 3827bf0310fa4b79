"""The calls that the stored files were made from, and what plain PyTorch gives for each."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

import tilelang_torch as tlt

DATA = Path(__file__).parent / "data"
ops = torch.ops.tilelang


@contextlib.contextmanager
def group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


# ---- Tuning and bundles ----

TUNED_TARGETS = ["generic", "gfx942", "sm_80", "sm_90a"]
TUNED_OPERATORS = ["gemm", "flash_attn", "flash_attn_backward"]
ON_ANY_CPU = {"TILELANG_TORCH_CPU_TARGET": "generic"}


def running_as(target):
    return contextlib.nullcontext() if target == "generic" else tlt.simulate(target)


def tuned_call(operator, dtype, gemm=ops.gemm, attention=ops.flash_attn):
    torch.manual_seed(0)
    if operator == "gemm":
        a, b = torch.randn(2, 256, 256).to(dtype)
        return gemm(a, b.T)
    inputs = torch.randn(3, 1, 2, 256, 64).to(dtype).requires_grad_()
    out = attention(*inputs, is_causal=True)
    return out if operator == "flash_attn" else torch.autograd.grad(out, inputs, inputs[0])[0]


def tuned_dtype(target):
    return torch.float32 if target == "generic" else torch.bfloat16


def bundled_call():
    """Its result, and PyTorch's."""
    a, b = torch.randn(2, 8, 16)
    return ops.gemm(a, b.T), a @ b.T


# ---- Exported programs ----

SCALE, SOFTCAP, WINDOW = 0.4, 3.0, (9, 0)
OPTIONS = {"window_size": WINDOW, "softcap": SOFTCAP}


def plain_attention(q, k, v, mask, slopes, sinks):
    """With the options above, on the lower right diagonal. Gives the log-sum-exp too."""
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    rows, keys = q.shape[-2], k.shape[-2]
    distance = torch.arange(keys - rows, keys)[:, None] - torch.arange(keys)
    scores = SOFTCAP * torch.tanh(SCALE * q @ k.mT / SOFTCAP) - slopes[:, None, None] * distance
    scores = (scores + mask).masked_fill((distance < 0) | (distance > WINDOW[0]), -torch.inf)
    lse = torch.logaddexp(scores.logsumexp(-1), sinks[:, None])
    return (scores - lse[..., None]).exp() @ v, lse


def plain_by_token(q, k, v, slopes, sinks):
    """One sequence, as (tokens, heads, head size)."""
    out, _ = plain_attention(*(x.transpose(0, 1) for x in (q, k, v)), 0, slopes, sinks)
    return out.transpose(0, 1)


def with_gradients(function, *differentiable):
    """The results, and the gradients of their sines' sum for the inputs at those positions."""

    def train(*inputs):
        inputs = [x.detach().requires_grad_(i in differentiable) for i, x in enumerate(inputs)]
        results = function(*inputs)
        loss = sum(result.sin().sum() for result in results)
        return *results, *torch.autograd.grad(loss, [inputs[i] for i in differentiable])

    return train


def slopes_and_sinks():
    return torch.rand(4) / 4, torch.randn(4)


def attention_inputs():
    q, (k, v) = torch.randn(1, 4, 20, 16), torch.randn(2, 1, 2, 24, 16)
    return q, k.clone(), v.clone(), torch.randn(20, 24), *slopes_and_sinks()


def with_lse(q, k, v, mask, slopes, sinks, operator=ops.flash_attn_with_lse):
    options = {"scale": SCALE, "lower_right": True, "alibi_slopes": slopes, **OPTIONS}
    return operator(q, k, v, mask, is_causal=True, sinks=sinks, **options)


def public_attention(q, k, v, mask, slopes, sinks):
    out, lse = with_lse(q, k, v, mask, slopes, sinks)
    options = {"scale": SCALE, "lower_right": True, "alibi_slopes": slopes, **OPTIONS}
    gradients = ops.flash_attn_backward_from_lse(
        out.cos(), q, k, v, out, lse, mask, True, **options
    )
    return lse, with_lse(q, k, v, mask, slopes, sinks, ops.flash_attn), *gradients


def plain_public_attention(*inputs):
    only_out = with_gradients(lambda *inputs: plain_attention(*inputs)[:1], 0, 1, 2)
    return plain_attention(*inputs)[1], *only_out(*inputs)


LENGTHS = [17, 5]


def packed_inputs():
    offsets = torch.tensor([0, *LENGTHS]).cumsum(0).int()
    return *(torch.randn(sum(LENGTHS), 4, 16) for _ in "qkv"), offsets, *slopes_and_sinks()


def packed(q, k, v, offsets, slopes, sinks):
    options = {"causal": True, "alibi_slopes": slopes, "sinks": sinks, **OPTIONS}
    return [tlt.flash_attn_varlen_func(q, k, v, offsets, offsets, 17, 17, 0.0, SCALE, **options)]


def plain_packed(q, k, v, offsets, slopes, sinks):
    sequences = zip(*(x.split(LENGTHS) for x in (q, k, v)), strict=True)
    return [torch.cat([plain_by_token(*each, slopes, sinks) for each in sequences])]


def decoding_inputs():
    step = (torch.randn(2, 1, heads, 16) for heads in (4, 2, 2))
    caches = (torch.randn(4, 16, 2, 16) for _ in "kv")
    places = torch.tensor(LENGTHS).int(), torch.tensor([[3, 0], [1, 2]]).int()
    return *step, *caches, *places, torch.randn(32, 8), *slopes_and_sinks()


def decoding(q, k, v, k_cache, v_cache, lengths, table, angles, slopes, sinks):
    out = tlt.flash_attn_with_kvcache(
        *(q, k_cache, v_cache, k, v, angles.cos(), angles.sin(), lengths),
        **{"block_table": table, "softmax_scale": SCALE, "causal": True, **OPTIONS},
        **{"rotary_interleaved": False, "alibi_slopes": slopes, "sinks": sinks},
    )
    return [out]


def plain_decoding(q, k, v, k_cache, v_cache, lengths, table, angles, slopes, sinks):
    def turned(x, angle):
        pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angle)
        return torch.cat([pairs.real, pairs.imag], -1)

    outs = []
    for item, (length, pages) in enumerate(zip(lengths, table, strict=True)):
        slot = pages[length // 16], length % 16
        k_cache[slot], v_cache[slot] = turned(k[item, 0], angles[length]), v[item, 0]
        held = (cache[pages].flatten(0, 1)[: length + 1] for cache in (k_cache, v_cache))
        outs.append(plain_by_token(turned(q[item], angles[length]), *held, slopes, sinks))
    return [torch.stack(outs)]


def gemm_inputs():
    shapes = (8, 16), (16, 16), (16,), (8, 16), (16, 16), (16,)
    return tuple(torch.randn(shape) / 2 for shape in shapes)


def gemm(a, b, bias, residual, up, up_bias):
    return [ops.gemm(a, b, bias, "silu", residual, up, up_bias)]


def plain_gemm(a, b, bias, residual, up, up_bias):
    return [F.silu(a @ b + bias) * (a @ up + up_bias) + residual]


def scaled_inputs():
    a, b = (torch.randn(8, 32).to(torch.float8_e4m3fn) for _ in "ab")
    return a, b, torch.rand(8, 1), torch.rand(1, 8), torch.randn(8)


def scaled_gemm(a, b, scale_a, scale_b, bias):
    return [ops.scaled_gemm(a, b.T, scale_a, scale_b, bias, torch.float32, True)]


def plain_scaled_gemm(a, b, scale_a, scale_b, bias):
    return [a @ b.T * scale_a * scale_b + bias]


def three_heads(dtype=torch.float32):
    return tuple(torch.randn(1, 3, 8, 16, dtype=dtype) for _ in "qkv")


def causal(attention):
    return lambda q, k, v: [attention(q, k, v, is_causal=True, scale=SCALE)]


@dataclass
class Call:
    inputs: Callable
    ours: Callable
    plain: Callable
    lowered: bool = False  # Traced below autograd, where the inner operators show.
    functional: bool = False  # After `run_decompositions`, which wraps an operator that writes.
    strict: bool = False  # Traced by Dynamo, which records a fallback as an operator.


def training(inputs, ours, plain, *differentiable):
    functions = (with_gradients(each, *differentiable) for each in (ours, plain))
    return Call(inputs, *functions, lowered=True)


plain_causal = causal(F.scaled_dot_product_attention)
EXPORTED = {
    "attention": Call(attention_inputs, public_attention, plain_public_attention),
    "attention_training": training(attention_inputs, with_lse, plain_attention, 0, 1, 2, 3, 5),
    "packed_training": training(packed_inputs, packed, plain_packed, 0, 1, 2, 5),
    "decoding": Call(decoding_inputs, decoding, plain_decoding),
    "decoding_functional": Call(decoding_inputs, decoding, plain_decoding, functional=True),
    "ring_training": training(three_heads, causal(tlt.distributed.ring_attention), plain_causal, 0),
    "fallback": Call(
        lambda: three_heads(torch.float64),
        causal(tlt.scaled_dot_product_attention),
        plain_causal,
        strict=True,
    ),
    "gemm": Call(gemm_inputs, gemm, plain_gemm),
    "gemm_training": training(gemm_inputs, gemm, plain_gemm, 2, 5),
    "scaled_gemm": Call(scaled_inputs, scaled_gemm, plain_scaled_gemm),
}
