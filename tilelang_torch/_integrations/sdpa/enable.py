"""The switch that brings PyTorch's own attention calls to our kernels."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..._base import switch
from ..._base.switch import Block, Options
from . import routes
from . import verify as _verify

_lock = threading.RLock()
_routing = ExitStack()
_verification: ExitStack | None = None


def enable(*, strict: bool = False, verify: bool = False) -> None:
    """Sends this process's SDPA, `flex_attention` and `varlen_attn` to our kernels.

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
            switch.blocks += (block,)
            _comply()
        yield
    finally:
        with _lock:
            switch.blocks = tuple(each for each in switch.blocks if each is not block)
            _comply()


def _switch_to(options: Options | None) -> None:
    """Inside a block of this thread's, it lasts until that block's end."""
    with _lock:
        if (own := switch.users_blocks().get(threading.get_ident())) is None:
            switch.outside_blocks = options
        else:
            own.options = options
        _comply()


def _comply() -> None:
    """Installs and removes what the switch now calls for."""
    global _verification
    asked = _asked_by(switch.innermost(_without_those_that_wait(switch.blocks)))
    switch.is_unanimous = all(asked) and switch.without_a_block() is not None
    if any(asked) and not switch.is_routed:
        _routing.push(routes.install())
        switch.is_routed = True
    elif switch.is_routed and not any(asked):
        switch.is_routed = False
        _routing.close()

    verifies = any(options and options.verify for options in _asked_by(switch.users_blocks()))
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
    return [block.options for block in innermost.values()] or [switch.outside_blocks]
