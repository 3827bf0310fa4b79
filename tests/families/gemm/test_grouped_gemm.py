"""`grouped_gemm`: products over runs whose ends are on the device."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import tilelang_torch as tlt
from support.helpers import amid_nan, each, on, our_kernels, our_kernels_into_nan
from tilelang_torch._base import accuracy
from tilelang_torch._families.gemm.formulas import plain_grouped_gemm
from tilelang_torch._families.gemm.operators import MOST_GROUPS

grouped_gemm = torch.ops.tilelang.grouped_gemm
FORMS = ["rows", "columns", "sums"]  # What the offsets cut.
SIZES = [70, 0, 1, 130, 0, 17]


def ends_of(sizes, device="cpu"):
    return torch.tensor(sizes, dtype=torch.int32).cumsum(0, dtype=torch.int32).to(device)


def operands(place, form, sizes=SIZES, spare=9, sides=(72, 40), flips=(0, 0), dtype=torch.bfloat16):
    """`spare` rows follow the last group. A flipped operand lies by columns."""
    groups, length, (x, y) = len(sizes), sum(sizes) + spare, sides
    shapes = {
        "rows": [(length, x), (groups, x, y)],
        "columns": [(groups, y, x), (x, length)],
        "sums": [(x, length), (length, y)],
    }[form]
    tensors = (place.randn(*shape, dtype=dtype) for shape in shapes)
    a, b = (x.mT.contiguous().mT if flip else x for x, flip in zip(tensors, flips, strict=True))
    return a, b, ends_of(sizes, place.device)


def check(a, b, offs):
    with our_kernels_into_nan():
        out = grouped_gemm(a, b, offs)
    assert out.is_contiguous()
    accuracy.check(out, lambda a, b: plain_grouped_gemm(a, b, offs), a, b)
    return out


@on("cpu")
@each("form", FORMS)
def test_the_formula_is_pytorchs(place, form):
    a, b, offs = operands(place, form, [16, 0, 24], spare=0, dtype=torch.float32)
    torch.testing.assert_close(plain_grouped_gemm(a, b, offs), F.grouped_mm(a, b, offs=offs))


@pytest.mark.sweep(keep=1, per=["place", "form"])
@each("dtype", [torch.bfloat16, torch.float16, torch.float32])
@each("flips", [(0, 0), (0, 1), (1, 0), (1, 1)])
@each("form", FORMS)
def test_every_form_and_layout(place, form, flips, dtype):
    check(*operands(place, form, flips=flips, dtype=dtype))


@pytest.mark.sweep(keep=1, per=["form"])
@each("form", ["rows", "sums"])
@on("gfx90a", "gfx950", "gfx1100", "gfx1201", "sm_80")
def test_the_other_targets(place, form):
    check(*operands(place, form, flips=(form == "sums", form == "rows")))


@pytest.mark.sweep(keep=2, per=["place"])
@each("seed", range(40))
def test_random_groups(place, seed):
    draw = random.Random(seed)
    longest = draw.choice([1, 3, 70, 300])
    sizes = [draw.randint(0, longest) for _ in range(draw.randint(1, 600 // (longest + 1) + 1))]
    sides = [draw.choice([1, 8, 33, 64, 136]) for _ in range(2)]
    flips, spare = [draw.randrange(2) for _ in range(2)], draw.choice([0, 1, 200])
    a, b, offs = operands(place, draw.choice(FORMS), [*sizes, 1], spare, sides, flips)
    check(amid_nan(a, draw.choice([0, 1]), 8) if draw.randrange(2) else a, b, offs)


@each("form", ["rows", "sums"])
def test_a_group_is_deaf_to_its_neighbours(place, form):
    a, b, offs = operands(place, form, flips=(form == "sums", form == "rows"))
    clean = grouped_gemm(a, b, offs)
    cut = [a] if form == "rows" else [a.T, b]
    for rows in cut:
        rows[70:71] = rows[offs[-1] :] = torch.nan
    out = grouped_gemm(a, b, offs)
    spoilt = 70 if form == "rows" else 2
    assert out[spoilt].isnan().all()
    out[spoilt] = clean[spoilt]
    assert torch.equal(out, clean)


@each("form", ["rows", "sums"])
def test_new_offsets_compile_nothing(place, form):
    a, b, offs = operands(place, form, flips=(form == "sums", form == "rows"))
    check(a, b, offs)
    before = tlt.stats()
    for sizes in ([0] * 6, [0, 0, 227, 0, 0, 0], [1] * 6):
        check(a, b, ends_of(sizes, place.device))
    after = tlt.stats()
    assert (after.compiles, after.disk_hits) == (before.compiles, before.disk_hits)


@on("cpu", "sm_90a")
@each("form", FORMS)
def test_empty_tensors(place, form):
    for sizes, spare, sides in [
        ([], 5, (8, 8)),
        ([0], 0, (8, 8)),
        ([2], 1, (0, 8)),
        ([2], 1, (8, 0)),
    ]:
        a, b, offs = operands(place, form, sizes, spare, sides)
        assert torch.equal(grouped_gemm(a, b, offs), plain_grouped_gemm(a, b, offs))


@on("cpu")
def test_offsets_with_a_stride_and_no_offsets(place):
    a, b, offs = operands(place, "rows")
    check(a, b, offs.repeat_interleave(2)[::2])
    check(place.randn(6, 9, 72), b, None)


@pytest.mark.sweep(keep=1, per=["place"])
@each("flips", [(0, 0), (0, 1), (1, 0)])
@each("form", FORMS)
def test_both_gradients_lie_as_their_inputs_do(place, form, flips):
    a, b, offs = operands(place, form, flips=flips)
    change = place.randn(*grouped_gemm(a, b, offs).shape)

    def gradients(product, a, b, change):
        inputs = a.detach().requires_grad_(), b.detach().requires_grad_()
        return torch.autograd.grad(product(*inputs, offs), inputs, change)

    with our_kernels_into_nan():
        ours = gradients(grouped_gemm, a, b, change)
    for i, primal in enumerate((a, b)):
        assert ours[i].stride() == primal.stride()
        accuracy.check(ours[i], lambda *x, i=i: gradients(plain_grouped_gemm, *x)[i], a, b, change)


@on("cpu")
@each("form", FORMS)
def test_transforms(place, form):
    a, b, offs = operands(place, form, [3, 0, 2], 1, (5, 4), dtype=torch.float32)

    def results(product):
        def loss(a, b):
            return product(a, b, offs).sin().sum()

        return (
            torch.func.jvp(lambda *x: product(*x, offs), (a, b), (a.cos(), b.cos())),
            torch.func.jvp(lambda b: product(a, b, offs), (b,), (b.cos(),)),
            torch.func.grad(lambda b: torch.func.grad(loss)(a, b).square().sum())(b),
            torch.func.grad(lambda a: product(a, b, offs).sum())(a),
            torch.vmap(torch.func.grad(loss, 1), (0, None))(torch.stack([a, -a]), b),
        )

    torch.testing.assert_close(
        results(grouped_gemm), results(plain_grouped_gemm), atol=1e-4, rtol=1e-4
    )


@on("cpu")
def test_vmap_over_no_item(place):
    a, b, offs = operands(place, "rows")
    assert torch.vmap(grouped_gemm, (0, None, None))(a[None][:0], b, offs).shape == (0, 227, 40)


@on("cpu")
@each("form", FORMS)
def test_training_compiles_for_a_length_that_depends_on_data(place, form):
    a, b, offs = operands(place, form, dtype=torch.float32)
    for tensor in (a, b):
        if 227 in tensor.shape:
            torch._dynamo.decorators.mark_unbacked(tensor, tensor.shape.index(227), shape_id="T")

    def gradients(product):
        inputs = a.requires_grad_(), b.requires_grad_()
        return torch.autograd.grad(product(*inputs, offs).square().sum(), inputs)

    compiled = torch.compile(grouped_gemm, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradients(compiled), gradients(grouped_gemm))


@on("cpu", "gpu")
@each("form", FORMS)
def test_opcheck_autocast_and_flops(place, form):
    a, b, offs = operands(place, form, dtype=torch.float32)
    torch.library.opcheck(grouped_gemm.default, (a.requires_grad_(), b.requires_grad_(), offs))
    with (
        torch.autocast(place.device.type, torch.bfloat16),
        FlopCounterMode(display=False) as counter,
    ):
        assert grouped_gemm(a, b, offs).dtype == torch.bfloat16
    assert counter.get_total_flops() == 2 * 227 * 72 * 40


@on("cpu", "gfx942", "sm_90a")
@each("form", ["rows", "sums"])
def test_bad_offsets_are_refused(place, form):
    a, b, offs = operands(place, form, flips=(form == "sums", form == "rows"))
    for value, message in [
        (69, r"offs decreases.*offs\[2\] is 69, after 70"),
        (-1, r"outside the tensor.*offs\[2\] is -1"),
        (228, r"outside the tensor.*the limit is 227|offs decreases"),
        (2**31 - 1, "outside the tensor|offs decreases"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            grouped_gemm(a, b, offs.index_fill(0, torch.tensor(2), value))
    with pytest.raises(RuntimeError, match=r"offs\[5\] is 228, and the limit is 227"):
        grouped_gemm(a, b, offs.index_fill(0, torch.tensor(5), 228))
    check(a, b, offs)


@each("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(9, 8), (3, 7, 8), (3,)],
        [(9, 8), (3, 8, 8), (2,)],
        [(9, 8), (1, 8, 8), (2,)],
        [(9, 8), (3, 8, 8), (3, 1)],
        [(9, 8), (8, 8), ()],
        [(9, 8), (3, 8, 8)],
        [(9, 8), (8, 8)],
        [(3, 9, 8), (3, 8, 8), (3,)],
        [(1, 9, 8), (3, 8, 8)],
        [(9, 8), (1, 3, 8, 8), (3,)],
        [(8,), (3, 8, 8), (3,)],
    ],
    ids=str,
)
def test_bad_shapes_are_refused(device, shapes):
    tensors = [torch.zeros(shape, device=device) for shape in shapes]
    with pytest.raises(RuntimeError, match=r"grouped_gemm: \w+ has shape .*(Give|give) "):
        grouped_gemm(*tensors[:2], *(offs.int() for offs in tensors[2:]))


def test_other_bad_arguments_are_refused():
    a = torch.zeros(8, 8)
    for x in (a, a.to("meta")):
        with pytest.raises(RuntimeError, match=r"offs has dtype .*int32"):
            grouped_gemm(x, x, torch.tensor([8], device=x.device))
    with pytest.raises(RuntimeError, match=f"at most {MOST_GROUPS} groups"):
        grouped_gemm(a, a, torch.zeros(MOST_GROUPS + 1, dtype=torch.int32))
    assert not grouped_gemm(a, a, torch.zeros(MOST_GROUPS, dtype=torch.int32)).any()


@on("gpu")
def test_a_graph_replays_with_new_offsets(place):
    a, b, offs = operands(place, "rows", flips=(0, 1))
    check(a, b, offs)
    graph = torch.cuda.CUDAGraph()
    with our_kernels(), torch.cuda.graph(graph):
        out = grouped_gemm(a, b, offs)
    offs.copy_(ends_of([1, 2, 3, 200, 0, 4]))
    graph.replay()
    assert torch.equal(out, check(a, b, offs))
