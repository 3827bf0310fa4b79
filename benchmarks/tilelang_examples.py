"""One call of each of about fifty kernels in TileLang's `examples/`, for `beside_tilelang.py`.

    python benchmarks/tilelang_examples.py tilelang/examples gemm

The kernels come unchanged from that checkout. Their tiles are the ones that their scripts use
without tuning. Nothing here computes a reference.
"""

import ast
import contextlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Case = Callable[[Any], object]
CASES: dict[str, tuple[str, Case]] = {}

F16, BF16, F32, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn
DEVICE = "cuda"


def load(path: Path) -> ModuleType:
    """Runs a file up to its last kernel, less its autotuning and its references' imports."""
    body = ast.parse(path.read_text()).body
    last = 0
    for number, statement in enumerate(body):
        if isinstance(statement, ast.FunctionDef):
            marks = [each for each in statement.decorator_list if "tune" not in ast.unparse(each)]
            statement.decorator_list = marks
            last = number if any("jit" in ast.unparse(each) for each in marks) else last
    module = ModuleType(path.stem)
    module.__file__ = str(path)
    for statement in body[: last + 1]:
        with contextlib.suppress(ImportError):
            exec(compile(ast.Module([statement], []), str(path), "exec"), vars(module))
    return module


def case(path: str) -> Callable[[Case], Case]:
    def register(function: Case) -> Case:
        CASES[function.__name__] = path, function
        return function

    return register


def normal(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, device=DEVICE).normal_(std=scale).to(dtype)


