"""What the operators' rules for `torch.vmap` share."""

from collections.abc import Sequence

from torch import Tensor

Dimensions = Sequence[int | None]


def mapped_first(tensor: Tensor, dimension: int | None, rank: int) -> Tensor:
    """The mapped dimension, of size 1 if the tensor has none, and then `rank` others."""
    if dimension is None:
        return with_rank(tensor, rank + 1)
    tensor = tensor.movedim(dimension, 0)
    return tensor[(slice(None), *(None,) * (rank + 1 - tensor.dim()))]


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())] if tensor.dim() < rank else tensor
