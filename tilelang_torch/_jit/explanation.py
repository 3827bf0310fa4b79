"""What the compiler made of a user's program, for people to read."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from .. import _compiler
from .._base import cycle_model
from .layout_picture import LayoutPicture

_DECLARATION = re.compile(r"^ *(?:shared|fragment) (\w+):.* layout ", re.MULTILINE)


def numbered(passes: Iterable[tuple[str, str, str]]) -> dict[str, str]:
    counts: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    return {f"{kernel}.{next(counts[kernel]):02}.{name}": ir for kernel, name, ir in passes}


class Explanation:
    """Printing it gives the compile report."""

    def __init__(self, ir: str, specialization: _compiler.Specialization, target: str) -> None:
        self._ir, self._specialization = ir, specialization
        self._build = _compiler.build(ir, specialization, target, binaries=False)
        self.target = target

    @property
    def report(self) -> str:
        """Each inferred layout with its reason, and most optimisations that were applied."""
        return self._build.report

    @property
    def source(self) -> str:
        return "\n".join(kernel.source for kernel in self._build.kernels)

    @property
    def passes(self) -> dict[str, str]:
        """The IR after each pass, in order, under names such as "matmul.01.bind"."""
        return numbered(self._build.passes)

    @property
    def dataflow(self) -> str:
        """Each kernel's tile dataflow graph, in Graphviz's language."""
        bound = (ir for _, name, ir in self._build.passes if name == "bind")
        return "".join(map(_compiler.tile_graph, bound))

    def layout(self, buffer: str) -> LayoutPicture:
        """Where the elements of a fragment or a shared tile lie on a GPU.

        "kernel.buffer" picks one of several kernels' buffers of one name.
        """
        dumps = self._dumps_with_layouts()
        matches = [name for name in dumps if buffer in (name, name.partition(".")[2])]
        placement = matches and _compiler.placement(dumps[matches[0]], buffer.rpartition(".")[2])
        if not placement:
            remedy = f"Choose from {', '.join(dumps)}." if dumps else "Name a GPU's target."
            raise ValueError(f"`{buffer}` has no layout on {self.target}. {remedy}")
        return LayoutPicture(matches[0], placement)

    def _dumps_with_layouts(self) -> dict[str, str]:
        """For each buffer, the last IR of the tile level in which it has a layout."""
        return {
            f"{kernel}.{buffer}": ir
            for kernel, _, ir in self._build.passes
            if re.search(r"^ *(copy|parallel|gemm) ", ir, re.MULTILINE)
            for buffer in _DECLARATION.findall(ir)
        }

    def compile(self) -> str:
        """Runs the vendor's compiler too. Returns the report, with each kernel's registers.

        For an AMD target it ends with the modelled cycles of each kernel's hot loop.
        """
        build = _compiler.build(self._ir, self._specialization, self.target)
        lines = []
        try:
            for kernel in build.kernels if self.target.startswith("gfx") else []:
                lines += cycle_model.describe(kernel, self.target)
        except RuntimeError as error:
            lines.append(f"The hot loop was not modelled: {error}")
        return build.report + "".join(f"{line}\n" for line in lines)

    def save(self, folder: str | Path) -> None:
        """Writes the report, the sources, the passes, the graph and a picture of every layout."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        suffix = {"sm": ".cu", "gf": ".hip"}.get(self.target[:2], ".cpp")
        files = {"report.txt": self.report, "dataflow.dot": self.dataflow}
        files |= {kernel.name + suffix: kernel.source for kernel in self._build.kernels}
        files |= {f"{name}.tile": ir for name, ir in self.passes.items()}
        files |= {f"{name}.svg": self.layout(name).svg() for name in self._dumps_with_layouts()}
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")

    def __str__(self) -> str:
        return self.report
