"""New processes with other settings, which start quickly: each is forked just after the import."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch", "tilelang_torch"])


def new_process(**environment):
    """An executor with one worker, which has loaded no kernel and no vendor's library."""
    settings = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    return ProcessPoolExecutor(1, _context, _start, (settings,))


def run_alone(function, *arguments, **environment):
    with new_process(**environment) as process:
        return process.submit(function, *arguments).result(timeout=600)


def _start(settings):
    os.environ.clear()
    os.environ.update(settings)
    torch.set_num_threads(1)
    gc.freeze()  # To visit the imported objects would copy their pages.
    gc.set_threshold(100_000)
