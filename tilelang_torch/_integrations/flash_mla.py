"""FlashMLA's interface, on our operators."""

from typing import Any

from torch import Tensor

from .._families.mla.operators import mla_append, mla_decode, mla_sparse_prefill


def get_mla_metadata(*arguments: Any, **options: Any) -> tuple[None, None]:
    """Gives what FlashMLA's callers pass on as `tile_scheduler_metadata` and `num_splits`.

    Every call plans its own work on the device, so there is nothing in them to go stale.
    """
    return None, None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object = None,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A decoding step of multi-head latent attention. Gives the result and its log-sum-exp.

    `q` is (batch, tokens, heads, size), and `k_cache` is (pages, page size, 1, size). The first
    `head_dim_v` columns of a key are also its value. With `indices`, which is (batch, tokens,
    chosen), a token sees those slots of the cache, and neither the table nor the lengths are read.
    """
    if is_fp8_kvcache != (k_cache.element_size() == 1):
        raise ValueError(
            f"flash_mla_with_kvcache: is_fp8_kvcache is {is_fp8_kvcache}, and k_cache has dtype "
            f"{k_cache.dtype}. Set it for a cache of bytes, and for no other."
        )
    results: tuple[Tensor, Tensor] = mla_decode(
        q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, causal, indices
    )
    return results


def flash_mla_sparse_fwd(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill. Gives the result, each row's largest score, and its log-sum-exp.

    `q` is (tokens, heads, size), `kv` is (keys, 1, size) and `indices` is (tokens, 1, chosen).
    An index outside `kv` stands for no key.
    """
    results: tuple[Tensor, Tensor, Tensor] = mla_sparse_prefill(q, kv, indices, sm_scale, d_v)
    return results


def append_to_mla_cache(
    k_cache: Tensor, rows: Tensor, slots: Tensor, head_dim_v: int = 512
) -> None:
    """Writes `rows`, which is (tokens, size), to `slots` of the cache. A slot of -1 is skipped.

    For a cache of bytes it also finds the scales, and rounds.
    """
    mla_append(k_cache, rows.detach(), slots, head_dim_v)
