"""gemm meets the accuracy rule in every place."""

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import HALF_DTYPES, amid_nan, check_gemm, each, gemm, on, our_kernels_into_nan
from support.oracle import check_with_gradients, with_gradients
from tilelang_torch._families.gemm.formulas import plain_gemm

# M, N and K. Rows of these are multiples of 16 bytes, whichever operand is transposed.
ALIGNED_SHAPES = [(16, 104, 24), (16, 104, 40), (16, 104, 56), (8, 8, 8), (264, 392, 328)]
RAGGED_SHAPES = [(63, 65, 63), (65, 63, 1001), (1001, 65, 3)]


def random_operands(place, shape, transposed="", **kind):
    m, n, k = shape
    a = place.randn(k, m, **kind).T if "a" in transposed else place.randn(m, k, **kind)
    b = place.randn(n, k, **kind).T if "b" in transposed else place.randn(k, n, **kind)
    return a, b


@pytest.mark.sweep(keep=1, per=["place", "transposed"])
@each("dtype", HALF_DTYPES)
@each("transposed", ["", "a", "b", "ab"])
def test_aligned_shapes(place, transposed, dtype):
    for shape in ALIGNED_SHAPES:
        check_gemm(*random_operands(place, shape, transposed, dtype=dtype))


@pytest.mark.sweep(keep=1, per=["place"])
@each("dtype", HALF_DTYPES)
@each("transposed", ["", "a", "b", "ab"])
def test_ragged_shapes(place, transposed, dtype):
    for shape in RAGGED_SHAPES:
        check_gemm(*random_operands(place, shape, transposed, dtype=dtype))


@pytest.mark.sweep(keep=1, per=["place"])
@each("shapes", ["aligned", "ragged"])
@each("transposed", ["", "a", "b", "ab"])
def test_float32(place, transposed, shapes):
    for shape in ALIGNED_SHAPES if shapes == "aligned" else RAGGED_SHAPES:
        check_gemm(*random_operands(place, shape, transposed, dtype=torch.float32))


@pytest.mark.sweep(keep=1, per=["place"])
@each("form", ["", "a", "b", "ab", "shared b", "every other column"])
@on("gfx942", "sm_90a", "gpu")
def test_large_operands_with_odd_rows_are_first_aligned(place, form):
    a, b = random_operands(place, (517, 523, 1001), form if len(form) < 3 else "")
    if form == "shared b":
        a = amid_nan(place.randn(2, 259, 1001), 1, 2)
    if form == "every other column":
        a = a.repeat_interleave(2, 1)[:, ::2]
    before = tlt.stats().launches
    check_gemm(a, b, place.randn(523))
    assert tlt.stats().launches >= before + 3


@pytest.mark.sweep(keep=1, per=[])
def test_a_sum_as_long_as_a_vocabulary(place):
    check_gemm(*random_operands(place, (16, 64, 128256), dtype=torch.float32))


@each("rows", [4, 64])
@on("cpu")
def test_the_error_of_a_sum_hardly_grows_with_its_length(place, rows):
    def error(k):
        a, b = random_operands(place, (rows, 256, k), dtype=torch.float32)
        exact = a.double() @ b.double()
        return (gemm(a, b) - exact).norm() / exact.norm()

    assert error(128256) < 2 * error(1024)  # One long chain of additions has 11 times the error.


def test_any_number_of_rows(place):
    for m in (1, 63, 65, 1000):
        check_gemm(*random_operands(place, (m, 136, 200), "b"))


@pytest.mark.sweep(keep=1, per=["place"])
@each("shape", [(1, 1, 1), (1, 1, 1000), (65, 1, 64), (65, 72, 1), (1, 63, 65)])
def test_sizes_of_one(place, shape):
    check_gemm(*random_operands(place, shape))


@pytest.mark.sweep(keep=1, per=[])
@each("transposed", ["", "a", "b", "ab"])
def test_enough_tiles_to_fill_a_card(place, transposed):
    """Only a large result gets the largest tiles."""
    k = 1032 if place.name == "gpu" else 72
    a, b = random_operands(place, (4096 - 8, 4096 + 8, k), transposed)
    check_gemm(a, b, place.randn(b.shape[1]))


