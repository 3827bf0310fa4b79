"""The CPU back end, on programs that use every form of the IR and on instruction sets not at hand.

A kernel's source is compiled into a small executable, so that one test serves this machine's
vectors, AVX-512's width and its pairs of bfloat16 without their instructions, clang, and NEON under
qemu.
"""

import math
import platform
import re
import shutil
import subprocess

import pytest
import torch

import tilelang_torch.language as T
from support.helpers import HALF_DTYPES, each
from support.programs import attention_program, build_flash_attn, gemm_program, meta
from tilelang_torch import _compiler
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention
from tilelang_torch._families.gemm.formulas import plain_gemm

FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-fno-trapping-math", "-fno-math-errno"]
X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
}
X86_FLAGS["avx512_bf16"] = [*X86_FLAGS["avx512"], "-mavx512bf16"]
HOST = _compiler.runnable_cpu_targets()[0]

# Each has a target whose source it takes, a compiler command and a command to run the result.
MACHINES = {
    "host": (HOST, ["c++", *X86_FLAGS.get(HOST, [])], []),
    "sanitized": ("generic", ["c++", "-fsanitize=address,undefined", "-fno-sanitize-recover"], []),
    "clang": (HOST, ["clang++-22", *X86_FLAGS.get(HOST, [])], []),
    "avx512_width": ("avx512", ["c++", "-Wno-psabi"], []),
    "pairs": ("avx512_bf16", ["c++", "-Wno-psabi", "-fsanitize=address"], []),
    "neon": ("neon", ["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64"]),
}

MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
// Exactly as long as its file, so that a sanitizer sees any access beyond it.
struct File {
  FILE* file;
  long size;
  void* data;
  explicit File(const char* path) : file(fopen(path, "r+b")) {
    fseek(file, 0, SEEK_END), size = ftell(file), rewind(file);
    data = malloc(size);
    if (fread(data, size, 1, file) != 1) abort();
  }
  ~File() { rewind(file), fwrite(data, size, 1, file), fclose(file), free(data); }
};
int main() {
  %(declarations)s
  void* parameters[] = {%(parameters)s};
  void* workspace = memset(aligned_alloc(64, %(bytes)d), 0xff, %(bytes)d);  // NaNs.
  char failure[512] = {};
  char locks[64 * kLocks] = {};
  %(name)s(parameters, 0, %(tasks)d, workspace, failure, locks);
  free(workspace);
}
"""


def build(program, target="generic"):
    return _compiler.build(program.ir, _compiler.Specialization([], []), target)


def source_for(ir, specialization, target):
    """Generating needs a host compiler that takes the target's flags."""
    if target in X86_FLAGS and platform.machine() != "x86_64":
        pytest.skip(f"this machine's compiler cannot target {target}")
    return _compiler.build(ir, specialization, target)


def require(lacking, *commands):
    for command in commands:
        if shutil.which(command) is None:
            lacking(f"{command} is not installed")


