"""Tells whether a function would read the same values if it ran again.

A walk starts at the function and its arguments. It enters containers, and follows the globals,
closures and attributes that the code on its way mentions. It leaves a check for each step:

    def kernel(x):                              v1 = v0.__globals__
        ... config.gain * x[i] ...      ->      v2 = v1["config"];  require(v2 is config())
                                                v3 = v2.__dict__["gain"];  require(v3 == 2)

The checks refer to objects weakly, and know a function by its code and its closure. So they keep
no argument alive, and a lambda that is made anew for each call passes them.
"""

import argparse
import functools
import operator
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import is_dataclass
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor, nn

from ..language.expressions import DType, Expr
from .checks import Checks
from .kinds import (
    count_as_users,
    definer,
    is_container,
    is_our_module,
    is_record,
    is_structure,
    is_users,
    is_value,
)
from .mentions import WHOLE, Mentions, mentions_of

PLAIN_TYPES = frozenset({bool, int, float, complex, str, bytes, type(None), DType, torch.dtype})

# The walk does not enter a library's code. Its objects keep a user's function in these.
_CALLBACKS = frozenset({"__wrapped__", "__func__", "fget", "func", "_forward", "_functions"})
# These only report a setting.
_GETTERS = (
    torch.are_deterministic_algorithms_enabled,
    torch.get_default_dtype,
    torch.get_float32_matmul_precision,
    torch.is_autocast_enabled,
    torch.is_grad_enabled,
)
_REFLECTIVE = frozenset(
    {"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "globals", "eval"}
)
_NAMESPACES = (SimpleNamespace, argparse.Namespace, threading.local)
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_NEVER_READ = frozenset(
    {"__setattr__", "__delattr__", "__del__", "__init_subclass__", "__repr__", "__deepcopy__"}
)
_METADATA = frozenset({"shape", "dtype", "device", "ndim", "dim", "size", "stride", "numel"})
_ADDITIONS = frozenset({"append", "appendleft", "extend", "add"})
_MOST_COMPARED_ELEMENTS = 256
_MISSING = object()


Snapshot = Callable[[Sequence[object], Sequence[object]], bool]
"""Whether these functions and arguments lead to the values that it was taken of."""


def take_snapshot(functions: Sequence[object], arguments: Sequence[object]) -> Snapshot:
    """Take it before the functions run. Plain arguments are the caller's to compare."""
    snapshot: Snapshot = _walk(functions, arguments).checks.compiled()
    return snapshot


def reach(functions: Sequence[object], arguments: Sequence[object]) -> tuple[set[int], set[str]]:
    """The addresses of the objects that a snapshot covers, and the names that it reads in them."""
    walk = _walk(functions, arguments)
    return set(walk.variables), walk.names


def _walk(functions: Sequence[object], arguments: Sequence[object]) -> "_Walk":
    count_as_users(functions[0])
    mentions = Mentions()
    while True:  # A function found late may mention an attribute of an object found early.
        known = len(mentions)
        walk = _Walk(functions, arguments, mentions)
        if len(mentions) == known:
            return walk


class _Walk:
    def __init__(
        self, functions: Sequence[object], arguments: Sequence[object], mentions: Mentions
    ) -> None:
        self.checks = Checks(functions=functions, arguments=arguments)
        self.variables: dict[int, str] = {}  # For each object, by its address.
        self.names: set[str] = set()  # Of the globals and attributes on the way.
        self._mentions = mentions
        self._is_reflective = not _REFLECTIVE.isdisjoint(mentions.globals | mentions.attributes)
        self._wanted = mentions.attributes | (mentions.words if self._is_reflective else set())
        self._uses: dict[str, set[str]] = {}
        for user, use in mentions.uses:
            self._uses.setdefault(user, set()).add(use)
        self._entered: set[Hashable] = set()
        self._functions: list[str] = []

        self._queue = deque[tuple[str, str | None]]()
        for root, values in (("functions", functions), ("arguments", arguments)):
            for place, value in enumerate(values):
                if type(value) in PLAIN_TYPES:
                    self._note_words([value])
                else:
                    self._follow(f"{root}[{place}]")
        while self._queue:
            source, name = self._queue.popleft()
            with suppress(Exception):  # What cannot be read here, the function cannot read either.
                self._visit(*self.checks.read(source), name)
        if len(self._functions) > 1:  # Code may compare them by identity.
            self.checks.require(f"len({{{', '.join(self._functions)}}}) == {len(self._functions)}")

    def _follow(self, source: str, name: str | None = None) -> None:
        """`name` is what the code calls the value, if it names it."""
        self._queue.append((source, name))

    def _note_words(self, values: Iterable[object]) -> None:
        self._mentions.words.update(x for x in values if type(x) is str and x.isidentifier())

    def _visit(self, variable: str, value: Any, name: str | None) -> None:
        if type(value) in PLAIN_TYPES:
            self._note_words([value])
            return self.checks.require_spelling(variable, value)
        try:
            self._visit_object(variable, value, name)
        except Exception:  # Such as a proxy or a lazy parameter. Its identity is all there is.
            self.checks.require_same(variable, value)

    def _visit_object(self, variable: str, value: Any, name: str | None) -> None:
        checks = self.checks
        uses = self._uses.get(name, {WHOLE}) if name else {WHOLE}
        if type(value) in (list, set, deque) and uses <= _ADDITIONS and not self._is_reflective:
            return None  # A log, which each trace changes and none reads.
        if id(value) in self.variables:
            checks.require(f"{variable} is {self.variables[id(value)]}")
        else:
            self.variables[id(value)] = variable
            self._identify(variable, value)
        if isinstance(value, Tensor):
            return self._enter_tensor(variable, value, uses)
        is_whole = WHOLE in uses or WHOLE in self._uses.get("self", ())
        if self._is_new(id(value), is_whole):
            self._enter(variable, value, is_whole)

    def _is_new(self, *key: Hashable) -> bool:
        is_new = key not in self._entered
        self._entered.add(key)
        return is_new

    def _identify(self, variable: str, value: Any) -> None:
        """Checks that a value is this one, or one that can differ only in what the walk enters."""
        checks, kind = self.checks, type(value)
        if kind is FunctionType and is_users(value):
            checks.require(f"{variable}.__code__ is {checks.constant(value.__code__)}")
            self._functions.append(variable)
        elif isinstance(value, Expr):
            checks.require_spelling(variable, value)
            self._follow(f"repr({variable}.known_type)")
        elif is_structure(value) or is_record(kind):
            checks.require(f"type({variable}) is {checks.constant(kind)}")
        elif is_value(value):
            checks.require(f"type({variable}) is {checks.constant(kind)}")
            checks.require(f"{variable} in {checks.constant([value])}")
        else:
            checks.require_same(variable, value)

    def _enter(self, variable: str, value: Any, is_whole: bool) -> None:
        kind = type(value)
        if kind is FunctionType and is_users(value):
            self._enter_function(variable, value)
        elif kind is MethodType:
            self._follow(f"{variable}.__func__")
            self._follow(f"{variable}.__self__", "self")
        elif kind is BuiltinMethodType and is_container(value.__self__):
            self._follow(f"{variable}.__self__")
        elif kind is weakref.ref:
            self._follow(f"{variable}()")
        elif isinstance(value, functools.partial | functools.partialmethod):
            self._follow(f"({variable}.func, {variable}.args, {variable}.keywords)")
        elif isinstance(value, type):
            self._enter_class(variable, value, is_whole, _CONSTRUCTORS)
        elif value is os.environ or value is os.getenv:
            for word in self._mentions.words:
                self._follow(f"{self.checks.constant(os.getenv)}({self.checks.constant(word)})")
        elif any(value is getter for getter in _GETTERS):
            self._follow(f"{variable}()")
        elif kind is ContextVar:
            self._follow(f"{variable}.get({self.checks.constant(_MISSING)})")
        elif kind is bytearray or (not is_users(kind) and hasattr(kind, "tobytes")):
            self._follow(f"bytes({variable})" if kind is bytearray else f"{variable}.tobytes()")
            self._follow(f"getattr({variable}, 'shape', None)")
        elif value is sys.modules or is_our_module(value):
            return
        elif is_users(kind) or not (isinstance(value, Expr) or is_value(value)):
            if is_container(value) and self._is_new(id(value)):
                self._enter_container(variable, value)
            self._enter_object(variable, value, is_whole)

    def _enter_function(self, variable: str, function: FunctionType) -> None:
        if not self._is_new(id(function)):
            return
        checks, code = self.checks, function.__code__
        own = mentions_of(function)
        self._mentions.update(own)
        scope = checks.constant(function.__globals__)
        checks.require(f"{variable}.__globals__ is {scope}")
        by_text = self._mentions.words if own.globals & {"globals", "eval"} else set()
        self._enter_namespace(scope, function.__globals__, own.globals | by_text)
        self._enter_namespace(f"{variable}.__dict__", vars(function), self._wanted)
        self._follow(f"{variable}.__defaults__")
        if code.co_kwonlyargcount:
            self._follow(f"{variable}.__kwdefaults__")
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        for place, (name, cell) in enumerate(cells):
            held, _ = checks.read(f"{variable}.__closure__[{place}]")
            self.variables.setdefault(id(cell), held)
            if name != "__class__":
                self._follow(f"{checks.constant(_attribute)}({held}, 'cell_contents')", name)
        for module in _modules(own.imports, function.__globals__.get("__package__") or ""):
            self._follow(f"{checks.constant(sys.modules)}.get({checks.constant(module)})")

    def _enter_namespace(
        self, source: str, namespace: Mapping[str, object], names: Set[str], may_grow: bool = True
    ) -> None:
        self.names |= names
        for name in sorted(names & namespace.keys()):
            self._follow(f"{source}[{self.checks.constant(name)}]", name)
        if may_grow and (absent := frozenset(names - namespace.keys())):
            are_absent = f"{source}.keys().isdisjoint({self.checks.constant(absent)})"
            self.checks.require(are_absent if namespace else f"not {source} or {are_absent}")

    def _enter_container(self, variable: str, container: Any) -> None:
        checks = self.checks
        if type(container) in (tuple, frozenset) and _are_plain(container):
            self._note_words(container)
            return checks.require_spelling(variable, container)
        is_mapping = isinstance(container, Mapping | nn.ModuleDict)
        source = f"(*{variable}, *{variable}.values())" if is_mapping else f"(*{variable},)"
        held, items = checks.read(source)
        checks.require(f"len({held}) == {len(items)}")
        if _are_plain(items):
            self._note_words(items)
            known = checks.constant(items)
            same = f"all(map({checks.constant(operator.is_)}, {held}, {known}))"
            checks.require(f"{same} or repr({held}) == {checks.constant(repr(items))}")
        else:
            for place in range(len(items)):
                self._follow(f"{held}[{place}]")

    def _enter_class(
        self, variable: str, kind: type, is_whole: bool, constructors: Set[str] = frozenset()
    ) -> None:
        for place, base in enumerate(kind.__mro__):
            if is_users(base):
                namespace = vars(base)
                special = {name for name, x in namespace.items() if _is_special(name, x)}
                implied = special if is_whole else special & {"__getattr__", "__getattribute__"}
                names = self._wanted | (implied - _CONSTRUCTORS) | (special & constructors)
                if self._is_reflective:
                    names |= _public_data(namespace)
                self.variables.setdefault(id(base), f"{variable}.__mro__[{place}]")
                self._enter_namespace(f"{variable}.__mro__[{place}].__dict__", namespace, names)

    def _enter_object(self, variable: str, value: Any, is_whole: bool) -> None:
        checks, kind = self.checks, type(value)
        is_own = is_users(value if isinstance(value, ModuleType) else kind)
        is_open = is_own or isinstance(value, _NAMESPACES) or is_dataclass(kind)
        if is_users(kind):
            checks.require(f"type({variable}) is {checks.constant(kind)}")
            if self._is_new(id(kind), is_whole, "of an instance"):
                self._enter_class(checks.constant(kind), kind, is_whole)
        has_dictionary = kind.__dictoffset__ or "__dict__" in dir(kind) or kind is threading.local
        namespace = vars(value) if has_dictionary else {}
        slots = {
            name
            for base in kind.__mro__
            for name, each in vars(base).items()
            if isinstance(each, MemberDescriptorType) and (is_users(base) or name in _CALLBACKS)
        }
        names = set(self._wanted)
        if isinstance(value, ModuleType):
            names |= {"__getattr__"} & namespace.keys() if is_own else set()
        elif not is_own:
            names |= _CALLBACKS | (self._mentions.words & namespace.keys())  # As in `get("name")`.
        if not isinstance(value, ModuleType):
            names |= _read_by_methods(kind, self._wanted) & namespace.keys()
        if is_record(kind) or (is_open and self._is_reflective):
            names |= slots | (set(namespace) if is_record(kind) else _public_data(namespace))
            self._follow(f"len(getattr({variable}, '__dict__', ()))")
        if namespace or (is_open and hasattr(value, "__dict__")):
            self._enter_namespace(f"{variable}.__dict__", namespace, names - {"__dict__"}, is_open)
        if isinstance(value, nn.Module):
            for table in ("_parameters", "_buffers", "_modules"):
                self._enter_namespace(f"{variable}.{table}", namespace[table], names)
        for name in sorted(names - namespace.keys()):
            if name in slots or _is_computed_setting(value, name):
                source = f"{checks.constant(_attribute)}({variable}, {checks.constant(name)})"
                self._follow(source, name)

    def _enter_tensor(self, variable: str, tensor: Tensor, uses: Set[str]) -> None:
        self._follow(f"(*{variable}.shape,)")
        self._follow(f"{variable}.dtype")
        if uses <= _METADATA:
            return
        # A write through `data` or in inference mode leaves the version as it was.
        if tensor.is_inference() or (tensor.is_cpu and tensor.numel() <= _MOST_COMPARED_ELEMENTS):
            self._follow(f"repr({variable}.tolist())")
        else:
            self._follow(f"{variable}._version")
            self._follow(f"{variable}.data_ptr()")


def _is_special(name: str, value: object) -> bool:
    """A method that runs without being named."""
    is_implied = name == "forward" or (name.startswith("__") and name.endswith("__"))
    return is_implied and name not in _NEVER_READ and isinstance(value, FunctionType | staticmethod)


def _is_computed_setting(value: object, name: str) -> bool:
    """A plain value that a library's code gives as an attribute, such as `allow_tf32`."""
    kind = type(value)
    owner = definer(kind, name) or definer(kind, "__getattr__")
    if owner is None or is_users(owner) or callable(vars(owner).get(name)):
        return False
    return type(_attribute(value, name)) in PLAIN_TYPES


def _read_by_methods(kind: type, names: Set[str]) -> set[str]:
    """What a library's methods of these names mention, as `get_last_lr` does `_last_lr`."""
    methods = (vars(base)[name] for base in kind.__mro__ for name in names & vars(base).keys())
    return {
        name
        for method in methods
        if isinstance(method, FunctionType) and not is_users(method)
        for name in method.__code__.co_names
    }


def _are_plain(items: Collection[object]) -> bool:
    return PLAIN_TYPES.issuperset(map(type, items))


def _public_data(namespace: Mapping[str, object]) -> set[str]:
    """What a name that is put together while the function runs may well stand for."""
    return {
        name
        for name, value in namespace.items()
        if not (name.startswith("_") or isinstance(value, ModuleType))
        and (isinstance(value, DType) or not callable(value))
    }


def _attribute(owner: object, name: str) -> object:
    try:
        return getattr(owner, name)
    except Exception:  # An empty cell, or a property that the function never reaches.
        return _MISSING


def _modules(imports: Iterable[str], package: str) -> set[str]:
    """Those that the statements may name, whether absolute or relative."""
    parts = package.split(".") if package else []
    prefixes = [parts[:length] for length in range(len(parts) + 1)]
    return {
        ".".join([*prefix, *filter(None, [tail])])
        for name in imports
        for tail in (name, name.partition(".")[0])
        for prefix in prefixes
    }
