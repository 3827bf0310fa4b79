"""A mixture-of-experts layer, from the router's choices to the weighted sum."""

from ..._base.cases import Sample
from ..._base.family import Family
from ..._base.flops import Count
from ..._base.library import Call
from . import autograd  # noqa: F401
from .operators import DIFFERENTIABLE, experts, experts_backward, experts_forward
from .references import REFERENCES
from .samples import BACKWARD, EXPERTS


def _product(call: Call, matrices: str) -> Count:
    """As if every chosen expert were on this rank."""
    return 2 * call["index"].numel() * call[matrices].shape[1] * call[matrices].shape[2]


def _forward_flops(call: Call) -> Count:
    return _product(call, "up") + _product(call, "down")


def _backward_flops(call: Call) -> Count:
    x, up, down = (call["wanted"] >> DIFFERENTIABLE.index(name) & 1 for name in ("x", "up", "down"))
    return (x + up) * _product(call, "up") + (1 + down) * _product(call, "down")


FAMILY = Family(
    references=REFERENCES,
    flops={
        experts: _forward_flops,
        experts_forward: _forward_flops,
        experts_backward: _backward_flops,
    },
    subjects=[EXPERTS],
    quick=[Sample(EXPERTS, (40, 72, 40, 3, 2))],
    large=[
        Sample(subject, (2000, 1032, 520, 8, 4), interleaved=interleaved)
        for subject in (EXPERTS, BACKWARD)
        for interleaved in (False, True)
    ],
)
