"""FlexAttention: attention's programs, with the caller's functions and lists of blocks."""

from ..._base.family import Family
from ..attention import flops
from .operators import flex_backward, flex_forward
from .references import REFERENCES

FAMILY = Family(
    references=REFERENCES,
    flops={flex_forward: flops.attention, flex_backward: flops.attention},
    subjects=[],
    quick=[],
)
