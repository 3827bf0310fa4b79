"""Streams, graphs, threads and devices, on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.helpers import check_attention, flash_attn, gemm, on, output_of, start_script
from tilelang_torch._base import accuracy
from tilelang_torch._families.attention.formulas import plain_attention
from tilelang_torch._families.gemm.formulas import plain_gemm

pytestmark = on("gpu")


def test_a_side_stream_sees_the_work_queued_on_it(place):
    q, new = place.randn(2, 1, 2, 200, 64)
    flash_attn(q, q, q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        out = flash_attn(q.copy_(new), q, q)
    torch.cuda.synchronize()
    accuracy.check(out, plain_attention, new, new, new)


def test_a_first_call_during_capture_replays_on_new_input(place):
    # No other test has this head size, so its kernel is loaded during the capture.
    q, weight = place.randn(1, 2, 200, 88), place.randn(88, 40)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flash_attn(q, q, q)
        product = gemm(out, weight)
    q.copy_(place.randn(*q.shape))
    graph.replay()
    accuracy.check(out, plain_attention, q, q, q)
    accuracy.check(product, plain_gemm, out, weight)


def test_new_threads_load_and_launch(place):
    q = place.randn(1, 2, 200, 104)
    for _ in ("load", "launch"):
        with ThreadPoolExecutor(1) as pool:
            out = pool.submit(flash_attn, q, q, q).result()
        accuracy.check(out, plain_attention, q, q, q)


def test_a_call_follows_its_tensors_to_another_device(place):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    q = place.randn(1, 2, 200, 64).to("cuda:1")
    assert check_attention(q, q, q).device == q.device
    assert torch.cuda.current_device() == 0


def test_a_child_forked_after_the_import_can_use_the_gpu(place):
    script = """
        import os
        if os.fork() == 0:
            x = torch.ones(8, 64, device="cuda", dtype=torch.float16)
            print(torch.ops.tilelang.gemm(x, x.T).sum().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_of(start_script(script)).strip() == "4096.0"
