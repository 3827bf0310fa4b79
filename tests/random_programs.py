"""Draws legal tile programs, each with a plain interpretation of it in PyTorch.

Every value is a small whole number, so that each type holds it and each sum is exact. A statement
is a pair: its IR, and a function that does the same to a dictionary of float64 tensors.
"""

import random
from dataclasses import dataclass, field

import torch

ROUND_SIZES = [16, 32, 48, 64, 64, 96, 128]
ODD_SIZES = [1, 3, 7, 8, 24, 40, 57, 80, 192, 229, 257]
THREADS = [1, 32, 64, 96, 128, 128, 128, 192, 256, 256, 384, 512, 1024]
OPERAND_TYPES = ["float16", "float16", "bfloat16", "bfloat16", "float32", "int8"]
LARGEST_TILE = 8192  # Elements.
SHARED_BYTES = 24 * 1024  # Declared. What the compiler adds must fit the smallest target too.
MOST_TENSORS = 14  # Before the last statement.
BLOCKS, STEPS = 3, 4


@dataclass
class Tile:
    name: str
    shape: tuple
    dtype: str
    space: str
    large: bool = False  # Its values may be beyond what a narrow type holds.

    @property
    def wide(self):
        return self.dtype in ("float32", "int32")


@dataclass
class Tensor:
    name: str
    value: torch.Tensor
    declaration: str


@dataclass
class Scope:
    tiles: list
    step: str = "0"  # A variable that is below STEPS, if the scope is in a loop.
    stages: int = 1
    statements: list = field(default_factory=list)

    def text(self):
        return "\n".join(text for text, _ in self.statements)

    def run(self, values):
        for _, action in self.statements:
            action(values)


def window(tensor, corner, shape):
    """The slices of a tensor and of a tile that meet when the tile starts at `corner`."""
    ends = [
        (max(at, 0), max(at, 0, min(at + n, size)))
        for at, n, size in zip(corner, shape, tensor.shape, strict=True)
    ]
    inside = tuple(slice(low, high) for low, high in ends)
    return inside, tuple(
        slice(low - at, high - at) for (low, high), at in zip(ends, corner, strict=True)
    )


