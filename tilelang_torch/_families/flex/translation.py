"""Plays a tape on tensors whose elements are expressions, and so finds the kernel's functions.

PyTorch itself resolves each call to ATen's operators, promotes the types, and decomposes the
operators that `terms` lacks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from . import terms
from .naming import follows_scores, new_names, shortened, with_definitions
from .operators import flex_forward
from .tape import Constant, Input, Load, Result, Step, Untranslatable

_SYNONYMS = {
    "true_divide": "div",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "shift_left": "bitwise_left_shift",
    "shift_right_arithmetic": "bitwise_right_shift",
    "logical_and": "bitwise_and",
    "logical_or": "bitwise_or",
    "logical_xor": "bitwise_xor",
    "logical_not": "bitwise_not",
}
_FILLING = {"new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like"}
_MOVING = {"alias", "clone", "view", "_unsafe_view", "unsqueeze", "squeeze", "expand", "select"}
_MOVING |= {"slice", "permute", "t", "transpose", "broadcast_in_dim", "lift_fresh", "view_of"}
_FOLDS = {"sum": "add", "any": "bitwise_or", "all": "bitwise_and"}
_FOLDS |= {"amax": "clamp_min", "amin": "clamp_max", "prod": "mul"}
_FOLDS |= {"max": "maximum", "min": "minimum"}


class Symbolic(Tensor):
    """Element i is `texts[places[i]]`."""

    texts: list[str]
    places: Tensor

    @staticmethod
    def __new__(cls: Any, texts: list[str], places: Tensor, dtype: torch.dtype) -> "Symbolic":
        self: Symbolic = Tensor._make_wrapper_subclass(cls, places.shape, dtype=dtype)
        self.texts, self.places = texts, places
        return self

    def __init__(self, *_: Any) -> None:
        pass

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        return _apply(operator, arguments, options or {})


def _symbolic(texts: list[str], shape: Sequence[int], dtype: torch.dtype) -> Symbolic:
    return Symbolic(list(map(shortened, texts)), torch.arange(len(texts)).view(tuple(shape)), dtype)


def _texts(value: Any, shape: Sequence[int], dtype: torch.dtype) -> list[str]:
    """Of a number or a tensor, broadcast and converted."""
    if isinstance(value, Symbolic):
        places = value.places.expand(tuple(shape)).flatten().tolist()
        return [terms.cast(value.texts[place], value.dtype, dtype) for place in places]
    if isinstance(value, Tensor):
        return [terms.literal(x, dtype) for x in value.expand(tuple(shape)).flatten().tolist()]
    return [terms.literal(value, dtype)] * torch.Size(shape).numel()


def _ones(value: Any) -> Any:
    return torch.ones(value.shape, dtype=value.dtype) if isinstance(value, Symbolic) else value


def _mapped(term: terms.Term, operands: Sequence[Any], like: Tensor, *dtypes: Any) -> Symbolic:
    """The operands have the result's dtype, unless `dtypes` gives theirs."""
    kinds = dtypes or [like.dtype] * len(operands)
    columns = (_texts(x, like.shape, kind) for x, kind in zip(operands, kinds, strict=True))
    return _symbolic(list(map(term, *columns)), like.shape, like.dtype)


def _terms_for(dtype: torch.dtype) -> dict[str, terms.Term]:
    return terms.OF_FLOATS if dtype.is_floating_point else terms.of_integers(dtype)


