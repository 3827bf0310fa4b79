"""The source distribution. .ci/run also builds a wheel, and runs it outside the checkout."""

import shutil
import subprocess
import sys
import tarfile

from support.helpers import ROOT

FOLDERS = ["cmake", "csrc", "kernels", "tilelang_torch"]
FILES = ["CMakeLists.txt", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"]


def test_the_sdist_holds_every_source_and_the_types_and_no_binary(tmp_path):
    source = tmp_path / "source"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name)
    for name in FILES:
        shutil.copy(ROOT / name, source)
    wanted = {
        path.relative_to(source).as_posix()
        for path in source.rglob("*")
        if path.is_file() and path.suffix not in (".so", ".pyc")
    }
    build = "import setuptools.build_meta as backend; backend.build_sdist('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)

    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        held = {member.name.partition("/")[2] for member in archive if member.isfile()}
    assert {"tilelang_torch/py.typed", "tilelang_torch/_compiler.pyi"} < wanted
    assert {name for name in held - {"PKG-INFO", "setup.cfg"} if ".egg-info/" not in name} == wanted
