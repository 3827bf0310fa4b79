"""Decides, as a transformers model is loaded, how our attention can serve each of its parts.

transformers accepts any registered name for any model, and a model's layers then receive that
name's masks, whether or not they call that name's attention. So each part, which is the modules
that share a configuration, is judged by what its classes declare and by what their code mentions.
"""

import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import wraps
from types import FunctionType
from typing import Any, NoReturn

from torch.nn import Conv1d, Module

from . import keywords as keywords
from .code import Mentions, mentions, reads_variable
from .latents import defer_expansion

NAME = "tilelang"
"""Gives SDPA's masks: of bools, or None where `is_causal` says it all."""
WITH_EAGER_MASKS = "tilelang_eager_masks"
"""Gives eager attention's masks. It replaces `NAME` in a part that may depend on them."""

_WRONG_IN_EAGER = ("grounding-dino", "mm-grounding-dino", "nemotron_asr_streaming_encoder")
"""Model types whose eager attention misreads their own masks. No rule can find these."""

_SOFTMAX = frozenset({"softmax", "Softmax", "scaled_dot_product_attention", "MultiheadAttention"})


@dataclass
class _Part:
    config: Any
    models: list[Any] = field(default_factory=list)
    """Those that hold its layers, the outermost first."""
    layers: list[Module] = field(default_factory=list)

    @property
    def implementation(self) -> str | None:
        name: str | None = self.config._attn_implementation
        return name

    @property
    def attention_layers(self) -> list[Module]:
        return [layer for layer in self.layers if _calls_interface(type(layer))]


def check_on_loading(base: type[Any]) -> None:
    """`base` is `PreTrainedModel`, which offers no hook for this."""
    choose, finish, switch = (
        base.get_correct_attn_implementation,
        base.post_init,
        base.set_attn_implementation,
    )

    @wraps(choose)
    def get_correct_attn_implementation(model: Any, *arguments: Any, **options: Any) -> Any:
        name = choose(model, *arguments, **options)
        if name in (NAME, WITH_EAGER_MASKS) and _picks_layers_by_name(type(model), base):
            _refuse(model, "it builds its layers from its own table of implementations")
        return name

    @wraps(finish)
    def post_init(model: Any) -> None:
        _settle(_parts_of(model, base), base)
        finish(model)

    @wraps(switch)
    def set_attn_implementation(model: Any, *arguments: Any, **options: Any) -> None:
        parts = _parts_of(model, base)
        before = [part.implementation for part in parts]
        try:
            switch(model, *arguments, **options)
            _settle(parts, base)
        except ValueError:
            for part, name in zip(parts, before, strict=True):
                part.config._attn_implementation_internal = name
            raise

    base.get_correct_attn_implementation = get_correct_attn_implementation
    base.post_init = post_init
    base.set_attn_implementation = set_attn_implementation


def _parts_of(root: Any, base: type[Any]) -> list[_Part]:
    """The root's own comes first."""
    parts: dict[int, _Part] = {}

    def visit(module: Module, config: Any, model: Module) -> None:
        if hasattr(own := vars(module).get("config"), "_attn_implementation_internal"):
            config = own
        part = parts.setdefault(id(config), _Part(config))
        if isinstance(module, base):
            model = module
        else:
            part.layers.append(module)
        if model not in part.models:
            part.models.append(model)
        for child in module.children():
            visit(child, config, model)

    visit(root, root.config, root)
    return list(parts.values())


def _settle(parts: list[_Part], base: type[Any]) -> None:
    """Raises, or leaves each part that asked for our attention with masks that it reads rightly."""
    ours = [part for part in parts if part.implementation in (NAME, WITH_EAGER_MASKS)]
    root = parts[0].models[0]
    if ours and any(part.config.model_type in _WRONG_IN_EAGER for part in parts):
        _refuse(root, "its eager attention misreads its masks, so ours cannot equal it")
    if _only_takes_masks(ours, base) and not _is_being_built_into_another(root, base):
        _refuse(root, "its layers compute attention themselves")
    for part in ours:
        if not _reads_sdpa_masks(part, base):
            part.config._attn_implementation_internal = WITH_EAGER_MASKS
    for part in ours:
        _check_keywords(part)
        _tell_layers(part, parts[0].config)
        for kind in {type(layer) for layer in part.attention_layers}:
            defer_expansion(kind, (NAME, WITH_EAGER_MASKS))
        if _mask_makers(part) and any(_may_get_masks_from(part, other) for other in parts):
            part.config._attn_implementation_internal = WITH_EAGER_MASKS


def _may_get_masks_from(maker: _Part, other: _Part) -> bool:
    """Whether another part, which needs eager attention's masks, may be handed the maker's."""
    if other.implementation not in ("eager", WITH_EAGER_MASKS):
        return False
    return not maker.attention_layers or other.models[0] in maker.models


def _check_keywords(part: _Part) -> None:
    for kind in {type(layer) for layer in part.attention_layers}:
        for keyword in keywords.REFUSED & _forward(kind).strings:
            _refuse(part.models[0], f"{kind.__name__} needs an attention that takes `{keyword}`")


def _only_takes_masks(parts: list[_Part], base: type[Any]) -> bool:
    """Whether they would take our masks, and never call our attention."""
    kinds = {kind for part in parts for kind in _kinds_of_layer(part, base)}
    return (
        not any(map(_calls_interface, kinds))
        and any(map(_computes_attention, kinds))
        and any(map(_mask_makers, parts))
    )


