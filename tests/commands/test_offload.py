"""The HIP host path, `offload` and `selftest`, end to end through stand-ins for the GPUs."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import stand_ins
import tilelang_torch as tlt
from stand_ins import in_process
from support.helpers import (
    amid_nan,
    check_gemm,
    each,
    gemm,
    on,
    output_of,
    start_python,
    start_script,
)
from support.oracle import check_training
from tilelang_torch import _compiler
from tilelang_torch.__main__ import main
from tilelang_torch._base import accuracy
from tilelang_torch._base.cases import Sample
from tilelang_torch._base.family import Family
from tilelang_torch._base.state import offloading
from tilelang_torch._commands import selftest
from tilelang_torch._families import FAMILIES, SUBJECTS
from tilelang_torch._families.gemm.formulas import plain_gemm

# An MI300X, a smaller card of the same architecture, and one that we do not support.
DEVICES = "gfx942:sramecc+:xnack- 304  gfx942:sramecc+:xnack+ 2  gfx1030 48"


@pytest.fixture(scope="module")
def shared_process():
    with stand_ins.Process(
        TILELANG_TORCH_HIP_RUNTIME=stand_ins.hip_runtime(),
        TILELANG_TORCH_CUDA_DRIVER=stand_ins.cuda_driver(),
        STAND_IN_HIP_DEVICES=DEVICES,
    ) as process:
        yield process


@pytest.fixture
def process(request, lacking):
    stand_ins.require_compiler(getattr(request, "param", "gfx942"), lacking)
    return request.getfixturevalue("shared_process")


def hip():
    library = stand_ins.loaded("TILELANG_TORCH_HIP_RUNTIME")
    library.stand_in_take_journal.restype = library.launch_gemm.restype = ctypes.c_char_p
    return library


def journal(start=""):
    """The stand-in's lines since the last look."""
    lines = hip().stand_in_take_journal().decode().splitlines()
    return [line for line in lines if line.startswith(start)]


def randn(*shape):
    return torch.randn(shape).bfloat16()


def operands():
    """With a bias, like the first case of `selftest`, whose kernel these share."""
    return randn(64, 64), randn(64, 64).T, randn(64)


def current_device():
    device = ctypes.c_int()
    assert hip().hipGetDevice(ctypes.byref(device)) == 0
    return device.value


# ---- Offloading ----


@in_process
def test_a_call_goes_up_runs_and_brings_back_only_its_result(process):
    journal()
    with tlt.offload("hip"):
        check_gemm(*operands())
    *uploads, launch, download = (line for line in journal() if not line.startswith("load"))
    assert sorted(uploads) == ["upload 128"] + ["upload 8192"] * 3
    assert re.fullmatch(r"launch gemm on device 0 with \d+ blocks in the null stream", launch)
    assert download == "download 8192"
    assert hip().stand_in_allocations() == 0


@in_process
def test_views_keep_their_strides_and_overlaps_share_a_copy(process):
    a, b, bias = operands()
    with tlt.offload("hip"):
        check_gemm(amid_nan(a, offset=8, padding=8), b, bias)
        journal()
        rows = randn(96, 64)
        check_gemm(rows[:64], rows[32:].T, rows[5])
    assert sorted(journal("upload")) == ["upload 12288", "upload 8192"]


@in_process
def test_an_empty_operand_is_not_copied(process):
    a, b, bias = operands()
    journal()
    with tlt.offload("hip"):
        check_gemm(a[:, :0], b[:0], bias)
    assert sorted(journal("upload")) == ["upload 128", "upload 8192"]


@in_process
def test_the_setting_belongs_to_the_innermost_block_of_one_thread(process):
    def offloads():
        journal()
        check_gemm(*operands())
        return bool(journal("launch"))

    with tlt.simulate("gfx942"), tlt.offload("hip"):
        assert offloads()
        with tlt.simulate("gfx942"):
            assert not offloads()
        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(offloads).result()
        assert offloads()
    assert not offloads()


@in_process
def test_the_drop_in_trains(process):
    q, (k, v) = randn(2, 2, 70, 64), randn(2, 2, 1, 150, 64)  # As in `selftest`.
    journal()
    with tlt.offload("hip"):
        check_training(q, k, v, is_causal=True, enable_gqa=True)
    assert journal("launch flash_attn_backward")


def test_an_unknown_runtime_is_refused():
    with pytest.raises(RuntimeError, match=r"runtime is 'rocm'. Choose 'hip' or 'cuda'"):
        tlt.offload("rocm")


