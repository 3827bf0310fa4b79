"""Calling users' kernels: both styles, the checks of each argument, and the caches."""

import copy
import linecache
import textwrap

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on, output_of, start_script
from support.user_kernels import accumulate, make_add, scale


def test_the_nested_style(place):
    a, b = place.randn(2, 100, dtype=torch.float32)
    assert torch.equal(make_add(100)(a, b), a + b)
    assert torch.equal(make_add(100)(a, b=b), a + b)
    c = torch.empty_like(a)
    assert tlt.compile(make_add.get_tir(100))(a, b, c) is None
    assert torch.equal(c, a + b)


def test_the_eager_style(place):
    x, bias = place.randn(5, 12, dtype=torch.float32), place.randn(12, dtype=torch.float32)
    assert torch.equal(scale(x), 2 * x)
    assert torch.equal(scale(x, 4, bias=bias), 4 * x + bias)
    assert torch.equal(scale.compile(width=12)(x, 0.5), x / 2)
    assert scale(x[:0]).shape == (0, 12)


def test_a_program_is_traced_for_each_setting_and_constant_and_no_more():
    assert make_add(100) is make_add(100)
    assert make_add(100, dtype="float16") is not make_add(100)
    assert make_add(T.dynamic("n")) is make_add(T.dynamic("n"))
    assert scale.compile(torch.ones(3, 12)) is scale.compile(torch.ones(9, 12))
    assert scale.compile(torch.ones(3, 12)) is not scale.compile(torch.ones(3, 16))

    scale(torch.ones(2, 12))
    before = tlt.stats()
    for rows in (1, 7, 64):
        scale(torch.ones(rows, 12), gain=rows)
    after = tlt.stats()
    assert (after.compiles, after.disk_hits) == (before.compiles, before.disk_hits)
    assert after.launches == before.launches + 3


def test_another_process_finds_the_kernel_on_disk():
    scale(torch.ones(2, 12))
    script = """
        import sys
        sys.path.insert(0, "tests")
        from support.user_kernels import scale
        print(scale(torch.ones(2, 12)).sum().item(), tlt.stats().compiles, tlt.stats().disk_hits)
        print("torch._dynamo" in sys.modules)
    """
    assert output_of(start_script(script)).split() == ["48.0", "0", "1", "False"]


@pytest.mark.parametrize("view", ["transposed", "padded", "one row", "unaligned"])
@on("cpu", "sm_90a", "gpu")
def test_a_strided_tensor_is_written_in_place(place, view):
    whole = place.randn(8, 12, dtype=torch.float32)
    views = {"transposed": whole.T, "padded": whole[:, :8], "one row": whole[2:3, :8]}
    total = views.get(view, whole[1:, 1:])
    x, old = torch.ones(total.shape, device=place.device), total.clone()
    others = whole.sum() - total.sum()
    assert torch.equal(accumulate(total, x, 3), old)
    assert torch.equal(total, old + 3)
    torch.testing.assert_close(whole.sum() - total.sum(), others, atol=1e-4, rtol=0)


