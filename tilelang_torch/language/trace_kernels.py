"""Traces tile programs at build time: `python trace_kernels.py OUT_DIR FILE...`.

Writes `<program name>.tile` for each prim_func that a file defines, and for each file the C++
header that calls them. It needs only Python.
"""

import argparse
import importlib
import sys
from pathlib import Path
from types import ModuleType


def import_language() -> ModuleType:
    """Imports the language without its parent package, which needs torch and the extension."""
    package = ModuleType("tilelang_torch")
    package.__path__ = [str(Path(__file__).resolve().parents[1])]
    sys.modules[package.__name__] = package
    return importlib.import_module("tilelang_torch.language")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()

    # Files import their siblings, and not this script's.
    here = Path(__file__).resolve().parent
    folders = dict.fromkeys(str(file.resolve().parent) for file in arguments.files)
    sys.path[:] = [*folders, *(entry for entry in sys.path if Path(entry).resolve() != here)]
    sys.dont_write_bytecode = True
    language = import_language()

    header = importlib.import_module("tilelang_torch.language.call_headers").header
    texts: dict[str, str] = {}
    for file in arguments.files:
        try:
            module = importlib.import_module(file.stem)
        except language.TraceError as error:
            sys.exit(str(error))
        if Path(module.__file__ or "").resolve() != file.resolve():
            sys.exit(f"{file}: another module is named `{file.stem}`. Rename the file.")
        texts[f"{file.stem}.h"] = header(file.stem, vars(module))
        for program in vars(module).values():
            is_program = isinstance(program, language.PrimFunc)
            if is_program and texts.setdefault(f"{program.name}.tile", program.ir) != program.ir:
                sys.exit(f"{file}: two programs are named `{program.name}`. Rename one.")

    arguments.out_dir.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        path = arguments.out_dir / name
        if not path.exists() or path.read_text(encoding="utf-8") != text:  # Or it would rebuild.
            path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