@pytest.mark.parametrize("process", ["sm_90a"], indirect=True)
@in_process
def test_cuda_maps_the_copies_and_restores_the_thread(process):
    driver = stand_ins.loaded("TILELANG_TORCH_CUDA_DRIVER")
    driver.take_journal.restype = ctypes.c_char_p
    with tlt.offload("cuda"):
        gemm(randn(64, 128), randn(64, 128).T)  # This stand-in runs nothing.
    steps = driver.take_journal().decode()
    assert steps.count("map of device memory") == steps.count("swizzle") > 0
    assert sorted(re.findall(r"upload (\d+)", steps)) == ["16384", "16384", "8192"]
    assert re.search(r"launch [\d ]+; wait; download 8192; all freed; restored$", steps)
    assert _compiler.Gpu("cuda").driver.startswith("CUDA 12.8 (")


# ---- Devices, streams, limits and errors ----


@in_process
def test_each_device_is_described(process):
    gpus = [_compiler.Gpu("hip", device) for device in range(3)]
    described = [(gpu.architecture, gpu.processors) for gpu in gpus]
    assert described == [("gfx942", 304), ("gfx942", 2), ("gfx1030", 48)]
    assert gpus[0].driver.startswith("HIP 7.0.0 (")
    with pytest.raises(RuntimeError, match=r"Simulated AMD Instinct \(gfx1030\), which .* not"):
        _compiler.Device("hip", 2)
    with pytest.raises(RuntimeError, match="HIP error 101"):
        _compiler.Device("hip", 3)


@in_process
def test_tiles_follow_the_number_of_compute_units(process):
    a, b, bias = randn(256, 64), randn(128, 64).T, randn(128)
    blocks = []
    for device in (0, 1):
        with offloading(_compiler.Device("hip", device)):
            check_gemm(a, b, bias)
        launch = journal("launch gemm")[-1]
        blocks.append(int(re.search(rf"on device {device} with (\d+) blocks", launch)[1]))
    assert blocks[0] > blocks[1]


@in_process
def test_a_call_leaves_the_current_device_as_it_was(process):
    assert hip().hipSetDevice(1) == 0
    with tlt.offload("hip"):
        check_gemm(*operands())
    assert "on device 0" in journal("launch")[-1]
    assert current_device() == 1
    assert hip().hipSetDevice(0) == 0


@in_process
def test_a_first_launch_is_captured_on_another_devices_stream_and_replayed(process):
    library, size = hip(), ctypes.c_size_t(8192)
    tensors = [randn(64, 64) for _ in range(3)]
    stream, *copies = (ctypes.c_void_p() for _ in range(4))
    hosts = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    assert library.hipSetDevice(1) == library.hipStreamCreate(ctypes.byref(stream)) == 0
    for copy, host in zip(copies, hosts, strict=True):
        assert library.hipMalloc(ctypes.byref(copy), size) == 0
        assert library.hipMemcpy(copy, host, size, 1) == 0
    assert library.hipSetDevice(0) == 0

    journal()
    library.stand_in_set_capturing(1)
    error = library.launch_gemm(1, stream, *copies, 1)
    unsafe_status = library.hipStreamSynchronize(stream)
    library.stand_in_set_capturing(0)
    assert (error, unsafe_status, library.hipGetLastError()) == (b"", 900, 900)
    load, launch = journal()
    assert load == "load on device 1"
    assert re.fullmatch(r"launch gemm on device 1 with \d+ blocks in a stream", launch)
    assert current_device() == 0

    # The launch still waits in its stream, so it sees whatever input precedes each run.
    assert library.hipSetDevice(1) == 0
    for run in (library.stand_in_replay, library.hipStreamSynchronize):
        tensors[0].copy_(randn(64, 64))
        assert library.hipMemcpy(copies[0], hosts[0], size, 1) == run(stream) == 0
        assert library.hipMemcpy(hosts[2], copies[2], size, 2) == 0
        accuracy.check(tensors[2], plain_gemm, *tensors[:2])
    assert [library.hipFree(copy) for copy in copies] == [0] * 3

    # The stand-in does notice a tensor that is not on the device.
    assert library.launch_gemm(1, None, *hosts, 1) == b""
    assert library.hipStreamSynchronize(None) == library.hipGetLastError() == 719
    assert library.hipSetDevice(0) == 0


@in_process
def test_a_grid_of_more_threads_than_32_bits_count_takes_several_launches(process):
    # Nothing waits for this stream, so nothing runs.
    stream, matrices = ctypes.c_void_p(), [ctypes.c_void_p(4096)] * 3
    assert hip().hipStreamCreate(ctypes.byref(stream)) == 0
    journal()
    assert hip().launch_gemm(0, stream, *matrices, 2**26 + 1) == b""
    blocks = [int(re.search(r"(\d+) blocks", line)[1]) for line in journal("launch")]
    assert len(blocks) > 1
    assert sum(blocks) % (2**26 + 1) == 0


@pytest.fixture
def small_grids(process):
    settings = {
        "TILELANG_TORCH_HIP_RUNTIME": stand_ins.hip_runtime(),
        "STAND_IN_HIP_MOST_BLOCKS": 5,
    }
    with stand_ins.Process(**settings) as other:
        yield other