def _apply(operator: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    name = _SYNONYMS.get(operator._opname, operator._opname)
    if operator._schema.is_mutable or torch.Tag.nondeterministic_seeded in operator.tags:
        raise Untranslatable(operator._opname)
    if name in _MOVING:
        first = arguments[0]
        return Symbolic(first.texts, operator(first.places, *arguments[1:], **options), first.dtype)
    if operator.namespace not in ("aten", "prims"):
        raise Untranslatable(operator.name())
    if (parts := operator.decompose(*arguments, **options)) is not NotImplemented:
        return parts
    like = operator(*tree_map(_ones, tuple(arguments)), **tree_map(_ones, options))
    if name in _FILLING:
        return _mapped(str, [like], like)
    result = _elementary(name, arguments, options, like) if isinstance(like, Tensor) else None
    if result is None and operator in decomposition_table:
        result = decomposition_table[operator](*arguments, **options)
    if result is None or result is NotImplemented:
        raise Untranslatable(operator._opname)
    return result


def _elementary(name: str, arguments: Sequence[Any], options: dict[str, Any], like: Tensor) -> Any:
    """None where the operator must be decomposed."""
    table, dtype = _terms_for(like.dtype), like.dtype
    if name in ("_to_copy", "convert_element_type"):
        rounds = dtype in (torch.float16, torch.bfloat16) and dtype != arguments[0].dtype
        rounded = f"cast(cast({{}}, {str(dtype).removeprefix('torch.')}), float32)"
        return _mapped(rounded.format if rounds else str, arguments[:1], like)
    if name in terms.COMPARISONS:
        common = torch.result_type(*map(_ones, arguments))
        common = common if common.is_floating_point or common is torch.bool else torch.int64
        kinds = [
            x.dtype if isinstance(x, Tensor) and not common.is_floating_point else common
            for x in arguments
        ]
        return _mapped(terms.COMPARISONS[name], arguments, like, *kinds)
    if name == "where":
        return _mapped("select({}, {}, {})".format, arguments, like, torch.bool, dtype, dtype)
    if name in _FOLDS:
        source = (
            arguments[0] != 0
            if name in ("any", "all") and dtype is not torch.bool
            else arguments[0]
        )
        return _folded(table[_FOLDS[name]], source, [*arguments[1:2], options.get("dim")][0], like)
    if name == "clamp":
        result = arguments[0]
        for bound, side in zip(arguments[1:], ("clamp_min", "clamp_max"), strict=False):
            result = result if bound is None else _mapped(table[side], [result, bound], like)
        return result
    if name == "rsub":
        name, arguments = "sub", [arguments[1], arguments[0], *arguments[2:]]
    if name in ("add", "sub"):
        alpha = [*arguments[2:], options.get("alpha", 1)][0]
        second = arguments[1] if alpha == 1 else _mapped(table["mul"], [arguments[1], alpha], like)
        return _mapped(table[name], [arguments[0], second], like)
    if name == "div" and options.get("rounding_mode") is not None:
        name = f"{options['rounding_mode']}_divide"
    elif any(value is not None for value in options.values()):
        return None
    exact = terms.power(arguments[0], arguments[1], dtype) if name == "pow" else None
    term = exact or table.get(name)
    return None if term is None else _mapped(term, arguments, like)


def _folded(term: terms.Term, source: Symbolic, dims: Any, like: Tensor) -> Symbolic:
    dims = [dims] if isinstance(dims, int) else list(dims or range(source.dim()))
    places = (
        source.places.movedim(dims, list(range(-len(dims), 0))) if source.dim() else source.places
    )
    rows = places.reshape(like.numel(), -1).tolist()
    if not all(rows):
        raise Untranslatable("a reduction over nothing")

    def fold(texts: list[str]) -> str:  # As a tree, since brackets may not nest deeply.
        half = len(texts) // 2
        return shortened(term(fold(texts[:half]), fold(texts[half:]))) if half else texts[0]

    converted = [terms.cast(text, source.dtype, like.dtype) for text in source.texts]
    return _symbolic([fold([converted[i] for i in row]) for row in rows], like.shape, like.dtype)


class _Player:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.results: list[Any] = []
        for step in steps:
            name = getattr(step.function, "__name__", step.function)
            try:
                result = self._play(step)
            except Untranslatable:
                raise
            except Exception as error:
                cause = str(error).partition("\n")[0]
                raise Untranslatable(f"{name} in a way that fails ({cause})") from error
            if result is NotImplemented:
                raise Untranslatable(f"{name} with such an operand")
            self.results.append(result)

    def _play(self, step: Step) -> Any:
        """An integer that stands for a Python number first takes the type that PyTorch gives it."""

        def call(value_of: Callable[[Any], Any]) -> Any:
            values = list(map(value_of, step.arguments))
            function = step.function
            function = getattr(values.pop(0), function) if isinstance(function, str) else function
            return function(*values, **{key: value_of(each) for key, each in step.options})

        def plain(operand: Any) -> Any:
            is_number = isinstance(operand, Input) and operand.is_number
            return (
                torch.ones((), dtype=operand.dtype).item()
                if is_number
                else _ones(self.value_of(operand))
            )

        def is_integer(operand: Any) -> bool:
            return isinstance(operand, Input) and operand.is_number and operand.dtype is torch.int32

        if not any(map(is_integer, (*step.arguments, *dict(step.options).values()))):
            return call(self.value_of)
        dtype = call(plain).dtype
        dtype = torch.int32 if dtype is torch.bool or dtype.is_floating_point else dtype
        return call(lambda x: self.value_of(x).to(dtype) if is_integer(x) else self.value_of(x))

    def value_of(self, operand: Any) -> Any:
        match operand:
            case Result(step):
                return self.results[step]
            case Input(text, dtype, _):
                return _symbolic([text], (), dtype)
            case Load():
                return self._loaded(operand)
            case Constant(kind, parts) if kind in (tuple, slice):
                values = tuple(map(self.value_of, parts))
                return values if kind is tuple else slice(*values)
        return operand.value

    def _loaded(self, load: Load) -> Symbolic:
        shape = [each for each in load.indices if type(each) is int]
        choices = [
            list(map(str, range(each))) if type(each) is int else [self._index(each)]
            for each in load.indices
        ]
        texts = [f"captured_{load.tensor}[{', '.join(each)}]" for each in product(*choices)]
        if load.dtype in (torch.float16, torch.bfloat16):
            texts = [f"cast({text}, float32)" for text in texts]
        return _symbolic(texts, shape, load.dtype)

    def _index(self, operand: Any) -> str:
        index = self.value_of(operand)
        if type(index) is int:
            return f"({index})"
        if (
            not isinstance(index, Tensor)
            or index.dim()
            or index.dtype not in (torch.int32, torch.int64)
        ):
            raise Untranslatable("an index that is not one int32 or int64")
        text = _texts(index, (), index.dtype)[0]
        if follows_scores(text):
            raise Untranslatable("an index that depends on the score")
        return text


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A tape may be played while a compiler traces, or under autocast."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
    ):
        yield


