"""Builds the libraries with CMake. The project's metadata is in pyproject.toml."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD_FOLDER = ROOT / "build" / "release"


FIND_TORCH = """
import importlib.metadata
torch = importlib.metadata.distribution("torch")
print(torch.version, torch.locate_file("torch"))
"""


def find_torch() -> tuple[str, str] | None:
    """Its version and its folder. pip hides the user's own from a build, but not under -E."""
    for options in ([], ["-E"]):
        answer = subprocess.run([sys.executable, *options, "-c", FIND_TORCH], capture_output=True)
        if answer.returncode == 0:
            version, _, folder = os.fsdecode(answer.stdout).rstrip("\n").partition(" ")
            return version, folder
    return None


def torch_folder() -> str:
    found = find_torch()
    if found is None:
        sys.exit("tilelang_torch builds against PyTorch's headers. Install PyTorch 2.10 or later.")
    version, folder = found
    if tuple(int(number) for number in version.split(".")[:2]) < (2, 10):
        sys.exit(f"tilelang_torch needs PyTorch 2.10 or later, and this is {version}. Upgrade it.")
    return folder


class BuildWithCMake(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        package = Path(self.get_ext_fullpath("tilelang_torch._compiler")).resolve().parent
        # CMake and Ninja are beside the interpreter, whether or not its environment is active.
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])

        def cmake(*arguments: str | Path) -> None:
            subprocess.run(["cmake", *arguments], env={**os.environ, "PATH": path}, check=True)

        cmake(
            *("-S", ROOT, "-B", BUILD_FOLDER, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DTLT_TORCH_DIR={torch_folder()}",
            f"-DTLT_PACKAGE_DIR={package}",
        )
        cmake("--build", BUILD_FOLDER)


setup(
    setup_requires=[] if find_torch() else ["torch>=2.10"],
    ext_modules=[Extension("tilelang_torch._compiler", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
