"""Bundles: building them for an absent card, and serving from them without a compiler."""

import shutil

import pytest
import torch

import stand_ins
import tilelang_torch as tlt
from support.helpers import CACHE_VARIABLE, check_gemm, each, gemm
from support.oracle import check_training
from support.processes import run_alone
from tilelang_torch import _compiler
from tilelang_torch.__main__ import main


def as_server(bundle):
    """The settings of a process that finds no compiler for the CPU, and has no cache."""
    return {
        "TILELANG_TORCH_BUNDLE": bundle,
        "TILELANG_TORCH_CXX": "",
        "PATH": "/nowhere",
        CACHE_VARIABLE: "/dev/null/cache",
    }


def serve_rows(rows, has_bias=True):
    for count in rows:
        check_gemm(
            torch.randn(count, 64), torch.randn(48, 64).T, torch.randn(48) if has_bias else None
        )
    return tlt.stats()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm") / "a bundle für 'you'"
    words = "warm gemm --card cpu --processors 1 --dtype float32 --bias --shape 1-100,48,64 --out"
    main([*words.split(), str(folder)])
    return folder


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / original.name)


def test_a_bundle_serves_its_whole_range_without_a_compiler_and_is_not_written(bundle):
    def times():
        return {path: path.stat().st_mtime_ns for path in [bundle, *bundle.rglob("*")]}

    before = times()
    stats = run_alone(serve_rows, range(1, 101), **as_server(bundle))
    assert (stats.compiles, stats.disk_hits) == (0, len(list(bundle.glob("kernels-*/*"))))
    assert times() == before


def test_a_call_that_the_bundle_lacks_is_explained_or_compiled(bundle):
    with pytest.raises(
        RuntimeError, match=r"gemm: the bundle .* lacks .* with 1 processors.* C\+\+ compiler"
    ):
        run_alone(serve_rows, [8], False, **as_server(bundle))
    assert run_alone(serve_rows, [8], False, TILELANG_TORCH_BUNDLE=bundle).launches == 1


def test_damaged_files_are_explained_or_compiled(bundle):
    for file in bundle.glob("kernels-*/*/build"):
        file.chmod(0o644)
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(RuntimeError, match=r"gemm-\S+ is damaged"):
        run_alone(serve_rows, [8], **as_server(bundle))
    assert run_alone(serve_rows, [8], TILELANG_TORCH_BUNDLE=bundle).launches == 1

    (bundle / "manifest").unlink()
    (bundle / "manifest").touch(0o644)
    with pytest.raises(RuntimeError, match="is damaged, or from a later release"):
        run_alone(serve_rows, [8], **as_server(bundle))


def randn(*shape):
    return torch.randn(shape).bfloat16()


def serve_on_hip():
    with tlt.offload("hip"):
        check_training(
            randn(2, 2, 70, 64), *randn(2, 2, 1, 150, 64), is_causal=True, enable_gqa=True
        )
    return tlt.stats().compiles


def test_a_model_warmed_for_an_mi300x_runs_on_one_without_its_compiler(tmp_path, lacking):
    stand_ins.require_compiler("gfx942", lacking)
    before = tlt.stats()
    with tlt.warm(tmp_path / "bundle", "MI300X"):
        q, k = randn(2, 2, 70, 64).requires_grad_(), randn(2, 1, 70, 64)
        out = tlt.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        out.backward(torch.ones_like(out))
    assert tlt.stats().launches == before.launches
    settings = {
        "TILELANG_TORCH_BUNDLE": tmp_path / "bundle",
        "TILELANG_TORCH_HIP_RUNTIME": stand_ins.hip_runtime(),
        "TILELANG_TORCH_HIP_COMPILER": "hiprtc",
        "TILELANG_TORCH_HIPRTC": tmp_path / "absent.so",
        CACHE_VARIABLE: tmp_path / "cache",
    }
    assert run_alone(serve_on_hip, **settings) == 0


