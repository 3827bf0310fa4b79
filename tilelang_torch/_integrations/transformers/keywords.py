"""The keywords that transformers' models give to an attention function, and what becomes of each.

A model hands its own spare keywords down to every layer, so most are not meant for attention.
"""

from collections.abc import Container, Mapping
from typing import Any

OBEYED = frozenset(
    {
        *("dropout", "scaling", "is_causal", "sliding_window", "softcap", "position_bias"),
        *("s_aux", "sinks", "indices"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    }
)

WITHOUT_EFFECT = frozenset(
    {
        # The layer has applied these to the query, the key or the mask.
        *("position_ids", "cache_position", "position_embeddings", "seq_idx", "use_cache"),
        # These choose what the model returns, or how its loss is scaled.
        *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
        *("logits_to_keep", "labels", "shift_labels", "num_items_in_batch"),
        "deterministic",  # `torch.use_deterministic_algorithms` decides that.
    }
)

REFUSED = frozenset({"block_indices"})
"""A layer that passes one may withhold its mask, and with it the padding."""


def check(layer: object, options: Mapping[str, Any], named: Container[str] | None) -> None:
    """`named` holds the words in the layer's code and in its eager attention, if they are known."""
    for name, value in options.items():
        if value is None or name in OBEYED or name in WITHOUT_EFFECT:
            continue
        if named is None or name in named or name in REFUSED:
            raise TypeError(
                f"{type(layer).__name__} gives its attention the keyword `{name}`, which "
                'attn_implementation="tilelang" does not implement. Use "eager" for this model.'
            )