@pytest.fixture(params=["host"])
def run(request, tmp_path, lacking):
    """Runs a program's kernel over `tasks` blocks, and updates the tensors that it is given."""
    target, compiler, emulator = MACHINES[request.param]
    require(lacking, compiler[0], *emulator)

    def run(program, tasks, specialization=None, **arguments):
        ir = program if isinstance(program, str) else program.ir
        built = source_for(ir, specialization or _compiler.Specialization([], []), target)
        (kernel,) = built.kernels
        tensors = {k: v for k, v in arguments.items() if isinstance(v, torch.Tensor)}
        for name, tensor in tensors.items():
            arguments |= {f"{name}_stride_{d}": stride for d, stride in enumerate(tensor.stride())}
            (tmp_path / name).write_bytes(bytes_of(tensor).numpy().tobytes())

        signature = re.search(r"void run_task\((.*?)\) \{", kernel.source, re.DOTALL)[1]
        pairs = [text.strip().rsplit(" ", 1) for text in signature.split(",")[:-1]]
        parameters = {name: kind for kind, name in pairs if "__restrict" not in kind}
        del parameters["_locks"]
        arguments["from_host"] = 1  # The blocks that a task runs.
        declarations = [
            f'File {name}_file("{name}"); void* {name}_ = {name}_file.data;'
            if name in tensors
            else f"{kind} {name}_ = {arguments[name]};"
            for name, kind in parameters.items()
        ]
        workspace = int(re.search(r"(\d+) bytes of shared memory", built.report)[1])
        main = MAIN % {
            "declarations": "\n".join(declarations),
            "parameters": ", ".join(f"&{name}_" for name in parameters),
            "bytes": workspace // 64 * 64 + 64,
            "name": f"tilelang_{kernel.name}",
            "tasks": tasks,
        }
        (tmp_path / "main.cpp").write_text(kernel.source + main)
        subprocess.run([*compiler, *FLAGS, "main.cpp", "-o", "main"], cwd=tmp_path, check=True)
        subprocess.run([*emulator, "./main"], cwd=tmp_path, check=True)
        for name, tensor in tensors.items():
            data = bytearray((tmp_path / name).read_bytes())
            bytes_of(tensor).copy_(torch.frombuffer(data, dtype=torch.uint8))
        return built.report

    return run


def bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def on(*machines):
    return pytest.mark.parametrize("run", machines, indirect=True)


def nans(*shape, dtype=torch.float32):
    return torch.full(shape, math.nan, dtype=dtype)


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def tiles_of(specialization):
    constants = dict(specialization.constants)
    return constants["block_m"], constants["block_n"]


def attention_operands(queries, keys, dtype=torch.float32):
    q, out = torch.randn(2, 1, 2, queries, 48).to(dtype).unbind()
    k, v = (torch.randn(1, 2, keys, 48).to(dtype) for _ in range(2))
    return {"q": q.clone(), "k": k, "v": v, "out": out.clone(), "maxima": nans(1, 2, queries)} | {
        "sums": nans(1, 2, queries)
    }


# ---- The shipped programs, on every instruction set ----


@on("sanitized", "clang", "avx512_width", "neon")
@pytest.mark.parametrize(
    ("queries", "causal", "dtype"), [(1, False, torch.float32), (70, True, torch.float16)]
)
def test_attention(run, request, queries, causal, dtype):
    target = MACHINES[request.node.callspec.params["run"]][0]
    operands = attention_operands(queries, 150, dtype)
    ir, specialization = attention_program(target, *map(operands.get, "qkv"), causal, 0.2)
    tasks = 2 * math.ceil(queries / tiles_of(specialization)[0])
    sizes = {"batch": 1, "heads": 2, "kv_heads": 2, "q_length": queries, "kv_length": 150}
    run(
        ir,
        tasks,
        specialization,
        scale=0.2,
        diagonal=0,
        kept_gain=1,
        slack=20,
        **sizes,
        **operands,
    )
    q, k, v, out, *_ = operands.values()
    accuracy.check(out, plain_attention, q, k, v, is_causal=causal, scale=0.2)


@on("sanitized", "clang", "avx512_width", "neon")
@pytest.mark.parametrize(("m", "dtype"), [(3, torch.float32), (70, torch.bfloat16)])
def test_gemm(run, request, m, dtype):
    target = MACHINES[request.node.callspec.params["run"]][0]
    n, k = 101, 500
    a, b = torch.randn(1, m, k).to(dtype), torch.randn(1, n, k).to(dtype).mT
    operands = {"a": a, "b": b, "bias": torch.randn(n).to(dtype).expand(1, m, n)}
    operands["out"] = nans(1, m, n, dtype=dtype)
    ir, specialization = gemm_program(target, a, b, operands["bias"])
    block_m, block_n = tiles_of(specialization)
    tasks = math.ceil(m / block_m) * math.ceil(n / block_n)
    run(ir, tasks, specialization, batch=1, m=m, n=n, k=k, **operands)
    accuracy.check(operands["out"], plain_gemm, a, b, operands["bias"])


