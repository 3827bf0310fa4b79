"""The command line, the benchmarks and the README's example."""

import importlib.util
import re

import pytest
import torch

from support.helpers import ROOT, on, output_of, start_python
from tilelang_torch import _compiler
from tilelang_torch.__main__ import main
from tilelang_torch._base.cases import Sample, Subject
from tilelang_torch._families import SUBJECTS


@pytest.mark.parametrize(
    ("operator", "shape", "target", "suffixes"),
    [
        ("flash_attn", "4,32,4096,128", "gfx942", [".hip", ".hsaco"]),
        ("gemm", "4096,4096,4096", "sm_90a", [".cu", ".cubin"]),
        ("gemm", "64,64,64", "generic", [".cpp", ".so"]),
    ],
)
def test_inspect_writes_every_stage(tmp_path, capsys, lacking, operator, shape, target, suffixes):
    try:
        _compiler.toolchain(target)
    except RuntimeError as error:
        lacking(str(error))
    main(["inspect", operator, "--target", target, "--shape", shape, "--out", str(tmp_path)])

    source, binary = (tmp_path / (operator + suffix) for suffix in suffixes)
    assert f" tilelang_{operator}(" in source.read_text()
    assert binary.read_bytes().startswith(b"\x7fELF")
    assert len(list(tmp_path.glob(f"{operator}.*.tile"))) > 1
    assert (tmp_path / "report.txt").read_text() in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gemm --shape 1,2", "Give M,N,K"),
        ("gemm --shape 1,2,3 --causal", "--causal is an option of flash_attn"),
        ("flash_attn --shape 1,1,1,600", "up to 512"),
        ("flash_attn_backward --shape 1,1,1,300", "up to 256"),
        ("gemm --shape 1,2,3 --target gfx1030", "gfx1030.*gfx942"),
    ],
)
def test_inspect_explains_bad_arguments(words, message):
    with pytest.raises(SystemExit, match=message):
        main(["inspect", *words.split()])


def test_the_commands_take_a_subject_that_has_nothing_to_tune(tmp_path, capsys, monkeypatch):
    def sample(tensor, heads, length):
        out, sums = tensor(1, heads, length, 8), torch.ones_like(tensor(1, heads, length).float())
        rows = {"grad_out": out, "out": out, "maxima": sums, "sums": sums}
        return rows | {"sinks": tensor(heads), "unit": 1.0}

    operator = torch.ops.tilelang.flash_attn_sinks_backward.default
    monkeypatch.setitem(SUBJECTS, "sinks", Subject("sinks", operator, "heads,length", sample))
    main(["inspect", "sinks", "--target", "cpu", "--shape", "2,9", "--out", str(tmp_path)])
    assert {path.name for path in tmp_path.glob("*.txt")} == {"report.txt"}
    main(["warm", "sinks", "--card", "cpu", "--shape", "2,9-10", "--out", str(tmp_path / "warm")])
    assert " holds 1 " in capsys.readouterr().out
    with pytest.raises(SystemExit, match="nothing to tune"):
        main(["tune", "sinks", "--shape", "2,9", "--file", str(tmp_path / "tuning")])

    case = Sample(SUBJECTS["sinks"], (2, 9))
    inputs = case.inputs(torch.device("cpu"))
    (result,) = case.run(inputs)
    case.judge(inputs)([result])
    with pytest.raises(AssertionError, match="the error of dsinks"):
        case.judge(inputs)([-result])


def test_the_demo(capsys):
    main(["demo"])
    output = capsys.readouterr().out
    assert (output.count("first call"), output.count("error"), output.count("speed")) == (3, 3, 2)
    assert re.search(r"executed +[1-9]\d* MFMAs", output)


@on("cpu", "gpu")
def test_the_benchmarks(place, tmp_path, lacking):
    results, picture = tmp_path / "results.json", tmp_path / "speed.png"
    options = f"--device {place.device} --shape 1,4,64,64 --shape 64,64,64 --rounds 1 --json"
    suites = ["forward", "backward", "training", "mask", "decode", "gemm", "gradients", "host"]
    command = ROOT / "benchmarks/compare.py", *suites, *options.split(), results
    output = output_of(start_python(*command))
    assert len(re.findall(r"\dx \w+ +ours", output)) == 11
    assert "inference_mode" in output
    if importlib.util.find_spec("matplotlib") is None:
        lacking("the plot needs matplotlib")
    output_of(start_python(ROOT / "benchmarks/plot.py", results, picture))
    assert picture.read_bytes().startswith(b"\x89PNG")
