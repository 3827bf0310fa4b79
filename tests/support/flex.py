"""Functions of the kinds that FlexAttention's users write, and an oracle for them."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as pytorch
from torch.overrides import TorchFunctionMode

import tilelang_torch as tlt
from support.helpers import our_kernels
from support.oracle import check_with_gradients, with_gradients


class Indexing(TorchFunctionMode):
    """Under `vmap`, `x[i]` would ask a 0-d index for its value."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is not torch.Tensor.__getitem__:
            return function(*arguments, **options or {})
        tensor, index = arguments
        indices = index if isinstance(index, tuple) else [index]
        return torch.ops.aten.index(tensor, list(map(torch.as_tensor, indices)))


def on_all_scores(function, scores, *leading):
    """`function` of each score's indices, by PyTorch's own `vmap`."""
    indices = [torch.arange(size, device=scores.device) for size in scores.shape]
    for axis in reversed(range(4)):
        dims = *[0] * len(leading), *(0 if each == axis else None for each in range(4))
        function = torch.vmap(function, dims)
    with Indexing():
        return function(*leading, *indices)


def visible(block_mask, scores):
    """A score counts if its block is full, or partial and the mask's function holds."""

    def listed(counts, indices):
        blocks = -(-scores.shape[3] // block_mask.BLOCK_SIZE[1])
        table = torch.zeros(*counts.shape, blocks, dtype=torch.bool)
        for place in torch.cartesian_prod(*map(torch.arange, counts.shape)).tolist():
            table[(*place, indices[tuple(place)][: counts[tuple(place)]].cpu().long())] = True
        for axis, size in enumerate(block_mask.BLOCK_SIZE, 2):
            table = table.index_select(axis, torch.arange(scores.shape[axis]) // size)
        return table.to(scores.device)

    kept = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    kept = kept & on_all_scores(block_mask.mask_mod, scores)
    if block_mask.full_kv_num_blocks is None:
        return kept
    return kept | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)


def plain_scores(q, k, score_mod=None, block_mask=None, scale=None):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
    scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
    kept = torch.tensor(True) if block_mask is None else visible(block_mask, scores)
    if score_mod is not None:
        scores = on_all_scores(
            score_mod, scores, scores.where(kept.to(scores.device), scores.detach())
        )
    return scores.where(kept.to(scores.device), -math.inf)


def plain_flex(q, k, v, *functions, **options):
    weights = torch._safe_softmax(plain_scores(q, k, *functions, **options), -1)
    return weights.to(q.dtype) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)


def check_flex(q, k, v, score_of=None, block_mask=None, learned=(), attention=None, **options):
    """Forward and backward. `score_of` makes the score function from the `learned` tensors."""

    def caller(attend):
        def call(q, k, v, *tensors):
            return attend(q, k, v, score_of and score_of(*tensors), block_mask, **options)

        return call

    def ours(*arguments, **options):
        return (attention or tlt.flex_attention)(*arguments, enable_gqa=True, **options)

    inputs = q, k, v, *learned
    grad_out = torch.randn(*q.shape[:3], v.shape[3]).to(q)
    with our_kernels():
        results = with_gradients(caller(ours), inputs, grad_out)
    check_with_gradients(results, caller(plain_flex), caller(plain_flex), inputs, grad_out)
    return results


def block_mask(mask_mod, q, k, by_head=False, size=128):
    sizes = q.shape[0] if by_head else None, q.shape[1] if by_head else None, q.shape[2], k.shape[2]
    return pytorch.create_block_mask(mask_mod, *sizes, device=q.device, BLOCK_SIZE=size)


def causal(b, h, i, j):
    return i >= j


def masks(length, device):
    """For sequences of up to `length`."""
    starts = torch.tensor([0, 5, 140, 141, length], device=device)
    document = torch.bucketize(torch.arange(length, device=device), starts, right=True) - 1
    lengths = torch.tensor([length - 50, 0, 7], dtype=torch.int32, device=device)
    ranges = torch.stack([starts[document] // 2, starts[document + 1]], 1)
    picked = torch.randint(length // 16, (length // 16 + 1, 3), device=device)

    def neighbours(b, h, i, j):
        row, column = (i // 20).clamp(2, 12), (i % 20).clamp(min=3, max=16)
        return ((row - j // 20).abs() <= 2) & ((column - j % 20).abs() <= 3)

    def in_range(b, h, i, j):
        own = ranges[i]
        return (own[0] <= j) & (j < own[-1])

    return {
        "causal": causal,
        "prefix": pytorch.or_masks(causal, lambda b, h, i, j: j < 77),
        "window": pytorch.and_masks(causal, lambda b, h, i, j: i - j <= 40 * (h + 1)),
        "documents": lambda b, h, i, j: (
            (document[i] == document[j]) & (j - starts[document[j]] < 99)
        ),
        "padding": lambda b, h, i, j: (j < lengths[b]) & ~(i >= lengths[b]),
        "neighbours": neighbours,
        "dilated": lambda b, h, i, j: ((i - j) % 3 == 0) ^ ((i << 2 | j >> 1) & 64 != 0),
        "ranges": in_range,
        "picked": lambda b, h, i, j: (picked[i // 16] == (j // 16).unsqueeze(-1)).any(dim=-1),
    }


def scores(heads, length):
    """For each, a function from the learned tensors to the score function, and their shapes."""

    def bucketed(table):
        def score_mod(score, b, h, i, j):
            bucket = torch.where(i > j, torch.log2((i - j).abs().float() + 1.5).long(), 0)
            return score + table[bucket, h]

        return score_mod

    def slopes(rates):
        return lambda score, b, h, i, j: score - rates[h].sigmoid() * (i - j).abs() / 16

    return {
        "alibi": (
            lambda: lambda s, b, h, i, j: s + (j - i) * torch.exp2(-(h + 1) * 8.0 / heads),
            [],
        ),
        "cap": (lambda: lambda s, b, h, i, j: 3 * torch.tanh(s / 3), []),
        "activation": (lambda: lambda s, b, h, i, j: torch.log(F.gelu(s) + 1) + F.softplus(s), []),
        "hiding": (
            lambda: lambda s, b, h, i, j: s.masked_fill((i + j) % 5 == 0, -math.inf) / 2,
            [],
        ),
        "slopes": (slopes, [(heads,)]),
        "distances": (lambda t: lambda s, b, h, i, j: s + t[h][j - i], [(heads, 2 * length)]),
        "buckets": (bucketed, [(12, heads)]),
        "sides": (lambda x, y: lambda s, b, h, i, j: s * x[i].cos() + y[j], [(length,), (length,)]),
        "one number": (lambda x: lambda s, b, h, i, j: s * (1 + x.tanh()), [()]),
        "dense": (lambda x: lambda s, b, h, i, j: s + x[h, i, j], [(heads, length, length)]),
        "dot": (lambda x: lambda s, b, h, i, j: s + torch.dot(x[i], x[j]) / 4, [(length, 2)]),
    }
