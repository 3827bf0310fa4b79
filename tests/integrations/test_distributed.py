"""Real processes, over gloo or NCCL, match one process's results."""

import copy
import datetime
import itertools
import multiprocessing
import os
import queue
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import tilelang_torch as tlt
from benchmarks.compiled import Block, turns_for
from support.compiling import passes_only
from support.helpers import Place, each, flash_attn, gemm, on, our_kernels
from support.oracle import check_with_gradients, math_attention, with_gradients
from tilelang_torch._families.attention.formulas import plain_attention
from tilelang_torch._integrations import reasons
from tilelang_torch.distributed import _ring, gather_sequence, ring_attention, shard_sequence

HIDDEN, HEAD_SIZE, LENGTH = 128, 16, 24  # Eight heads, on two KV heads.
ONLY_IN_WHOLE_SWEEPS = pytest.mark.sweep(keep=0, per=[])


class World:
    """Processes that stay alive from test to test, since starting them takes seconds."""

    def __init__(self, size, backend, folders):
        self.size, self.backend, self.folders = size, backend, folders
        self.ranks = []

    def run(self, function, place, *arguments):
        if not self.ranks:
            context, store = multiprocessing.get_context("spawn"), self.folders.mktemp("world")
            self.ranks = [
                context.Pool(1, join, (self.backend, store / "store", rank, self.size))
                for rank in range(self.size)
            ]
        outcomes = queue.SimpleQueue()
        for rank in self.ranks:
            call = place.name, function, arguments
            rank.apply_async(run_in, call, callback=outcomes.put, error_callback=outcomes.put)
        try:
            for _ in self.ranks:
                if (error := outcomes.get(timeout=600)) is not None:
                    raise error
        except BaseException:
            self.close()  # The others may be waiting for the one that failed.
            raise

    def close(self):
        while self.ranks:
            self.ranks.pop().terminate()


