"""`census`, on a small project whose tests end in every way."""

import json
import os
import select
import subprocess
import sys

import pytest

from tilelang_torch.__main__ import main

KERNELS = """
import tilelang
import tilelang.language as T
import torch

@tilelang.jit
def add(x, amount):
    n = T.dynamic("n")
    x: T.Tensor((n,), T.float32)
    y = T.empty((n,), T.float32)
    with T.Kernel(T.ceildiv(n, 64)) as tile:
        for i in T.Parallel(64):
            y[tile * 64 + i] = x[tile * 64 + i] + amount
    return y

@tilelang.jit
def for_blackwell(x):
    x: T.Tensor((8,), T.float32)
    with T.Kernel(1):
        T.alloc_tmem((8,), T.float32)

def check(size, amount=1):
    x = torch.randn(size, pin_memory=True).to("cuda")
    assert x.is_cuda and torch.cuda.is_available()
    torch.testing.assert_close(add(x, 1), x + amount)

if __name__ == "__main__":
    check(100)
"""
TESTS = """
import os
import pytest
import torch
from kernels import check, for_blackwell

def test_crash(): os._exit(9)
@pytest.mark.parametrize("size", range(1, 9))
def test_right(size): check(size)
def test_wrong(): check(8, 2)
def test_large(): check(2**22, 2)
def test_missing(): for_blackwell(torch.zeros(8).cuda())
def test_nothing(): pass
"""


def census(folder, *options):
    (folder / "kernels.py").write_text(KERNELS)
    (folder / "test_kernels.py").write_text(TESTS)
    out = folder / "census.json"
    command = [sys.executable, "-m", "tilelang_torch", "census", folder, "--out", out, *options]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return text, json.loads(out.read_text())


def test_each_case_gets_its_outcome_and_each_kernel_its_stages(tmp_path):
    text, found = census(tmp_path, "--on", "cpu", "--target", "gfx942", "--cases", "3")
    outcomes = [
        (name.split("::")[1].split("[")[0], x["outcome"]) for name, x in found["cases"].items()
    ]
    assert outcomes == [
        ("test_crash", "failed"),
        *[("test_right", "passed")] * 3,
        ("test_wrong", "wrong"),
        ("test_large", "compiled"),
        ("test_missing", "failed"),
        ("test_nothing", "without a kernel"),
    ]
    for line in "1 of 2    traced", "1 of 1    compiled for gfx942", "0 of 1    right":
        assert line in text
    assert "1 MissingName: T.alloc_tmem is not supported" in text


def test_a_script_is_one_case(tmp_path):
    text, found = census(tmp_path, "--scripts", "--on", "cpu")
    assert [each["outcome"] for each in found["cases"].values()] == ["passed"]
    assert "1 of 1    right" in text


UNRULY = """
import os, signal, subprocess
import pytest

def test_exits(): os._exit(0)
def test_stops(): pytest.exit("enough")
def test_hangs():
    signal.alarm(0)
    with open(os.path.dirname(__file__) + "/pipe", "w") as pipe:
        subprocess.run(["sh", "-c", "echo; exec sleep 60"], stdout=pipe)
def test_last(): pass
"""


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_no_case_is_lost_and_no_process_is_left(tmp_path, is_interrupted):
    (tmp_path / "test_unruly.py").write_text(UNRULY)
    os.mkfifo(tmp_path / "pipe")
    command = [sys.executable, "-m", "tilelang_torch", "census", tmp_path, "--seconds", "2"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
        os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as pipe,
    ):
        assert select.select([pipe], [], [], 60)[0] and pipe.read(1) == b"\n"
        if is_interrupted:
            process.terminate()
        text = process.communicate(timeout=30)[0].decode()
        assert select.select([pipe], [], [], 5)[0] and pipe.read() == b""
    assert ("interrupted" if is_interrupted else "2 failed, 1 timed out, 1 without") in text


def test_a_file_that_cannot_be_written_is_an_error_before_any_case(tmp_path, capsys):
    with pytest.raises(SystemExit, match="No such file"):
        main(["census", __file__, "--on", "cpu", "--out", str(tmp_path / "missing/census.json")])
    assert not capsys.readouterr().out


def test_a_folder_without_tests_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match=r"has no test_\*.py"):
        main(["census", str(tmp_path)])


@pytest.mark.parametrize("option", ["--on", "--target"])
def test_an_unknown_target_is_an_error(option):
    with pytest.raises(SystemExit, match="sm_9"):
        main(["census", __file__, option, "sm_9"])
