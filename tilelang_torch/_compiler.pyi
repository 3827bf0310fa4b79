"""The pybind11 module of csrc/python. Its errors are RuntimeErrors."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, overload

from torch import Tensor

# builds.cpp

class TensorClass:
    unit_dimension: int
    aligned: bool
    whole_vectors: bool
    short_strides: bool
    def __init__(self, aligned: bool) -> None: ...

class Options:
    holds_operands: bool
    cluster: list[int]
    schedule: int
    optimizes: bool

class Specialization:
    constants: list[tuple[str, int]]
    tensors: list[TensorClass]
    def __init__(
        self, constants: Sequence[tuple[str, int]], tensors: Sequence[TensorClass]
    ) -> None: ...

class Resources:
    registers: int
    scratch_bytes: int
    shared_bytes: int
    warnings: list[str]

class Toolchain:
    name: str
    source_suffix: str
    binary_suffix: str

class Kernel:
    name: str
    threads: int
    source: str
    body: str  # The source after the instruction wrappers.
    binary: bytes
    log: str
    resources: Resources | None
    def simulate(
        self, body: str, tensors: Sequence[Tensor], reals: Sequence[float], processors: int
    ) -> None:
        """Runs `body` in place of the generated one, on the program's own arguments."""

class Build:
    specialization: Specialization
    report: str
    toolchain: Toolchain
    kernels: list[Kernel]
    passes: list[tuple[str, str, str]]  # The kernel's name, the pass's, and the IR that it left.

def build(ir: str, specialization: Specialization, target: str, binaries: bool = True) -> Build:
    """Compiles for the target's flagship card, past the caches. Needs no GPU.

    Without `binaries`, only our compiler runs, and not the vendor's.
    """

def sources(ir: str, specialization: Specialization, target: str) -> list[str]:
    """What our compiler alone makes of each kernel."""

def toolchain(target: str) -> Toolchain: ...
def runnable_cpu_targets() -> list[str]: ...

# compute_units.cpp

class LoopPrice:
    """Of one step, in which every wave goes round the loop once, for the mean SIMD."""

    cycles: float
    matrix_cycles: float
    matrix_share: float
    idle: dict[str, float]  # The matrix pipe's other cycles, by cause.

class ComputeUnit:
    lanes: int
    turn: int  # The cycles in which a wave issues one instruction.
    matrix_overlaps: bool
    shared_bytes_per_cycle: float
    def __init__(self, target: str) -> None: ...
    def matrix_cycles(self, rows: int, operand_bits: int) -> int: ...
    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int: ...
    def price(
        self,
        loop: Sequence[tuple[str, int, int, int]],
        waves: int,
        blocks: int = 1,
        latency_factor: int = 1,
    ) -> LoopPrice:
        """`loop` has the fields of each `Instruction` of csrc/analysis/compute_unit.h."""

# offloads.cpp

class Gpu:
    name: str
    architecture: str
    processors: int
    driver: str  # The release and the path of the HIP runtime or the CUDA driver.
    def __init__(self, runtime: str, device: int = 0) -> None: ...

class Device:
    target: str
    def __init__(self, runtime: str, index: int = 0) -> None:
        """Raises unless the runtime has that device, and we have a target for it."""

def exchange_offload(gpu: Device | None) -> Device | None: ...
def take_offloaded_seconds() -> float:
    """How long this thread's offloaded kernels took since it last asked, without the copies."""

class Warming:
    """The keys of one thread's calls, for a bundle."""

    def __init__(self, target: str, processors: int, bundle: bytes | None) -> None:
        """With 0 processors, the card is the flagship."""
    def programs(self) -> list[tuple[str, Specialization]]: ...
    def store(self, index: int) -> str:
        """Builds one key into the bundle, and gives its entry's name."""

def exchange_warming(warming: Warming | None) -> Warming | None: ...
def cpu_target() -> str: ...
def flagship_gpus() -> dict[str, tuple[str, int]]:
    """For each GPU target, its flagship card and that card's processors."""

# state.cpp

class Entry:
    name: str
    bytes: int
    time: float  # Of its last use.

def source_digest() -> str: ...
def cache_folder() -> bytes: ...
def cache_limit() -> int: ...
def clear_cache() -> None: ...
def list_cache() -> list[Entry]: ...
def list_bundle(folder: bytes) -> list[Entry]: ...
def counters() -> dict[str, int]: ...
def exchange_batch_invariant(mode: bool) -> bool: ...
def exchange_simulated_target(target: str | None) -> str | None: ...
def take_simulator_statistics() -> dict[str, int]:
    """The totals of this thread's simulated launches since it last asked."""

# tuning.cpp

class Task:
    """A problem on one kind of device. An error starts with the name of the field at fault."""

    def __init__(
        self,
        operator: str,
        target: str,
        processors: int,
        dtype: str,
        shape: Sequence[int],
        traits: Sequence[str],
    ) -> None: ...
    def fields(self) -> dict[str, Any]:
        """The constructor's arguments."""
    def rounded(self) -> Task:
        """The task that stands for this one and its neighbours."""
    def ranking(self) -> list[tuple[dict[str, int], float, str, float, int, int, str]]:
        """Rows for `ranking.Candidate`."""
    def chosen(self) -> dict[str, int]: ...
    def substitutes(self) -> list[dict[str, int]]:
        """What a call tries in turn if the recommended configuration spills."""
    def check(self, configuration: dict[str, int]) -> None: ...
    def adopt(self, configuration: dict[str, int]) -> None: ...

def forget_tuned_configurations() -> None: ...

class Until(Enum):
    """How far a trial's calls go."""

    CHOSEN = 0
    COMPILED = 1
    LAUNCHED = 2

class Trial:
    tasks: list[Task]  # Those of the calls so far, each once. The latest is last.
    task: Task | None  # The latest.
    only: Task | None  # If given, other tasks do not take the configuration.
    options: Options  # For users' programs.
    adapts: bool  # Whether the compiler may change those programs' threads, stages and tiles.
    splits_sums: bool  # Whether a call may do that beyond its configuration.
    prefers_sums: bool  # Whether to add shares up wherever that is right, at any cost.
    @overload
    def __init__(self, until: Until = ...) -> None: ...
    @overload
    def __init__(self, task: Task, configuration: dict[str, int], until: Until = ...) -> None: ...
    def spills(self) -> list[tuple[Task, bool, dict[str, int], int, dict[str, int], int]]:
        """Rows for `spills.Spill`."""

def exchange_trial(trial: Trial | None) -> Trial | None: ...

# user_programs.cpp

class Placement:
    shape: list[int]
    layout: str
    is_shared: bool
    element_bytes: int
    places: list[list[int]]  # Each element's warp, lane, register and offset, in row-major order.

class UserProgram:
    def __init__(self, ir: str) -> None:
        """Raises for whatever is wrong with the program on every target."""
    def written(self) -> list[bool]:
        """Whether it writes each of its tensors."""
    def specialization(
        self, tensors: Sequence[Tensor], integers: Sequence[int], reals: Sequence[float]
    ) -> Specialization: ...

def overwritten_tensors(ir: str) -> list[bool]:
    """For each of the program's tensors, whether it surely sets every element before any use."""

def placement(ir: str, buffer: str) -> Placement | None:
    """`ir` is what a pass left. None unless it gives that buffer a layout."""

def tile_graph(ir: str) -> str: ...
def host_target() -> tuple[str, bool]:
    """The target that this thread's CPU tensors run on, and whether it is a GPU's."""
