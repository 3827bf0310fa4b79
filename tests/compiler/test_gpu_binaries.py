"""The GPU kernels under their real compilers. Nothing here needs a GPU."""

import re

import pytest
import torch

import tilelang_torch as tlt
from support import wgmma_operands
from support.helpers import DTYPES, HALF_DTYPES, each
from support.programs import build_flash_attn, build_gemm, meta
from tilelang_torch import _compiler
from tilelang_torch._base.disassembly import disassemble, find_objdump


@pytest.fixture(params=["hiprtc", "clang", "nvrtc"])
def compiler(request, monkeypatch, lacking):
    """Selects one compiler, and gives a function that builds a kernel with it and checks it."""
    target = "sm_90a" if request.param == "nvrtc" else "gfx942"
    if target == "gfx942":
        monkeypatch.setenv("TILELANG_TORCH_HIP_COMPILER", request.param)
    try:
        _compiler.toolchain(target)
    except RuntimeError as error:
        lacking(str(error))

    def build_and_check(build, *tensors, **options):
        for kernel in build(target, *tensors, **options).kernels:
            assert kernel.resources.registers > 0
            if target == "gfx942":
                check_gfx942(kernel, lacking)
            else:
                check_sm_90a(kernel, tensors[0].dtype, "dropout" in options)

    return build_and_check


def check_gfx942(kernel, lacking):
    assert kernel.resources.scratch_bytes == 0
    assert kernel.resources.shared_bytes <= 64 * 1024
    if find_objdump() is None:
        lacking("disassembling gfx942 code needs llvm-objdump 19 or later")
    multiplies = not any(
        job in kernel.name for job in ("_merge", "_plan", "_statistics", "_round_dq")
    )
    assert ("v_mfma_f32" in disassemble(kernel.binary)) == multiplies


def check_sm_90a(kernel, dtype, is_elaborate):
    assert kernel.resources.warnings == []  # Such as ptxas serialising wgmma.
    assert wgmma_operands.faults_in(kernel.source) == []
    assert kernel.resources.shared_bytes <= 227 * 1024
    if dtype in HALF_DTYPES:  # A mask or dropout spills a few registers from head size 128 on.
        assert kernel.resources.scratch_bytes <= 64 * is_elaborate


@each("causal", [False, True])
def test_the_flagship_attention(compiler, causal):
    q = meta(4, 16, 4096, 128)
    compiler(build_flash_attn, q, q, q, causal=causal)


def test_the_flagship_gemm(compiler):
    compiler(build_gemm, meta(4096, 4096), meta(4096, 4096).T)


@pytest.mark.sweep(keep=3, per=["compiler"])
@each("causal", [False, True])
@each("dtype", DTYPES)
@each("length", [1, 4096])
@each("size", [16, 40, 64, 80, 128, 192, 256])
def test_attention(compiler, size, length, dtype, causal):
    q, k = meta(4, 16, length, size, dtype=dtype), meta(4, 4, 4096, size, dtype=dtype)
    compiler(build_flash_attn, q, k, k, causal=causal)


@pytest.mark.sweep(keep=2, per=["compiler"])
@each("oddity", ["misaligned", "transposed", "negative_scale"])
@each("size", [36, 64, 128, 255])
def test_unusual_attention(compiler, size, oddity):
    q = meta(4, 16, 4096, size, offset=int(oddity == "misaligned"))
    k = meta(4, 16, size, 4096).mT if oddity == "transposed" else q
    scale = -1.0 if oddity == "negative_scale" else 1.0
    compiler(build_flash_attn, q, k, k, causal=True, scale=scale)


@pytest.mark.sweep(keep=1, per=["compiler"])
@each("dtype", DTYPES[1:])
@each("rules", ["bool mask", "dropout", "float mask and dropout"])
@each("size", [64, 128, 192, 256, 512])
def test_attention_with_masks_and_dropout(compiler, size, rules, dtype):
    q = meta(4, 16, 4096, size, dtype=dtype)
    mask = meta(1, 1, 4096, 4096, dtype=torch.bool if "bool" in rules else dtype)
    options = {"mask": mask if "mask" in rules else None, "dropout": 0.1 * ("dropout" in rules)}
    compiler(build_flash_attn, q, q, q, **options)


@pytest.mark.sweep(keep=1, per=["compiler"])
@each("size", [64, 128])
@each("backward", [False, True])
@each("options", ["packed", "window", "packed window sinks", "softcap", "alibi"])
def test_attention_for_language_models(compiler, options, backward, size):
    q = meta(1, 16, 16384, size)
    flags = dict.fromkeys(options.split(), True)
    compiler(build_flash_attn, q, q, q, causal=True, backward=backward, **flags)


@pytest.mark.sweep(keep=1, per=["compiler"])
@each("size", [64, 128, 256])
@each("slots", [16, 64, 256, 8192])
def test_decoding_from_a_cache(compiler, slots, size):
    def build(target, *tensors):
        build = build_flash_attn(target, *tensors, cached=True, paged=slots < 8192)
        assert ("fills `v_tile` by TMA" in build.report) == (target == "sm_90a")
        return build

    compiler(build, meta(8, 32, 1, size), *[meta(8, 8, slots, size)] * 2)


@each("rows", [4, 128])
def test_decoding_that_checks_its_cache_beside_the_gemms(compiler, rows):
    def build(target, *tensors):
        build = build_flash_attn(target, *tensors, cached=True, paged=True)
        assert ["  ABORT(" in kernel.source for kernel in build.kernels] == [True]
        return build

    compiler(build, meta(64, 8 * rows, 1, 128), *[meta(64, 8, 64, 128)] * 2)