def test_a_bias_for_each_column(place):
    check_gemm(*random_operands(place, (70, 136, 72), "b"), place.randn(136))


@pytest.mark.sweep(keep=1, per=["place"])
@each("bias_shape", [(), (1,), (70, 1), (70, 136), (3, 1, 136), (3, 70, 136)])
def test_a_bias_that_broadcasts(place, bias_shape):
    check_gemm(place.randn(3, 70, 72), place.randn(72, 136), place.randn(*bias_shape))


@pytest.mark.parametrize(
    ("a_batch", "b_batch", "launches"),
    [
        ((3,), (3,), 1),
        ((2, 3), (), 1),
        ((), (2, 3), 1),
        ((2, 3), (2, 3), 1),
        ((2, 3), (2, 1), 1),
        ((2, 3), (3,), 2),
        ((2, 1, 2), (3, 1), 2),
    ],
    ids=str,
)
def test_batches(place, a_batch, b_batch, launches):
    before = tlt.stats().launches
    check_gemm(place.randn(*a_batch, 20, 72), place.randn(*b_batch, 72, 40))
    assert tlt.stats().launches - before == launches


def test_batches_that_do_not_merge(place):
    a = place.randn(2, 20, 3, 72).transpose(1, 2)
    check_gemm(a, place.randn(72, 40))
    check_gemm(a, place.randn(2, 3, 72, 40))
    check_gemm(a[:, :, :1], place.randn(2, 1, 72, 40))


def test_nothing_outside_a_view_is_read(place):
    a, b = random_operands(place, (70, 132, 76))
    check_gemm(amid_nan(a, padding=4), amid_nan(b, padding=4))


@pytest.mark.sweep(keep=1, per=["place"])
@each("view", ["offset", "every_other", "expanded"])
@each("operand", [0, 1])
def test_other_strides(place, operand, view):
    operands = list(random_operands(place, (70, 136, 72)))
    operands[operand] = {
        "offset": lambda matrix: amid_nan(matrix, offset=3),
        "every_other": lambda matrix: matrix.repeat_interleave(2, -1)[:, ::2],
        "expanded": lambda matrix: matrix[:1].expand_as(matrix),
    }[view](operands[operand])
    check_gemm(*operands)


def test_an_empty_sum_gives_the_bias(place):
    a, w, bias = place.randn(70, 8)[:, :0], place.randn(136, 8)[:, :0], place.randn(136)
    assert torch.equal(gemm(a, w.T, bias), bias.expand(70, 136))


@on("cpu", "gpu")
def test_an_empty_result_launches_nothing(place):
    before = tlt.stats()
    assert gemm(place.randn(0, 8), place.randn(8, 4)).shape == (0, 4)
    assert gemm(place.randn(4, 8), place.randn(8, 0)).shape == (4, 0)
    assert gemm(place.randn(0, 4, 8), place.randn(1, 8, 4)).shape == (0, 4, 4)
    assert tlt.stats() == before


@pytest.mark.parametrize(
    "shapes",
    [
        [(16, 24), (24, 104), (104,)],
        [(2, 3, 24, 40), (40, 104), (104,)],
        [(24, 56), (3, 56, 104), (3, 1, 104)],
        [(2, 1, 24, 56), (3, 56, 104), (24, 104)],
    ],
    ids=str,
)
def test_gradients(place, shapes):
    inputs = [place.randn(*shape) for shape in shapes]
    grad_out = torch.randn_like(plain_gemm(*inputs))
    with our_kernels_into_nan():
        results = with_gradients(gemm, inputs, grad_out)
    check_with_gradients(results, plain_gemm, plain_gemm, inputs, grad_out)


@on("cpu")
def test_a_frozen_weight_costs_no_product(place):
    a, b = random_operands(place, (16, 104, 24))
    out = gemm(a.requires_grad_(), b)
    before = tlt.stats().launches
    out.sum().backward()
    assert tlt.stats().launches == before + 1
    assert torch.equal(a.grad, gemm(torch.ones_like(out), b.T))