def join(backend, store, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group(backend, f"file://{store}", timeout, world_size=size, rank=rank)


def run_in(name, function, arguments):
    torch.manual_seed(0)
    place = Place(name)
    with place.entered():
        function(place, *arguments)


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    started = {}

    def world(size, backend):
        return started.setdefault((size, backend), World(size, backend, tmp_path_factory))

    yield world
    for each_world in started.values():
        each_world.close()


@pytest.fixture
def across(place, worlds):
    """`across(size, function, *arguments)` calls `function(place, *arguments)` in each process."""

    def run(size, function, *arguments):
        if place.name == "gpu" and torch.cuda.device_count() < size:
            pytest.skip(f"there are fewer than {size} GPUs")
        worlds(size, "nccl" if place.name == "gpu" else "gloo").run(function, place, *arguments)

    return run


def mesh_of(place, *shape):
    return dist.device_mesh.init_device_mesh(place.device.type, shape or (dist.get_world_size(),))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


# Whole models


def gradients_of(model):
    return [whole(parameter.grad) for parameter in model.parameters()]


def one_process(place):
    """A block and its inputs; and its result and gradients under PyTorch's own kernels."""
    block = Block(HIDDEN, HEAD_SIZE).to(place.device)
    x, grad_out = place.randn(2, 4, LENGTH, HIDDEN, dtype=torch.float32)
    turns = turns_for(LENGTH, HEAD_SIZE).to(place.device)
    reference = copy.deepcopy(block)
    out = reference(x, turns)
    out.backward(grad_out)
    block.attention = partial(tlt.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    return block, x, turns, grad_out, out.detach(), gradients_of(reference)


def compiled(model, compiler, fullgraph=True):
    if compiler == "passes":
        return passes_only(model)
    options = {"fullgraph": fullgraph, "options": {"tilelang.force": True}}
    return model if compiler == "eager" else torch.compile(model, backend="tilelang", **options)


def compilers(*names):
    """Inductor takes half a minute to build a block's kernels for a CPU, in each process."""
    inductor = pytest.param("inductor", marks=ONLY_IN_WHOLE_SWEEPS)
    return pytest.mark.parametrize("compiler", [*names, inductor])


def data_parallel(place, kind, compiler):
    from torch.distributed.fsdp import fully_shard

    block, x, turns, grad_out, expected, gradients = one_process(place)
    if kind == "fsdp2":
        model = fully_shard(block, mesh=mesh_of(place))
    else:
        model = torch.nn.parallel.DistributedDataParallel(block)
    model = compiled(model, compiler, fullgraph=False)
    own = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    with our_kernels():
        out = model(x[own], turns)
    with our_kernels():
        out.backward(2 * grad_out[own])  # Both average the processes' gradients.
    assert_close((out, gradients_of(block)), (expected[own], gradients))


@compilers("eager")
@each("kind", ["ddp", "fsdp2"])
@on("cpu", "gpu")
def test_data_parallelism(across, kind, compiler):
    across(2, data_parallel, kind, compiler)


def tensor_parallel(place, compiler):
    from torch.distributed.tensor import DTensor, Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    block, x, turns, grad_out, expected, gradients = one_process(place)
    mesh = mesh_of(place)
    plan = {
        **{name: ColwiseParallel(use_local_output=False) for name in ("query", "key", "value")},
        **{name: ColwiseParallel() for name in ("gate", "up")},
        **{name: RowwiseParallel() for name in ("output", "down")},
    }
    parallelize_module(block, mesh, plan)
    with our_kernels():
        out = compiled(block, compiler)(x, DTensor.from_local(turns, mesh, [Replicate()]))
    with our_kernels():
        out.backward(grad_out)
    assert_close((out, gradients_of(block)), (expected, gradients))


@compilers("eager", "passes")
@on("cpu", "gpu")
def test_tensor_parallelism(across, compiler):
    across(2, tensor_parallel, compiler)


def context_parallel(place, compiler):
    block, x, turns, grad_out, expected, gradients = one_process(place)
    block.attention = partial(ring_attention, is_causal=True)
    with our_kernels():
        out = compiled(block, compiler)(shard_sequence(x, 1), shard_sequence(turns, 1))
    out.backward(shard_sequence(grad_out, 1))
    for gradient in gradients_of(block):
        dist.all_reduce(gradient)
    assert_close((gather_sequence(out, 1), gradients_of(block)), (expected, gradients))


@compilers("eager", "passes")
@on("cpu", "gpu")
def test_context_parallelism(across, compiler):
    across(2, context_parallel, compiler)


# DTensor's rules


def placements(text):
    """A letter or a digit for each dimension of the mesh: Replicate, Partial, or Shard(digit)."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    named = {"R": Replicate(), "P": Partial()}
    return tuple(named.get(letter) or Shard(int(letter)) for letter in text)


def check_on_dtensors(function, mesh, inputs, layout, result=None):
    """If `result` gives the result's placements, the forward must also send nothing."""
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    grad_out = torch.randn_like(function(*inputs))
    expected = with_gradients(function, inputs, grad_out)
    spread = [
        distribute_tensor(tensor, mesh, placements(text)).requires_grad_(tensor.is_floating_point())
        for tensor, text in zip(inputs, layout.split(), strict=True)
    ]
    with our_kernels(), CommDebugMode() as traffic:
        out = function(*spread)
    if result is not None:
        assert (out.placements, traffic.get_total_counts()) == (placements(result), 0), layout
    leaves = [tensor for tensor in spread if tensor.requires_grad]
    gradients = torch.autograd.grad(out.full_tensor(), leaves, grad_out)
    assert_close([whole(tensor) for tensor in (out, *gradients)], expected)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(whole(function(*spread)), expected[0])


def attention_inputs(place, heads, kv_heads, mask_shape=None):
    randn = partial(place.randn, dtype=torch.float32)
    inputs = randn(3, heads, 10, 16), randn(3, kv_heads, 12, 16), randn(3, kv_heads, 12, 16)
    return inputs if mask_shape is None else (*inputs, randn(*mask_shape))


def sharded_attention(place):
    mesh = mesh_of(place)
    causal = partial(flash_attn, is_causal=True)
    for sizes, layout, result in [
        ((4, 4), "R R R", "R"),
        ((4, 2), "0 0 0", "0"),
        ((4, 2), "1 1 1", "1"),
        ((3, 3), "1 1 1", "1"),  # Uneven shards.
        ((4, 1), "1 R R", "1"),
        ((6, 3), "1 1 1", None),  # Shards of three query heads would cut a group of two.
        ((4, 2), "2 2 2", None),
        ((4, 2), "1 0 3", None),
        ((4, 2, (10, 12)), "1 1 1 R", "1"),
        ((4, 2, (4, 10, 12)), "1 1 1 0", "1"),
        ((4, 2, (3, 1, 10, 12)), "1 1 1 R", "1"),
        ((4, 2, (3, 1, 10, 12)), "0 0 0 0", "0"),
    ]:
        check_on_dtensors(causal, mesh, attention_inputs(place, *sizes), layout, result)

    inputs = *attention_inputs(place, 4, 2), place.random_mask(4, 10, 12)
    drop_in = partial(tlt.scaled_dot_product_attention, enable_gqa=True)
    check_on_dtensors(drop_in, mesh, inputs, "1 1 1 0", "1")
    with tlt.enabled(strict=True):
        theirs = partial(F.scaled_dot_product_attention, enable_gqa=True)
        check_on_dtensors(theirs, mesh, inputs, "1 1 1 0", "1")

    def lse(*inputs):
        return torch.ops.tilelang.flash_attn_with_lse(*inputs)[1]

    check_on_dtensors(lse, mesh, inputs, "1 1 1 0", "1")

    def with_rules(q, k, v, sinks):
        with torch.no_grad():
            slopes = sinks.abs()
        return flash_attn(q, k, v, window_size=(3, 1), alibi_slopes=slopes, sinks=sinks)

    inputs = *attention_inputs(place, 4, 2), place.randn(4, dtype=torch.float32)
    check_on_dtensors(with_rules, mesh, inputs, "1 1 1 0", "1")
    check_on_dtensors(with_rules, mesh, inputs, "0 0 0 R", "0")


@on("cpu", "gpu")
def test_attention_on_dtensors(across):
    across(2, sharded_attention)


def check_dropout(place, mesh, layout, heads, attention):
    """Equal scores, and the identity for values, show the weights that are kept."""
    from torch.distributed.tensor import distribute_tensor

    def spread(tensor):
        return distribute_tensor(tensor.to(place.device), mesh, placements(layout))

    q, k = (spread(torch.zeros(4, count, 16, 16)) for count in heads)
    v = spread(torch.eye(16).repeat(4, heads[1], 1, 1)).requires_grad_()
    out = attention(q, k, v)
    weights = whole(out).detach()
    assert 0.45 < weights.ne(0).float().mean() < 0.55, layout
    assert len(weights.flatten(0, 1).unique(dim=0)) == 4 * heads[0], layout
    copies = [torch.empty_like(weights) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, weights)
    assert all(torch.equal(weights, each_copy) for each_copy in copies), layout

    # The backward drops the same weights, however its gradient is divided.
    grad_out = torch.arange(weights.numel()).view(weights.shape).sin().to(place.device)
    expected = (weights.mT @ grad_out).unflatten(1, (heads[1], -1)).sum(2)
    for letter in "R01":
        given = distribute_tensor(grad_out, mesh, placements(letter * mesh.ndim))
        (dv,) = torch.autograd.grad(out, v, given, retain_graph=True)
        assert_close(whole(dv), expected)


def sharded_dropout(place, seeded_alike, layouts):
    torch.manual_seed(0 if seeded_alike else dist.get_rank())
    mesh = mesh_of(place, *[2] * len(layouts[0]))
    operator = partial(flash_attn, dropout_p=0.5)
    for layout in layouts:
        for heads in ((4, 4), (6, 3)):  # Two shards cannot divide three groups.
            check_dropout(place, mesh, layout, heads, operator)

    def with_lse(*inputs):
        return torch.ops.tilelang.flash_attn_with_lse(*inputs, dropout_p=0.5)[0]

    def length_first(*inputs):
        out = tlt.flash_attn_func(*(x.transpose(1, 2) for x in inputs), dropout_p=0.5)
        return out.transpose(1, 2)

    drop_in = partial(F.scaled_dot_product_attention, dropout_p=0.5)
    with tlt.enabled(strict=True):
        for attention in (with_lse, length_first, drop_in):
            check_dropout(place, mesh, layouts[0], (4, 4), attention)


@each("seeded_alike", [True, False])
@on("cpu", "gpu")
def test_dropout_differs_between_shards_and_not_between_replicas(across, seeded_alike):
    across(2, sharded_dropout, seeded_alike, ["1", "0", "R", "2"])


def compiled_dropout(place):
    from torch.distributed.tensor import distribute_tensor

    torch.manual_seed(0)
    spread = partial(distribute_tensor, device_mesh=mesh_of(place), placements=placements("1"))
    q = spread(torch.zeros(1, 4, 16, 16, device=place.device))
    v = spread(torch.eye(16, device=place.device).repeat(1, 4, 1, 1)).requires_grad_()
    attention = passes_only(partial(F.scaled_dot_product_attention, dropout_p=0.5))
    with our_kernels():
        out = attention(q, q, v)
    weights = whole(out)
    assert len(weights[0].unique(dim=0)) == 4
    (dv,) = torch.autograd.grad(weights.sum(), v)
    assert_close(whole(dv), weights.mT @ torch.ones_like(weights))


@on("cpu", "gpu")
def test_compiled_dropout_differs_between_shards(across):
    across(2, compiled_dropout)


def sharded_length(place):
    from torch.distributed.tensor import distribute_tensor

    q, k, v = place.randn(3, 1, 2, 16, 16, dtype=torch.float32)
    inputs = [distribute_tensor(each, mesh_of(place), placements("2")) for each in (q, k, v)]
    assert "sharded along its length" in reasons.reason_for(*inputs, None)


@on("cpu")
def test_the_drop_in_leaves_a_sharded_length_to_pytorch(across):
    across(2, sharded_length)


def sharded_products(place):
    mesh, randn = mesh_of(place), partial(place.randn, dtype=torch.float32)
    a, b, bias = randn(4, 6, 16), randn(16, 9), randn(9)
    for inputs, layout, result in [
        ((a, b, bias), "R R R", "R"),
        ((a, b, bias), "0 R R", "0"),
        ((a[0], b, bias), "0 R R", "0"),
        ((a, b, bias), "R 1 0", "2"),
        ((a, b), "2 0", "P"),
        ((a, b, bias), "2 0 R", "P"),  # The bias must be added once.
        ((a, randn(4, 16, 9), randn(4, 1, 9)), "0 0 0", "0"),
        ((a[:1], randn(4, 16, 9)), "R 0", "0"),
        ((a, b, bias), "0 1 R", None),
    ]:
        check_on_dtensors(gemm, mesh, inputs, layout, result)

    def gated(a, b, bias, residual, up):
        return gemm(a, b, bias, "silu", residual, up)

    def with_residual(a, b, residual):
        return gemm(a, b, residual=residual)

    residual, up = randn(4, 6, 9), randn(16, 9)
    check_on_dtensors(gated, mesh, (a, b, bias, residual, up), "R 1 0 2 1", "2")
    check_on_dtensors(gated, mesh, (a, b, bias, residual, up), "2 0 R R 0")
    check_on_dtensors(with_residual, mesh, (a, b, residual), "2 0 R", "P")


def sharded_float8(place):
    from torch.distributed.tensor import distribute_tensor

    mesh, randn = mesh_of(place), partial(place.randn, dtype=torch.float32)
    dtype = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
    inputs = randn(6, 32), randn(32, 16), randn(6, 1), randn(1, 16), randn(16)

    def product(a, b, *others):
        return torch.ops.tilelang.scaled_gemm(a.to(dtype), b.to(dtype), *others, torch.float32)

    for layout, result in {"0 R 0 R R": "0", "R 1 R 1 0": "1", "1 0 R R R": "P"}.items():
        shards = map(placements, layout.split())
        out = product(*map(distribute_tensor, inputs, itertools.repeat(mesh), shards))
        assert out.placements == placements(result)
        torch.testing.assert_close(whole(out), product(*inputs), atol=1e-2, rtol=1e-2)

    # Of three blocks of columns, a shard would get one and a half.
    for n, layout, result in [
        *((256, "0 R 0 R R", "0"), (256, "R 1 R 1 0", "1"), (256, "1 0 1 0 R", "P")),
        (384, "R 1 R 1 0", None),
    ]:
        inputs = randn(6, 256), randn(256, n), randn(6, 2), randn(2, n // 128), randn(n)
        shards = map(placements, layout.split())
        out = product(*map(distribute_tensor, inputs, itertools.repeat(mesh), shards))
        assert result is None or out.placements == placements(result)
        torch.testing.assert_close(whole(out), product(*inputs), atol=1e-2, rtol=1e-2)


def sharded_groups(place):
    mesh, randn = mesh_of(place), partial(place.randn, dtype=torch.float32)
    offs = torch.tensor([1, 1, 7], dtype=torch.int32, device=place.device)
    square, stack = randn(8, 8), randn(3, 8, 8)
    for inputs, layouts in [
        ((square, stack), {"R 2 R": "1", "1 1 R": "P", "0 0 0": None}),
        ((stack, square), {"1 R R": "0", "2 0 R": "P", "R 1 R": None}),
        ((square, square), {"0 R R": "1", "R 1 R": "2", "1 0 R": None}),
    ]:
        for layout, result in layouts.items():
            check_on_dtensors(
                torch.ops.tilelang.grouped_gemm, mesh, (*inputs, offs), layout, result
            )


@on("cpu", "gpu")
def test_gemm_on_dtensors(across):
    across(2, sharded_groups)
    across(2, sharded_products)
    across(2, sharded_float8)


def two_dimensional_mesh(place):
    mesh = mesh_of(place, 2, 2)
    check_on_dtensors(flash_attn, mesh, attention_inputs(place, 4, 2), "01 01 01", "01")
    check_on_dtensors(flash_attn, mesh, attention_inputs(place, 8, 4), "11 11 11", "11")
    # Each dimension of the mesh divides six KV heads, but together they do not.
    check_on_dtensors(flash_attn, mesh, attention_inputs(place, 12, 6), "11 11 11")


@ONLY_IN_WHOLE_SWEEPS
@on("cpu", "gpu")
def test_a_mesh_of_two_dimensions(across):
    across(4, two_dimensional_mesh)
    for seeded_alike in (True, False):
        across(4, sharded_dropout, seeded_alike, ["01", "11", "R1", "0R"])


# The ring


def ring(place, members, dtype, cases):
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        with pytest.raises(ValueError, match="not in `group`"):
            ring_attention(*place.randn(3, 1, 1, 2, 16), group=group)
        return
    for is_causal, balanced in cases:
        layout = {"group": group, "balanced": balanced}
        options = {"is_causal": is_causal, "scale": 0.3}
        q, grad_out = place.randn(2, 2, 48, 4, 16, dtype=dtype).transpose(2, 3)
        k, v = place.randn(2, 2, 2, 48 if is_causal else 72, 16, dtype=dtype)
        *inputs, own_grad_out = (shard_sequence(x, 2, **layout) for x in (q, k, v, grad_out))
        with our_kernels():
            own = with_gradients(partial(ring_attention, **options, **layout), inputs, own_grad_out)
        check_with_gradients(
            [gather_sequence(part, 2, **layout) for part in own],
            partial(plain_attention, **options),
            partial(math_attention, **options, enable_gqa=True),
            (q, k, v),
            grad_out,
        )


EVERY_RING = list(itertools.product([False, True], [False, True]))


@each("members", [[0, 1], [1]])
@on("cpu", "gpu")
def test_a_ring(across, members):
    across(2, ring, members, torch.float32, EVERY_RING)


@each("members", [[0, 1, 2], [0, 2]])
@on("cpu", "gpu")
def test_a_longer_ring(across, members):
    across(3, ring, members, torch.float32, EVERY_RING)


@on("gfx942", "gpu")
def test_a_ring_in_bfloat16(across):
    across(2, ring, [0, 1], torch.bfloat16, [(True, True)])


@each("size", [2, 3, 8])
def test_every_process_has_the_same_work_at_each_step(size):
    def scores(rank, step):
        block = _ring.block_of(rank, (rank - step) % size, 10, is_causal=True, balanced=True)
        return len(range(10)[block.queries[2]]) * len(range(10)[block.keys[2]])

    for step in range(1, size):
        assert {scores(rank, step) for rank in range(size)} == {10 * 10 // 2}


def gathered_gradient(place, balanced):
    x, *grad_outs = place.randn(3, 2, 8, 4, dtype=torch.float32)
    own = shard_sequence(x, 1, balanced=balanced).requires_grad_()
    gathered = gather_sequence(own, 1, balanced=balanced)
    (own.sum() + (gathered * grad_outs[dist.get_rank()]).sum()).backward()
    expected = shard_sequence(1 + sum(grad_outs), 1, balanced=balanced)
    assert_close((gathered, own.grad), (x, expected))


@each("balanced", [False, True])
@on("cpu", "gpu")
def test_a_gathered_sequence_has_a_gradient(across, balanced):
    across(2, gathered_gradient, balanced)


def ring_flops(place):
    from torch.utils.flop_counter import FlopCounterMode

    def count(attention, x):
        with FlopCounterMode(display=False) as counter:
            attention(x, x, x.requires_grad_(), is_causal=True).sum().backward()
        return counter.get_total_flops()

    x = place.randn(1, 2, 8, 16, dtype=torch.float32)
    assert 2 * count(ring_attention, shard_sequence(x, 2)) == count(flash_attn, x) > 0


@on("cpu", "gpu")
def test_each_process_counts_its_share_of_the_flops(across):
    across(2, ring_flops)


def ring_under_autocast_and_misused(place):
    q = place.randn(1, 2, 6, 16, dtype=torch.float32)
    with torch.autocast(place.device.type, torch.bfloat16):
        assert torch.equal(ring_attention(q, q, q), ring_attention(*[q.bfloat16()] * 3))
    for message, call in {
        "multiple of 4": lambda: shard_sequence(q, 2),
        "two equal chunks": lambda: ring_attention(*[q[:, :, :5]] * 3, is_causal=True),
        "two equal chunks.*balanced=False": lambda: gather_sequence(q[:, :, :5], 2),
        "give them the same": lambda: ring_attention(q[:, :, :4], q, q, is_causal=True),
        "4 dimensions": lambda: ring_attention(q[0], q, q),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="head size"):
        ring_attention(q[..., :8], q, q)
    assert_close(ring_attention(q, q, q), flash_attn(q, q, q))  # The ring is still in step.


@on("cpu", "gpu")
def test_a_ring_under_autocast_and_with_bad_input(across):
    across(2, ring_under_autocast_and_misused)
