"""The statements of the tile IR, each with its text and a plain evaluation in NumPy.

An expression is text that both the IR and Python can read. Values are float64, and evaluation
raises Inexact unless every type holds its values and every sum is the same in any order. So a
kernel must give exactly these results.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

LARGEST = 2**19  # With four bits after the point, float32 adds such numbers exactly.
FUNCTIONS = {
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "select": np.where,
    "ceildiv": lambda a, b: -(-a // b),
    "cast": lambda value, _: np.trunc(value * 1.0),
    "int32": None,
    "inf": np.inf,
}


class Inexact(Exception):
    """The program's results could depend on rounding, on order, or on unwritten memory."""


def insist(condition):
    if not np.all(condition):
        raise Inexact


def evaluate(text, names):
    with np.errstate(invalid="ignore"):
        return eval(str(text), FUNCTIONS, names)


class Buffer:
    """A tile, or a view of a tensor's memory. Outside a tensor a load is 0 and a store is lost."""

    def __init__(self, values, dtype, is_tensor=False):
        self.values, self.dtype, self.is_tensor = values, getattr(torch, dtype), is_tensor

    def locate(self, indices, active=True):
        indices = indices if isinstance(indices, tuple) else (indices,)
        *indices, inside = np.broadcast_arrays(*indices, active)
        for index, size in zip(indices, self.values.shape, strict=True):
            inside = inside & (index >= 0) & (index < size)
        return tuple(np.where(inside, index, 0).astype(int) for index in indices), inside

    def __getitem__(self, indices):
        place, inside = self.locate(indices)
        return np.where(inside, self.values[place], 0 if self.is_tensor else np.nan)

    def check(self, values):
        insist((np.abs(values) < LARGEST) | (values == -np.inf))
        insist(np.floor(values * 16) == values * 16)
        insist(torch.tensor(values).to(self.dtype).double().numpy() == values)

    def store(self, indices, values, active=True, atomic=False):
        place, inside = self.locate(indices, active)
        insist(self.is_tensor or inside == active)
        place = tuple(index[inside] for index in place)
        values = np.broadcast_to(values, inside.shape)[inside].astype(float)
        self.check(values)
        if atomic:
            most = np.abs(self.values)
            np.add.at(most, place, np.abs(values))
            self.check(most[place])
            np.add.at(self.values, place, values)
        else:
            self.values[place] = values
            insist(self.values[place] == values)  # Or two iterations disagree.


@dataclass
class Region:
    """Each range is an index, (start, extent) or (start, extent, end). None is the whole buffer."""

    name: str
    ranges: list | None = None

    def __str__(self):
        def text(part):
            if not isinstance(part, tuple):
                return str(part)
            return f"{part[0]} +: {part[1]}" + "".join(f" until {end}" for end in part[2:])

        return f"{self.name}[{', '.join(map(text, self.ranges))}]" if self.ranges else self.name

    def locate(self, names):
        ranges = self.ranges or [(0, size) for size in names[self.name].values.shape]
        within = iter(np.indices([part[1] for part in ranges if isinstance(part, tuple)]))
        indices, active = [], True
        for part in ranges:
            start, *more = part if isinstance(part, tuple) else (part,)
            indices.append(evaluate(start, names) + (next(within) if more else 0))
            for end in more[1:]:
                active = active & (indices[-1] < evaluate(end, names))
        return tuple(indices), active

    def read(self, names):
        indices, active = self.locate(names)
        return np.where(active, names[self.name][indices], 0)

    def write(self, names, values, atomic=False):
        indices, active = self.locate(names)
        names[self.name].store(indices, values, active, atomic)


def text_of(block):
    return "{\n" + "\n".join(map(str, block)) + "\n}"


def run(block, names, active=True):
    """Inside a parallel loop, indices are arrays and `active` marks the iterations that run."""
    names = dict(names)
    for statement in block:
        statement.run(names, active)


@dataclass
class Let:
    name: str
    value: str

    def __str__(self):
        return f"let {self.name} = {self.value}"

    def run(self, names, active):
        names[self.name] = evaluate(self.value, names)