@lru_cache(maxsize=1024)
def sample_of(steps: tuple[Step, ...], operand: Any) -> Tensor:
    """A tensor of an operand's shape and dtype."""
    with _undisturbed(), new_names():
        sample: Tensor = _ones(_Player(steps).value_of(operand))
        return sample


@lru_cache(maxsize=1024)
def translate(
    steps: tuple[Step, ...],
    score: Any,
    mask: Any,
    tensors: tuple[tuple[torch.dtype, int], ...],
    numbers: tuple[int, int],
) -> tuple[str, str]:
    """`tensors` has each captured one's dtype and rank, and `numbers` counts integers and reals."""
    with _undisturbed(), new_names():
        player = _Player(steps)
        changed, kept = player.value_of(score), player.value_of(mask)
        for name, result in (("score_mod", changed), ("mask_mod", kept)):
            if (
                not isinstance(result, Tensor | int | float)
                or _ones(torch.as_tensor(result)).numel() != 1
            ):
                raise ValueError(f"flex_attention: {name} must give one number for each score.")
        if torch.as_tensor(kept).dtype is not torch.bool:
            raise ValueError("flex_attention: mask_mod must give a bool.")
        shapes = [torch.as_tensor(each).shape for each in (changed, kept)]
        texts = (
            with_definitions(_texts(changed, shapes[0], torch.float32)[0]),
            with_definitions(_texts(kept, shapes[1], torch.bool)[0]),
        )

        # Only the compiler knows how large the functions are. A call on no queries asks it.
        q = torch.empty(0, 1, 0, 1)
        captured = [q, *(torch.empty([0] * rank, dtype=dtype) for dtype, rank in tensors)]
        lists = [1] * (2 + numbers[0]), [1.0] * (1 + numbers[1])
        try:
            flex_forward(q, q, q, *texts, captured, *lists, None, None, None, None, False)
        except RuntimeError as error:
            raise Untranslatable(str(error).rpartition("functions: ")[2]) from error
        return texts
