"""What TileLang's programs ask about the GPU."""

import torch

from .. import language
from .._jit.targets import resolve_target

__all__ = [
    "determine_fp8_type",
    "determine_target",
    "determine_torch_fp8_type",
    "get_target_compute_version",
    "parse_compute_version",
]


def determine_target(target: object = "auto", return_object: bool = False) -> str:
    """One of our targets."""
    return resolve_target(target)


def get_target_compute_version(target: object = None) -> str:
    """Such as "9.0". Any other vendor's device counts as that, whose features we give them all."""
    name = resolve_target(target)
    digits = name.removeprefix("sm_").rstrip("af") if name.startswith("sm_") else "90"
    return f"{digits[:-1]}.{digits[-1]}"


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor.rstrip("af"))


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> torch.dtype:
    dtype: torch.dtype = determine_fp8_type(fp8_format).as_torch()
    return dtype


def determine_fp8_type(fp8_format: str = "e4m3") -> language.dtype:
    """The 8-bit float that the device multiplies."""
    if fp8_format not in ("e4m3", "e5m2"):
        raise ValueError(f'fp8_format is {fp8_format!r}. Use "e4m3" or "e5m2".')
    if fp8_format == "e5m2":
        return language.dtype("float8_e5m2")
    is_mi300 = bool(torch.version.hip) and resolve_target(None) == "gfx942"
    return language.dtype("float8_e4m3fnuz" if is_mi300 else "float8_e4m3fn")