@dataclass
class Store:
    name: str
    indices: str
    value: str
    atomic: bool = False
    previous: str = ""  # A local. In a parallel loop, each iteration has its own.

    def __str__(self):
        text = f"{self.name}[{self.indices}] {'+' * self.atomic}= {self.value}"
        return f"{text} returning {self.previous}" if self.previous else text

    def run(self, names, active):
        indices, buffer = evaluate(f"({self.indices},)", names), names[self.name]
        if self.previous:
            names[self.previous] = [buffer[indices]]
        buffer.store(indices, evaluate(self.value, names), active, self.atomic)


@dataclass
class If:
    condition: str
    then: list
    otherwise: list = field(default_factory=list)

    def __str__(self):
        otherwise = f" else {text_of(self.otherwise)}" if self.otherwise else ""
        return f"if {self.condition} {text_of(self.then)}{otherwise}"

    def run(self, names, active):
        holds = np.asarray(evaluate(self.condition, names), bool)
        for block, taken in (self.then, active & holds), (self.otherwise, active & ~holds):
            if taken.any():
                run(block, names, taken if taken.ndim else True)


@dataclass
class For:
    name: str
    start: str
    end: str
    body: list
    kind: str = ""
    condition: str = ""

    def __str__(self):
        header = f"for {self.name} in {self.start} .. {self.end} {self.kind}"
        return f"{header} {self.condition and 'while'} {self.condition} {text_of(self.body)}"

    def run(self, names, active):
        for index in range(int(evaluate(self.start, names)), int(evaluate(self.end, names))):
            if self.condition and not evaluate(self.condition, names):
                break
            run(self.body, names | {self.name: index}, active)


@dataclass
class Parallel:
    """Over i, or over i and j."""

    shape: tuple
    body: list

    def __str__(self):
        indices = ", ".join(f"{name} < {n}" for name, n in zip("ij", self.shape, strict=False))
        return f"parallel {indices} {text_of(self.body)}"

    def run(self, names, active):
        indices = dict(zip("ij", np.indices(self.shape), strict=False))
        run(self.body, names | indices, np.ones(self.shape, bool))


@dataclass
class InEachThread:
    """Statements that use `thread`."""

    threads: int
    body: list

    def __str__(self):
        return "\n".join(map(str, self.body))

    def run(self, names, active):
        run(self.body, names | {"thread": np.arange(self.threads)}, np.ones(self.threads, bool))


@dataclass
class Copy:
    source: Region
    target: Region
    atomic: bool = False

    def __str__(self):
        return f"copy {self.source} -> {self.target}" + " atomic" * self.atomic

    def run(self, names, active):
        self.target.write(names, self.source.read(names), self.atomic)


@dataclass
class Fill:
    target: Region
    value: str

    def __str__(self):
        return f"fill {self.target}, {self.value}"

    def run(self, names, active):
        self.target.write(names, evaluate(self.value, names))


@dataclass
class Gemm:
    a: str
    b: str
    c: str
    flags: str

    def __str__(self):
        return f"gemm {self.a}, {self.b} -> {self.c} {self.flags}"

    def run(self, names, active):
        a, b, c = (names[name].values for name in (self.a, self.b, self.c))
        a, b = a.T if "transpose_a" in self.flags else a, b.T if "transpose_b" in self.flags else b
        insist(np.isfinite(a).all() and np.isfinite(b).all())
        insist(np.abs(a) @ np.abs(b) < LARGEST)
        Region(self.c).write(names, a @ b + (0 if "clear" in self.flags else c))


@dataclass
class Reduce:
    kind: str
    source: Region
    result: str
    dimension: int
    accumulate: bool = False

    def __str__(self):
        text = f"reduce {self.kind} {self.source} -> {self.result} along {self.dimension}"
        return text + " accumulate" * self.accumulate

    def run(self, names, active):
        merge = {"sum": np.add, "min": np.minimum}.get(self.kind, np.maximum)
        values, before = self.source.read(names), names[self.result].values
        insist(self.kind != "sum" or np.abs(values).sum(self.dimension) < LARGEST)
        values = np.abs(values) if self.kind == "absmax" else values
        folded = merge.reduce(values, self.dimension).reshape(before.shape)
        Region(self.result).write(names, merge(before, folded) if self.accumulate else folded)
