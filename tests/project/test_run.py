"""What `./run` tells the owner of an AMD GPU who lacks a PyTorch that we support."""

import runpy

import pytest

from support.helpers import ROOT, each


@each("installed", ["", "2.9.1+rocm6.4"])
def test_the_advice_is_a_rocm_build_that_is_new_enough(tmp_path, installed):
    provide_torch = runpy.run_path(str(ROOT / "run"))["provide_torch"]
    provide_torch.__globals__.update(
        AMD_GPU_DRIVER=tmp_path, about_torch=lambda *_: installed, install=pytest.fail
    )
    with pytest.raises(SystemExit, match=r"'torch>=2\.10' --torch-backend=rocm7\."):
        provide_torch()
