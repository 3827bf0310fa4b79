"""Compares two tensors element by element, as TileLang's users specify it."""

from dataclasses import dataclass

import torch
from torch import Tensor

_USUAL = 0.01


@dataclass(frozen=True)
class Tolerances:
    """None stands for a value that the user has not given."""

    atol: float | None = None
    rtol: float | None = None
    max_mismatched_ratio: float | None = None

    @property
    def are_given(self) -> bool:
        return self != Tolerances()

    def check(
        self,
        found: Tensor,
        wanted: Tensor,
        name: str,
        other: str = "the reference",
        usual_share: float = _USUAL,
        equal_nan: bool = True,
    ) -> None:
        """Without a given share, `usual_share` may miss, if each row holds as a whole."""
        if found.shape != wanted.shape:
            raise AssertionError(
                f"{name} has shape {tuple(found.shape)}, but {other} has {tuple(wanted.shape)}"
            )
        atol, rtol = (_USUAL if value is None else value for value in (self.atol, self.rtol))
        share = usual_share if self.max_mismatched_ratio is None else self.max_mismatched_ratio
        pair = found.detach(), wanted.detach().to(found.device)
        ours, theirs = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in pair)
        errors = (ours - theirs).abs()
        if not any(x.is_floating_point() or x.is_complex() for x in pair):
            errors = errors.maximum((pair[0].long() != pair[1].long()).double())  # Beyond 2**53.
        else:
            errors = errors.masked_fill(
                (ours == theirs) | (ours.isnan() & theirs.isnan() & equal_nan), 0
            )
        allowed = atol + rtol * theirs.abs().nan_to_num(0, 0)
        differs = ~(errors <= allowed)

        def require_none(wrong: Tensor, fault: str) -> None:
            if wrong.any():
                first = tuple(wrong.nonzero()[0].tolist())
                raise AssertionError(
                    f"{name} differs from {other} in {int(differs.sum())} of {differs.numel()} "
                    f"elements, and {fault}. At {first} it has {ours[first].item():g}, against "
                    f"{theirs[first].item():g}."
                )

        if differs.sum() > share * differs.numel():
            require_none(differs, f"{share:.2%} may")
        require_none(~errors.isfinite(), "a NaN or an infinity is among them")
        if self.max_mismatched_ratio is None:
            error, allowance = (
                torch.linalg.vector_norm(x, dim=-1, keepdim=True) for x in (errors, allowed)
            )
            require_none(differs & (error > allowance), "a row as a whole misses the tolerance")
