"""What is timed: each suite's shapes, our call, and PyTorch's ways to the same result."""

import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilelang_torch as tlt
from tilelang_torch._base import accuracy
from tilelang_torch._base.timing import Call
from tilelang_torch._families.attention.formulas import plain_attention, rounding_terms
from tilelang_torch._families.gemm.formulas import plain_fused_gemm, plain_gemm

Shape = tuple[int, ...]
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
MOST_SCORES_FOR_MATH = 2**26  # That backend holds them all, and wins only where they are few.
TRITON = "Triton"


@dataclass
class Case:
    label: str
    work: float  # Floating-point operations, or bytes where the suite says so.
    calls: dict[str, Call]  # The first is "ours".


@dataclass
class Setting:
    randn: Callable[..., Tensor]
    triton: bool
    flash_attention_4: bool


@dataclass
class Suite:
    cases: Callable[[Shape, Setting], Iterator[Case]]
    gpu_shapes: list[Shape]
    cpu_shapes: list[Shape]
    counts_bytes: bool = False


def on_rocm(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.version.hip is not None


def runs(call: Call) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            call()
        except RuntimeError:
            return False
    return True


@contextmanager
def preferring(choose: Callable[..., Any], library: str | None) -> Iterator[None]:
    """`choose` is one of PyTorch's switches between ROCm's libraries."""
    before = choose() if library else None
    try:
        if library:
            choose(library)
        yield
    finally:
        if library:
            choose(before)


# ---- Attention. A shape is batch, heads, length and head size. ----


def attentions(q: Tensor, k: Tensor, **options: Any) -> dict[str, Attention]:
    """Ours, then each of PyTorch's backends that takes the call."""

    def by_pytorch(backend: SDPBackend, library: str | None, *qkv: Tensor) -> Tensor:
        with (
            sdpa_kernel(backend),
            preferring(torch.backends.cuda.preferred_rocm_fa_library, library),
        ):
            return F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], **options)

    rivals = {name: partial(by_pytorch, backend, None) for name, backend in BACKENDS.items()}
    if on_rocm(q):  # There the others are AOTriton's.
        rivals["CK"] = partial(by_pytorch, SDPBackend.FLASH_ATTENTION, "ck")
    if q.shape[:3].numel() * k.shape[2] >= MOST_SCORES_FOR_MATH or q.shape[1] != k.shape[1]:
        del rivals["math"]
    return {
        "ours": partial(tlt.scaled_dot_product_attention, **options),
        **{name: rival for name, rival in rivals.items() if runs(partial(rival, q, k, k))},
    }


