"""Writes the C++ function of jit/source_digest.h: digest.py OUTPUT ROOT FILE..."""

import hashlib
import sys
from pathlib import Path

TEMPLATE = """\
#include "jit/source_digest.h"

std::string_view tlt::jit::source_digest() {{ return "{digest}"; }}
"""


def main(output: str, root: str, *names: str) -> None:
    digest = hashlib.blake2b(digest_size=8)
    for name in sorted(names):
        digest.update(f"{name}\0".encode() + Path(root, name).read_bytes() + b"\0")
    Path(output).write_text(TEMPLATE.format(digest=digest.hexdigest()))


if __name__ == "__main__":
    main(*sys.argv[1:])
