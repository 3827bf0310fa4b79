"""Which of a traced kernel's values may differ from thread to thread."""

from collections.abc import Sequence

from .blocks import Block, KernelBlock, Line, ParallelLoop
from .text import Name, Text, names_in


class OwnNames:
    """The lets, locals and fragments that follow the thread's index or a parallel loop's.

    A fragment counts only if single threads store to it. Whatever is in doubt counts.
    """

    def __init__(self, kernel: KernelBlock, statements: Sequence[Line | Block]) -> None:
        self._scopes = {each.name: each.scope for each in kernel.tiles}
        self.names: set[Name] = {kernel.thread} if kernel.thread else set()
        before = -1
        while before != len(self.names):
            before = len(self.names)
            self._visit(statements, some_threads=False, in_parallel=False)

    def _follows(self, text: Text) -> bool:
        return not self.names.isdisjoint(names_in(text))

    def _visit(
        self, statements: Sequence[Line | Block], some_threads: bool, in_parallel: bool
    ) -> None:
        for each in statements:
            if isinstance(each, Block):
                is_parallel = in_parallel or isinstance(each, ParallelLoop)
                body = [*each.body, *(each.otherwise.body if each.otherwise else ())]
                differs = some_threads or is_parallel or self._follows(each.header())
                self._visit(body, differs, is_parallel)
            elif some_threads or self._follows(each.text):
                self.names.update(self._set_by(each, in_parallel))

    def _set_by(self, line: Line, in_parallel: bool) -> list[Name]:
        first, names = line.text[0], list(names_in(line.text))
        if first == "let ":
            return names[:1]
        if first == "call ":  # A barrier's arrivals are the whole block's.
            return []
        if isinstance(first, Name) and self._scopes.get(first) == "fragment":
            return [] if in_parallel else [first]
        written = [line.store.buffer] if line.store else names
        return [name for name in written if self._scopes.get(name) == "local"]