def uniform(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.rand(shape, device=DEVICE).to(dtype)


def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def indices(end: int, *shape: int) -> Tensor:
    return torch.randint(end, shape, dtype=torch.int32, device=DEVICE)


def several(count: int, dtype: torch.dtype, *shape: int, scale: float = 1.0) -> list[Tensor]:
    return [normal(dtype, *shape, scale=scale) for _ in range(count)]


def types() -> Any:
    return importlib.import_module("tilelang.language")


# Sparse attention


@case("deepseek_v32/sparse_mla_fwd.py")
def sparse_mla_fwd(m: Any) -> None:
    q, kv = normal(BF16, 1, 2048, 128, 576), normal(BF16, 1, 8192, 1, 576)
    chosen = indices(2048, 1, 2048, 1, 2048)
    chosen[..., 0] = 0  # A query sees no later key.
    m.sparse_mla_fwd(q, kv, chosen, 128, 512, 64, 2048)


@case("deepseek_v32/sparse_mla_bwd.py")
def sparse_mla_bwd(m: Any) -> None:
    q, kv = normal(BF16, 1, 1024, 64, 576), normal(BF16, 1, 8192, 1, 576)
    do, chosen = normal(BF16, 1, 1024, 64, 512), indices(1024, 1, 1024, 1, 1024)
    lse, delta = uniform(F32, 1, 1024, 64) + 10, normal(F32, 1, 1024, 64)
    m.bwd(q, kv, do, chosen, lse, delta, zeros(F32, *kv.shape), 64, 512, 64, 1024)


@case("deepseek_v32/fp8_lighting_indexer.py")
def fp8_lighting_indexer(m: Any) -> None:
    starts = zeros(torch.int32, 4096)
    q, k = normal(FP8, 4096 * 32, 64), normal(FP8, 8192, 64)
    m.mqa_attn_return_logits(q, k, uniform(F32, 8192), normal(F32, 4096, 32), starts, starts + 8192)


@case("deepseek_v4/sparse_attn_fwd_sm90.py")
def sparse_attn_v4(m: Any) -> None:
    q, kv = normal(BF16, 1, 1024, 64, 512), normal(BF16, 1, 4096, 512)
    kernel = m.sparse_attn_fwd(1, 64, 1024, 4096, 512, 512)
    kernel(q, kv, indices(4096, 1, 1024, 512), normal(BF16, 64))


@case("deepseek_nsa/example_tilelang_nsa_fwd.py")
def nsa_fwd(m: Any) -> None:
    q, (k, v) = normal(F16, 2, 4096, 16, 128), several(2, F16, 2, 4096, 1, 128)
    chosen = indices(64, 2, 4096, 1, 16)
    chosen[..., 0] = 0
    m.native_sparse_attention(q, k, v, chosen, dim=128, is_causal=True, groups=16)


# Dense attention and decoding


@case("flash_attention/example_mha_fwd_bshd.py")
def mha_fwd(m: Any) -> None:
    kernel = m.flashattn(2, 32, 4096, 128, False, block_M=128, block_N=128, num_stages=1)
    kernel(*several(3, F16, 2, 4096, 32, 128))


@case("flash_attention/example_gqa_fwd_bshd.py")
def gqa_fwd(m: Any) -> None:
    kernel = m.flashattn(1, 64, 4096, 128, True, groups=16, num_stages=2)
    kernel(normal(F16, 1, 4096, 64, 128), *several(2, F16, 1, 4096, 4, 128))


@case("attention_sink/example_mha_sink_fwd_bhsd.py")
def sink_fwd(m: Any) -> None:
    kernel = m.flashattn(
        1, 32, 4096, 4096, 128, block_M=128, block_N=128, num_stages=2, threads=256
    )
    kernel(*several(3, F16, 1, 32, 4096, 128), normal(F16, 32))


@case("flash_attention/example_mha_bwd_bshd.py")
def mha_bwd(m: Any) -> None:
    shape = 8, 1024, 32, 64
    lse, delta = uniform(F32, 8, 32, 1024) + 10, normal(F32, 8, 32, 1024)
    gradients = zeros(F32, *shape), zeros(F16, *shape), zeros(F16, *shape)
    kernel = m.flashattn_bwd(8, 32, 1024, 64, False, 64, 64)
    kernel(*several(4, F16, *shape), lse, delta, *gradients)
    m.flashattn_bwd_postprocess(8, 32, 1024, 64)(gradients[0])


@case("flash_attention/example_mha_bwd_bshd.py")
def mha_bwd_preprocess(m: Any) -> None:
    m.flashattn_bwd_preprocess(8, 32, 1024, 64)(*several(2, F16, 8, 1024, 32, 64))


@case("deepseek_mla/example_mla_decode.py")
def mla_decode(m: Any) -> None:
    queries = normal(F16, 64, 128, 512), normal(F16, 64, 128, 64)
    keys = normal(F16, 64, 4096, 1, 512), normal(F16, 64, 4096, 1, 64)
    m.flashattn(64, 128, 1, 4096, 512, 64, 64, 64, 1, 576**-0.5)(*queries, *keys)


@case("flash_decoding/example_gqa_decode.py")
def gqa_decode(m: Any) -> None:
    q, mask = normal(F16, 8, 32, 128), indices(2, 8, 8192, 8).to(torch.uint8)
    kernel = m.flashattn(8, 32, 8, 8192, 128, 128, 64, 8, 2, 128)
    kernel(q, *several(2, F16, 8, 8192, 8, 128), mask)


# The gated delta rule: one sequence of 32,768 tokens, with 8 heads of 128, in chunks of 64

GDN = 1, 32768, 8, 128, 128


def tokens(count: int, width: int = 128) -> list[Tensor]:
    return several(count, BF16, 1, 32768, 8, width, scale=0.05)


def states(count: int) -> list[Tensor]:
    return several(count, BF16, 1, 512, 8, 128, 128, scale=0.05)


def gates() -> Tensor:
    return -uniform(F32, 1, 512, 64, 8).cumsum(2).view(1, 32768, 8) / 16


def gdn_types(**more: str) -> dict[str, Any]:
    names = {"input": "bfloat16", "output": "bfloat16", "accum": "float32", **more}
    return {f"{role}_dtype": getattr(types(), name) for role, name in names.items()}


def gated(**options: Any) -> dict[str, Any]:
    return {"chunk_size": 64, "threads": 128, **gdn_types(gate="float32"), **options}


def stateful(**options: Any) -> dict[str, Any]:
    return gated(state_dtype=types().float32, **options)


@case("gdn/example_chunk_delta_h.py")
def gdn_delta_h(m: Any) -> None:
    flags = {"use_initial_state": True, "store_final_state": True, "save_new_value": True}
    options = stateful(use_g=True, block_DK=32, block_DV=32, num_stages=2, **flags)
    kernel = m.tilelang_chunk_gated_delta_rule_fwd_h(*GDN, **options)
    kernel(*tokens(3), gates(), normal(BF16, 1, 8, 128, 128))


@case("gdn/example_chunk_delta_bwd.py")
def gdn_delta_bwd(m: Any) -> None:
    options = stateful(scale=128**-0.5, block_DV=32, num_stages=1)
    kernel = m.tilelang_chunk_gated_delta_rule_bwd_dhu(*GDN, **options)
    kernel(*tokens(3), gates(), *several(2, BF16, 1, 8, 128, 128), *tokens(2))


@case("gdn/example_chunk_o.py")
def gdn_o(m: Any) -> None:
    options = gated(scale=128**-0.5, use_g=True, block_DK=128, block_DV=128, num_stages=1)
    m.tilelang_chunk_fwd_o(*GDN, **options)(*tokens(3), *states(1), gates())


@case("gdn/example_chunk_o_bwd.py")
def gdn_o_bwd(m: Any) -> None:
    kernel = m.tilelang_chunk_o_bwd_dqkwg(*GDN, **stateful(scale=128**-0.5))
    kernel(*tokens(3), *states(1), gates(), *tokens(1), *states(1), *tokens(2))


@case("gdn/example_chunk_scaled_dot_kkt.py")
def gdn_kkt(m: Any) -> None:
    kernel = m.tilelang_chunk_scaled_dot_kkt_fwd(*GDN[:4], threads=128, num_stages=2)
    kernel(*tokens(1), uniform(BF16, *GDN[:3]), gates())


@case("gdn/example_wy_fast.py")
def gdn_wy(m: Any) -> None:
    kernel = m.tilelang_recompute_w_u_fwd(*GDN, **gated(block_DV=32, num_stages=3))
    kernel(*tokens(2), uniform(BF16, *GDN[:3]), gates(), *tokens(1, 64))


@case("gdn/example_wy_fast_bwd_split.py")
def gdn_wy_bwd(m: Any) -> None:
    kernel = m.tilelang_wy_fast_bwd(*GDN, **stateful(block_DK=32, block_DV=32))
    kernel(*tokens(2), uniform(BF16, *GDN[:3]), gates(), *tokens(1, 64), *tokens(2))


@case("gdn/example_cumsum.py")
def gdn_cumsum(m: Any) -> None:
    options = {"reverse": True, "input_dtype": types().float32}
    m.tilelang_chunk_local_cumsum_scalar(1, 32768, 32, **options)(normal(F32, 1, 32768, 32))


# Linear attention and Mamba

LINEAR = 8, 1024, 32, 128


@case("linear_attention/example_linear_attn_fwd.py")
def linear_attn_fwd(m: Any) -> None:
    kernel = m.tl_fused_chunk_fwd_kernel(*LINEAR, 128)
    kernel(*several(3, F16, *LINEAR, scale=0.1), zeros(F32, *LINEAR))


@case("linear_attention/example_linear_attn_bwd.py")
def linear_attn_bwd(m: Any) -> None:
    kernel = m.tl_fused_chunk_bwd_kernel(*LINEAR, 128)
    kernel(*several(4, F16, *LINEAR, scale=0.1), *(zeros(F32, *LINEAR) for _ in range(3)))


@case("linear_attention/example_retention_fwd.py")
def retention_fwd(m: Any) -> None:
    m.chunk_retention_fwd_kernel(*LINEAR, 128)(*several(3, F16, *LINEAR, scale=0.1))


def steps_and_decays() -> tuple[Tensor, Tensor]:
    steps = uniform(F32, 4, 80, 16, 256) / 16
    return steps.to(F16), -steps.cumsum(3).to(F16)


@case("linear_attention/example_mamba_chunk_scan.py")
def mamba_chunk_scan(m: Any) -> None:
    cb, x = normal(F16, 4, 16, 1, 256, 256), normal(F16, 4, 4096, 80, 64)
    c, earlier = normal(F16, 4, 4096, 1, 128), normal(F16, 4, 16, 80, 64, 128)
    m.chunk_scan_fwd(cb, x, *steps_and_decays(), c, earlier, normal(F16, 80))


@case("linear_attention/example_mamba_chunk_state.py")
def mamba_chunk_state(m: Any) -> None:
    b, x = normal(F16, 4, 4096, 1, 128), normal(F16, 4, 4096, 80, 64)
    m.chunk_state_fwd(b, x, *steps_and_decays(), block_N=128, num_stages=4)


# Products


@case("gemm/example_gemm.py")
def gemm(m: Any) -> None:
    m.matmul(*several(2, F16, 8192, 8192), 128, 128, 32)


@case("gemm/example_gemm.py")
def gemm_small(m: Any) -> None:
    m.matmul(*several(2, F16, 1024, 1024), 128, 128, 32)


@case("gemm/example_gemm_persistent.py")
def gemm_persistent(m: Any) -> None:
    m.matmul_persistent(*several(2, F16, 4096, 4096), 128, 256, 64, 256, 3)


@case("gemm_splitk/example_tilelang_gemm_splitk.py")
def gemm_splitk(m: Any) -> None:
    m.matmul(*several(2, F16, 4096, 4096), zeros(F32, 4096, 4096), 128, 128, 32, 4)


@case("gemm_splitk/example_tilelang_gemm_splitk_vectorize_atomicadd.py")
def gemm_splitk_tile(m: Any) -> None:
    m.matmul(*several(2, F16, 1024, 1024), zeros(F32, 1024, 1024), 128, 128, 32, 4)


@case("gemm_streamk/example_tilelang_gemm_streamk.py")
def gemm_streamk(m: Any) -> None:
    t, tiles = types(), (m.BLOCK_SIZE_M, m.BLOCK_SIZE_N, m.BLOCK_SIZE_K)
    operands = m.A, m.B, zeros(F32, m.m, m.n), m.streamk_tiles
    m.tl_matmul_streamk(*operands, *tiles, False, True, t.float16, t.float32, t.float32, 2, 64)


@case("gemm_fp8/example_tilelang_gemm_fp8.py")
def gemm_fp8(m: Any) -> None:
    m.matmul(*several(2, FP8, 4096, 4096, scale=0.25), 128, 128, 64, types().float8_e4m3fn)


@case("gemm_fp8/example_tilelang_gemm_fp8_2xAcc.py")
def gemm_fp8_two_sums(m: Any) -> None:
    m.matmul(*several(2, FP8, 4096, 4096, scale=0.25), 128, 128, 64, types().float8_e4m3fn)


@case("deepseek_deepgemm/example_deepgemm_fp8_2xAcc.py")
def deepgemm(m: Any) -> None:
    t, scales = types(), (uniform(F32, 4096, 32), uniform(F32, 32, 32))
    m.tl_gemm(*several(2, FP8, 4096, 4096), *scales, 128, t.float8_e4m3fn, t.bfloat16, t.float32)


@case("dequantize_gemm/example_dequant_gemm_fp4_hopper.py")
def gemm_fp4(m: Any) -> None:
    t, codes = types(), indices(256, 4096, 2048).to(torch.uint8)
    kernel = m.matmul(4096, 4096, 4096, t.float16, t.float16, t.float32)
    kernel(normal(F16, 4096, 4096, scale=0.1), codes)


@case("blocksparse_gemm/example_blocksparse_gemm.py")
def gemm_blocksparse(m: Any) -> None:
    mask = indices(2, 32, 32, 128).bool()
    m.blocksparse_matmul(*several(2, F16, 4096, 4096), mask, 128, 128, 32, 2, 128, True)


@case("convolution/example_convolution.py")
def convolution(m: Any) -> None:
    images, weights = normal(F16, 32, 64, 64, 128), normal(F16, 3, 3, 128, 128)
    m.convolution(images, weights, 1, 1, 1, 64, 128, 32, 3, 256)


@case("gemv/example_gemv.py")
def gemv(m: Any) -> None:
    m.splitk_gemv_vectorized_tvm(normal(F16, 8192), normal(F16, 8192, 8192), 2, 32)


@case("gemv/example_gemv.py")
def gemv_reducer(m: Any) -> None:
    m.gemv_alloc_reducer(normal(F16, 16384, 4096), normal(F16, 4096))


# Hand-written roles


@case("warp_specialize/example_warp_specialize_gemm_barrierpipe_stage2.py")
def roles_gemm(m: Any) -> None:
    m.matmul(*several(2, F16, 4096, 4096), 128, 128, 64)


@case("warp_specialize/example_warp_specialize_gemm_copy_0_gemm_1.py")
def roles_gemm_one_slot(m: Any) -> None:
    m.matmul_warp_specialize_copy_0_gemm_1(*several(2, F16, 4096, 4096), 128, 128, 64)


@case("deepseek_v32/sparse_mla_fwd_pipelined.py")
def roles_sparse_mla(m: Any) -> None:
    q, kv = normal(BF16, 1, 1024, 128, 576), normal(BF16, 1, 8192, 1, 576)
    start = zeros(torch.int32, 1) + 4096
    m.sparse_mla_fwd(q, kv, indices(4096, 1, 1024, 1, 2048), start, 128, 512, 64, 2048, 1)


# Kernels that wait for memory


@case("deepseek_mhc/example_mhc_post.py")
def mhc_post(m: Any) -> None:
    mixes, residual = normal(F32, 4096, 4, 4), normal(BF16, 4096, 4, 2560)
    gains, x = normal(F32, 4096, 4), normal(BF16, 4096, 2560)
    m.mhc_post_tilelang(mixes, residual, gains, x, zeros(BF16, 4096, 4, 2560), 4, 2560)


@case("deepseek_mhc/example_mhc_pre.py")
def mhc_pre_gemm(m: Any) -> None:
    operands = normal(BF16, 4096, 16384), normal(F32, 24, 16384)
    m.mhc_pre_gemm_sqrsum_tilelang(*operands, zeros(F32, 4096, 24), zeros(F32, 4096), 24, 16384)


@case("deepseek_mhc/example_mhc_pre.py")
def mhc_pre_fuse(m: Any) -> None:
    sums = normal(F32, 1, 2048, 24), uniform(F32, 1, 2048) + 16384
    given = *sums, normal(F32, 3), normal(F32, 24), normal(BF16, 2048, 4, 4096)
    results = zeros(F32, 2048, 4), zeros(F32, 2048, 16), zeros(BF16, 2048, 4096)
    m.mhc_pre_big_fuse_tilelang(*given, *results, 4096, 1e-6, 1e-6, 1e-6, 1.0, 10, 1, 4)


@case("elementwise/example_elementwise_add.py")
def elementwise_add(m: Any) -> None:
    m.elementwise_add(*several(2, F32, 4096, 4096), 32, 32, types().float32, types().float32, 128)


@case("norm/rms_norm.py")
def rms_norm(m: Any) -> None:
    m.rms_norm(normal(F32, 8192, 8192), 1)


@case("norm/layernorm.py")
def layernorm_fwd(m: Any) -> None:
    m._layernorm_fwd(8192, 4096)(normal(BF16, 8192, 4096), *several(2, BF16, 4096))


@case("online_softmax/online_softmax.py")
def softmax(m: Any) -> None:
    m.M = m.N = 8192
    m.softmax_kernel(normal(F16, 8192, 8192))


@case("cast/example_per_token_cast_to_fp8.py")
def cast_to_fp8(m: Any) -> None:
    m.per_token_cast_to_fp8(normal(F32, 8192, 8192), 8)


@case("deepseek_v4/act_quant.py")
def act_quant(m: Any) -> None:
    m.fp8_quant_kernel(normal(BF16, 8192, 8192))


@case("topk/example_topk.py")
def topk(m: Any) -> None:
    m.tl_topk(uniform(F32, 32768, 128), 6, blk_m=64)


if __name__ == "__main__":
    file, run = CASES[sys.argv[2]]
    run(load(Path(sys.argv[1], file)))
