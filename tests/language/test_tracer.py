"""The tracer: Python in, tile IR text out. Nothing here compiles a kernel."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tilelang_torch.language as T
from tilelang_torch.layout import make_swizzled_layout

ROOT = Path(__file__).parents[2]


def plain(program):
    """The program's lines, without locations or indentation."""
    return [re.sub(r' @"[^"]*":\d+', "", line).strip() for line in program.ir.splitlines()]


def trace(body):
    """The lines that `body(x, y, n)` adds to a kernel."""
    body = T.macro(body)

    @T.prim_func
    def program(x: T.Tensor((4, 64, 32)), y: T.Tensor((64,), "int32"), n: T.int32):
        with T.Kernel(1):
            body(x, y, n)

    return plain(program)[5:-2]


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def test_the_example_of_the_language_page_gives_the_ir_beside_it(tmp_path):
    page = (ROOT / "docs/language.md").read_text()
    (tmp_path / "examples").mkdir()
    source = tmp_path / "examples/scale.py"
    source.write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    trace_files(tmp_path, source)
    expected = re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
    assert (tmp_path / "scale_rows.tile").read_text() == expected


def trace_files(out_dir, *files):
    """Without site-packages, so that importing torch would fail."""
    script = ROOT / "tilelang_torch/language/trace_kernels.py"
    subprocess.run([sys.executable, "-S", script, out_dir, *files], check=True)


def test_shipped_kernels_trace_without_torch_or_a_path_of_this_machine(tmp_path):
    trace_files(tmp_path, *ROOT.glob("kernels/*.py"))
    assert '@"kernels/attention.py":' in (tmp_path / "flash_attn.tile").read_text()
    assert all(str(ROOT) not in file.read_text() for file in tmp_path.glob("*.tile"))


