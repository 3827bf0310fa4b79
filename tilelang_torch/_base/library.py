"""Loads the operators, and has the handle through which their Python kernels are registered."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

TORCH_RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])
_EXTENSION = Path(__file__).parents[1] / "libtilelang_ops.so"

if TORCH_RELEASE < (2, 10):
    raise ImportError(
        f"tilelang_torch needs PyTorch 2.10 or later, and this is {torch.__version__}. "
        "Upgrade it as https://pytorch.org/get-started describes."
    )
if not _EXTENSION.exists():
    raise ImportError(
        f"tilelang_torch is not built: {_EXTENSION} is missing. "
        "Run `./run build` in the repository, and use .venv/bin/python."
    )
torch.ops.load_library(str(_EXTENSION))
library = torch.library.Library("tilelang", "FRAGMENT")

Call = dict[str, Any]
"""An operator's arguments, by their names in the schema."""


def named(operator: Any, arguments: Sequence[Any] = ()) -> Call:
    """A call's arguments, with the defaults that the dispatcher leaves out."""
    names, defaults = _parameters_of(operator)
    return dict(zip(names, (*arguments, *defaults[len(arguments) :]), strict=True))


def in_order(operator: Any, call: Call) -> list[Any]:
    """The reverse. It passes over the names that the operator lacks."""
    return list(map(call.get, *_parameters_of(operator)))


def names_of(operator: Any) -> list[str]:
    return _parameters_of(operator)[0]


@cache
def _parameters_of(operator: Any) -> tuple[list[str], list[Any]]:
    parameters = operator._schema.arguments
    return [each.name for each in parameters], [each.default_value for each in parameters]


def register_fake(operator: Any, fake: Callable[[Call], Any]) -> None:
    """A single meta tensor brings a call to the fake kernel, which must not accept the mixture."""

    def kernel(*arguments: Any) -> Any:
        call = named(operator, arguments)
        devices = {name: x.device for name, x in call.items() if isinstance(x, Tensor)}
        if len(set(devices.values())) > 1:
            public_name = operator._opname.removesuffix("_forward")
            places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
            raise RuntimeError(f"{public_name}: {places}. Move them to one device.")
        return fake(call)

    torch.library.register_fake(operator, kernel, lib=library)


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: Any) -> Any:
    """An operator that is written in Python, and that a compiler takes for one node."""
    library.define(schema, tags=tags)
    operator = getattr(torch.ops.tilelang, schema.partition("(")[0]).default
    library.impl(operator, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=library)
    return operator
