"""The GPT of examples/train_gpt.py learns the same with our attention as with PyTorch's."""

import importlib.util
import sys

import tilelang_torch as tlt
from examples import train_gpt
from support.helpers import on, our_kernels


@on("cpu", "gpu")
def test_the_loss_curves_agree_within_one_percent(place):
    options = {"steps": 200, "batch": 8 if place.name == "gpu" else 2}
    theirs = train_gpt.train(place.device, **options)
    with tlt.enabled(strict=True), our_kernels():
        ours = train_gpt.train(place.device, **options)
    difference = (ours / theirs - 1).abs().max()
    print(f"the losses differ by at most {difference:.5%}")
    assert difference < 0.01
    assert ours[-10:].mean() < 0.6 * ours[0]


def test_the_command_writes_its_plot(tmp_path, monkeypatch, lacking):
    if importlib.util.find_spec("matplotlib") is None:
        lacking("the plot needs matplotlib")
    path = tmp_path / "losses.png"
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--steps", "2", "--plot", str(path)])
    train_gpt.main()
    assert path.read_bytes().startswith(b"\x89PNG")