def test_a_kernel_imports_a_macro_from_its_sibling(tmp_path):
    (tmp_path / "helpers.py").write_text(
        "import tilelang_torch.language as T\n@T.macro\ndef zero(x):\n    x[0] = 0\n"
    )
    main = """
        from __future__ import annotations
        import tilelang_torch.language as T
        from helpers import zero
        def make(size):
            @T.prim_func
            def main(x: T.Tensor((size,))):
                with T.Kernel(1):
                    zero(x)
            return main
        program = make(5)
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(main))
    trace_files(tmp_path, tmp_path / "main.py")
    text = (tmp_path / "main.tile").read_text()
    assert "tensor x: float32[5]" in text
    assert f'x[0] = 0 @"{tmp_path.name}/helpers.py":4' in text


def test_declarations_and_conditional_launches():
    flag, _unused = T.const("flag unused", "bool")
    m, n = T.dynamic("m, n")

    @T.prim_func
    def two(a: T.Tensor[(2, m, n, 4), T.float16], b: T.StridedTensor((m, n), (None, 1)), s: float):
        blocks = T.ceildiv(m, 8)
        if flag:
            with T.Kernel(blocks, threads=[32, 2]) as (i,):
                T.use_swizzle(4)
                b[i, 0] = s
        else:
            with T.Kernel(2, 3) as (i, j):
                b[i, j] = 0

    assert plain(two) == lines("""
        program two {
        const flag: bool
        dynamic m: int32
        dynamic n: int32
        dynamic b_stride_0: int64
        tensor a: float16[2, m, n, 4] strides [4 * cast(n, int64) * m, 4 * cast(n, int64), 4, 1]
        tensor b: float32[m, n] strides [b_stride_0, 1]
        scalar s: float32
        kernel two grid [i < ceildiv(m, 8)] threads 64 when flag band 4 rows {
        b[i, 0] = s
        }
        kernel two_1 grid [i < 2, j < 3] threads 128 when !flag {
        b[i, j] = 0
        }
        }""")


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda n: n - (n - 1) * 2, "n - (n - 1) * 2"),
        (lambda n: 2 // (n % 3), "2 // (n % 3)"),
        (lambda n: (n < 1) == (n > 2), "(n < 1) == (n > 2)"),
        (lambda n: (n | 1) & ~n << 2, "(n | 1) & ~n << 2"),
        (lambda n: -(n + -1.5e-9), "-(n + -1.5e-09)"),
        (lambda n: (n + 1) ** 2, "(n + 1) * (n + 1)"),
        (lambda n: T.uint32(n) * (2**64 - 1), "cast(n, uint32) * cast(-1, uint64)"),
        (lambda n: T.clamp(n, 0, T.max(3, T.ceildiv(9, 2))), "min(max(n, 0), 5)"),
        (lambda n: T.reinterpret(n, "float"), "reinterpret(n, float32)"),
        (
            lambda n: T.if_then_else(n > 0, T.max_value("int8"), 1),
            "select(n > 0, highest(int8), 1)",
        ),
    ],
)
def test_expressions(build, text):
    def body(x, y, n):
        y[0] = build(n)

    assert trace(body) == [f"y[0] = {text}"]


def test_python_conditions_pick_a_side_and_symbolic_ones_keep_both():
    def body(x, y, n):
        if len(x.shape) == 2 and n.missing:
            y[0] = 0
        elif 0 <= n < 4 or not y[1] > 0:
            y[0] += 1 if n > 2 else 2
        elif n == 9:
            T.sync_threads()

    assert trace(body) == lines("""
        if n >= 0 && n < 4 || !(y[1] > 0) {
        y[0] = y[0] + select(n > 2, 1, 2)
        } else {
        if n == 9 {
        barrier
        }
        }""")


def test_loops():
    def body(x, y, n):
        for i in range(2, n, 3):
            y[i] = 0
        for j in T.unroll(6, 0, -2):
            y[j] = 0
        for k in T.Pipelined(y[0], num_stages=2):
            y[k] = sum(i for i in (1, 2))

    assert trace(body) == lines("""
        for iteration in 0 .. ceildiv(n - 2, 3) {
        let i = 2 + iteration * 3
        y[i] = 0
        }
        for iteration_1 in 0 .. 3 unrolled {
        let j = 6 + iteration_1 * -2
        y[j] = 0
        }
        let bound = y[0]
        for k in 0 .. bound pipelined 2 {
        y[k] = 3
        }""")


def test_a_swap_loads_both_elements_first():
    def body(x, y, n):
        y[0], y[1] = y[1], y[0]

    assert trace(body) == [
        "let value_1 = y[1]",
        "let value_2 = y[0]",
        "y[0] = value_1",
        "y[1] = value_2",
    ]


def test_variables_pass_by_value_unless_marked_as_references():
    @T.macro
    def bump(target: T.Ref, old):
        target += 1
        return old

    def body(x, y, n):
        count = T.alloc_var("int32", 5)
        y[0] = bump(count, count)
        count = n

    assert trace(body) == lines("""
        local count: int32[1]
        count[0] = 5
        let old = count[0]
        count[0] = count[0] + 1
        y[0] = old
        count[0] = n""")


def test_buffers_are_hoisted_and_named_apart_from_keywords_and_each_other():
    size = T.const("size")

    def body(x, y, n):
        half = size // 2
        for _ in range(n):
            shared = T.alloc_shared((half,), "float16")
            x = T.alloc_fragment((half,), T.float32)
        T.copy(shared, x)

    assert trace(body)[1:3] == [
        "shared shared_1: float16[size // 2]",
        "fragment x_1: float32[size // 2]",
    ]


def test_tile_statements():
    def body(x, y, n):
        a = T.alloc_shared((8, 32), "float16")
        c = T.alloc_fragment((8, 8), "float32")
        r = T.alloc_fragment((8,), "float32")
        start = y[0]
        stop = start + 8
        T.copy(x[1, start:stop, :], a)
        T.copy(a, x[n, 8, 0])
        T.copy(x[0:2, 5, 0:4], x[2, 6, 0])
        T.gemm(a, a, c, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
        T.reduce_absmax(c, r, clear=False)
        T.atomic_add(y[n], r)
        T.atomic_add(y[n], r[0])
        T.clear(c[0, 2:])

    assert trace(body)[5:] == lines("""
        copy x[1, start +: (start + 8) - start, 0 +: 32] -> a
        copy a -> x[n, 8 +: 8, 0 +: 32]
        copy x[0 +: 2, 5, 0 +: 4] -> x[2 +: 2, 6, 0 +: 4]
        gemm a, a -> c transpose_b clear split rows
        fill r, (0)
        reduce absmax c -> r along 1 accumulate
        copy r -> y[n +: 8] atomic
        y[n] += r[0]
        fill c[0, 2 +: 6], 0""")


def test_a_break_becomes_a_flag_as_in_the_example_of_its_module():
    def body(x, y, n):
        for i in range(n):
            if y[i] < 0:
                break
            y[i] = 1

    assert trace(body) == lines("""
        local running: bool[1]
        running[0] = true
        for i in 0 .. n while running[0] {
        if y[i] < 0 {
        running[0] = false
        }
        if running[0] {
        y[i] = 1
        }
        }""")


def test_python_runs_the_loops_and_jumps_that_depend_on_nothing_symbolic():
    def body(x, y, n):
        width = 16
        while width > 1:
            width //= 2
            if width == 4:
                continue
            for offset in (0, 1, 2):
                if offset == 1:
                    break
                y[width + offset] = 0

    assert trace(body) == ["y[8] = 0", "y[2] = 0", "y[1] = 0"]


def test_a_parallel_loop_joins_the_one_whose_whole_body_it_is():
    def body(x, y, n):
        for i in T.Parallel(4):
            for j in T.Parallel(64):
                y[j] = 0
                for k in T.Parallel(32):
                    x[i, j, k] = 0

    assert trace(body)[:3] == ["parallel i < 4, j < 64 {", "y[j] = 0", "for k in 0 .. 32 {"]


@pytest.mark.parametrize(
    ("layout", "digits"),
    [
        (
            T.Layout((4, 8), lambda i, j: [j // 2, i, j % 2]),
            "(offset 4 @2); (offset 2 @1) (offset 4 @8)",
        ),
        (T.Layout((4, 8), lambda i, j: i * 9 + j), "(offset 4 @9); (offset 8 @1)"),
        (
            T.Layout((4, 8), lambda i, j: [i, j ^ (i % 2 * 4)]),
            "(offset 4 @8); (offset 8 @1) swizzle 4 8 2",
        ),
        (
            T.Fragment((4, 8), forward_thread_fn=lambda i, j: i * 4 + j // 2),
            "(lane 4 @4); (reg 2 @1) (lane 4 @1)",
        ),
        (
            T.Fragment((4, 8), lambda i, j, copy: (j + 8 * copy, i), replicate=2),
            "(reg 4 @1); (lane 8 @1)",
        ),
    ],
)
def test_a_layout_becomes_digits(layout, digits):
    def body(x, y, n):
        allocate = T.alloc_fragment if isinstance(layout, T.Fragment) else T.alloc_shared
        tile = allocate((4, 8), "float32")
        T.annotate_layout({tile: layout})

    assert trace(body)[0].endswith(f"tile: float32[4, 8] layout {{{digits}}}")


def test_a_layout_without_digits_is_declined_aloud():
    def body(x, y, n):
        tile = T.alloc_shared((5, 5), "float32")
        T.annotate_layout({tile: T.Layout((5, 5), lambda i, j: [i, (i + j) % 5])})

    with pytest.warns(UserWarning, match=r"test_tracer\.py:\d+: the layout of `tile`"):
        assert trace(body) == ["shared tile: float32[5, 5]"]


def test_hints_leave_no_trace():
    def body(x, y, n):
        tile = T.alloc_shared((4, 8), "float32")
        T.annotate_layout({tile: make_swizzled_layout(tile)})
        T.disable_warp_group_reg_alloc()
        T.assume(n > 0)

    assert trace(body) == ["shared tile: float32[4, 8]"]


def escapes_a_branch(x, y, n):
    value = 0
    if n > 0:
        value = 1
    y[0] = value  # here


def crosses_iterations(x, y, n):
    total = 0
    for i in range(n):
        y[i] = total
        total = total + 1  # here


def escapes_in_a_list(x, y, n):
    kept = []
    for i in range(n):
        kept.append(i)
    y[kept[0]] = 0  # here


def never_ends(x, y, n):
    while True:  # here
        y[0] = 1


def counts_in_a_python_variable(x, y, n):
    i = n
    while i < 9:
        i = y[0]  # here


def breaks_a_python_loop(x, y, n):
    for limit in (1, 2):
        if n > limit:
            break  # here


def breaks_a_parallel_loop(x, y, n):
    for i in T.Parallel(64):
        if i > n:
            break  # here


def returns_early(x, y, n):
    if n > 0:
        return  # here


def stores_in_a_condition(x, y, n):
    y[0] = n > 0 and T.clear(y)  # here


def uses_the_builtin_max(x, y, n):
    y[0] = max(n, 1)  # here


def drops_an_index(x, y, n):
    x[0, 1] = 0  # here


def names_no_type(x, y, n):
    T.alloc_shared((4,), "float8")  # here


def calls_an_intrinsic(x, y, n):
    T.tcgen05_gemm(x, y)  # here


def misspells(x, y, n):
    T.reduce_summ(x, y)  # here


def leaves_a_tile(x, y, n):
    T.alloc_shared((4, 8), "float32")[1, 8] = 0  # here


def adds_tiles(x, y, n):
    y = y + 1  # here


def reshapes_to_another_size(x, y, n):
    T.reshape(y, (5, 13))  # here


def narrows_a_store(x, y, n):
    T.view(y, (256,), "uint8")[0] = 1  # here


def folds_a_layout(x, y, n):
    tile = T.alloc_shared((4, 8), "float32")
    T.annotate_layout({tile: T.Layout((4, 8), lambda i, j: i + j)})  # here


def lays_out_another_shape(x, y, n):
    tile = T.alloc_fragment((4, 8), "float32")
    T.annotate_layout({tile: T.Fragment((8, 4), forward_thread_fn=lambda i, j: i)})  # here


def allocates_a_result(x, y, n):
    T.empty((4,))  # here


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (escapes_a_branch, r"`value` was assigned inside .* T\.alloc_var"),
        (crosses_iterations, r"`total` carries a value .* T\.alloc_var"),
        (escapes_in_a_list, "`i` is used after the end"),
        (never_ends, "a `while` that never ends"),
        (counts_in_a_python_variable, r"`i` carries a value .* T\.alloc_var"),
        (breaks_a_python_loop, "`break` under a symbolic condition, in a loop that Python runs"),
        (breaks_a_parallel_loop, r"`break` is in a T\.Parallel loop"),
        (returns_early, "`return` in a loop or a symbolic `if` is not supported"),
        (stores_in_a_condition, "a statement runs inside a symbolic `and`"),
        (uses_the_builtin_max, r"`n < 1`.*T\.max"),
        (drops_an_index, "`x` has 3 dimensions"),
        (names_no_type, "'float8' is not an element type"),
        (calls_an_intrinsic, r"T\.tcgen05_gemm is not supported\. Use T\.gemm"),
        (misspells, r"Did you mean T\.reduce_sum\?"),
        (leaves_a_tile, r"the index 8 leaves .* \(4, 8\)\. Use 0 to 7"),
        (adds_tiles, r"`y` is a whole buffer.*T\.Parallel"),
        (reshapes_to_another_size, "Give it 64 elements"),
        (narrows_a_store, "Allocate uint8, and view that as int32"),
        (folds_a_layout, r"puts the elements \(0, 1\) and \(1, 0\) in one place"),
        (lays_out_another_shape, r"shape \(8, 4\), but `tile` has \(4, 8\)"),
        (allocates_a_result, "name it in out_idx"),
    ],
)
def test_errors_name_the_line_and_the_fault(body, message):
    with pytest.raises(T.TraceError, match=message) as error:
        trace(body)
    line = int(re.match(r"language/test_tracer\.py:(\d+): ", str(error.value))[1])
    assert "# here" in Path(__file__).read_text().splitlines()[line - 1]


def test_a_statement_needs_a_kernel_and_a_parameter_an_annotation():
    with pytest.raises(T.TraceError, match=r"T\.clear is outside any kernel"):

        @T.prim_func
        def outside(x: T.Tensor((4,))):
            T.clear(x)

    with pytest.raises(T.TraceError, match="parameter `x` of `bare`"):

        @T.prim_func
        def bare(x):
            pass
