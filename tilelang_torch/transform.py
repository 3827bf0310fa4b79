"""The keys of `pass_configs`. They name TileLang's passes, so here they have no effect."""

__all__ = ["PassConfigKey"]


class _Keys(type):
    def __getattr__(cls, name: str) -> str:
        prefix, _, rest = name.lower().partition("_")
        if not name.isupper() or prefix not in ("tl", "tir", "cuda"):
            raise AttributeError(f"PassConfigKey has no {name}. Keys start with TL_ or TIR_.")
        return f"{prefix}.{rest}"


class PassConfigKey(metaclass=_Keys):
    """Has every key, such as `TL_ENABLE_FAST_MATH`, which is "tl.enable_fast_math"."""
