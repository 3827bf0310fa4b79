"""The products that the commands call."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._base.cases import STEPS, Subject, Tensors
from ..._base.library import Call
from .formulas import BLOCK
from .operators import gemm, grouped_gemm, scaled_gemm


def _product(
    tensor: Tensors,
    m: int,
    n: int,
    k: int,
    *,
    transposed: bool = True,
    bias: bool = False,
    gated: bool = False,
) -> Call:
    """`x @ w.T`, or `x @ w` unless `transposed`. A gated one is SwiGLU with a residual."""
    a, b = tensor(m, k), tensor(n, k).T if transposed else tensor(k, n)
    call = {"a": a, "b": b, "bias": tensor(n) if bias else None}
    if not gated:
        return call
    return call | {"a": a / k**0.5, "activation": "silu", "residual": tensor(m, n), "up": b.flip(1)}


def growing_runs(rows: int, groups: int, device: torch.device) -> Tensor:
    ends = [rows * (group + 1) * (group + 2) // (groups * (groups + 1)) for group in range(groups)]
    return torch.tensor(ends, dtype=torch.int32, device=device)


def _scaled_product(
    tensor: Tensors,
    m: int,
    n: int,
    k: int,
    *,
    operands: torch.dtype = torch.float8_e4m3fn,
    blocks: bool = False,
    experts: int = 0,
) -> Call:
    """With a scale for each row of `x` and of `w`, or for each of their `blocks`."""
    outer = [experts] * (experts > 0)
    x, w = tensor(m, k).to(operands), tensor(*outer, n, k).to(operands)
    depth, width = (-(-k // BLOCK), -(-n // BLOCK)) if blocks else (1, n)
    return {
        "a": x,
        "b": w.mT,
        "scale_a": tensor(depth, m).float().abs().T,
        "scale_b": tensor(*outer, width, depth).float().abs().mT,
        "out_dtype": torch.bfloat16,
        "offs": growing_runs(m, experts, x.device) if experts else None,
    }


def _grouped_product(
    tensor: Tensors, groups: int, rows: int, n: int, k: int, *, sums: bool = False
) -> Call:
    """Each expert's `x @ w.T`, or with `sums` the gradient of `w`. The groups grow in size."""
    x = tensor(rows, k)
    offs = growing_runs(rows, groups, x.device)
    a, b = (tensor(rows, n).T, x) if sums else (x, tensor(groups, n, k).mT)
    return {"a": a, "b": b, "offs": offs}


def _by_pytorch(
    a: Tensor, b: Tensor, bias: Tensor | None, *epilogue: object
) -> Callable[[], Tensor] | None:
    if any(each is not None for each in epilogue):
        return None
    if bias is None:
        return partial(torch.matmul, a, b)
    return partial(F.linear, a, b.T, bias) if b.dim() == 2 and bias.shape == b.shape[1:] else None


def _one_block(
    tile: dict[str, int], tensor: Tensors, m: int, n: int, k: int, **options: bool
) -> Call:
    """Its N and K fall short of whole tiles by enough to be aligned as the call's are."""
    columns, depth = tile["block_n"] - -n % 8, STEPS * tile["block_k"] - -k % 8
    return _product(tensor, tile["block_m"], columns, depth, **options)


GEMM = Subject("gemm", gemm, "M,N,K", _product, {"bias": bool}, None, _by_pytorch, _one_block)
SCALED_GEMM = Subject(
    "scaled_gemm", scaled_gemm, "M,N,K", _scaled_product, {"blocks": bool, "experts": int}
)
GROUPED_GEMM = Subject(
    "grouped_gemm", grouped_gemm, "groups,rows,N,K", _grouped_product, {"sums": bool}
)
