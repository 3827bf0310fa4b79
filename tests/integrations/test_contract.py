"""The drop-in matches PyTorch's float64 math backend on calls drawn from the whole contract."""

import math
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode

import tilelang_torch as tlt
from support.helpers import (
    DTYPES,
    amid_nan,
    check_attention,
    deterministic_algorithms,
    each,
    on,
    our_kernels,
)
from support.oracle import check_training, check_with_gradients, math_attention, with_gradients
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention

# Each distinct kernel takes seconds to compile. So a test draws once whatever selects a kernel,
# and then draws several calls which that kernel serves.
MASKINGS = ["none", "causal", "bias", "bool", "float32", "own dtype"]
HEAD_SIZES = [(64, 64), (8, 8), (40, 72), (128, 128), (96, 32), (33, 7), (256, 256), (192, 128)]
LAYOUTS = {
    "packed": lambda tensor: tensor,
    "heads inside": lambda x: x.movedim(-2, 0).contiguous().movedim(0, -2),
    "padded": lambda tensor: amid_nan(tensor, padding=8),
    "misaligned": lambda tensor: amid_nan(tensor, offset=1),
    "every other": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
}


@dataclass(frozen=True)
class Kind:
    masking: str
    dtype: torch.dtype = torch.bfloat16
    head_sizes: tuple[int, int] = (64, 64)
    dropout: bool = False
    scales: tuple[float | None, ...] = (None, 0.3)
    layouts: tuple[str, ...] = ("packed",) * 3
    deterministic: bool = False
    mask_extent: tuple[bool, bool] = (True, True)
    """Whether a mask has every row, and every column."""


def draw_kind(draw, masking):
    return Kind(
        masking=masking,
        dtype=draw.choice(DTYPES),
        head_sizes=draw.choice(HEAD_SIZES),
        dropout=draw.random() < 0.4,
        scales=draw.choice([(None, 0.3), (None, 0.05), (0.0, -0.2)]),
        layouts=tuple(draw.choices(list(LAYOUTS), [3, 3, 1, 1, 1], k=3)),
        deterministic=draw.random() < 0.5,
        mask_extent=(draw.random() < 0.7, draw.random() < 0.85),
    )


def draw_leading_shapes(draw, most_ranks):
    """Those of query, key and value, and whether they need `enable_gqa`."""
    leading = [draw.choice([1, 2, 2, 3]) for _ in range(draw.randint(0, most_ranks))]
    if leading and draw.random() < 0.4:
        heads = draw.choice([(4, 2, 2), (6, 1, 1), (6, 2, 3), (4, 4, 2), (2, 2, 2)])
        return [[*draw_broadcast(draw, leading[:-1]), count] for count in heads], True
    return [draw_broadcast(draw, leading) for _ in range(3)], False


def draw_broadcast(draw, shape, chance=0.2):
    """A shape that broadcasts to `shape`."""
    shape = [1 if draw.random() < chance else size for size in shape]
    return shape[draw.randint(0, len(shape)) :] if draw.random() < chance else shape


def draw_mask(draw, place, kind, scores_leading, lengths):
    extent = [n if whole else 1 for n, whole in zip(lengths, kind.mask_extent, strict=True)]
    shape = [*draw_broadcast(draw, scores_leading, 0.4), *extent]
    while shape and shape[0] == 1 and draw.random() < 0.7:
        del shape[0]
    rows, columns = torch.arange(extent[0])[:, None], torch.arange(extent[1])
    pattern = draw.choice(
        [
            torch.rand(extent) < 0.7,
            (columns - rows).abs() < draw.randint(1, 80),  # A window.
            (columns >= draw.randint(0, extent[1])).expand(extent),  # Padding on the left.
            (rows % 5 != 0).expand(extent),  # Rows that see nothing.
        ]
    ).reshape(shape[-2:])
    visible = pattern & (torch.rand(shape) < draw.choice([0.9, 1.0]))
    if kind.masking == "bool":
        return visible.to(place.device)
    dtype = torch.float32 if kind.masking == "float32" else kind.dtype
    return torch.randn(shape).where(visible, -math.inf).to(place.device, dtype)