@pytest.mark.parametrize(
    ("target", "compiler", "multiply_add", "shift"),
    [
        ("avx2", "c++", r"vfmadd\d+ps.*%ymm", r"vpslld\s+\$23.*%ymm"),
        ("avx2", "clang++-22", r"vfmadd\d+ps.*%ymm", r"vpslld\s+\$23.*%ymm"),
        ("avx512", "c++", r"vfmadd\d+ps.*%zmm", r"vpslld\s+\$23.*%zmm"),
        ("neon", "aarch64-linux-gnu-g++", r"fmla\s+v\d+\.4s", r"shl\s+v\d+\.4s.*23"),
    ],
)
def test_gemms_and_exponentials_use_whole_vectors(lacking, target, compiler, multiply_add, shift):
    require(lacking, compiler)
    operands = [*attention_operands(256, 256).values()]
    (kernel,) = source_for(*attention_program(target, *operands[:3], True), target).kernels
    command = [compiler, *FLAGS, *X86_FLAGS.get(target, []), "-S", "-xc++", "-", "-o", "-"]
    assembly = subprocess.check_output(command, input=kernel.source, text=True)
    micro_kernels = re.findall(r"^_\w*multiply_rows.*?\.cfi_endproc", assembly, re.S | re.M)
    assert micro_kernels
    for code in micro_kernels:
        assert len(re.findall(multiply_add, code)) >= 8
        assert not re.search(r"mm\d+, .*\(%r[sb]p\)|st[rp]\s+q.*\[sp", code), "it spills a vector"
    assert re.search(shift, assembly), "exp2 was not vectorised"


@each("compiler", ["c++", "clang++-22"])
@pytest.mark.parametrize(("rows", "loop"), [(256, "multiply_rows"), (4, "multiply_along")])
def test_dot_products_of_bfloat16_stay_in_registers(lacking, compiler, rows, loop):
    require(lacking, compiler)
    a, b = meta(rows, 1024), meta(1024, 1024).T
    (kernel,) = source_for(*gemm_program("avx512_bf16", a, b), "avx512_bf16").kernels
    command = [compiler, *FLAGS, *X86_FLAGS["avx512_bf16"], "-S", "-xc++", "-", "-o", "-"]
    assembly = subprocess.check_output(command, input=kernel.source, text=True)
    micro_kernels = re.findall(rf"^_\w*{loop}I10WholePairs.*?\.cfi_endproc", assembly, re.S | re.M)
    assert micro_kernels
    for code in micro_kernels:
        assert code.count("vdpbf16ps") >= 8
        assert not re.search(r"zmm\d+, .*\(%r[sb]p\)", code), "it spills a vector"


@pytest.mark.parametrize(
    ("queries", "phrases"),
    [(256, ["along m", "`weights` is `scores`"]), (1, ["along k", "`k` is read in place"])],
)
def test_the_report_says_how_attention_is_oriented(queries, phrases):
    operands = [*attention_operands(queries, 256).values()]
    built = build_flash_attn("generic", *operands[:3])
    assert all(phrase in built.report for phrase in phrases), built.report


# ---- Scalars ----


def elementwise(size, source, target, function):
    @T.prim_func
    def each_element(x: T.Tensor((size,), source), y: T.Tensor((size,), target)):
        with T.Kernel(1):
            for i in T.Parallel(size):
                y[i] = function(x[i])

    return each_element


@on("host", "neon")
@each("dtype", HALF_DTYPES)
def test_every_16_bit_float_widens_exactly(run, dtype):
    x, y = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype), torch.zeros(2**16)
    run(elementwise(2**16, dtype, "float32", lambda value: value), 1, x=x, y=y)
    assert_same(y, x.float())


@on("host", "neon")
@each("dtype", HALF_DTYPES)
def test_narrowing_rounds_to_nearest_even(run, dtype):
    values = torch.arange(2**15, dtype=torch.int16).view(dtype).double()
    ties = ((values[1:] + values[:-1]) / 2).float()
    ends = torch.tensor([65519.0, 65520.0, 1e30, 3.4e38, 1e-45])
    x = torch.cat([values.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), ends])
    x = torch.cat([x, -x])
    y = torch.zeros_like(x, dtype=dtype)
    run(elementwise(len(x), "float32", dtype, lambda value: value), 1, x=x, y=y)
    assert_same(y, x.to(dtype))


