"""The programs in the documentation."""

import re
import runpy

from support.helpers import ROOT, our_kernels

TESTED = [
    "README",
    "api",
    "drop_in",
    "flex",
    "kernels",
    "language_models",
    "quantized",
    "mla",
    "tuning",
    "tutorial",
]


def code_in(text, language="python"):
    """A page's blocks make one program. Those marked `py` are fragments, which need a setting."""
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def program_of(page):
    return code_in((ROOT / ("README.md" if page == "README" else f"docs/{page}.md")).read_text())


def run_program(code, folder, **names):
    """From a file, where the tracer can read a kernel's source. Gives the program's globals."""
    (folder / "program.py").write_text(code)
    with our_kernels():
        return runpy.run_path(str(folder / "program.py"), names)