def check_drawn_call(draw, place, kind, lengths, most_ranks):
    (q_leading, k_leading, v_leading), enable_gqa = draw_leading_shapes(draw, most_ranks)
    q_length, kv_length = draw.choice(lengths), draw.choice(lengths)
    shapes = [
        (*q_leading, q_length, kind.head_sizes[0]),
        (*k_leading, kv_length, kind.head_sizes[0]),
        (*v_leading, kv_length, kind.head_sizes[1]),
    ]
    qkv = [
        LAYOUTS[layout](place.randn(*shape, dtype=kind.dtype))
        for layout, shape in zip(kind.layouts, shapes, strict=True)
    ]
    options = {"scale": draw.choice(kind.scales), "enable_gqa": enable_gqa}
    if kind.dropout:
        options["dropout_p"] = draw.choice([0.1, 0.5, 0.5, 0.9, 1.0])
    mask = None
    if kind.masking == "causal":
        options["is_causal"] = True
    elif kind.masking == "bias":
        make = draw.choice([causal_lower_right, causal_lower_right, causal_upper_left])
        options["bias"] = make(q_length, kv_length)
    elif kind.masking != "none":
        scores = torch.broadcast_shapes(
            q_leading, [*k_leading[:-1], 1] if enable_gqa else k_leading
        )
        mask = draw_mask(draw, place, kind, scores, (q_length, kv_length))
    print(kind, shapes, None if mask is None else mask.shape, {**options, "bias": None})
    check_training(*qkv, mask, deterministic=kind.deterministic, **options)


pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias will produce NaNs")


@pytest.mark.sweep(keep=1, per=["place"])
@each("masked", [False, True])
@each("number", range(18))
def test_drawn_calls(place, number, masked):
    draw = random.Random(f"{number} {masked}")
    kind = draw_kind(draw, MASKINGS[3 * masked + number % 3])
    for _ in range(4):
        check_drawn_call(draw, place, kind, [2, 17, 63, 65, 130, 200], 2 if place.simulated else 3)


@each("masking", MASKINGS[:4] + MASKINGS[5:])
def test_drawn_shapes(place, masking):
    """Many small calls on the kernels that other tests use too."""
    draw, kind = random.Random(masking), Kind(masking, dropout=masking == "own dtype")
    for _ in range(4 if place.simulated else 40):
        check_drawn_call(draw, place, kind, [2, 5, 9, 70], 3 if place.simulated else 4)


@pytest.mark.sweep(keep=1, per=["place"])
@each("dtype", [torch.bool, torch.bfloat16])
@each("shape", [(), (12,), (9, 1), (3, 1, 1), (2, 1, 1, 12)])
def test_masks_that_broadcast_along_the_lengths(place, shape, dtype):
    mask = place.random_mask(*shape) if dtype == torch.bool else place.randn(*shape)
    check_training(place.randn(2, 3, 9, 64), *place.randn(2, 2, 3, 12, 64), mask)


@pytest.mark.sweep(keep=1, per=["place"])
@each("dtype", DTYPES)
@each("sizes", [(512, 512), (320, 320), (64, 512), (264, 40)])
def test_head_sizes_up_to_512_run_forward(place, sizes, dtype):
    q, k, v = (place.randn(1, 2, 70, size, dtype=dtype) for size in (sizes[0], *sizes))
    with our_kernels():
        out = tlt.scaled_dot_product_attention(q, k, v, is_causal=True)
    accuracy.check(out, plain_attention, q, k, v, is_causal=True)


def test_no_queries_no_keys_and_no_batch(place):
    for *leading, q_length, kv_length in [
        (2, 0, 9),
        (2, 9, 0),
        (0, 2, 9, 9),
        (2, 0, 9, 9),
        (0, 2, 2, 9, 9),
    ]:
        q, (k, v) = place.randn(*leading, q_length, 64), place.randn(2, *leading, kv_length, 64)
        with deterministic_algorithms():
            results = with_gradients(
                tlt.scaled_dot_product_attention, (q, k, v), torch.ones_like(q)
            )
        expected = [torch.zeros_like(tensor) for tensor in (q, q, k, v)]
        torch.testing.assert_close(list(results), expected, rtol=0, atol=0)