@each("name", ["exp2", "exp", "log2", "log", "sqrt", "rsqrt", "tanh", "floor", "abs"])
def test_functions_are_accurate_and_keep_infinities(run, name):
    special = torch.tensor([0, 1, math.inf, -math.inf, math.nan, 127.99, 128, 1e-40, 3e38, -3e38])
    x = torch.cat([special, torch.linspace(-130, 130, 4001), torch.randn(4000)])
    y = torch.zeros_like(x)
    run(elementwise(len(x), "float32", "float32", getattr(T, name)), 1, x=x, y=y)
    tolerance = {"exp": 1e-5, "tanh": 2e-6}.get(name, 3 * 2**-23)
    expected = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(y, expected, rtol=tolerance, atol=2**-125, equal_nan=True)


def test_unsigned_arithmetic_wraps(run):
    def philox_round(value):
        product = T.uint64(T.uint32(value)) * 0xD2511F53
        return T.uint32(product >> 32) ^ (T.uint32(product) + T.uint32(0x9E3779B9))

    x, y = torch.randint(-(2**31), 2**31, (100,)), torch.zeros(100, dtype=torch.int64)
    run(elementwise(100, "int64", "int64", philox_round), 1, x=x, y=y)
    products = [value % 2**32 * 0xD2511F53 for value in x.tolist()]
    assert y.tolist() == [p >> 32 ^ (p + 0x9E3779B9) % 2**32 for p in products]


# ---- Tiles ----


@on("sanitized")
@pytest.mark.parametrize(
    ("source", "tile", "target", "order"),
    [
        (torch.float32, torch.float32, torch.float32, (0, 2, 1)),
        (torch.float16, torch.float16, torch.bfloat16, (1, 2, 0)),
        (torch.float32, torch.bfloat16, torch.float32, (0, 1, 2)),
        (torch.float32, torch.bool, torch.int64, (2, 0, 1)),
    ],
)
def test_copies_convert_and_clip_on_every_side(run, source, tile, target, order):
    x = torch.empty_permuted((3, 9, 21), order, dtype=source).normal_()
    y = torch.full((6, 12, 25), 7, dtype=target)

    @T.prim_func
    def shift(
        x: T.StridedTensor(x.shape, x.stride(), source), y: T.Tensor(y.shape, target), by: T.int32
    ):
        with T.Kernel(1):
            box = T.alloc_shared((5, 13, 27), tile)
            T.copy(x[by, by, by], box)
            T.copy(box, y[1, by, 1])
            T.copy(box[0, :, :], y[by, 0, 0])

    run(shift, 1, x=x, y=y, by=-1)
    expected = torch.full_like(y, 7)
    expected[1:, :, 1:] = 0
    expected[2:5, :9, 2:23] = x.to(tile)
    assert_same(y, expected)


@on("sanitized")
@pytest.mark.parametrize(
    ("m", "n", "k", "transpose_a", "transpose_b", "dtype", "result"),
    [
        (1, 1, 1, False, False, torch.float32, torch.float32),
        (40, 1, 1, False, False, torch.bfloat16, torch.float32),
        (13, 37, 5, True, False, torch.float16, torch.float16),
        (37, 3, 19, False, True, torch.float32, torch.float32),
        (2, 5, 64, False, True, torch.int8, torch.int32),
        (17, 9, 8, True, True, torch.int8, torch.float32),
    ],
)
def test_gemms_of_any_shape_on_slices(run, m, n, k, transpose_a, transpose_b, dtype, result):
    a = torch.randint(-3, 4, (k, m) if transpose_a else (m, k)).to(dtype)
    b = torch.randint(-3, 4, (n, k) if transpose_b else (k, n)).to(dtype)
    c = torch.zeros(m, n + 2, dtype=result)

    @T.prim_func
    def product(
        a: T.Tensor(a.shape, dtype), b: T.Tensor(b.shape, dtype), c: T.Tensor(c.shape, result)
    ):
        with T.Kernel(1):
            left = T.alloc_shared(a.shape, dtype)
            right = T.alloc_shared((2, *b.shape), dtype)
            total = T.alloc_fragment(c.shape, result)
            T.copy(a, left)
            T.copy(b, right[1, :, :])
            T.fill(total, 1)
            T.gemm(left, right[1, :, :], total[:, 1 : n + 1], transpose_a, transpose_b)
            T.copy(total, c)

    run(product, 1, a=a, b=b, c=c)
    exact = (a.T if transpose_a else a).float() @ (b.T if transpose_b else b).float()
    assert_same(c, (1 + torch.nn.functional.pad(exact, (1, 1))).to(result))


