"""What `selftest` reports beside its rivals: here on the CPU, and with a mock of AITER."""

import io
import re
import sys
import textwrap

import pytest
import torch

from tilelang_torch._base import timing
from tilelang_torch._base.cases import Sample
from tilelang_torch._commands import report, selftest
from tilelang_torch._families import SUBJECTS
from tilelang_torch._families.attention.cases import Attention

# With the real one's layouts, defaults and demands.
AITER = """
    import torch

    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, deterministic=True,
        return_lse=False,
    ):
        assert q.is_contiguous() and not deterministic and return_lse == q.requires_grad
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal)
        return (out.transpose(1, 2), None) if return_lse else out.transpose(1, 2)
"""
TUNED_GEMM = """
    class tgemm:
        def mm(inp, weights, bias=None):
            return {}
"""
PRODUCT = Sample(SUBJECTS["gemm"], (24, 48, 64), torch.float32)
CASES = [PRODUCT] + [
    Attention((1, 2, 40, 32), torch.float32, causal=True, backward=backward)
    for backward in (None, "atomic")
]
MILLISECONDS = {"ours": 2, "PyTorch": 3, "AITER": 1}


@pytest.fixture
def speed_section(tmp_path, monkeypatch):
    """From the source of a package `aiter`, to the rows of the cases, and the whole section."""

    def race(calls, device, rounds=7):
        return {name: MILLISECONDS[name] / 1000 for name in calls}

    def section(cases, package=AITER, product="inp @ weights.T"):
        for name, text in {
            "aiter/__init__.py": package,
            "aiter/tuned_gemm.py": TUNED_GEMM.format(product),
            "amd_aiter-0.1.7.dist-info/METADATA": "Name: amd-aiter\nVersion: 0.1.7\n",
        }.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        monkeypatch.syspath_prepend(tmp_path)
        file = io.StringIO()
        failures = selftest.time_cases(report.Report(file), "hip", torch.device("cpu"), cases)
        assert failures == file.getvalue().count("FAILED")
        rows = [line for line in file.getvalue().splitlines() if line.startswith("| ")]
        return [row[2:-2].split(" | ") for row in rows], file.getvalue()

    monkeypatch.setattr(timing, "race", race)
    for name in ("aiter", "aiter.tuned_gemm"):
        monkeypatch.setitem(sys.modules, name, None)  # So that it is restored.
        del sys.modules[name]
    return section


def test_wins_and_losses_stand_beside_both_rivals(speed_section):
    (titles, *rows), text = speed_section(CASES)
    assert titles == ["Case", "Ours", "PyTorch", "AITER"]
    assert [row[0] for row in rows] == list(map(str, CASES))
    for _, ours, pytorch, aiter in rows:
        assert ours.startswith("2.000 ms")
        assert re.fullmatch(r"3.000 ms, .*; 1.50x; results differ by \S+e(-0[6-9]|\+00)", pytorch)
        assert re.fullmatch(r"1.000 ms, .*; \*\*0.50x, we lose\*\*; results differ by .*", aiter)
    assert "AITER 0.1.7 is installed" in text
    assert "slower than PyTorch in 0 of 3" in text
    assert "slower than AITER in 3 of 3 cases, and at worst 0.50x" in text


@pytest.mark.parametrize(
    ("product", "cell"),
    [
        ("-inp @ weights.T", r".*; not comparable; results differ by 2.0e\+00"),
        ("open('/absent/a|b.so')", r"failed: FileNotFoundError: .* '/absent/a\\\|b.so'"),
    ],
)
def test_a_rivals_fault_is_shown_and_is_not_ours(speed_section, product, cell):
    (_, row), text = speed_section([PRODUCT], product=product)
    assert re.fullmatch(cell, row[3])
    assert "FAILED" not in text
    assert "than AITER" not in text


def test_a_result_that_no_rival_shares_fails(speed_section):
    class Wrong(Sample):
        def run(self, inputs):
            return [super().run(inputs)[0] * torch.nan]

    (_, row), _ = speed_section([Wrong(PRODUCT.subject, PRODUCT.shape, PRODUCT.dtype)])
    assert row[1] == "FAILED: our results differ from PyTorch's by nan and AITER's by nan"


@pytest.mark.parametrize(
    ("package", "line"),
    [("", "AITER is not installed."), ("1 / 0", "AITER cannot be imported: ZeroDivisionError")],
)
def test_without_a_working_aiter(speed_section, package, line):
    (titles, _), text = speed_section([PRODUCT], package)
    assert titles == ["Case", "Ours", "PyTorch"]
    assert line in text


@pytest.mark.parametrize(
    ("home", "text", "shown"),
    [
        ("/mnt/Ann Lee", "(/mnt/Ann Lee/x.so)\n  in /mnt/Ann Lee", r"(\~/x.so) in \~"),
        ("/root", "/rootfs/x.so and /opt/root/x.so", "/rootfs/x.so and /opt/root/x.so"),
        ("/", "/opt/rocm / 2", "/opt/rocm / 2"),
    ],
)
def test_the_report_leaves_out_the_home_folder(monkeypatch, home, text, shown):
    monkeypatch.setenv("HOME", home)
    assert report.quoted(text) == shown
