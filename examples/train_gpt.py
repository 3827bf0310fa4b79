"""Trains a small GPT twice from one seed: with PyTorch's attention, then with tilelang_torch's.

    python examples/train_gpt.py --plot losses.png

The model is ordinary PyTorch, and `tlt.enabled()` is the only difference between the two runs. It
learns to predict the next byte of Python's own documentation, so nothing is downloaded.
"""

import argparse
import importlib.util
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilelang_torch as tlt

BYTES = 256
HEAD_SIZE = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.from_heads(heads.transpose(1, 2).flatten(2))
        out: Tensor = x + self.feed_forward(x)
        return out


class GPT(nn.Module):
    def __init__(self, length: int, width: int = 2 * HEAD_SIZE, layers: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTES, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.to_logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        logits: Tensor = self.to_logits(self.blocks(self.tokens(text) + self.positions))
        return logits


def train(device: torch.device, steps: int, batch: int = 8, length: int = 128) -> Tensor:
    """The loss of each step: in float32 on the CPU, and under bfloat16 autocast on a GPU."""
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, length + 1, 1)
    model = GPT(length).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses = []
    for _ in range(steps):
        sample = windows[torch.randint(len(windows), (batch,))].to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(model(sample[:, :-1]).flatten(0, 1), sample[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def plot(theirs: Tensor, ours: Tensor, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(theirs.tolist(), label="PyTorch", linewidth=3, alpha=0.5)
    axes.plot(ours.tolist(), label="tilelang_torch", linewidth=1, color="black")
    axes.set(xlabel="Step", ylabel="Loss (nats a byte)", title="A small GPT, trained from one seed")
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small GPT with both attentions.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("losses.png"))
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("give at least one step")
    if importlib.util.find_spec("matplotlib") is None:
        parser.error("the plot needs matplotlib: pip install matplotlib")

    def timed(name: str) -> Tensor:
        start = time.perf_counter()
        losses = train(torch.device(arguments.device), arguments.steps)
        seconds = time.perf_counter() - start
        print(f"{name}: loss {losses[0]:.4f} to {losses[-1]:.4f} in {seconds:.1f} s")
        return losses

    theirs = timed("PyTorch")
    with tlt.enabled(strict=True):
        ours = timed("tilelang_torch")
    print(f"The losses differ by at most {(ours / theirs - 1).abs().max():.5%}.", tlt.stats())
    plot(theirs, ours, arguments.plot)
    print(f"Both curves are in {arguments.plot}.")


if __name__ == "__main__":
    main()
