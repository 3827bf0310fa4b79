"""Times a Llama-style block's training step under plain Inductor and under our backend.

python benchmarks/compiled.py
python benchmarks/compiled.py --device cpu --dtype float32 --hidden 256 --length 256
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilelang_torch as tlt
from tilelang_torch._base import timing

STEPS_A_ROUND = 3


class Block(nn.Module):
    """Llama 3's proportions: four query heads to a KV head, and a gated MLP 3.5 times as wide."""

    def __init__(self, hidden: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.attention: Callable[..., Tensor]
        self.attention = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        linear = partial(nn.Linear, bias=False)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
        self.query, self.output = linear(hidden, hidden), linear(hidden, hidden)
        self.key, self.value = linear(hidden, hidden // 4), linear(hidden, hidden // 4)
        self.gate, self.up = linear(hidden, hidden * 7 // 2), linear(hidden, hidden * 7 // 2)
        self.down = linear(hidden * 7 // 2, hidden)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = self.attention(rotated(q, turns), rotated(k, turns), v)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        out: Tensor = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return out


def turns_for(length: int, head_size: int) -> Tensor:
    """The cosines and the sines of the rotary embedding, as (2, length, head size)."""
    angles = torch.outer(torch.arange(length), 500_000 ** -(torch.arange(0, 1, 2 / head_size)))
    return torch.stack([angles.cos(), angles.sin()]).repeat(1, 1, 2)


def rotated(x: Tensor, turns: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * turns[0] + torch.cat([-second, first], -1) * turns[1]


def timer_of(step: Callable[[], object], device: torch.device) -> timing.Timer:
    """By the wall clock, so that the host's time counts as it does in training."""

    def steps() -> None:
        for _ in range(STEPS_A_ROUND):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    steps()
    timer = timing.host_timer(steps, 1)
    return lambda: timer() / STEPS_A_ROUND


def largest_error(results: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> float:
    pairs = zip(results, expected, strict=True)
    return max(float((one.float() - other).norm() / other.float().norm()) for one, other in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--hidden", type=int, default=4096, help="a multiple of 32")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--mode", help="of torch.compile, such as reduce-overhead")
    parser.add_argument("--force", action="store_true", help="lower even where PyTorch is faster")
    parser.add_argument("--report", action="store_true", help="say what was lowered")
    given = parser.parse_args()
    device, dtype = torch.device(given.device), getattr(torch, given.dtype)

    torch.manual_seed(0)
    head_size = min(128, given.hidden // 4)
    block = Block(given.hidden, head_size).to(device, dtype)
    turns = turns_for(given.length, head_size).to(device, dtype)
    x, grad_out = torch.randn(2, given.batch, given.length, given.hidden).to(device, dtype)
    leaves = x.requires_grad_(), *block.parameters()

    def step(model: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        torch.compiler.cudagraph_mark_step_begin()
        out = model(x, turns)
        return out.detach(), *torch.autograd.grad(out, leaves, grad_out)

    shared = torch._inductor.list_mode_options(given.mode or "default")
    ours = {**shared, "tilelang.force": given.force, "tilelang.report": given.report}
    models = {
        "inductor": torch.compile(block, fullgraph=True, options=shared),
        "tilelang": torch.compile(block, fullgraph=True, backend="tilelang", options=ours),
    }
    expected, before = step(block), tlt.stats().launches
    errors = {name: largest_error(step(model), expected) for name, model in models.items()}
    launches = tlt.stats().launches - before
    if not errors["tilelang"] <= 2 * errors["inductor"] + 8 * torch.finfo(dtype).eps + 1e-5:
        raise SystemExit(f"The results are too far from eager PyTorch's: {errors}")

    timers = {name: timer_of(partial(step, model), device) for name, model in models.items()}
    seconds = timing.medians(timers, given.rounds)
    for name in models:
        print(f"{name}  {seconds[name] * 1e3:9.3f} ms a step, {errors[name]:.1e} from eager")
    print(f"{seconds['inductor'] / seconds['tilelang']:.3f}x Inductor, with {launches} launches")


if __name__ == "__main__":
    main()
