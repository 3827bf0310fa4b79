"""`torch.compile(backend="tilelang")`, which is Inductor with two more passes."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from ..._base.imports import after_import

NAME = "tilelang"


def inductor_options(*, force: bool = False, report: bool = False) -> dict[str, Any]:
    """The options with which Inductor, in `torch.compile` or ahead of time, uses our kernels.

    With `force`, it does so even where PyTorch is faster. With `report`, it bypasses its caches,
    and says on standard error what it lowered and why it left the rest.
    """
    from . import passes  # Inductor takes seconds to import.

    for name, value in {"force": force, "report": report}.items():
        if not isinstance(value, bool):
            raise TypeError(f"{NAME}: the option {name} is {value!r}. Give True or False.")
    return passes.options(force, report)


def compile_graph(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Takes Inductor's modes and options, and ours as "tilelang.force" and "tilelang.report"."""
    from torch._inductor import config

    theirs = dict(options or {})
    ours = {name: theirs.pop(f"{NAME}.{name}", False) for name in ("force", "report")}
    for name in theirs:
        if name.startswith(NAME):
            raise ValueError(f"{NAME} has no option {name!r}. Give {NAME}.force or {NAME}.report.")
    inductor = torch._TorchCompileInductorWrapper(mode, theirs, dynamic=None)
    with config.patch(inductor.config):  # Our passes follow any that the options hold.
        inductor.apply_options(inductor_options(**ours))
    return inductor(graph, inputs)


def _release_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


vars(compile_graph)["reset"] = _release_cuda_graphs  # `torch.compiler.reset()` calls it.


def _register(registry: ModuleType) -> None:
    """Gives a checkout the entry point that an installation has.

    `register_backend` would not do: Dynamo calls it after it has imported us for that entry point,
    and a second call raises.
    """
    from importlib.metadata import EntryPoint

    entry_point = EntryPoint(NAME, f"{__name__}:compile_graph", "torch_dynamo_backends")
    registry._BACKENDS.setdefault(NAME, entry_point)


after_import("torch._dynamo.backends.registry", _register)