@pytest.mark.sweep(keep=1, per=["place"])
@each("sizes", [(0, 64), (64, 0)])
def test_heads_of_size_zero(place, sizes):
    q, k, v = (place.randn(1, 2, 9, size) for size in (sizes[0], *sizes))
    check_training(q, k, v, deterministic=True, scale=1.0)
    out = tlt.scaled_dot_product_attention(q, k, v)
    accuracy.check(out, lambda v: v.mean(2, keepdim=True).expand_as(v), v)


@on("cpu", "gpu")
def test_results_have_the_order_of_their_inputs(place):
    qkv = place.randn(2, 9, 3, 4, 64).permute(2, 0, 3, 1, 4)  # One fused projection.
    assert all(tensor.transpose(1, 2).is_contiguous() for tensor in check_training(*qkv))


@on("cpu")
def test_a_scale_may_be_an_int_or_a_tensor(place):
    q = place.randn(1, 2, 9, 64)
    for scale in (2, torch.tensor(2.0)):
        out = tlt.scaled_dot_product_attention(q, q, q, dropout_p=0, scale=scale)
        assert torch.equal(out, check_attention(q, q, q, scale=2.0))


@on("cpu", "gpu")
def test_a_mask_joins_is_causal_where_pytorch_lets_it(place):
    q, mask = place.randn(1, 2, 9, 64), place.random_mask(9, 9)
    try:
        F.scaled_dot_product_attention(q.cpu(), q.cpu(), q.cpu(), mask.cpu(), is_causal=True)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="only one of them"):
            tlt.scaled_dot_product_attention(q, q, q, mask, is_causal=True)
    else:
        out = tlt.scaled_dot_product_attention(q, q, q, mask, is_causal=True)
        accuracy.check(out, plain_attention, q, q, q, mask.tril())


@on("cpu", "gpu")
def test_autocast_reaches_the_inputs_and_a_float_mask(place):
    inputs = [*place.randn(3, 1, 2, 9, 64, dtype=torch.float32), place.randn(9, 9).float()]
    inputs[3][4] = torch.finfo(torch.float32).min  # Becomes -inf, and hides the row.
    grad_out = place.randn(1, 2, 9, 64)
    attention = torch.autocast(place.device.type, torch.bfloat16)(tlt.scaled_dot_product_attention)
    out, *gradients = with_gradients(attention, inputs, grad_out)
    narrow = [tensor.bfloat16() for tensor in inputs]
    check_with_gradients(
        [out, *(x.bfloat16() for x in gradients)],
        plain_attention,
        math_attention,
        narrow,
        grad_out,
    )
    assert not out[:, :, 4].any()
    assert {gradient.dtype for gradient in gradients} == {torch.float32}


class LargestStorage(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        results = operator(*arguments, **(options or {}))
        for result in torch.utils._pytree.tree_leaves(results):
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return results


@each("dtype", [torch.bool, torch.float32])
@each("mask_leading", [(), (2, 1, 1), (3, 1), (2, 3, 1)])
@each("expanded", [False, True])
@on("cpu")
def test_a_mask_is_never_expanded_in_memory(place, expanded, mask_leading, dtype):
    q, length = place.randn(2, 3, 1, 400, 64), 400
    mask = place.random_mask(*mask_leading, length, length).to(dtype)
    own_bytes = mask.untyped_storage().nbytes()
    if expanded:
        mask = mask.expand(2, 3, 1, length, length)
    with torch.autocast("cpu", torch.bfloat16), LargestStorage() as largest:
        out = tlt.scaled_dot_product_attention(q, q, q, mask)
    assert largest.bytes <= max(own_bytes, q.nbytes)
    accuracy.check(out, plain_attention, q, q, q, mask)
