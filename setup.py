"""Builds the libraries with CMake. The project's metadata is in pyproject.toml."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD_FOLDER = ROOT / "build" / "release"


def require_torch() -> None:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        sys.exit(
            "tilelang_torch builds against your own PyTorch, and this environment has none. "
            "Install it, then pass --no-build-isolation to pip; or use ./run, which does both."
        )
    if tuple(int(number) for number in version.split(".")[:2]) < (2, 10):
        sys.exit(f"tilelang_torch needs PyTorch 2.10 or later, and this is {version}. Upgrade it.")


class BuildWithCMake(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        require_torch()
        package = Path(self.get_ext_fullpath("tilelang_torch._compiler")).resolve().parent
        # CMake and Ninja are beside the interpreter, whether or not its environment is active.
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])

        def cmake(*arguments: str | Path) -> None:
            subprocess.run(["cmake", *arguments], env={**os.environ, "PATH": path}, check=True)

        cmake(
            *("-S", ROOT, "-B", BUILD_FOLDER, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DTLT_PACKAGE_DIR={package}",
        )
        cmake("--build", BUILD_FOLDER)


setup(
    ext_modules=[Extension("tilelang_torch._compiler", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
