"""The marks that TileLang's users put on their tests. They need pytest once they are used."""

import functools
import importlib
import importlib.util
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

__all__ = [
    "main",
    "requires_cuda",
    "requires_cuda_compute_version",
    "requires_cuda_compute_version_eq",
    "requires_cuda_compute_version_ge",
    "requires_cuda_compute_version_gt",
    "requires_cuda_compute_version_le",
    "requires_cuda_compute_version_lt",
    "requires_cuda_or_cdna",
    "requires_gfx950",
    "requires_metal",
    "requires_package",
    "requires_rocm",
]


def main() -> None:
    """Runs the tests in the file that Python was started with."""
    sys.exit(importlib.import_module("pytest").main(sys.argv))


def _only_if(holds: bool, needed: str) -> Any:
    return importlib.import_module("pytest").mark.skipif(not holds, reason=f"needs {needed}")


def _has_gpu(is_amd: bool) -> bool:
    return torch.cuda.is_available() and bool(torch.version.hip) == is_amd


def _architecture() -> str:
    return str(torch.cuda.get_device_properties().gcnArchName)


def requires_cuda(test: Callable[..., object]) -> Any:
    return _only_if(_has_gpu(False), "an NVIDIA GPU")(test)


def requires_rocm(test: Callable[..., object]) -> Any:
    return _only_if(_has_gpu(True), "an AMD GPU")(test)


def requires_cuda_or_cdna(test: Callable[..., object]) -> Any:
    holds = _has_gpu(False) or (_has_gpu(True) and _architecture().startswith("gfx9"))
    return _only_if(holds, "an NVIDIA or a CDNA GPU")(test)


def requires_metal(test: Callable[..., object]) -> Any:
    return _only_if(False, "Metal")(test)


def requires_gfx950(test: Callable[..., object]) -> Any:
    holds = _has_gpu(True) and "gfx950" in _architecture()
    return _only_if(holds, "gfx950")(test)


def requires_package(*packages: str) -> Any:
    return _only_if(all(map(importlib.util.find_spec, packages)), " and ".join(packages))


def requires_cuda_compute_version(
    major_version: int, minor_version: int = 0, mode: str = "ge"
) -> Any:
    wanted = major_version, minor_version
    holds = _has_gpu(False) and getattr(operator, mode)(torch.cuda.get_device_capability(), wanted)
    return _only_if(holds, f"a compute capability {mode} {wanted}")


requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
