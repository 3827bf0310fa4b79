"""FlexAttention: attention's programs, with the caller's functions and lists of blocks."""

from ..._base.cases import Sample
from ..._base.family import Family
from ..attention import flops
from .operators import flex_backward, flex_forward
from .references import REFERENCES
from .samples import BACKWARD, FORWARD

FAMILY = Family(
    references=REFERENCES,
    flops={flex_forward: flops.attention, flex_backward: flops.attention},
    subjects=[],
    quick=[],
    large=[Sample(subject, (2, 2, 700, 128)) for subject in (FORWARD, BACKWARD)],
)