@each("target", ["gfx942/hiprtc", "gfx942/clang", "sm_80", "sm_90a"])
def test_appending_and_planning_with_their_checks(scratch_of, target):
    q, pages = torch.zeros(2, 1, 4, 128).bfloat16(), torch.zeros(4, 16, 4, 128).bfloat16()
    table, angles = torch.zeros(2, 2).int(), torch.zeros(2, 32, 64)
    offsets = torch.zeros(3).int()

    def calls():
        step = {"cache_seqlens": 0, "block_table": table, "num_splits": 2}
        tlt.flash_attn_with_kvcache(q, pages, pages.clone(), q, q, *angles, **step)
        tlt.flash_attn_varlen_func(q[0], q[0], q[0], offsets, offsets, 1, 1)

    def served():
        tlt.flash_attn_varlen_func(q[0], pages, pages, offsets, offsets, 1, 1, block_table=table)

    assert scratch_of(target, calls) == 0
    # With `mma.sync`, the serving kernel sets four values aside around its loop.
    assert scratch_of(target, served) <= 16 * (target == "sm_80")


@pytest.mark.sweep(keep=3, per=["compiler"])
@each("dtype", DTYPES)
@each("transposed", ["", "a", "b", "ab"])
@each(
    "shape",
    [
        (8, 4096, 4096),
        (1024, 1024, 1024),
        (4096, 4096, 4096),
        (8192, 8192, 8192),
        (4095, 4097, 1001),
    ],
)
def test_gemm_with_bias(compiler, shape, transposed, dtype):
    m, n, k = shape
    a = meta(k, m, dtype=dtype).T if "a" in transposed else meta(m, k, dtype=dtype)
    b = meta(n, k, dtype=dtype).T if "b" in transposed else meta(k, n, dtype=dtype)
    compiler(build_gemm, a, b, meta(n, dtype=dtype))


@pytest.fixture
def scratch_of(tmp_path, monkeypatch, lacking):
    """Gives the most scratch of any kernel that a call needs on a target."""

    def build(target, call):
        target, _, hip_compiler = target.partition("/")
        monkeypatch.setenv("TILELANG_TORCH_HIP_COMPILER", hip_compiler)
        try:
            _compiler.toolchain(target)
        except RuntimeError as error:
            lacking(str(error))
        with tlt.warm(tmp_path, target):
            call()
        reports = "".join(path.read_text() for path in tmp_path.glob("kernels-*/*/report"))
        assert "warning" not in reports  # Such as ptxas serialising wgmma.
        return max(map(int, re.findall(r"(\d+) bytes of scratch", reports)))

    return build


@pytest.mark.sweep(keep=1, per=["target"])
@each("saves", [False, True])
@each("activation", [None, "relu", "gelu", "gelu_tanh", "silu"])
@each("names", ["bias", "bias residual", "bias up up_bias residual"])
@each("target", ["gfx942/hiprtc", "gfx942/clang", "sm_90a"])
def test_epilogues(scratch_of, target, names, activation, saves):
    x = torch.empty(8192, 8192, dtype=torch.bfloat16)
    tensors = {"bias": x[0], "residual": x, "up": x.T, "up_bias": x[0]}
    options = {name: tensors[name] for name in names.split()}
    operator = torch.ops.tilelang.gemm_forward if saves else torch.ops.tilelang.gemm
    scratch = scratch_of(target, lambda: operator(x, x.T, activation=activation, **options))
    # docs/performance.md lists these two.
    spills = (names, activation) in {("bias", "silu"), ("bias residual", "gelu_tanh")}
    assert scratch <= 16 * (spills and saves and target == "sm_90a")


@pytest.mark.sweep(keep=1, per=["target"])
@each("fast", [False, True])
@each("rows", [16, 1024, 8192])
@each("target", ["gfx942/hiprtc", "gfx942/clang", "gfx950/clang", "sm_90a"])
def test_scaled_gemm(scratch_of, target, rows, fast):
    dtype = torch.float8_e4m3fnuz if "gfx942" in target else torch.float8_e4m3fn
    x, scale = torch.empty(8192, 8192, dtype=dtype), torch.empty(8192, 1)
    inputs = x[:rows], x.T, scale[:rows], scale.T, scale[:, 0].bfloat16(), torch.bfloat16, fast
    assert scratch_of(target, lambda: torch.ops.tilelang.scaled_gemm(*inputs)) == 0


@pytest.mark.sweep(keep=2, per=[])
@each("dtype", DTYPES[1:])
@each("size", [64, 128, 256, 512])
@each("target", ["sm_80", "sm_86", "sm_90", "sm_100", "sm_120"])
def test_both_operators_fit_other_nvidia_cards(scratch_of, target, size, dtype):
    q = torch.empty(4, 16, 2048, size, dtype=dtype, requires_grad=size <= 256)

    def calls():
        out = torch.ops.tilelang.flash_attn(q, q, q, is_causal=True)
        torch.ops.tilelang.gemm(q.detach().view(-1, 4096), q.detach().view(-1, 4096).T)
        if q.requires_grad:
            out.backward(q)

    assert scratch_of(target, calls) <= 512


def test_clang_makes_code_objects_that_every_rocm_6_loads(monkeypatch, lacking):
    monkeypatch.setenv("TILELANG_TORCH_HIP_COMPILER", "clang")
    try:
        _compiler.toolchain("gfx942")
    except RuntimeError as error:
        lacking(str(error))
    (kernel,) = build_gemm("gfx942", meta(64, 64), meta(64, 64).T).kernels
    elf_abi_version = kernel.binary[8]
    assert elf_abi_version + 2 == 5  # Code object version 2 was ABI version 0.