class RandomProgram:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        pool = ROUND_SIZES if self.chance(0.6) else ROUND_SIZES + 2 * ODD_SIZES
        self.sizes = [self.random.choice(pool) for _ in range(3)]
        self.threads = self.random.choice(THREADS)
        self.operand_type = self.random.choice(OPERAND_TYPES)
        self.tensors, self.tiles, self.symbols = [], [], []
        self.shared_bytes = self.names = 0
        self.scope = Scope([])
        for _ in range(self.random.randint(2, 5)):
            self.statement(depth=0)
        for tile in self.scope.tiles[-4:]:
            self.store(tile)

    @property
    def ir(self):
        declarations = [*self.symbols, *(tensor.declaration for tensor in self.tensors)]
        tiles = [f"{t.space} {t.name}: {t.dtype}{list(t.shape)}" for t in self.tiles]
        header = f"kernel drawn grid [block < {BLOCKS}] threads {self.threads} as thread {{"
        return "\n".join(
            ["program drawn {", *declarations, header, *tiles, self.scope.text(), "}}"]
        )

    def expected(self):
        values = {tensor.name: tensor.value.double() for tensor in self.tensors}
        for block in range(BLOCKS):
            self.scope.run(values | {"block": block, "0": 0})
        return values

    # ---- Names ----

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def add(self, text, action):
        self.scope.statements.append((text, action))

    def shape(self):
        rows, columns = self.random.choices(self.sizes, k=2)
        return (rows if rows * columns <= LARGEST_TILE else 16, columns)

    def new_tile(self, shape, dtype=None, shared=0.4):
        dtype = dtype or self.random.choice(["float32", "float32", "int32", self.operand_type])
        size = torch.Size(shape).numel() * getattr(torch, dtype).itemsize * self.scope.stages
        is_shared = self.chance(shared) and self.shared_bytes + size <= SHARED_BYTES
        self.shared_bytes += size * is_shared
        tile = Tile(self.name("t"), tuple(shape), dtype, "shared" if is_shared else "fragment")
        self.tiles.append(tile)
        self.scope.tiles.append(tile)
        return tile

    def old_tile(self, fits):
        """Mostly a recent one, so that results feed the next statement."""
        tiles = [tile for tile in self.scope.tiles if fits(tile)]
        return self.random.choice(tiles[-2:] if self.chance(0.6) else tiles) if tiles else None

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

    def tensor(self, shape, dtype, fill=None):
        name, order = self.name("x"), list(range(len(shape)))
        if len(shape) > 1 and self.chance(0.2):
            order[-2:] = order[-1], order[-2]
        value = torch.empty_permuted(shape, order, dtype=getattr(torch, dtype))
        value.copy_(torch.randint(-3, 4, shape, generator=self.generator) if fill is None else fill)
        sizes = list(map(str, shape))
        if self.chance(0.3):
            sizes[order[0]] = f"{name}_size"
            self.symbols.append(f"dynamic {name}_size: int32")
        declaration = f"tensor {name}: {dtype}[{', '.join(sizes)}] strides {list(value.stride())}"
        self.tensors.append(Tensor(name, value, declaration))
        return name

    def ragged(self, size):
        return size if self.chance(0.6) else max(1, size - self.random.choice([1, 5, 8]))

    # ---- Statements ----

    def statement(self, depth):
        if len(self.tensors) > MOST_TENSORS:
            return
        kinds = [self.gemm] * 4 + [self.elementwise, self.reduce] * 2
        kinds += [self.copy, self.reload, self.per_thread, lambda: self.store(self.any_tile())]
        if depth < 2:
            kinds += [lambda: self.loop(depth)] * (5 - 4 * depth) + [lambda: self.branch(depth)]
        self.random.choice(kinds)()

    def load(self, tile):
        step, moving = self.scope.step, self.random.randrange(len(tile.shape))
        shift = self.random.choice([0, 0, 0, 0, -8, 3])
        sizes = [self.ragged(n * (STEPS if i == moving else 1)) for i, n in enumerate(tile.shape)]
        dtype = tile.dtype if self.chance(0.85) else "float32"
        name = self.tensor((BLOCKS, *sizes), dtype)
        starts = [
            f"{step} * {n} + {shift}" if i == moving else "0" for i, n in enumerate(tile.shape)
        ]
        ranges = ", ".join(f"{start} +: {n}" for start, n in zip(starts, tile.shape, strict=True))

        def action(values):
            corner = [(values[step] * n + shift) * (i == moving) for i, n in enumerate(tile.shape)]
            plane = values[name][values["block"]]
            inside, part = window(plane, corner, tile.shape)
            values[tile.name] = torch.zeros(tile.shape).double()
            values[tile.name][part] = plane[inside]

        self.add(f"copy {name}[block, {ranges}] -> {tile.name}", action)

    def reload(self):
        self.load(self.any_tile())

    def store(self, tile):
        atomic, step = self.chance(0.25), self.scope.step
        dtype = self.random.choice(["float32", "int32"]) if tile.large or atomic else tile.dtype
        sizes = [self.ragged(n) for n in tile.shape]
        name = self.tensor((BLOCKS * STEPS, *sizes), dtype, fill=5)
        plane = "0" if atomic else f"block * {STEPS} + {step}"
        ranges = ", ".join(f"0 +: {n}" for n in tile.shape)

        def action(values):
            target = values[name][0 if atomic else values["block"] * STEPS + values[step]]
            part = values[tile.name][tuple(map(slice, sizes))]
            target.add_(part) if atomic else target.copy_(part)

        self.add(f"copy {tile.name} -> {name}[{plane}, {ranges}]{' atomic' * atomic}", action)

    def term(self, tile, shape):
        """The element of `tile` in iteration (i, j): its text, and a function for all of them."""
        rows, columns = tile.shape[0], tile.shape[-1]
        forms = [(f"(i + j) % {rows}", f"j // 2 % {columns}")]
        forms += [("i", "j")] * 9 * (tile.shape == shape) + [("j", "i")] * 3 * (
            tile.shape == shape[::-1]
        )
        forms += [("i", "0")] * 9 * (tile.shape == (shape[0], 1)) + [("0", "j")] * 9 * (
            tile.shape == (1, shape[1])
        )
        if len(tile.shape) == 1:
            forms = (
                [(f"(i + j) % {rows}",)]
                + [("i",)] * 9 * (rows == shape[0])
                + [("j",)] * 9 * (rows == shape[1])
            )
        text = f"{tile.name}[{', '.join(self.random.choice(forms))}]"
        return f"cast({text}, int32)", lambda values, i, j: eval(text, values | {"i": i, "j": j})

    def compute(self, target, source, whole=True):
        """Whole tiles of small values, from a tile of the same shape and perhaps another."""
        other = self.old_tile(lambda tile: tile is not target and tile.name != source.name)
        second, of_second = (
            self.term(other, target.shape)
            if other and self.chance(0.7)
            else ("j", lambda _, i, j: j)
        )
        rows, columns = target.shape
        if not whole and self.chance(0.3):
            rows = self.random.randint(1, rows)
        masked = not whole and self.chance(0.3)
        store = f"{target.name}[i, j] = (cast({source.name}[i, j], int32) + 2 * {second}) % 7 - 3"

        def action(values):
            i, j = torch.arange(rows)[:, None], torch.arange(columns)[None]
            result = (values[source.name][:rows] + 2 * of_second(values, i, j)) % 7 - 3
            before = values.get(target.name, torch.zeros(target.shape).double())
            if masked:
                result = result.where(j <= i + 16 * values["block"] - 20, before[:rows])
            values[target.name] = torch.cat([result, before[rows:]])

        body = f"if j <= i + 16 * block - 20 {{ {store} }}" if masked else store
        self.add(f"parallel i < {rows}, j < {columns} {{ {body} }}", action)

    def elementwise(self):
        source = self.any_tile()
        if self.chance(0.5):
            self.compute(
                self.old_tile(lambda tile: tile.shape == source.shape), source, whole=False
            )
        else:
            self.compute(self.new_tile(source.shape), source)

    def copy(self):
        source = self.small_tile(self.any_tile().shape)
        target = self.old_tile(lambda tile: tile is not source and len(tile.shape) == 2)
        if target is None or self.chance(0.4):
            target = self.new_tile(source.shape)
            return self.add(
                f"copy {source.name} -> {target.name}",
                lambda values: values.update({target.name: values[source.name].clone()}),
            )
        extents = [
            self.random.randint(1, min(pair))
            for pair in zip(source.shape, target.shape, strict=True)
        ]
        texts, boxes = [], []
        for tile in (source, target):
            box = [
                (self.random.randint(0, size - n), n)
                for size, n in zip(tile.shape, extents, strict=True)
            ]
            texts.append(f"{tile.name}[{', '.join(f'{at} +: {n}' for at, n in box)}]")
            boxes.append(tuple(slice(at, at + n) for at, n in box))
        return self.add(
            f"copy {texts[0]} -> {texts[1]}",
            lambda values: values[target.name][boxes[1]].copy_(values[source.name][boxes[0]]),
        )

    def gemm(self):
        sum_type = "int32" if self.operand_type == "int8" else "float32"
        c = (
            self.old_tile(
                lambda tile: tile.dtype == sum_type and tile.large and len(tile.shape) == 2
            )
            if self.chance(0.7)
            else None
        )
        m, n = c.shape if c else self.shape()
        k = self.random.choice([k for k in [*self.sizes, 16] if k * max(m, n) <= LARGEST_TILE])
        flip_a, flip_b = self.chance(0.25), self.chance(0.5)
        a = self.small_tile((k, m) if flip_a else (m, k), self.operand_type, shared=0.7)
        b = self.small_tile((n, k) if flip_b else (k, n), self.operand_type, shared=0.9)
        clear = c is None or self.chance(0.1)
        c = c or self.new_tile((m, n), sum_type, shared=0.05)
        c.large = True

        def action(values):
            left, right = values[a.name], values[b.name]
            product = (left.T if flip_a else left) @ (right.T if flip_b else right)
            values[c.name] = product if clear else values[c.name] + product

        flags = " transpose_a" * flip_a + " transpose_b" * flip_b + " clear" * clear
        split = self.random.choice(["", "", " split rows", " split columns"])
        self.add(f"gemm {a.name}, {b.name} -> {c.name}{flags}{split}", action)

    def reduce(self):
        kind, dimension = (
            self.random.choice(["sum", "max", "min", "absmax"]),
            self.random.randrange(2),
        )
        source = self.any_tile()
        if kind == "sum" and source.large:
            source = self.small_tile(source.shape)
        shape = (source.shape[1 - dimension],)
        old = (
            self.old_tile(lambda tile: tile.shape == shape and tile.large)
            if self.chance(0.7)
            else None
        )
        if old is None and self.chance(0.2):
            shape = tuple(1 if i == dimension else n for i, n in enumerate(source.shape))
        result = old or self.new_tile(shape, source.dtype if source.wide else "float32", shared=0.1)
        result.large = True
        merge = {"sum": torch.add, "min": torch.minimum}.get(kind, torch.maximum)

        def action(values):
            tile = values[source.name].abs() if kind == "absmax" else values[source.name]
            fold = {"sum": tile.sum, "min": tile.amin}.get(kind, tile.amax)
            folded = fold(dimension).reshape(shape)
            values[result.name] = merge(values[result.name], folded) if old else folded

        text = f"reduce {kind} {source.name} -> {result.name} along {dimension}"
        self.add(text + " accumulate" * bool(old), action)

    def per_thread(self):
        tile, place = self.any_tile(), self.name("place")
        count, columns = min(self.threads, torch.Size(tile.shape).numel()), tile.shape[1]
        store = f"{tile.name}[{place} // {columns}, {place} % {columns}] = thread % 5 - 2"

        def action(values):
            flat = values[tile.name].flatten().clone()
            flat[:count] = (torch.arange(count) % 5 - 2).flip(0)
            values[tile.name] = flat.view(tile.shape)

        self.add(f"let {place} = {count - 1} - thread\nif {place} >= 0 {{ {store} }}", action)

    def inner(self, depth, **changes):
        outer = self.scope
        self.scope = Scope(
            list(outer.tiles), **{"step": outer.step, "stages": outer.stages, **changes}
        )
        for _ in range(self.random.randint(1, 4)):
            self.statement(depth + 1)
        if self.chance(0.6) and self.scope.tiles:
            self.store(self.scope.tiles[-1])
        inner, self.scope = self.scope, outer
        return inner

    def loop(self, depth):
        """What its statements accumulate into is made before it."""
        for shape in (self.shape(), (self.random.choice(self.sizes),)):
            total = self.new_tile(shape, "int32" if self.operand_type == "int8" else "float32", 0)
            total.large, start = True, self.random.choice([0, 0, 2])
            self.add(
                f"fill {total.name}, {start}",
                lambda values, total=total, start=start: values.update(
                    {total.name: torch.full(total.shape, start).double()}
                ),
            )
        step, stages = self.name("step"), self.random.choice([0, 1, 2, 2, 3, 4])
        first, end = self.random.choice(
            [("0", "4"), ("0", "2 * block"), ("block", "3"), ("0", "1")]
        )
        body = self.inner(depth, step=step, stages=max(stages, 1))

        def action(values):
            for index in range(eval(first, dict(values)), eval(end, dict(values))):
                values[step] = index
                body.run(values)

        kind = self.random.choice([f"pipelined {stages}"] * 6 + ["", "unrolled", "while block < 9"])
        self.add(f"for {step} in {first} .. {end} {kind} {{\n{body.text()}\n}}", action)

    def branch(self, depth):
        """On a tensor's element, or on one that the block has computed."""
        if self.chance(0.6):
            test = f"{self.tensor((BLOCKS, STEPS), 'int32')}[block, {self.scope.step}] > -2"
        else:
            test = f"{self.any_tile().name}[0, 0] > -1"
        body = self.inner(depth)
        self.add(
            f"if {test} {{\n{body.text()}\n}}",
            lambda values: eval(test, dict(values)) and body.run(values),
        )