def _is_being_built_into_another(model: Any, base: type[Any]) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "__init__")
    return any(isinstance(owner, base) and owner is not model for owner in owners)


def _refuse(model: Any, reason: str) -> NoReturn:
    raise ValueError(
        f'{type(model).__name__} does not support attn_implementation="{NAME}": {reason}. '
        "Load it with its default implementation. If it is part of a larger model, give a "
        "dictionary with an implementation for each sub-configuration."
    )


def _reads_sdpa_masks(part: _Part, base: type[Any]) -> bool:
    """A class that declares SDPA or FlashAttention copes with no mask, and sets `is_causal`."""
    kinds = _kinds_of_layer(part, base)
    return (
        all(model._supports_sdpa or model._supports_flash_attn for model in part.models)
        and not any(map(_computes_attention, kinds))
        and _knows_if_causal(part)
        and not _spreads_padding(part)
        # Code that singles out SDPA expects eager attention's masks under another name.
        and not any("sdpa" in _forward(kind).strings for kind in {*kinds, *map(type, part.models)})
    )


def _knows_if_causal(part: _Part) -> bool:
    """Whether `is_causal` can stand in for a mask that is left out."""
    layers = [
        layer for layer in part.attention_layers if "is_causal" not in _forward(type(layer)).strings
    ]
    if not all(hasattr(layer, "is_causal") for layer in layers):
        return False
    if any("is_causal" in _forward(type(model)).strings for model in part.models):
        return True
    makers = " ".join(_mask_makers(part))
    is_causal = "causal" in makers and "bidirectional" not in makers
    return not (is_causal and layers) or any(layer.is_causal for layer in layers)


def _spreads_padding(part: _Part) -> bool:
    """Whether a convolution may carry the results of left padding, which sees no key, to tokens.

    Those results are zeros under SDPA's masks, and the mean of the values under eager attention's.
    """
    convolving = {
        type(layer)
        for layer in part.layers
        if any(
            isinstance(child, Conv1d) and child.kernel_size != (1,) for child in layer.children()
        )
    }
    is_blind = any(not reads_variable(kind, "forward", "mask") for kind in convolving)
    return is_blind and any("causal" in name for name in _mask_makers(part))


def _tell_layers(part: _Part, outermost: Any) -> None:
    """Leaves on each attention layer what a call cannot find out for itself."""
    layers = part.attention_layers
    # Offsets describe the row of tokens that the outermost model takes, so they concern its text
    # model's self-attention alone. An encoder-decoder takes two rows.
    takers = []
    if not outermost.is_encoder_decoder and _is_text_model(part, outermost):
        takers = [layer for layer in layers if getattr(layer, "is_causal", False)]
        if not takers and not getattr(part.config, "is_decoder", False):
            takers = layers
    for layer in layers:
        code = _forward(type(layer))
        is_cross = getattr(layer, "is_cross_attention", False)
        vars(layer)["_tilelang_takes_offsets"] = layer in takers and not is_cross
        vars(layer)["_tilelang_words"] = frozenset(code.strings | code.parameters)


def _is_text_model(part: _Part, outermost: Any) -> bool:
    return (
        type(part.config) is type(outermost.get_text_config(decoder=True))
        and hasattr(part.config, "vocab_size")
        and part.models[0].main_input_name == "input_ids"
    )


def _kinds_of_layer(part: _Part, base: type[Any]) -> set[type]:
    kinds: set[type] = {type(layer) for layer in part.layers}
    for model in part.models:
        # A subclass may yet replace the layers that its base class has built.
        if not type(model).__module__.startswith("transformers."):
            kinds.update(_buildable([type(model)], base, own_only=True))
    return kinds


def _buildable(kinds: Iterable[type], base: type[Any], own_only: bool = False) -> set[type]:
    """The kinds of layer that the constructors name, at any depth. A model speaks for itself."""
    found: set[type] = set()
    waiting = list(kinds)
    while waiting:
        for value in _unpacked(mentions(waiting.pop(), "__init__").values):
            is_layer = isinstance(value, type) and issubclass(value, Module)
            if not is_layer or issubclass(value, base) or value in found:
                continue
            if not (own_only and value.__module__.startswith("transformers.")):
                found.add(value)
                waiting.append(value)
    return found


def _unpacked(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value.values() if type(value) is dict else [value]


def _picks_layers_by_name(model: type, base: type[Any]) -> bool:
    return any(
        type(value) is dict and "eager" in value and NAME not in value
        for kind in (model, *_buildable([model], base))
        for value in mentions(kind, "__init__").values
    )


def _mask_makers(part: _Part) -> set[str]:
    """The names of the functions by which it asks transformers for masks."""
    return {
        value.__name__
        for kind in {type(module) for module in (*part.models, *part.layers)}
        for value in _forward(kind).values
        if isinstance(value, FunctionType) and value.__module__ == "transformers.masking_utils"
    }


def _calls_interface(kind: type) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _forward(kind).names


def _computes_attention(kind: type) -> bool:
    """Whether it takes a mask and a softmax, and leaves neither to the attention interface."""
    code = _forward(kind)
    return (
        not _calls_interface(kind)
        and any("mask" in name for name in code.parameters)
        and bool(_SOFTMAX & (code.names | mentions(kind, "__init__").names))
    )


def _forward(kind: type) -> Mentions:
    return mentions(kind, "forward")