def decode_on_cuda():
    with tlt.offload("cuda"):  # This stand-in runs nothing.
        for length in (1, 700):
            tlt.scaled_dot_product_attention(
                randn(2, 8, 1, 64), *randn(2, 2, 2, length, 64), enable_gqa=True
            )
    return tlt.stats().compiles


def test_a_card_that_is_not_the_flagship(tmp_path, lacking):
    stand_ins.require_compiler("sm_90a", lacking)
    words = "warm flash_attn --card h100 --processors 114 --shape 2,8,1,64 --kv-heads 2 --out"
    main([*words.split(), str(tmp_path)])
    settings = {
        "TILELANG_TORCH_BUNDLE": tmp_path,
        "TILELANG_TORCH_CUDA_DRIVER": stand_ins.cuda_driver(),
        "TILELANG_TORCH_NVRTC": tmp_path / "absent.so",
    }
    assert run_alone(decode_on_cuda, **settings) == 0


def test_results_in_a_block_are_nan_and_not_what_the_heap_held(tmp_path):
    q, cache = torch.zeros(1, 2, 16, 64, requires_grad=True), torch.ones(1, 32, 16, 64)
    x, one = torch.zeros(32, 64), torch.tensor(1.0)
    formats = torch.float8_e4m3fn, torch.float8_e4m3fnuz
    with pytest.raises(InterruptedError), tlt.warm(tmp_path, "cpu"):  # Nothing need be compiled.
        out = tlt.scaled_dot_product_attention(q, q, q)
        results = [
            *(out, *torch.autograd.grad(out, q, q), gemm(x.half(), x.half().T)),
            *torch.ops.tilelang.flash_attn_with_lse(*[q.bfloat16()] * 3),
            tlt.flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=3),
            *(torch.ops.tilelang.scaled_gemm(x.to(f), x.to(f).T, one, one) for f in formats),
        ]
        raise InterruptedError
    assert all(result.float().isnan().all() for result in results)
    assert cache.eq(1).all()


def test_a_block_that_fails_or_calls_nothing_stores_nothing_and_ends_the_warming(tmp_path):
    x = torch.randn(8, 64)
    with pytest.raises(ZeroDivisionError), tlt.warm(tmp_path, "cpu"):
        gemm(x, x.T).numel() / 0
    with pytest.raises(RuntimeError, match="no kernel was called"), tlt.warm(tmp_path, "cpu"):
        pass
    assert _compiler.list_bundle(bytes(tmp_path)) == []
    check_gemm(x, x.T)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gemm --shape 8,8,8 --card V100", "card is 'V100'. Give one of .*H100"),
        ("gemm --shape 1-8,8", "Give M,N,K"),
        ("gemm --shape 1-4096,1-4096,8", "covers 16777216 shapes"),
        ("gemm --shape 8,8,8 --kv-heads 2", "--kv-heads is an option of flash_attn"),
        ("gemm --shape 8,8,8 --processors 100000", "processors is 100000"),
        ("flash_attn --shape 1,8,1,64 --kv-heads 3", "Give a divisor"),
        ("flash_attn --shape 1,8,1,64 --bias", "--bias is an option of gemm"),
        ("flash_attn --shape 1,8,1,64-600", "up to 512"),
    ],
)
def test_the_command_explains_bad_arguments_before_it_writes(tmp_path, words, message):
    with pytest.raises(SystemExit, match=message):
        main(["warm", "--card", "cpu", "--out", str(tmp_path / "bundle"), *words.split()])
    assert not list(tmp_path.iterdir())


@each("shape", ["8-1,8,8", "1-2-3,8,8", "-8,8,8", "0-8,8,8", "1..8,8,8", ""])
def test_the_command_refuses_a_bad_range(tmp_path, capsys, shape):
    with pytest.raises(SystemExit):
        main(["warm", "gemm", "--card", "cpu", "--out", str(tmp_path), f"--shape={shape}"])
    assert f"argument --shape: '{shape}' is not" in capsys.readouterr().err
