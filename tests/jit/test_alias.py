"""`alias_tilelang`. It lasts for a process, so each test has its own."""

import importlib
import sys

import pytest

import tilelang_torch as tlt
from support.processes import run_alone


def imports_the_usual_modules():
    tlt.alias_tilelang()
    tlt.alias_tilelang()
    import tilelang
    import tilelang.language as T
    from tilelang.carver.template import MatmulTemplate
    from tilelang.contrib import nvcc
    from tilelang.jit import JITKernel
    from tilelang.profiler import do_bench
    from tvm import DataType, tirx

    tilelang.set_log_level("WARNING")
    assert (T.copy, tilelang.jit, JITKernel) == (tlt.language.copy, tlt.jit, tlt.JITKernel)
    assert T.gemm is not tlt.language.gemm
    assert do_bench is tlt.profiler.do_bench and tirx.Select is T.Select
    assert DataType("float16").bits == 16
    assert nvcc.parse_compute_version(nvcc.get_target_compute_version("sm_80")) == (8, 0)
    with pytest.raises(T.TraceError, match=r"test_alias.py:\d+: tilelang.carver.template.Matmul"):
        MatmulTemplate(M=1)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tilelang.language.gemm")
    with pytest.raises(T.TraceError, match=r"test_alias.py:\d+: T.handle is not supported"):
        T.handle()
    return callable(T.gemm)


def test_the_usual_imports_give_our_names_and_the_others_raise_when_used():
    assert run_alone(imports_the_usual_modules)


def beside_an_installation(folder, is_imported):
    sys.path.insert(0, folder)
    if is_imported:
        importlib.import_module("tilelang")
    with pytest.raises(RuntimeError, match="already imported" if is_imported else "replace=True"):
        tlt.alias_tilelang(replace=is_imported)
    if not is_imported:
        tlt.alias_tilelang(replace=True)
    return importlib.import_module("tilelang").__version__


def test_an_installed_tilelang_is_hidden_only_on_request(tmp_path):
    (tmp_path / "tilelang.py").write_text("__version__ = 'theirs'")
    assert run_alone(beside_an_installation, str(tmp_path), True) == "theirs"
    assert run_alone(beside_an_installation, str(tmp_path), False) != "theirs"
