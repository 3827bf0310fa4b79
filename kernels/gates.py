"""What an expert does between its products: activation(gate) * change_up(up).

Each of the two is a list of these functions and those of activations.py.
"""

from typing import Any

import tilelang_torch.language as T


@T.function
def at_most(x: Any, limit: T.float32) -> Any:
    return limit if x > limit else x  # As in PyTorch, a NaN stays, and the limit has a slope of 1.


@T.function
def within(x: Any, limit: T.float32) -> Any:
    return limit if x > limit else -limit if x < -limit else x


@T.function
def plus(x: Any, offset: T.float32) -> Any:
    return x + offset


@T.function
def swish(x: Any, alpha: T.float32) -> Any:
    return x * T.sigmoid(alpha * x)
