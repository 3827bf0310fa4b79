"""The names, tiles and tensors of a random tile program, while it is being drawn."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from support.tile_statements import Fill, Region

ROUND_SIZES = [16, 32, 32, 48, 64, 64, 64, 96, 128]
ODD_SIZES = [1, 1, 1, 2, 3, 7, 8, 24, 40, 57, 80, 192, 229, 257]
THREADS = [1, 32, 64, 96, 128, 128, 128, 128, 192, 256, 256, 256, 384, 512, 1024]
OPERAND_TYPES = ["float16", "float16", "float16", "bfloat16", "bfloat16", "float32", "int8"]
BLOCKS = [1] * 16 + [2] * 8 + [3] * 35 + [150]  # The last is more than a GPU has processors.
LARGEST_TILE = 8192  # Elements.
SHARED_BYTES = 32 * 1024  # Declared. What the compiler adds must fit the smallest target too.
STEPS = 4


@dataclass
class Tile:
    name: str
    shape: tuple
    dtype: str
    space: str
    large: bool = False  # Its values may be beyond what a narrow type holds.

    @property
    def whole(self):
        return Region(self.name)


@dataclass
class Tensor:
    """A view of one of the program's storages."""

    name: str
    dtype: str
    storage: int
    shape: tuple
    strides: tuple
    offset: int = 0
    is_dynamic: bool = False
    large: bool = False

    def declaration(self):
        size = f"{self.name}_size" if self.is_dynamic else self.shape[1]
        symbol = f"dynamic {size}: int32\n" * self.is_dynamic
        sizes = f"[{self.shape[0]}, {size}, {self.shape[2]}]"
        return f"{symbol}tensor {self.name}: {self.dtype}{sizes} strides {list(self.strides)}"

    def view_of(self, storages):
        return storages[self.storage].as_strided(self.shape, self.strides, self.offset)


@dataclass
class Scope:
    tiles: list
    step: str = "0"  # A variable that is below STEPS, if the scope is in a loop.
    stages: int = 1
    depth: int = 0
    statements: list = field(default_factory=list)


