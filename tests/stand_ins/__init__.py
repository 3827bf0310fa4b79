"""Builds the stand-ins for vendors' libraries, and runs tests in a process that has them."""

import ctypes
import fcntl
import functools
import importlib
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from support.helpers import CACHE_VARIABLE, ROOT
from support.processes import new_process
from tilelang_torch import _compiler

FOLDER = Path(__file__).parent
PACKAGE = Path(_compiler.__file__).parent
SHARED_CACHE = Path(os.environ[CACHE_VARIABLE])  # A test may go on to name another.


def build(name, *patterns):
    """A library from the sources that match. The workers of one run share it."""
    sources = sorted(path for pattern in patterns for path in FOLDER.glob(pattern))
    folder = SHARED_CACHE / "stand-ins"
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    library, core = folder / name, PACKAGE / "libtilelang_core.so"
    newest = max(path.stat().st_mtime for path in (core, *sources, *FOLDER.rglob("*.h")))
    with (folder / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists() or library.stat().st_mtime < newest:
            # As one file, the standard headers are read once.
            source = "".join(f'#include "{path}"\n' for path in sources)
            source += f'const char* stand_in_python = R"({sys.executable})";'
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{ROOT}/csrc", f"-Wl,-rpath,{PACKAGE}"]
            inputs = ["-x", "c++", "-", f"-L{PACKAGE}", "-ltilelang_core"]
            command = [_compiler.toolchain("generic").name, *flags, *inputs, "-o", library]
            subprocess.run(command, input=source, text=True, check=True)
    return library


def hip_runtime():
    return build("libamdhip64.so", "hip/*.cpp", "rocm_pytorch.cpp")


def cuda_driver():
    return build("libcuda.so.1", "cuda_driver.cpp")


def full_disk():
    return build("libfull_disk.so", "full_disk.cpp")


def compiler(path, shell_line):
    """Writes a C++ compiler that first runs a line of shell. Gives the setting that selects it."""
    path.write_text(f'#!/bin/sh\n{shell_line}\nexec "{_compiler.toolchain("generic").name}" "$@"\n')
    path.chmod(0o700)
    return {"TILELANG_TORCH_CXX": path}


def require_compiler(target, lacking):
    """A stand-in replaces a GPU, not its compiler."""
    try:
        _compiler.toolchain(target)
    except RuntimeError as error:
        lacking(str(error))


def loaded(variable):
    """The library that the process was told to use."""
    return ctypes.CDLL(os.environ[variable])


class Process:
    """An interpreter with other settings. A process binds to a vendor's library only once."""

    def __init__(self, **environment):
        # The stand-in finds a code object's source in the cache, where no rival's build may win.
        self.cache = {CACHE_VARIABLE: f"{SHARED_CACHE}/process {os.getpid()}"}
        # Any real GPU is hidden from PyTorch, whose tensors a stand-in could not reach.
        environment = {"CUDA_VISIBLE_DEVICES": -1, "HIP_VISIBLE_DEVICES": -1, **environment}
        self.pool = new_process(**self.cache | environment)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.pool.shutdown()

    def run(self, test, **arguments):
        """Calls a module's function there."""
        if failure := self.pool.submit(_call, test.__module__, test.__name__, arguments).result():
            pytest.fail(failure, pytrace=False)


def in_process(test):
    """Runs a test in the Process that is its `process` fixture, where that argument is None."""

    @functools.wraps(test)
    def send(process, **arguments):
        process.run(test, process=None, **arguments)

    return send


def _call(module, name, arguments):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None
