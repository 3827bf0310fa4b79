"""Draws legal tile programs, with their arguments and the results of a plain evaluation.

Blocks keep to their own planes of each tensor, but for atomic adds. A draft whose values would be
inexact, or that has too many tensors, is drawn again.
"""

import math
import random

import numpy as np

from support.program_drafts import LARGEST_TILE, STEPS, Draft
from support.tile_statements import (
    Buffer,
    Copy,
    Fill,
    For,
    Gemm,
    If,
    InEachThread,
    Inexact,
    Let,
    Parallel,
    Reduce,
    Store,
    run,
)

MOST_TENSORS = 20


class RandomProgram(Draft):
    def __init__(self, rng):
        super().__init__(rng)
        for _ in range(self.random.randint(1, 3)):
            self.statement()
        for tile in self.scope.tiles[-3:]:
            self.store(tile)
        self.options = {
            "holds_operands": self.chance(0.5),
            "cluster": self.pick([(1, 1)] * 7 + [(2, 1)]),
            "schedule": self.pick([0, self.random.randint(3, 30000)]),
        }

    @property
    def ir(self):
        header = f"kernel drawn grid [block < {self.blocks}] threads {self.threads} as thread {{"
        tensors = [tensor.declaration() for tensor in self.tensors]
        tiles = [f"{t.space} {t.name}: {t.dtype}{list(t.shape)}" for t in self.tiles]
        lines = ["program drawn {", *tensors, header, *tiles, *self.scope.statements, "}}"]
        return "\n".join(map(str, lines))

    def evaluate(self):
        """Sets `expected`: what each storage holds afterwards."""
        self.expected = [storage.double() for storage in self.storages]
        views = {
            t.name: Buffer(t.view_of(self.expected).numpy(), t.dtype, True) for t in self.tensors
        }
        for block in range(self.blocks):
            tiles = {t.name: Buffer(np.full(t.shape, np.nan), t.dtype) for t in self.tiles}
            run(self.scope.statements, views | tiles | {"block": block})

    def statement(self):
        kinds = [self.gemm] * 3 + [self.elementwise, self.reduce, self.copy] * 2
        kinds += [self.per_thread, self.atomics, self.update_memory, self.between_tensors]
        kinds += [self.arithmetic, self.fill_from_itself, self.round_trip, self.round_trip]
        kinds += [lambda: self.load(self.any_tile()), lambda: self.store(self.any_tile())]
        if self.scope.depth == 0:
            kinds += [self.loop] * 5 + [self.chain] * 5 + [self.running_rows] * 5
        if self.scope.depth < 2:
            kinds += [self.loop, self.branch, self.branch]
        self.pick(kinds)()

    def statements(self):
        for _ in range(self.random.randint(1, 3)):
            self.statement()
        if self.chance(0.7) and self.scope.tiles:
            self.store(self.scope.tiles[-1])

    # ---- Tiles' values ----

    def small_tile(self, shape, dtype=None, shared=0.4):
        """One that exists, or is computed from one, or is loaded."""
        old = self.old_tile(lambda tile: tile.shape == shape) if self.chance(0.7) else None
        if old and not old.large and dtype in (None, old.dtype):
            return old
        new = self.new_tile(shape, dtype, shared)
        self.compute(new, old) if old else self.load(new)
        return new

    def any_tile(self):
        return self.old_tile(lambda tile: len(tile.shape) == 2) or self.small_tile(self.shape())

    def load(self, tile):
        dtype = tile.dtype if self.chance(0.85) else "float32"
        self.add(Copy(self.ending_early(self.box(tile.shape, dtype)), tile.whole))

    def store(self, tile):
        atomic = self.chance(0.2)
        is_wide = tile.large or atomic
        dtype = self.pick(["float32", "float32", "int32"]) if is_wide else tile.dtype
        target = self.box(tile.shape, dtype, is_wide, planes=atomic and self.chance(0.7))
        self.add(Copy(tile.whole, self.ending_early(target), atomic))

    def term(self, shape, target):
        """An integer for iteration (i, j), from anything but the target."""
        tile = self.old_tile(lambda tile: tile is not target)
        if self.chance(0.15):
            return f"cast({self.tensor(shape, 'float32').name}[block, i, j], int32)"
        if tile is None or self.chance(0.25):
            return self.pick(["j", "i // 16", f"i + {self.scope.step}"])
        rows, columns = tile.shape[0], tile.shape[-1]
        if len(tile.shape) == 1:
            forms = {
                f"(i + j) % {rows}": 1,
                "i": 9 * (rows == shape[0]),
                "j": 9 * (rows == shape[1]),
            }
        else:
            forms = {
                f"(i + j) % {rows}, j // 2 % {columns}": 1,
                "i, j": 9 * (tile.shape == shape),
                "j, i": 3 * (tile.shape == shape[::-1]),
                "i, 0": 9 * (tile.shape == (shape[0], 1)),
                "0, j": 9 * (tile.shape == (1, shape[1])),
            }
        return f"cast({tile.name}[{self.random.choices(list(forms), forms.values())[0]}], int32)"

    def mask(self):
        step = self.scope.step
        return self.pick(
            [
                "j <= i + 16 * block - 20",
                f"{step} * 32 + j < 70",
                f"({step} * 64 + j <= i + 64) & (i - 30 < {step} * 64 + j)",
                "(i < 3) | (j // 8 >= block)",
            ]
        )

    def compute(self, target, source, whole=True):
        """Small values, from a tile of the same shape and perhaps another."""
        rows, columns = target.shape
        second = self.term(target.shape, target)
        value = f"(cast({source.name}[i, j], int32) + 2 * ({second})) % 7 - 3"
        if not whole and self.chance(0.2):
            value = f"select({self.mask()}, {target.name}[i, j], {value})"
        body = [Store(target.name, "i, j", value)]
        if not whole and self.chance(0.4):
            body = [If(self.pick([self.mask(), f"{self.term(target.shape, target)} > 0"]), body)]
        if not whole and self.chance(0.3):
            rows = self.random.randint(1, rows)
        self.add(Parallel((rows, columns), body))

    def elementwise(self):
        source = self.any_tile()
        if self.chance(0.5):
            self.compute(self.old_tile(lambda tile: tile.shape == source.shape), source, False)
        else:
            self.compute(self.new_tile(source.shape), source)

    def copy(self):
        """Between two tiles, or within one, where the regions mostly overlap."""
        source = self.small_tile(self.any_tile().shape)
        target = source if self.chance(0.4) else self.any_tile()
        if self.chance(0.25):
            return self.add(Copy(source.whole, self.new_tile(source.shape).whole))
        most = [min(pair) for pair in zip(source.shape, target.shape, strict=True)]
        extents = [self.pick([n, max(1, n - 1), self.random.randint(1, n)]) for n in most]
        return self.add(Copy(self.part_of(source, extents), self.part_of(target, extents)))

    def fill_from_itself(self):
        tile = self.any_tile()
        self.add(Fill(tile.whole, f"cast({tile.name}[0, 0], int32) % 3 - 1"))

    def gemm(self, a=None, flip_a=False, c=None, columns=None):
        if a is None:
            fits = lambda t: t.dtype == self.sum_type and t.large and len(t.shape) == 2  # noqa: E731
            c = self.old_tile(fits) if self.chance(0.7) else None
            (m, columns), flip_a = c.shape if c else self.shape(), self.chance(0.25)
            k = self.pick([k for k in [*self.sizes, 16] if k * max(m, columns) <= LARGEST_TILE])
            a = self.small_tile((k, m) if flip_a else (m, k), self.operand_type, shared=0.6)
        m, k = a.shape[::-1] if flip_a else a.shape
        n, flip_b = c.shape[1] if c else columns, self.chance(0.5)
        b = self.small_tile((n, k) if flip_b else (k, n), self.operand_type, shared=0.95)
        is_new, c = c is None, c or self.new_tile((m, n), self.sum_type, 0.05, large=True)
        is_masked = is_new and self.sum_type == "float32" and self.chance(0.2)
        if is_masked:
            start = f"select({self.mask()}, 0, {self.pick(['-inf', '-8'])})"
            self.add(Parallel(c.shape, [Store(c.name, "i, j", start)]))
        flags = ["transpose_a"] * flip_a + ["transpose_b"] * flip_b
        flags += ["clear"] * (not is_masked if is_new else self.chance(0.1))
        flags += [self.pick(["", "", "split rows", "split rows", "split columns"])]
        self.add(Gemm(a.name, b.name, c.name, " ".join(flags)))
        if is_masked:
            self.add(Parallel(c.shape, [Store(c.name, "i, j", f"max({c.name}[i, j], -9)")]))
        return c

    def reduce(self):
        kind, dimension = self.pick(["sum", "max", "min", "absmax"]), self.random.randrange(2)
        source = self.any_tile()
        if kind == "sum" and source.large:
            source = self.small_tile(source.shape)
        shape = (source.shape[1 - dimension],)
        old = self.chance(0.7) and self.old_tile(lambda tile: tile.shape == shape and tile.large)
        if not old and self.chance(0.2):
            shape = tuple(1 if i == dimension else n for i, n in enumerate(source.shape))
        dtype = self.pick(["int32", "float32"]) if source.dtype == "int32" else "float32"
        result = old or self.new_tile(shape, dtype, shared=0.1, large=True)
        self.add(Reduce(kind, source.whole, result.name, dimension, bool(old)))

    # ---- Memory ----

    def between_tensors(self):
        """By a copy, or by a loop whose two tensors may be the same memory."""
        shape = self.shape()
        source, target = (self.ending_early(self.box(shape, "float32")) for _ in range(2))
        if source.name == target.name or self.chance(0.5):
            return self.add(Copy(source, target))
        place = self.pick(["i, j", "j, i", f"{shape[0] - 1} - i, j", "i, j + 1"])
        value = f"cast({source.name}[block, {place}], int32) % 5 - 2"
        return self.add(Parallel(shape, [Store(target.name, "block, i, j", value)]))

    def round_trip(self):
        """A load, and a store to what may be the same memory. In a loop, a recurrence."""
        reuse, self.reuse = self.reuse, 0.5
        tile = self.new_tile(self.shape(), self.operand_type, shared=0.6)
        self.load(tile)
        result, self.reuse = self.new_tile(tile.shape, self.operand_type, shared=0.1), 0.9
        self.compute(result, tile)
        self.store(result)
        self.reuse = reuse

    def update_memory(self):
        """A loop that changes memory, and keeps in a fragment what it found or what it left."""
        memory = self.small_tile(self.shape(), shared=1)
        kept = self.new_tile(memory.shape, shared=0)
        name, place = memory.name, "i, j"
        if self.chance(0.5):
            name, place = self.tensor(memory.shape, "float32").name, "block, i, j"
        body = [
            Store(kept.name, "i, j", f"{name}[{place}]"),
            Store(name, place, f"(cast({name}[{place}], int32) + 1) % 3"),
        ]
        self.add(Parallel(memory.shape, self.random.sample(body, 2)))

    def atomics(self):
        source = self.small_tile(self.any_tile().shape)
        kind, found = self.pick(["block", "elements", "histogram"]), self.local("int32")
        if kind == "histogram":
            counts = self.filled_tile((7,), "0", self.pick(["int32", "float32"]), shared=0.8)
            index = f"cast({source.name}[i, j], int32) % 7"
            return self.add(Parallel(source.shape, [Store(counts.name, index, "1", True)]))
        if self.chance(0.5):
            name, plane = self.new_tensor(source.shape, "int32").name, "block, "
            self.tensors[-1].large = True
        else:
            name, plane = self.filled_tile(source.shape, "2", "int32", shared=0.8).name, ""
        kept = self.new_tile(source.shape, "int32", shared=0.2, large=True)
        keep = Store(kept.name, "i, j", f"{found}[0] + {source.name}[i, j]")
        if kind == "block":
            add = Store(name, f"{plane}0, 0", "3", True, found)
            return self.add(add, Parallel(source.shape, [keep]))
        return self.add(
            Parallel(source.shape, [Store(name, f"{plane}i, j", "j", True, found), keep])
        )

    def per_thread(self):
        tile, place = self.any_tile(), self.name("place")
        count, columns = min(self.threads, math.prod(tile.shape)), tile.shape[1]
        store = Store(tile.name, f"{place} // {columns}, {place} % {columns}", "thread % 5 - 2")
        body = [Let(place, f"{count - 1} - thread"), If(f"{place} >= 0", [store])]
        self.add(InEachThread(self.threads, body))

    # ---- Scalars and control ----

    def integer(self, depth):
        """Some have one value or an exact multiple, which is what the simplifier acts on."""
        if depth == 0:
            return self.pick(
                ["block", self.scope.step, "0", "-3", "64", "128", "block * 128 + 128"]
            )
        a, b = self.integer(depth - 1), self.integer(self.random.randrange(depth))
        size = self.pick([1, 2, 3, 8, 64, 128])
        forms = [f"{a} + {b}", f"{a} - ({b})", f"({a}) * {size % 7 - 2}", f"({a}) % {size}"]
        forms += [f"({a}) // {size}", f"ceildiv({a}, {size})", f"min({a}, {b})", f"max({a}, {b})"]
        value = self.pick([*forms, f"min({a}, {size})", f"select({a} < {b}, {size}, {a})"])
        if self.chance(0.5):
            return f"({value})"
        self.add(Let(name := self.name("n"), value))
        return name

    def arithmetic(self):
        out = self.new_tensor((STEPS, 6), "int32")
        out.large = True
        for column in range(6):
            self.add(Store(out.name, f"block, {self.scope.step}, {column}", self.integer(3)))

    def repeat(self, draw):
        """A loop of up to STEPS steps."""
        step, stages = self.name("step"), self.pick([0, 1, 2, 2, 2, 3, 4])
        start, end = self.pick([(0, 4), (0, 4), (0, "2 * block % 5"), ("block % 3", 3), (0, 1)])
        condition, last = "", []
        if self.chance(0.15):
            length = self.pick([64, 128, 200, 256])
            self.add(Let(limit := self.name("n"), f"min(block * 128 + 128, {length})"))
            start, end = 0, f"ceildiv({limit}, 64)"
        elif self.chance(0.15):  # The body changes what the loop's bound or condition loads.
            cell = self.filled_tile((1,), "3", "int32", shared=0.7).name
            last = [Store(cell, "0", f"{cell}[0] - 1")]
            end, condition = self.pick([(f"min({cell}[0], 4)", ""), (4, f"{cell}[0] > 0")])
        kind = self.pick([f"pipelined {stages}"] * 6 + ["", "unrolled"])
        body = self.inner(draw, step=step, stages=max(stages, 1))
        self.add(For(step, start, end, body + last, kind, condition))

    def loop(self):
        """What its statements accumulate into is made before it."""
        for shape in (self.shape(), (self.pick(self.sizes),)):
            self.filled_tile(shape, self.pick([0, 0, 2]), self.sum_type)
        self.repeat(self.statements)

    def branch(self):
        """On a tensor's element, or on one that the block has computed."""
        if self.chance(0.6):
            test = f"{self.tensor((1, STEPS), 'int32').name}[block, 0, {self.scope.step}] > -2"
        else:
            test = f"{self.any_tile().name}[0, 0] > -1"
        then = self.inner(self.statements)
        self.add(If(test, then, self.inner(self.statements) if self.chance(0.25) else []))

    # ---- The loops that optimisations look for ----

    def chain(self):
        """Gemms that feed one another, with left operands that last for one step or for all."""
        if not self.scope.statements:  # Whole warpgroups, if nothing depends on the number yet.
            self.threads = self.pick([128, 128, 128, 256, self.threads])
        rows = self.pick([64, 64, 128, self.sizes[0] % 130 + 1] if self.threads != 256 else [128])
        sizes = [16, 32, 32, 64, 64]
        lefts = []
        for _ in range(self.pick([1, 1, 2])):
            lefts.append(self.new_tile((rows, self.pick(sizes)), self.operand_type, shared=0.4))
            self.load(lefts[-1])
        totals = [
            self.filled_tile((rows, self.pick(sizes)), 0, self.sum_type)
            for _ in range(self.pick([1, 1, 2]))
        ]

        def step():
            self.scope.tiles.clear()  # So that each right operand is loaded in the loop.
            scores = self.gemm(lefts[0], columns=self.pick(sizes))
            for left in lefts[1:]:
                self.gemm(left, c=scores)
            if self.sum_type == "float32" and self.chance(0.4):
                self.hide(scores)
            weights = self.new_tile((rows, scores.shape[1]), self.operand_type, shared=0.15)
            value = f"min(max({scores.name}[i, j], -2), 3)"
            self.add(Parallel(weights.shape, [Store(weights.name, "i, j", value)]))
            for total in totals:
                if self.sum_type == "float32" and self.chance(0.3):
                    self.rescale(total)
                left = self.pick([weights] * 5 + lefts)
                if self.sum_type == "float32" and self.chance(0.15):
                    self.add_apart(left, total)
                else:
                    self.gemm(left, c=total)
                if self.chance(0.15):
                    self.store(total)
            if self.chance(0.25):  # A left operand that one step hands to the next.
                left = self.pick(lefts)
                if left.shape == weights.shape:
                    self.add(Copy(weights.whole, left.whole))
                else:
                    self.compute(left, left, whole=False)

        self.repeat(step)

    def hide(self, tile):
        """A mask, in one of the ways to write one."""
        x, seen, other = f"{tile.name}[i, j]", self.mask(), self.mask()
        if self.chance(0.2):
            numbers = self.new_tile(tile.shape, "float32", shared=0)
            self.scope.tiles.remove(numbers)
            self.add(Parallel(tile.shape, [Store(numbers.name, "i, j", f"select({seen}, 0, -8)")]))
            return self.add(
                Parallel(tile.shape, [Store(tile.name, "i, j", f"{x} + {numbers.name}[i, j]")])
            )
        values = [
            f"{x} + select({seen}, 0, -8)",
            f"select({seen}, {x} * 2, -8)",
            f"select({seen}, -8, select({other}, {x} + 1, 0))",
            f"{x} * 2 + (1 - cast({seen}, int32)) * -8",
            f"min({x}, select({seen}, inf, -8))",
            f"select({seen}, {x} * 2, {x} - 1)",
        ]
        return self.add(Parallel(tile.shape, [Store(tile.name, "i, j", self.pick(values))]))

    def add_apart(self, left, total):
        """A product in a tile of its own, which then joins a rescaled sum."""
        factors = self.filled_tile(total.shape[:1], self.pick([1, 1, -1, 2]))
        product = self.gemm(left, columns=total.shape[1])
        factor = self.pick([f"{factors.name}[i]", f"({factors.name}[i] - 2)"])
        value = f"{total.name}[i, j] * {factor} + {product.name}[i, j]"
        self.add(Parallel(total.shape, [Store(total.name, "i, j", value)]))
        self.scope.tiles.remove(product)

    def rescale(self, tile):
        """By factors or shifts that change nothing in most bands of rows."""
        operator, neutral = self.pick([("*", 1), ("*", 1), ("-", 0)])
        factors = self.new_tile(tile.shape[:1], "float32", shared=0.05, large=True)
        data = self.new_tensor((tile.shape[0], STEPS), "float32").name
        other = self.pick([2, -1, 0.5])
        value = f"select({data}[block, i, {self.scope.step}] > 2, {other}, {neutral})"
        self.add(Parallel(factors.shape, [Store(factors.name, "i", value)]))
        self.scope.tiles.remove(factors)
        at = "i, j" if len(tile.shape) == 2 else "i"
        body = [Store(tile.name, at, f"{tile.name}[{at}] {operator} {factors.name}[i]")]
        if len(tile.shape) == 2 and self.chance(0.4):
            body = [If(f"{self.small_tile(tile.shape, shared=0.9).name}[i, j] > 0", body)]
        self.add(Parallel(tile.shape, body))

    def running_rows(self):
        """Each row's largest value and its sum so far, as a softmax keeps them."""
        rows, columns = self.shape()
        best = self.filled_tile((rows,), self.pick(["-inf", "-9", "0"]))
        total = self.filled_tile((rows,), self.pick([0, 0, 0, 1]))
        wide = self.filled_tile((rows, columns), 1)
        noted = self.filled_tile((rows,), 0, shared=0.6)
        read_back = self.filled_tile((rows,), 0)

        def step():
            self.scope.tiles.remove(best)
            source = self.small_tile((rows, columns))
            dtype = self.pick(["float32"] * 3 + ["int32"])
            scores = self.new_tile(source.shape, dtype, shared=0)
            value = f"{source.name}[i, j] + (i // 16 * 3 + {self.scope.step} * (i // 32)) % 5"
            self.add(Parallel(scores.shape, [Store(scores.name, "i, j", value)]))
            top = self.new_tile((rows,), "float32", shared=0, large=True)
            self.scope.tiles.remove(top)
            passes = f"{best.name}[i] < {top.name}[i]"
            note = Store(noted.name, "i", f"{top.name}[i] + {self.scope.step}")
            keep = [Store(best.name, "i", f"{top.name}[i]")]
            keep += [Store(read_back.name, "i", f"{noted.name}[i]")] * self.chance(0.6)
            self.add(Reduce("max", scores.whole, top.name, 1))
            if self.chance(0.6):
                self.add(Parallel((rows,), [If(passes, [note])]))
            self.add(Parallel((rows,), [If(passes, keep)]))
            for tile in (wide, total):
                if self.chance(0.6):
                    self.rescale(tile)
            if self.chance(0.7):
                self.add(Reduce("sum", scores.whole, total.name, 1, accumulate=True))

        self.repeat(step)
        self.add(Parallel((rows,), [Store(best.name, "i", f"max({best.name}[i], -9)")]))
        for tile in self.random.sample([best, total], self.pick([1, 2])):
            self.store(tile)


def draw_program(seed):
    rng = random.Random(seed)
    while True:
        try:
            program = RandomProgram(rng)
            if len(program.tensors) <= MOST_TENSORS:
                program.evaluate()
                return program
        except Inexact:
            pass
