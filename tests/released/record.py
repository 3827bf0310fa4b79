"""Writes data/ with the release that it imports. See README.md."""

import os
import re
import shutil
from functools import partial
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tilelang_torch as tlt
from released import calls
from released.calls import DATA


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tuple(self.function(*inputs))


def record_docs():
    root = Path(tlt.__file__).parents[1]
    (DATA / "docs").mkdir(exist_ok=True)
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        if blocks := re.findall(r"```(?:python|py|sh)\n.*?```\n", page.read_text(), re.S):
            (DATA / "docs" / f"{page.stem}.txt").write_text("\n".join(blocks))


def record_schemas():
    schemas = map(str, torch._C._jit_get_all_schemas())
    lines = sorted(f"{each}\n" for each in schemas if each.startswith("tilelang::"))
    (DATA / "schemas.txt").write_text("".join(lines))


def record_programs():
    for name, call in calls.EXPORTED.items():
        inputs = call.inputs()
        function = make_fx(call.ours, tracing_mode="fake")(*inputs) if call.lowered else call.ours
        program = torch.export.export(Calling(function), inputs, strict=call.strict)
        program = program.run_decompositions() if call.functional else program
        program.example_inputs = None
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        torch.export.save(program, DATA / f"{name}.pt2")


def record_tuning():
    """Tuning a GPU takes one, so this saves as the tuner does, with a winner of its own choice."""
    ranking, tuning_file = tlt._ranking, tlt._tuning_file  # As the release names them.
    (DATA / "tuning.json").unlink(missing_ok=True)
    for target in calls.TUNED_TARGETS:
        for operator in calls.TUNED_OPERATORS:
            with calls.running_as(target):
                call = partial(calls.tuned_call, operator, calls.tuned_dtype(target))
                task = ranking.task_of(call)
            tiles = ranking.best_of_each_tile(ranking.candidates(task))
            first, *others = (each.configuration for each in tiles)
            winner = others[0] if others else first | {"block_m": first["block_m"] // 2}
            times = {"microseconds": 1.0, "recommended_microseconds": 2.0}
            tuning_file.save(DATA / "tuning.json", task, {"configuration": winner, **times})


def record_bundle():
    shutil.rmtree(DATA / "bundle", ignore_errors=True)
    with tlt.warm(DATA / "bundle", "generic", processors=1):
        calls.bundled_call()
    for file in DATA.glob("bundle/kernels/*/*"):
        if file.name != "build":  # The others are for people.
            file.unlink()


if __name__ == "__main__":
    os.environ.update(calls.ON_ANY_CPU)
    torch.set_num_threads(1)
    record_docs()
    record_schemas()
    with calls.group_of_one():
        record_programs()
    record_tuning()
    record_bundle()
