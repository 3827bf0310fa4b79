"""TileLang's other home for T.GemmWarpPolicy."""

from ..language import GemmWarpPolicy

__all__ = ["GemmWarpPolicy"]
