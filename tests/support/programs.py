"""The programs that the operators would compile for a target. Tensors may be meta tensors."""

import torch

from tilelang_torch import _compiler
from tilelang_torch._base.library import in_order
from tilelang_torch._commands.inspect import programs_for
from tilelang_torch._families.flex.calls import Blocks, bind
from tilelang_torch._families.flex.operators import flex_backward, flex_forward

operators = torch.ops.tilelang


def meta(*shape, dtype=torch.bfloat16, offset=0):
    flat = torch.empty(offset + torch.Size(shape).numel(), dtype=dtype, device="meta")
    return flat[offset:].view(shape)


def attention_programs(
    target, q, k, v, causal=False, scale=1.0, *, mask=None, dropout=0.0, backward=False, **flags
):
    """Each flag that is true turns on the option of that name, with made-up values."""
    on = {name for name, value in flags.items() if value}
    sequences, heads = 8 if "packed" in on else len(q), q.shape[1]
    offsets = meta(9, dtype=torch.int32) if "packed" in on else None
    table = meta(sequences, 9, dtype=torch.int32) if "paged" in on else None
    options = {
        "window_size": [100, 0 if causal else 7] if "window" in on else None,
        "softcap": 30.0 * ("softcap" in on),
        "alibi_slopes": meta(heads, dtype=torch.float32) if "alibi" in on else None,
    }
    sinks = meta(heads, dtype=torch.float32) if "sinks" in on else None
    if "cached" in on:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        new = [meta(len(q), 1, *k.shape[2:], dtype=q.dtype) if "appends" in on else None] * 2
        angles = [meta(99, 16, dtype=q.dtype) if "rotary" in on else None] * 2
        call = q, k, v, *new, *angles, meta(len(q), dtype=torch.int32), None, None, table, scale
        options |= {"causal": causal, "rotary_interleaved": False, "num_splits": 0, "sinks": sinks}
        return programs_for(target, operators.flash_attn_with_kvcache.default, *call, **options)

    seed = meta(1, dtype=torch.int64) if dropout else None
    rules = mask, dropout, seed, causal, scale, bool(on - {"deterministic"})
    options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": q.shape[2]}
    if not backward:
        forward = operators.flash_attn_forward.default
        options |= {"block_table": table, "sinks": sinks}
        return programs_for(target, forward, q, k, v, *rules, **options)
    shapes = (each.to("meta") for each in (q, k, v))
    out, *rows = operators.flash_attn_forward(*shapes, None, 0.0, None, False, None)
    wishes = mask is not None and mask.requires_grad, "deterministic" in on
    call = out, q, k, v, out, *rows, *rules, *wishes
    return programs_for(target, operators.flash_attn_backward.default, *call, **options)


def flex_programs(target, q, score_mod=None, mask_mod=None, backward=False):
    """For self-attention. Every captured float gets a gradient."""
    rows = -(-q.shape[2] // 128)
    lists = [meta(1, 1, *sizes, dtype=torch.int32) for sizes in ([rows], [rows, rows])] * 2
    call = bind(q, q, q, score_mod, mask_mod and Blocks(lists, (128, 128), mask_mod))
    if backward:
        sums = meta(*q.shape[:3], dtype=torch.float32)
        wanted = sum(x.is_floating_point() << bit for bit, x in enumerate(call["captured"][1:]))
        call |= {"out": q, "grad_out": q, "maxima": sums, "sums": sums}
        call |= {"wanted": wanted, "deterministic": False}
    operator = flex_backward if backward else flex_forward
    return programs_for(target, operator, *in_order(operator, call))


def attention_program(target, *tensors, **options):
    """The last, after any that plan its work."""
    return attention_programs(target, *tensors, **options)[-1]


def way_to_dq(target, q, k, **options):
    constants = dict(attention_program(target, q, k, k, backward=True, **options)[1].constants)
    return (
        "ordered" if constants["orders_dq"] else "added" if constants["sums_dq"] else "recomputed"
    )


def gemm_program(target, *tensors):
    return programs_for(target, operators.gemm.default, *tensors)[-1]


def build_flash_attn(target, *tensors, **options):
    return _compiler.build(*attention_program(target, *tensors, **options), target)


def build_gemm(target, *tensors):
    return _compiler.build(*gemm_program(target, *tensors), target)
