"""Puts our passes into Inductor's pipeline, and tells its caches what they depend on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

from ..hooks import cache_tag
from . import policy
from .attention import lower_attention, lowered_call
from .products import lower_products


@dataclass(frozen=True)
class Pass(CustomGraphPass):
    lower: Callable[[Graph, bool, bool], None]
    force: bool
    report: bool
    earlier: tuple[Callable[[Graph], None], ...]
    """The user's own passes, whose place in the pipeline this one took."""

    def __call__(self, graph: Graph) -> None:
        for each in self.earlier:
            each(graph)
        self.lower(graph, self.force, self.report)

    def uuid(self) -> Any:
        """None, if a pass of the user's has no key, turns the caches off as that pass would."""
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.earlier]
        return None if None in keys else (cache_tag(), self.force, policy.circumstances(), *keys)


def options(force: bool, report: bool) -> dict[str, Any]:
    # The second runs after Inductor's own patterns, which thus see the graph that they expect.
    places = {"pre_grad_custom_pass": lower_attention, "post_grad_custom_post_pass": lower_products}
    result: dict[str, Any] = {
        place: Pass(lower, force, report, _as_tuple(getattr(config, place)))
        for place, lower in places.items()
    }
    # Before PyTorch 2.13, AOTAutograd's cache sees the graph that our first pass leaves.
    result["unsafe_marked_cacheable_functions"] = {
        **config.unsafe_marked_cacheable_functions,
        f"{lowered_call.__module__}.{lowered_call.__name__}": cache_tag(),
    }
    if report:  # A cached graph goes through no pass.
        result.update(fx_graph_cache=False, fx_graph_remote_cache=False)
    return result


def _as_tuple(setting: Any) -> tuple[Any, ...]:
    if setting is None:
        return ()
    return tuple(setting) if isinstance(setting, list | tuple) else (setting,)