def test_grids_past_a_lowered_limit_give_the_same_results(small_grids):
    small_grids.run(run_on_small_grids)


@in_process
def run_on_small_grids():
    q, (k, v) = randn(2, 6, 70, 64), randn(2, 2, 3, 150, 64)
    with tlt.offload("hip"):
        check_gemm(randn(11, 64, 64), randn(11, 64, 64).mT, randn(64))
        assert len(journal("launch gemm")) > 2
        check_training(q, k, v, is_causal=True, enable_gqa=True)
    assert len(journal("launch flash_attn ")) > 2


def test_importing_loads_no_runtime_so_a_forked_child_can(process):
    script = """
        import os
        assert os.environ["TILELANG_TORCH_HIP_RUNTIME"] not in open("/proc/self/maps").read()
        if os.fork() == 0:
            x = torch.ones(64, 64).bfloat16()
            with tlt.offload("hip"):
                print(torch.ops.tilelang.gemm(x, x.T, x[0]).unique().tolist(), flush=True)
            os._exit(0)
        os.wait()
    """
    settings = {"TILELANG_TORCH_HIP_RUNTIME": stand_ins.hip_runtime(), **process.cache}
    assert output_of(start_script(script, **settings)) == "[65.0]\n"


@each("function", ["hipMalloc", "hipMemcpy", "hipModuleLaunchKernel", "hipStreamSynchronize"])
@in_process
def test_a_failure_is_named_and_leaves_nothing_behind(process, function):
    hip().stand_in_fail_once(function.encode(), 2)
    with tlt.offload("hip"):
        with pytest.raises(
            RuntimeError, match=f"{function} failed with HIP error 2: .*out of memory"
        ):
            gemm(*operands())
        assert (hip().hipGetLastError(), hip().stand_in_allocations()) == (0, 0)
        check_gemm(*operands())


# ---- selftest ----


@in_process
def test_the_quick_selftest(process, tmp_path):
    journal()
    main(["selftest", "--quick", "--out", str(tmp_path / "report")])
    report = (tmp_path / "report").read_text()
    assert "gfx942, 304 processors" in report
    targets = [case.target for family in FAMILIES for case in family.quick]
    assert report.count(": passed, ") == targets.count(None) + targets.count("gfx942")
    assert "TFLOP/s" not in report
    assert re.search(r"- Compiler: .*clang version \d+(.|\n)*No kernel spills", report)
    launched = {line.split()[1] for line in journal("launch")}
    backward = {f"flash_attn_backward_{part}" for part in ("keys", "queries", "mask")}
    assert {"gemm", "flash_attn", "plan_mask_routes", *backward} <= launched
    assert hip().stand_in_allocations() == 0


@in_process
def test_the_selftest_reports_wrong_results_and_errors_and_goes_on(process, tmp_path):
    class Wrong(Sample):
        def run(self, inputs):
            return [super().run(inputs)[0].roll(1, 0)]

    right, wrong = (kind(SUBJECTS["gemm"], (70, 136, 200), bias=True) for kind in (Sample, Wrong))
    family = Family({}, {}, [], quick=[right, wrong], large=[right], timed=[right])
    hip().stand_in_fail_once(b"hipModuleLaunchKernel", 719)
    with (
        mock.patch.object(selftest, "FAMILIES", [family]),
        pytest.raises(SystemExit, match="2 of 4 cases failed"),
    ):
        main(["selftest", "--out", str(tmp_path / "report")])
    outcomes = re.findall(r"gemm .*?(?::| \|) (.*)", (tmp_path / "report").read_text())
    patterns = "FAILED: .* error 719", "FAILED: the error", "passed", r"[\d.]+ ms, \d+ TFLOP/s"
    assert all(re.match(*pair) for pair in zip(patterns, outcomes, strict=True)), outcomes


def test_the_selftest_explains_a_missing_gpu(tmp_path):
    process = start_python(
        *("-m", "tilelang_torch", "selftest", "--out", tmp_path / "report"),
        TILELANG_TORCH_HIP_RUNTIME=stand_ins.hip_runtime(),
        TILELANG_TORCH_CUDA_DRIVER=tmp_path / "absent.so",
        STAND_IN_HIP_DEVICES="none",
    )
    errors = process.communicate()[1]
    assert process.returncode == 1
    for text in (errors, (tmp_path / "report").read_text()):
        assert re.search(r"hip: .* finds no AMD GPU.*\s+cuda: .*absent.so", text)


@on("gpu")
def test_the_whole_selftest(place, tmp_path):
    output = output_of(start_python("-m", "tilelang_torch", "selftest", "--out", tmp_path / "r"))
    assert output.count("; results differ by ") >= sum(len(family.timed) for family in FAMILIES)