@on("host", "pairs")
@pytest.mark.parametrize(("rows", "source"), [(2, torch.bfloat16), (40, torch.float32)])
def test_gemms_of_tiles_that_overhang_their_tensors(run, rows, source):
    """In every orientation, with odd ends, and in the second block from before the start."""
    columns, depth, layouts = 80, 64, [(False, False), (False, True), (True, False), (True, True)]
    a = torch.randint(-3, 4, (rows * 3 // 4, 45)).to(source)
    b = torch.randint(-3, 4, (51, 99)).to(torch.bfloat16)
    a_t, b_t, out = a.T.contiguous(), b.T.contiguous(), nans(2, 4, rows, columns)

    @T.prim_func
    def products(
        a: T.Tensor(a.shape, source),
        a_t: T.Tensor(a_t.shape, source),
        b: T.Tensor(b.shape, T.bfloat16),
        b_t: T.Tensor(b_t.shape, T.bfloat16),
        out: T.Tensor(out.shape),
    ):
        with T.Kernel(2) as block:
            for case, (flips_a, flips_b) in enumerate(layouts):
                left = T.alloc_shared((depth, rows) if flips_a else (rows, depth), T.bfloat16)
                right = T.alloc_shared(
                    (columns, depth) if flips_b else (depth, columns), T.bfloat16
                )
                total = T.alloc_fragment((rows, columns), T.float32)
                first, column = -3 * block if case % 3 else 0, block * columns
                T.copy(a_t[first, 0] if flips_a else a[0, first], left)
                T.copy(b_t[column, first] if flips_b else b[first, column], right)
                T.gemm(left, right, total, flips_a, flips_b, clear_accum=True)
                T.copy(total, out[block, case, 0, 0])

    run(products, 2, a=a, a_t=a_t, b=b, b_t=b_t, out=out)
    padding = 0, 2 * columns - b.shape[1], 0, rows - len(a)
    exact = torch.nn.functional.pad(a.float() @ b[:45].float(), padding)
    assert_same(out, torch.stack(exact.chunk(2, 1))[:, None].expand_as(out))


@on("host", "avx512_width")
def test_tiles_that_several_gemms_read_in_different_ways(run):
    """The shape of attention's backward pass, with atomic adds from three blocks."""
    size = 40

    @T.prim_func
    def chain(x: T.Tensor((3, size, size)), y: T.Tensor((size, size))):
        with T.Kernel(3) as block:
            a, b, c, d = (T.alloc_fragment((size, size), T.float32) for _ in range(4))
            T.copy(x[block, 0, 0], a)
            T.gemm(a, a, b, transpose_B=True, clear_accum=True)
            T.gemm(a, b, c, transpose_A=True, transpose_B=True, clear_accum=True)
            T.copy(c, d)
            T.gemm(c, a, c)
            T.gemm(b, d, c, transpose_A=True)
            T.atomic_add(y, c)

    x, y = torch.randint(-1, 2, (3, size, size)).float(), torch.ones(size, size)
    run(chain, 3, x=x, y=y)
    b = x @ x.mT
    c = x.mT @ b.mT
    assert_same(y, 1 + (c + c @ x + b.mT @ c).sum(0))


@on("sanitized")
@each("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_reductions_along_each_dimension(run, dtype):
    shape = (3, 11, 21)
    formulas = {
        T.reduce_sum: lambda x, dim: x.sum(dim) + 2,
        T.reduce_max: lambda x, dim: x.amax(dim).clamp(min=2),
        T.reduce_min: lambda x, dim: x.amin(dim).clamp(max=2),
        T.reduce_absmax: lambda x, dim: x.abs().amax(dim).clamp(min=2),
    }
    cases = [(reduce, dim) for reduce in formulas for dim in range(3)]

    @T.prim_func
    def reductions(x: T.Tensor(shape, dtype), y: T.Tensor((len(cases) + 1, 11, 21))):
        with T.Kernel(1):
            tile = T.alloc_fragment(shape, dtype)
            T.copy(x, tile)
            for case, (reduce, dim) in enumerate(cases):
                result = T.alloc_fragment(shape[:dim] + shape[dim + 1 :], dtype)
                T.fill(result, 2)
                reduce(tile, result, dim, clear=False)
                T.copy(result, y[case, 0, 0])
            one = T.alloc_fragment((1,), dtype)
            T.reduce_max(tile[1, :, 2], one)
            y[len(cases), 0, 0] = one[0]

    x, y = torch.randint(-99, 50, shape).to(dtype), nans(len(cases) + 1, 11, 21)
    run(reductions, 1, x=x, y=y)
    for case, (reduce, dim) in enumerate(cases):
        expected = formulas[reduce](x.double(), dim).to(dtype).float()
        assert_same(y[case, : expected.shape[0], : expected.shape[1]], expected)
    assert y[-1, 0, 0] == x[1, :, 2].max()


@on("sanitized")
def test_parallel_loops_with_masks_gathers_and_scatters(run):
    @T.prim_func
    def mixed(
        x: T.StridedTensor((10, 20)),
        keep: T.Tensor((20, 10), "bool"),
        places: T.Tensor((10,), "int32"),
        y: T.Tensor((10, 20)),
        counts: T.Tensor((4,), "int32"),
        firsts: T.Tensor((10,)),
    ):
        with T.Kernel(2, 2) as (left, top):
            for i, j in T.Parallel(8, 16):
                row, column = top * 8 + i, left * 16 + j
                total = T.alloc_var(T.float32, y[row, column])
                for step in T.unroll(2):
                    total += x[places[row], column + step]
                if keep[column, row]:
                    T.atomic_add(counts[places[row] % 5], 1)
                else:
                    total = -total
                y[row, column] = total
            T.sync_threads()
            if left == 0:
                for i in T.Parallel(8):
                    if places[top * 8 + i] > 0:
                        firsts[top * 8 + i] = x[top * 8 + i, 0]

    x = torch.randint(9, (20, 20)).float()[::2]
    keep, y = torch.rand(20, 10) < 0.5, torch.ones(10, 20)
    places = torch.tensor([3, -1, 0, 9, 10, 4, 4, 1, 7, 2], dtype=torch.int32)
    counts, firsts = torch.zeros(4, dtype=torch.int32), nans(10)
    run(mixed, 4, x=x, keep=keep, places=places, y=y, counts=counts, firsts=firsts)

    rows = torch.nn.functional.pad(x, (0, 1, 1, 1))[places + 1]
    total = 1 + rows[:, :-1] + rows[:, 1:]
    assert_same(y, torch.where(keep.T, total, -total))
    assert counts.tolist() == [keep.T[places % 5 == slot].sum() for slot in range(4)]
    assert_same(firsts, torch.where(places > 0, x[:, 0], math.nan))


def test_a_gemm_of_64_bit_integers_is_refused():
    @T.prim_func
    def wide(x: T.Tensor((4, 4), "int64")):
        with T.Kernel(1):
            tile = T.alloc_shared((4, 4), "int64")
            T.gemm(tile, tile, tile)
            T.copy(tile, x)

    with pytest.raises(RuntimeError, match=r"test_cpu_backend\.py:\d+: gemm: `tile` is int64"):
        build(wide)
