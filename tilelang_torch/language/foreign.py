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
    }
)
"""They cannot change a result, so they are accepted and have no effect."""

_REMEDIES = {
    r"tma|cp_async|async_copy|im2col|(commit|wait)_group": "Use T.copy in a T.Pipelined loop.",
    r"gemm|mma|tcgen|tmem|dp4a": "Use T.gemm: the compiler picks the matrix instruction.",
    r"barrier|^ws|^WS|_ws_": "Leave it out: the compiler derives roles, barriers and waits.",
    r"[Cc]luster|sync_grid|Scheduler": "Use plain T.Kernel launches, one after another.",
    r"warp|shfl|shuffle|allreduce|comm_reducer|_sync$|lane": "Use T.reduce_sum and its kin.",
    r"extern|import_source|ptx|ptr|address_of|make_tensor": "Write it as a @T.macro on buffers.",
    r"^atomic": "Only T.atomic_add exists.",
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