def test_autograd_notices_a_write_to_a_saved_tensor():
    total = torch.ones(8, 12)
    loss = (torch.ones(8, 12, requires_grad=True) * total).sum()
    accumulate(total, torch.ones(8, 12), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_symbol_that_is_a_stride_too_is_read_from_its_size():
    m, n = T.dynamic("m, n")

    @tlt.jit
    @T.prim_func
    def last_of_each_row(x: T.StridedTensor((m, n), (n, 1)), out: T.Tensor((m + 1,))):
        with T.Kernel(m) as row:
            out[row + 1] = x[row, n - 1]

    out = torch.zeros(2)
    last_of_each_row(torch.arange(24.0).view(2, 12)[:1, :5], out)
    assert out.tolist() == [0, 4]
    with pytest.raises(
        RuntimeError, match=r"declared as \(m \+ 1,\)\. Give dimension 0 the size 4"
    ):
        last_of_each_row(torch.ones(3, 5), out)


def test_constants_from_strides_keywords_and_python_arithmetic():
    @tlt.jit
    def first_columns(x):
        m, n, pitch, count = T.const("m n pitch count")
        assert n <= 8
        width = min(n, count)
        x: T.StridedTensor((m, n), (pitch, 1))
        out = T.empty(m, width, dtype="float32")
        for half in range(2):  # A launch for each.
            with T.Kernel(m // 2) as row:
                T.copy(x[2 * row + half, :width], out[2 * row + half, :])
        return out

    x = torch.randn(4, 20)[:, :6]
    assert torch.equal(first_columns(x, count=3), x[:, :3])
    with pytest.raises(T.TraceError, match=r"test_jit\.py:\d+: T.const `count` has no value"):
        first_columns(x)
    with pytest.raises(AssertionError, match=r"test_jit\.py:\d+: `n <= 8` is false"):
        first_columns(torch.ones(4, 9), count=3)


ONES = torch.ones(100)
ROWS = torch.ones(3, 12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: make_add(100)(ONES, ONES.half()), RuntimeError, "b has dtype float16.*float32"),
        (lambda: make_add(100)(ONES, ONES[1:]), RuntimeError, r"b has shape \(99,\).* size 100"),
        (lambda: make_add(100)(ONES, ONES[None]), RuntimeError, r"\(1, 100\).* 1 dimensions"),
        (lambda: make_add(50)(ONES[:50], ONES[::2]), RuntimeError, r"\(2,\).*b\.contiguous\(\)"),
        (lambda: make_add(100)(ONES, ONES.to("meta")), RuntimeError, "on cpu and meta.*one device"),
        (lambda: make_add(100)(ONES, 1.0), TypeError, "b is a float.*Pass a tensor"),
        (lambda: make_add(100)(ONES), TypeError, r"takes \(a, b\), but got 1"),
        (lambda: make_add(ONES), TypeError, "a Tensor is passed as a compile-time value"),
        (lambda: tlt.compile(make_add.get_tir(9), 3), ValueError, r"3, .* main\(a, b, c\)"),
        (lambda: tlt.compile(print), TypeError, "not a tile program"),
        (lambda: tlt.jit(lambda: 1)(), TypeError, "returned 1"),
        (lambda: scale(ONES), TypeError, r"`width` from dimension 1 of x.*\(100,\)"),
        (lambda: scale(ROWS, "2"), TypeError, "gain is a str"),
        (lambda: scale(ROWS, widht=3), TypeError, "unexpected argument 'widht'"),
        (lambda: scale(), TypeError, "missing a required argument: 'x'"),
        (lambda: scale(ROWS, x=ROWS), TypeError, "multiple values"),
        (lambda: accumulate(ROWS, ROWS[1:], 1), RuntimeError, r"x has shape \(2, 12\).* size 3"),
        (lambda: accumulate(ROWS, ROWS, 1.5), TypeError, "times is a float"),
        (lambda: accumulate(ROWS, ROWS, 2**31), RuntimeError, "2147483648, which is no int32"),
    ],
)
def test_a_wrong_call_says_what_to_change(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_compiler_names_the_line_of_a_fault():
    @tlt.jit
    def faulty(x, rows, columns):
        x: T.Tensor((512, 64))
        with T.Kernel(1):
            tile = T.alloc_shared((rows, 64), "float32")
            other = T.alloc_shared((rows, columns), "float32")
            T.copy(x[0, 0], tile)
            T.copy(tile, other)
            T.atomic_add(x[0, 0], other)

    with pytest.raises(RuntimeError, match=r"test_jit\.py:\d+: copy: .*\(8, 64\).*\(8, 32\)"):
        faulty.compile(rows=8, columns=32)
    with pytest.raises(RuntimeError, match=r"test_jit\.py:\d+: .*shared memory"):
        faulty.compile(rows=512, columns=64).explain("gfx942")


def test_an_eager_function_returns_what_it_allocated():
    @tlt.jit
    def forgetful(x):
        x: T.Tensor((4,))
        out = T.empty(4)
        with T.Kernel(1):
            T.copy(x, out)
        return x

    with pytest.raises(T.TraceError, match=r"returns x\. Return each .* \(`out`\)"):
        forgetful(torch.ones(4))


def test_a_kernel_from_a_notebook(monkeypatch):
    """IPython keeps a cell's text in `linecache`, under a name that is no file's."""
    cell = textwrap.dedent("""
        @tlt.jit
        def negate(x: T.Tensor((4,))):
            with T.Kernel(1):
                for i in T.Parallel(4):
                    x[i] = -x[i]
    """)
    name, scope = "<ipython-input-3-5f0c1e9d>", {"tlt": tlt, "T": T}
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
    exec(compile(cell, name, "exec"), scope)
    x = torch.ones(4)
    scope["negate"](x)
    assert x.tolist() == [-1] * 4
    with pytest.raises(T.TraceError, match="has no source to read"):
        exec(cell, scope)
        scope["negate"](x)


def test_a_module_that_holds_a_kernel_can_be_copied():
    module = torch.nn.Module()
    module.add, module.scale = make_add(100), scale
    twin = copy.deepcopy(module)
    assert torch.equal(twin.add(ONES, ONES), 2 * ONES)
    assert torch.equal(twin.scale(ROWS), 2 * ROWS)


@on("gpu")
def test_a_graph_captures_a_first_call_on_a_side_stream(place):
    a, b = place.randn(2, 333, dtype=torch.float32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        c = make_add(333)(a, b)
    a.mul_(3)
    graph.replay()
    assert torch.equal(c, a + b)