class Draft:
    """The names and buffers of a program that is being drawn."""

    def __init__(self, rng):
        self.random, self.pick = rng, rng.choice
        self.data = np.random.default_rng(rng.getrandbits(64))
        pool = ROUND_SIZES if self.chance(0.6) else ROUND_SIZES + ODD_SIZES
        self.sizes = [self.pick(pool) for _ in range(3)]
        self.threads, self.blocks = self.pick(THREADS), self.pick(BLOCKS)
        self.operand_type = self.pick(OPERAND_TYPES)
        self.sum_type = "int32" if self.operand_type == "int8" else "float32"
        self.reuse = self.pick([0, 0, 0.3, 0.7])  # How often a tensor's memory is used again.
        self.tensors, self.own_planes, self.storages, self.tiles = [], [], [], []
        self.shared_bytes = self.names = 0
        self.scope = Scope([])

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def add(self, *statements):
        self.scope.statements += statements

    def inner(self, draw, **changes):
        """The statements that `draw` adds. The tiles that it makes are not used afterwards."""
        outer = self.scope
        inherited = {"step": outer.step, "stages": outer.stages, "depth": outer.depth + 1}
        self.scope = Scope(list(outer.tiles), **inherited | changes)
        draw()
        inner, self.scope = self.scope, outer
        return inner.statements

    def shape(self):
        rows, columns = self.random.choices(self.sizes, k=2)
        return (rows if rows * columns <= LARGEST_TILE else 16, columns)

    def new_tile(self, shape, dtype=None, shared=0.4, large=False):
        dtype = dtype or self.pick(["float32", "float32", "int32", self.operand_type])
        size = math.prod(shape) * getattr(torch, dtype).itemsize * self.scope.stages
        is_shared = self.chance(shared) and self.shared_bytes + size <= SHARED_BYTES
        self.shared_bytes += size * is_shared
        space = "shared" if is_shared else "fragment"
        self.tiles.append(Tile(self.name("t"), tuple(shape), dtype, space, large))
        self.scope.tiles.append(self.tiles[-1])
        return self.tiles[-1]

    def filled_tile(self, shape, value, dtype="float32", shared=0.0):
        tile = self.new_tile(shape, dtype, shared, large=True)
        self.add(Fill(tile.whole, value))
        return tile

    def local(self, dtype):
        self.tiles.append(Tile(self.name("own"), (1,), dtype, "local"))
        return self.tiles[-1].name

    def old_tile(self, fits):
        """Mostly a recent one, so that results feed the next statement."""
        tiles = [tile for tile in self.scope.tiles if fits(tile)]
        return self.pick(tiles[-2:] if self.chance(0.6) else tiles) if tiles else None

    def new_tensor(self, shape, dtype, planes=None):
        """A plane for each block. Bands of rows differ, so that data send warps different ways."""
        rows, columns = shape
        strides = (1, rows) if self.chance(0.2) else (columns, 1)
        shape, offset = (planes or self.blocks, rows, columns), self.pick([0] * 9 + [1])
        tensor = Tensor(
            self.name("x"), dtype, len(self.storages), shape, (rows * columns, *strides), offset
        )
        tensor.is_dynamic = self.chance(0.3)
        self.storages.append(torch.zeros(offset + math.prod(shape), dtype=getattr(torch, dtype)))
        highest = self.data.integers(-1, 4, (shape[0], rows // 16 + 1, 1)).repeat(16, 1)[:, :rows]
        values = self.data.integers(-3, 1 + (highest if self.chance(0.5) else 3), shape)
        tensor.view_of(self.storages).copy_(torch.from_numpy(values))
        self.tensors.append(tensor)
        self.own_planes += [] if planes else [tensor]
        return tensor

    def tensor(self, shape, dtype, large=False):
        """A new one, or an earlier one under the same name or as another argument."""
        olds = [old for old in self.own_planes if old.large == large]
        if not olds or not self.chance(self.reuse):
            tensor = self.new_tensor(shape, dtype)
            tensor.large = large
            return tensor
        old = self.pick(olds)
        if self.chance(0.3):
            return old
        (planes, rows, columns), (plane, down, across) = old.shape, old.strides
        top, left = self.pick([(0, 0), (0, 0), (0, 0), (1, 0), (8, 0), (16, 0), (0, 1), (0, 8)])
        top, left = top % rows, left % columns
        shape, strides = [rows - top, columns - left], [down, across]
        if self.chance(0.15):
            shape, strides = shape[::-1], strides[::-1]
        offset = old.offset + top * down + left * across
        layout = (planes, *shape), (plane, *strides), offset
        self.tensors.append(Tensor(self.name("x"), old.dtype, old.storage, *layout, large=large))
        self.own_planes.append(self.tensors[-1])
        return self.tensors[-1]

    def box(self, shape, dtype, large=False, planes=None):
        """A region of a tensor that moves with the loop's step, and may hang over any edge."""
        rows, columns = (1, *shape) if len(shape) == 1 else shape
        extents, moving = (rows, columns), self.random.randrange(2)
        sizes = [n * (STEPS if i == moving else 1) for i, n in enumerate(extents)]
        sizes = [n if self.chance(0.7) else max(1, n - self.pick([1, 5, 8])) for n in sizes]
        tensor = self.new_tensor(sizes, dtype, 1) if planes else self.tensor(sizes, dtype, large)
        stride = self.pick([extents[moving]] * 8 + [0, 1, 8])
        start = f"{self.scope.step} * {stride} + {self.pick([0] * 6 + [-8, 3, stride])}"
        ranges = [(start if i == moving else 0, n) for i, n in enumerate(extents)]
        if len(shape) == 1:
            ranges[0] = ranges[0][0]
        return Region(tensor.name, [0 if planes else "block", *ranges])

    def ending_early(self, region):
        """Sometimes, with an end of its own for the first range."""
        first = next(i for i, part in enumerate(region.ranges) if isinstance(part, tuple))
        if self.chance(0.12):
            region.ranges[first] += (f"{region.ranges[first][1]} + 5 * block - 7",)
        return region

    def part_of(self, tile, extents):
        spans = zip(tile.shape, extents, strict=True)
        return Region(tile.name, [(self.random.randint(0, size - n), n) for size, n in spans])
