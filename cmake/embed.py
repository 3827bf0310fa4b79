"""Writes a C++ function that returns text files by name: embed.py FUNCTION OUTPUT FOLDER GLOB."""

import sys
from pathlib import Path

TEMPLATE = """\
#include "support/embedded.h"
#include "support/error.h"

std::string_view tlt::{function}(std::string_view path) {{
{cases}  internal_error("the build embedded no file named ", path);
}}
"""


def main(function: str, output: str, folder: str, pattern: str) -> None:
    cases = "".join(
        f'  if (path == "{file.relative_to(folder).as_posix()}")\n'
        f'    return R"embedded({file.read_text(encoding="utf-8")})embedded";\n'
        for file in sorted(Path(folder).glob(pattern))
    )
    Path(output).write_text(TEMPLATE.format(function=function, cases=cases), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
