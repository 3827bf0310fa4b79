"""The switch that brings PyTorch's own attention calls to our kernels."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from . import _routes, _switch, _verify
from ._switch import Block, Options

_lock = threading.RLock()
_routing = ExitStack()
_verification: ExitStack | None = None


def enable(*, strict: bool = False, verify: bool = False) -> None:
    """Sends every `scaled_dot_product_attention` of this process to our kernels.

    With `strict`, a call that would be handed to PyTorch raises. With `verify`, each new kernel's
    first result is checked against PyTorch's. Calling it again only changes these options.
    """
    _switch_to(Options(strict, verify))


def disable() -> None:
    """Restores everything that `enable()` changed. Another thread's open block stays on."""
    _switch_to(None)


@contextmanager
def enabled(*, strict: bool = False, verify: bool = False) -> Iterator[None]:
    """`enable()` for a block, after which the earlier state returns.

    Every thread's attention is ours while any block is open. `strict` binds only this thread.
    """
    with inside(Block(Options(strict, verify))):
        yield


@contextmanager
def inside(block: Block) -> Iterator[None]:
    """Blocks may end in any order."""
    try:
        with _lock:
            _switch.blocks += (block,)
            _comply()
        yield
    finally:
        with _lock:
            _switch.blocks = tuple(each for each in _switch.blocks if each is not block)
            _comply()


def _switch_to(options: Options | None) -> None:
    """Inside a block of this thread's, it lasts until that block's end."""
    with _lock:
        if (own := _switch.users_blocks().get(threading.get_ident())) is None:
            _switch.outside_blocks = options
        else:
            own.options = options
        _comply()


def _comply() -> None:
    """Installs and removes what the switch now calls for."""
    global _verification
    asked = _asked_by(_switch.innermost(_without_those_that_wait(_switch.blocks)))
    _switch.is_unanimous = all(asked) and _switch.without_a_block() is not None
    if any(asked) and not _switch.is_routed:
        _routing.push(_routes.install())
        _switch.is_routed = True
    elif _switch.is_routed and not any(asked):
        _switch.is_routed = False
        _routing.close()

    verifies = any(options and options.verify for options in _asked_by(_switch.users_blocks()))
    if verifies and _verification is None:
        checks = ExitStack()
        checks.enter_context(_verify.new_kernels())
        _verification = checks
    elif _verification is not None and not verifies:
        _verification.close()
        _verification = None


def _without_those_that_wait(blocks: tuple[Block, ...]) -> list[Block]:
    """A GPU's backward runs on a thread of autograd's, while its caller waits.

    A recomputation there is as good as inside the caller's blocks, and must overrule them as it
    does on a CPU, since compiled code is shared by all threads.
    """
    in_regions = {block.thread for block in blocks if block.is_region}
    others = {block.thread for block in blocks} - in_regions
    frames = sys._current_frames() if in_regions and others else {}
    waiting = {
        thread
        for thread in others & frames.keys()
        if frames[thread].f_code.co_name == "_engine_run_backward"
    }
    return [block for block in blocks if block.thread not in waiting]


def _asked_by(innermost: dict[int, Block]) -> list[Options | None]:
    return [block.options for block in innermost.values()] or [_switch.outside_blocks]
