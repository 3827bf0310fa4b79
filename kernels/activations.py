"""The activations of a matrix product. Its operator takes the name of any function here."""

import math
from typing import Any

import tilelang_torch.language as T


@T.function
def relu(x: Any) -> Any:
    return 0.0 if x < 0 else x  # Unlike T.max, this keeps a NaN.


@T.function
def gelu(x: Any) -> Any:
    return x * (0.5 + 0.5 * T.erf(x * math.sqrt(0.5)))


@T.function
def gelu_tanh(x: Any) -> Any:
    return x * T.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


@T.function
def silu(x: Any) -> Any:
    return x * T.sigmoid(x)
