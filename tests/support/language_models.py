"""The `flash_attn` package's conventions as a formula for one sequence, and drawn options."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch

from support.helpers import DTYPES
from tilelang_torch._base import accuracy
from tilelang_torch._families.gemm.formulas import plain_gemm


def attend(
    q,
    k,
    v,
    sinks=None,
    *,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    softmax_scale=None,
    keep=None,
    dropout_p=0.0,
):
    """Takes (length, heads, head size). Gives the result and the log-sum-exp, in q's precision."""
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
    k, v = (tensor.repeat_interleave(len(q) // len(k), 0) for tensor in (k, v))
    queries, keys = q.shape[1], k.shape[1]
    scores = plain_gemm(q, k.mT) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    places = torch.arange(queries, device=q.device)[:, None] + keys - queries
    ahead = torch.arange(keys, device=q.device) - places
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[:, None, None].double() * ahead.abs()).to(q.dtype)
    left, right = (math.inf if side < 0 else side for side in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, queries, 1)], -1)
    weights = torch._safe_softmax(scores, -1)[..., :keys]
    if keep is not None:
        weights = weights * keep / (1 - dropout_p)
    lse = scores.detach().logsumexp(-1)
    return plain_gemm(weights, v).transpose(0, 1), lse.where(lse > -math.inf, math.inf)


def attend_each(sequences, sinks=None, alibi_slopes=None, keeps=None, **options):
    """For a list of (q, k, v). Gives the list of results, and that of log-sum-exps."""
    slopes = (
        [None] * len(sequences) if alibi_slopes is None else alibi_slopes.expand(len(sequences), -1)
    )
    keeps = keeps or [None] * len(sequences)
    results = [
        attend(*sequence, sinks, alibi_slopes=slope, keep=keep, **options)
        for sequence, slope, keep in zip(sequences, slopes, keeps, strict=True)
    ]
    return tuple(zip(*results, strict=True))


def check_sequences(out, sequences, sinks=None, **options):
    """Returns the log-sum-exps in float64."""
    plain, _ = attend_each(sequences, sinks, **options)
    wide = [[tensor.double() for tensor in sequence] for sequence in sequences]
    exact, lse = attend_each(wide, accuracy.in_float64(sinks), **options)
    accuracy.check_result(out.flatten(0, -3), torch.cat(plain), torch.cat(exact))
    return lse


def offsets_of(lengths, place):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=place.device)


def integers(values, place):
    return torch.as_tensor(values, dtype=torch.int32).to(place.device)


@dataclass(frozen=True)
class Kind:
    """Whatever selects a kernel. A test draws one, and then several calls that it serves."""

    dtype: torch.dtype = torch.bfloat16
    head_sizes: tuple[int, int] = (64, 64)
    causal: bool = False
    window: str = "none"
    softcap: bool = False
    alibi: bool = False
    sinks: bool = False

    @classmethod
    def drawn(cls, draw):
        return cls(
            draw.choice([torch.bfloat16, *DTYPES]),
            draw.choice([(64, 64), (64, 64), (128, 128), (40, 24), (36, 36), (256, 256)]),
            draw.random() < 0.5,
            draw.choice(["none", "left", "right", "both"]),
            *(draw.random() < 0.4 for _ in range(3)),
        )

    def tensors(self, place, queries, keys, heads):
        """For the leading sizes of q, and of k and v."""
        head_size, value_size = self.head_sizes
        shapes = (
            (*queries, heads[0], head_size),
            (*keys, heads[1], head_size),
            (*keys, heads[1], value_size),
        )
        return [place.randn(*shape, dtype=self.dtype) for shape in shapes]

    def options(self, draw, place, batch, heads):
        left = draw.choice([0, 3, 40, 64, 130, 2**40]) if self.window in ("left", "both") else -1
        right = draw.choice([1, 17, 70]) if self.window in ("right", "both") else -1
        slopes = torch.rand(draw.choice([(heads,), (batch, heads)])).to(place.device) / 4
        return {
            "causal": self.causal,
            "softmax_scale": draw.choice([None, 0.2]),
            "window_size": (left, right),
            "softcap": draw.choice([1.5, 30.0]) if self.softcap else 0.0,
            "alibi_slopes": slopes if self.alibi else None,
            "sinks": 2 * place.randn(heads, dtype=self.dtype) if self.sinks else None,
        }


def check_lse(lse, exact):
    """Products are summed in float32, from inputs that both sides share."""
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse, exact.float(), rtol=1e-4, atol=1e-4)