def flex_attention(q: Tensor, causal: bool) -> Attention:
    from torch.nn.attention import flex_attention as flex

    def sees(item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return query >= key

    torch.compiler.reset()  # Or a few shapes would use up its recompilations.
    length = q.shape[2]
    mask = flex.create_block_mask(sees, None, None, length, length, q.device) if causal else None
    compiled: Any = torch.compile(flex.flex_attention, dynamic=False)
    return partial(compiled, block_mask=mask)


def other_attentions(q: Tensor, causal: bool, setting: Setting) -> dict[str, Attention]:
    """The rivals that are not SDPA's backends, as far as they were asked for."""

    def flash_attention_4(*qkv: Tensor) -> Any:
        function = importlib.import_module("flash_attn.cute").flash_attn_func
        out, _ = function(*(each.transpose(1, 2) for each in qkv), causal=causal)
        return out.transpose(1, 2)

    rivals: dict[str, Attention] = {TRITON: flex_attention(q, causal)} if setting.triton else {}
    return rivals | ({"FA4": flash_attention_4} if setting.flash_attention_4 else {})


def self_attention(shape: Shape, setting: Setting) -> list[Tensor]:
    batch, heads, length, size = shape
    return [setting.randn(batch, length, heads, size).transpose(1, 2) for _ in "qkv"]


def last_head(tensor: Tensor) -> Tensor:
    return tensor[-1:, -1:]


def forward_case(
    label: str, work: float, qkv: list[Tensor], setting: Setting, **options: Any
) -> Case:
    """Checks the last head by the rule, and that every other is finite."""
    q, k, v = qkv
    functions = attentions(q, k, **options)
    out = functions["ours"](q, k, v)
    assert out.isfinite().all(), "the result is not finite"
    mask, causal = options.get("attn_mask"), options.get("is_causal", False)
    inputs = *map(last_head, qkv), mask
    accuracy.check(last_head(out), plain_attention, *inputs, is_causal=causal)
    if "is_causal" in options:
        functions |= other_attentions(q, causal, setting)
    return Case(label, work, {name: partial(each, q, k, v) for name, each in functions.items()})


def products(shape: Shape, causal: bool) -> float:
    """The operations of one of attention's products."""
    batch, heads, length, size = shape
    return 2 * batch * heads * length**2 * size / (1 + causal)


def forward(
    shape: Shape, setting: Setting, masks: tuple[bool, ...] = (False, True)
) -> Iterator[Case]:
    qkv = self_attention(shape, setting)
    for causal in masks:
        label = f"{shape}{' causal' * causal}"
        yield forward_case(label, 2 * products(shape, causal), qkv, setting, is_causal=causal)


def dense_mask(shape: Shape, setting: Setting) -> Iterator[Case]:
    qkv = self_attention(shape, setting)
    mask = qkv[0].new_ones(shape[2], shape[2], dtype=torch.bool).tril()
    yield forward_case(str(shape), 2 * products(shape, True), qkv, setting, attn_mask=mask)


def decode(shape: Shape, setting: Setting) -> Iterator[Case]:
    """One query a head. The length is that of the keys, which four heads share."""
    batch, heads, length, size = shape
    k, v = (setting.randn(batch, max(heads // 4, 1), length, size) for _ in "kv")
    qkv = [setting.randn(batch, k.shape[1] * 4, 1, size), k, v]
    yield forward_case(str(shape), k.nbytes + v.nbytes, qkv, setting, enable_gqa=True)


def backward(shape: Shape, setting: Setting) -> Iterator[Case]:
    *qkv, grad_out = *self_attention(shape, setting), self_attention(shape, setting)[0]

    def prepared(attention: Any, *inputs: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        leaves = [each.detach().requires_grad_() for each in inputs[:3]]
        return partial(
            torch.autograd.grad, attention(*leaves), leaves, inputs[3], retain_graph=True
        )

    for causal in (False, True):
        functions = attentions(qkv[0], qkv[1], is_causal=causal)
        functions |= other_attentions(qkv[0], causal, setting)
        with torch._functorch.config.patch(donated_buffer=False):
            calls = {name: prepared(each, *qkv, grad_out) for name, each in functions.items()}
        formula = partial(plain_attention, is_causal=causal)
        head = [last_head(each) for each in (*qkv, grad_out)]
        plain = prepared(formula, *head)()
        q, k, v, change = (each.double() for each in head)
        exact = prepared(formula, q, k, v, change)()
        terms = rounding_terms(change, formula(q, k, v), q, k, is_causal=causal)
        accuracy.check_gradients(list(map(last_head, calls["ours"]())), plain, exact, terms)
        yield Case(f"{shape}{' causal' * causal}", 5 * products(shape, causal), dict(calls))


def training(shape: Shape, setting: Setting) -> Iterator[Case]:
    """The forward with the backward, whose results their own suites check."""
    *qkv, grad_out = *self_attention(shape, setting), self_attention(shape, setting)[0]
    leaves = [each.requires_grad_() for each in qkv]

    def step(attention: Any) -> object:
        return torch.autograd.grad(attention(*leaves), leaves, grad_out)

    for causal in (False, True):
        functions = attentions(qkv[0], qkv[1], is_causal=causal)
        functions |= other_attentions(qkv[0], causal, setting)
        calls: dict[str, Call] = {name: partial(step, each) for name, each in functions.items()}
        yield Case(f"{shape}{' causal' * causal}", 7 * products(shape, causal), calls)


# ---- Products. A shape is the M, N and K of x @ w.T. ----


def product_case(label: str, a: Tensor, b: Tensor, setting: Setting) -> Case:
    def by_library(library: str | None) -> Tensor:
        with preferring(torch.backends.cuda.preferred_blas_library, library):
            return torch.matmul(a, b)

    ours = partial(torch.ops.tilelang.gemm, a, b)
    accuracy.check(ours(), plain_gemm, a, b)
    libraries = {"rocBLAS": "hipblas", "hipBLASLt": "hipblaslt"} if on_rocm(a) else {"matmul": None}
    calls: dict[str, Call] = {"ours": ours}
    calls |= {name: partial(by_library, library) for name, library in libraries.items()}
    if setting.triton:
        torch.compiler.reset()
        options: Any = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
        calls[TRITON] = partial(torch.compile(F.linear, dynamic=False, options=options), a, b.T)
    return Case(label, 2 * a.numel() * b.shape[1], calls)


def gemm(shape: Shape, setting: Setting) -> Iterator[Case]:
    m, n, k = shape
    yield product_case(str(shape), setting.randn(m, k), setting.randn(n, k).T, setting)


def gradients(shape: Shape, setting: Setting) -> Iterator[Case]:
    """The two products of a Linear's backward, whose operands lie the other way round."""
    m, n, k = shape
    x, w, grad_out = setting.randn(m, k), setting.randn(n, k), setting.randn(m, n)
    yield product_case(f"{shape} of x", grad_out, w, setting)
    yield product_case(f"{shape} of w", grad_out.T, x, setting)


def linear_silu(shape: Shape, setting: Setting) -> Iterator[Case]:
    m, n, k = shape
    x, w, bias = setting.randn(m, k), setting.randn(n, k) / k**0.5, setting.randn(n)
    ours = partial(torch.ops.tilelang.gemm, x, w.T, bias, "silu")
    accuracy.check(ours(), plain_fused_gemm, x, w.T, bias, activation="silu")
    yield Case(
        str(shape), 2 * m * n * k, {"ours": ours, "eager": lambda: F.silu(F.linear(x, w, bias))}
    )


def swiglu(shape: Shape, setting: Setting) -> Iterator[Case]:
    m, n, k = shape
    x, (gate, up) = setting.randn(m, k), setting.randn(2, n, k) / k**0.5
    ours = partial(torch.ops.tilelang.gemm, x, gate.T, None, "silu", None, up.T)
    accuracy.check(ours(), plain_fused_gemm, x, gate.T, None, None, up.T, activation="silu")
    calls: dict[str, Call] = {"ours": ours, "eager": lambda: F.silu(x @ gate.T) * (x @ up.T)}
    yield Case(str(shape), 4 * m * n * k, calls)


def float8(shape: Shape, setting: Setting) -> Iterator[Case]:
    m, n, k = shape
    x, w = setting.randn(m, k), setting.randn(n, k)
    is_fnuz = on_rocm(x) and "gfx942" in torch.cuda.get_device_properties(x.device).gcnArchName
    x, w = (each.to(torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn) for each in (x, w))
    one = torch.ones((), device=x.device)
    for fast in (False, True):
        options: Any = {"out_dtype": torch.bfloat16, "use_fast_accum": fast}
        ours = partial(torch.ops.tilelang.scaled_gemm, x, w.T, one, one, **options)
        theirs = partial(torch._scaled_mm, x, w.T, one, one, **options)
        accuracy.check_result(ours()[-256:], theirs()[-256:], x[-256:].double() @ w.double().T)
        yield Case(f"{shape}{' fast' * fast}", 2 * m * n * k, {"ours": ours, "_scaled_mm": theirs})


def of_16384_tokens(*head_sizes: int) -> list[Shape]:
    lengths = 1024, 4096, 16384
    return [(16384 // each, 2048 // size, each, size) for size in head_sizes for each in lengths]


CUBES: list[Shape] = [(size, size, size) for size in (1024, 2048, 4096, 8192)]
LAYERS = (6144, 4096), (28672, 4096), (4096, 14336)  # Of an 8B Llama.
SUITES = {
    "forward": Suite(forward, of_16384_tokens(64, 128, 256), [(1, 12, 1024, 64)]),
    "backward": Suite(backward, of_16384_tokens(64, 128), [(1, 12, 1024, 64)]),
    "training": Suite(training, of_16384_tokens(64, 128), [(1, 12, 1024, 64)]),
    "models": Suite(
        partial(forward, masks=(False,)),
        [
            *((4, 48, 2**power, 64) for power in range(10, 15)),
            (32, 12, 512, 64),
            (2, 8, 4096, 40),
            (1, 8, 4096, 128),
        ],
        [(1, 12, 128, 64), (1, 4, 2048, 128)],
    ),
    "mask": Suite(dense_mask, [(4, 16, 4096, 128)], [(1, 12, 1024, 64)]),
    "decode": Suite(
        decode,
        [
            (batch, 32, keys, 128)
            for batch, keys in ((1, 2**13), (1, 2**17), (16, 2**12), (64, 2**13))
        ],
        [(1, 32, 4096, 128)],
        counts_bytes=True,
    ),
    "gemm": Suite(
        gemm,
        CUBES + [(m, n, k) for m in (16, 128, 4096) for n, k in LAYERS],
        [(1024, 1024, 1024), (128, 3072, 768), (1, 3072, 768)],
    ),
    "logits": Suite(gemm, [(4096, 50257, 768)], [(16, 50257, 768)]),
    "gradients": Suite(gradients, [(8192, 4096, 4096), (8192, 14336, 4096)], [(1024, 3072, 768)]),
    "silu": Suite(linear_silu, [(4096, 14336, 4096)], [(1024, 3072, 768)]),
    "swiglu": Suite(swiglu, [(4096, 14336, 4096), (16, 14336, 4096)], [(1024, 3072, 768)]),
    "float8": Suite(float8, [CUBES[-1], CUBES[-2], (16, 14336, 4096)], [(256, 256, 256)]),
}
