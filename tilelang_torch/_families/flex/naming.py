"""Names for long expressions, so that a function's text grows with its steps.

Written out, a value that is used twice in each of n steps would take 2^n copies. So the text is
`name = value; name = value; result`, which the compiler and Python both read.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

LONGEST = 200  # In characters, of a value that needs no name.
_SOURCES = "score", "query", "key", "captured"

_names: ContextVar[dict[str, str]] = ContextVar("names")


@contextmanager
def new_names() -> Iterator[None]:
    token = _names.set({})
    try:
        yield
    finally:
        _names.reset(token)


def follows_scores(text: str) -> bool:
    return "score" in text


def is_launch_number(text: str) -> bool:
    return not any(source in text for source in _SOURCES)


def shortened(text: str) -> str:
    """A name starts with what its value follows, so the two tests above hold for it too."""
    if len(text) <= LONGEST:
        return text
    names = _names.get()
    source = next((each for each in _SOURCES if each in text), "numbers")
    return names.setdefault(text, f"by_{source}_{len(names)}")


def with_definitions(result: str) -> str:
    """Of the names that it needs."""
    parts, needed = [result], set(re.findall(r"by_\w+", result))
    for text, name in reversed(_names.get().items()):
        if name in needed:
            parts.append(f"{name} = {text}")
            needed.update(re.findall(r"by_\w+", text))
    return "; ".join(reversed(parts))
