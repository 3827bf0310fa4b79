"""Each thread's stream of random numbers: Philox 4x32-10, laid out as cuRAND's."""

from .buffers import alloc_var
from .builder import current
from .errors import TraceError, not_built
from .expressions import Expr, Integer
from .scalars import cast, if_then_else
from .threads import get_block_binding, thread_index

_PHILOX = "curandStatePhilox4_32_10_t"
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def rng_init(
    seed: Integer, seq: "Integer | None" = None, off: Integer = 0, generator: str = _PHILOX
) -> None:
    """Starts at number `off` of stream `seq`, by default the thread's number along x."""
    if generator != _PHILOX:
        raise not_built(f"T.rng_init with {generator!r}", "Leave `generator` out.")
    kernel = current().kernel("T.rng_init")
    if seq is None:
        seq = thread_index("T.rng_init") + get_block_binding() * kernel.thread_count
    kernel.random_state = [alloc_var("uint64", cast(each, "uint64")) for each in (seed, seq, off)]


def _halves(value: Expr) -> tuple[Expr, Expr]:
    wide = current().let(value)
    return cast(wide, "uint32"), cast(wide >> 32, "uint32")


def rng_rand() -> Expr:
    """The next 32 bits."""
    state = current().kernel("T.rng_rand").random_state
    if not state:
        raise TraceError("T.rng_rand has no stream. Call T.rng_init first.")
    seed, stream, position = state
    key, (a, b), (c, d) = _halves(seed), _halves(position >> 2), _halves(stream)
    for step in range(10):
        keys = [k + cast(step * x % 2**32, "uint32") for k, x in zip(key, KEY_STEPS, strict=True)]
        low_a, high_a = _halves(cast(a, "uint64") * MULTIPLIERS[0])
        low_c, high_c = _halves(cast(c, "uint64") * MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
    word = position & 3
    bits = if_then_else(word < 2, if_then_else(word == 0, a, b), if_then_else(word == 2, c, d))
    result = current().let(cast(bits, "uint32"), "random_bits")
    position.store(position + 1)
    return result


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Expr:
    """Uniform above 0 and up to 1."""
    if (bit, dist) != (32, "uniform"):
        raise not_built(f"T.rng_rand_float({bit}, {dist!r})", "Transform a uniform float32.")
    return cast(rng_rand(), "float32") * 2.0**-32 + 2.0**-33
