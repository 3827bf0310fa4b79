"""TileLang's other home for these names."""

from ..profiler import TensorSupplyType
from ..testing import torch_assert_close

__all__ = ["TensorSupplyType", "torch_assert_close"]
