"""TileLang's names that mean nothing to this compiler: hints, and intrinsics that it lacks."""

import difflib
import re
from collections.abc import Iterable

from .errors import TraceError

HINTS = frozenset(
    {
        *("assume", "annotate_l2_hit_ratio", "annotate_min_blocks_per_sm"),
        *("annotate_restrict_buffers", "annotate_compile_flags", "annotate_pass_configs"),
        *("disable_warp_group_reg_alloc", "no_set_max_nreg", "set_max_nreg"),
        *("annotate_producer_reg_dealloc", "annotate_consumer_reg_alloc"),
        *("inc_max_nreg", "dec_max_nreg", "fence_proxy_async", "func_attr", "evaluate"),
        *("pdl_sync", "pdl_trigger", "reads", "writes"),
        # Each asynchronous operation is complete where it stands, so these wait for nothing.
        *("ptx_commit_group", "ptx_wait_group", "tma_store_arrive", "tma_store_wait"),
        *("wait_wgmma", "warpgroup_arrive", "warpgroup_commit_batch", "warpgroup_wait"),
        *("warpgroup_fence_operand", "mbarrier_expect_tx"),
    }
)
"""They cannot change a result, so they are accepted and have no effect."""

_REMEDIES = {
    r"tma|cp_async|async_copy": "Use T.copy in a T.Pipelined loop.",
    r"gemm|mma|tcgen|tmem|dp4a": "Use T.gemm: the compiler picks the matrix instruction.",
    r"^ws|^WS|_ws_": "Leave it out: the compiler derives a schedule.",
    r"barrier": "Use T.alloc_barrier, T.mbarrier_arrive and T.mbarrier_wait_parity.",
    r"[Cc]luster|Scheduler": "Use plain T.Kernel launches, one after another.",
    r"warp|shfl|shuffle|allreduce|comm_reducer|_sync$|lane": "Use T.reduce_sum and its kin.",
    r"^handle$|match_buffer": "Annotate a T.Tensor, or use T.ptr and T.make_tensor.",
    r"extern|ptx|ptr": "Write it as a @T.macro on buffers.",
    r"^atomic": "Use T.atomic_add, T.atomic_max, T.atomic_min or T.atomic_or.",
    r"^(float|u?int|double)": "Pack the values into a type that docs/language.md lists.",
}


class MissingName(TraceError, AttributeError):
    def __init__(self, name: str, known: Iterable[str]) -> None:
        remedies = [remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, name)]
        remedies += [f"Did you mean T.{x}?" for x in difflib.get_close_matches(name, known, 1, 0.8)]
        remedy = remedies[0] if remedies else "docs/language.md lists what is."
        super().__init__(f"T.{name} is not supported. {remedy}")


def ignore(*arguments: object, **options: object) -> None:
    """Stands for each hint."""
