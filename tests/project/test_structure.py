"""The C++ folders depend in one direction only. `lint-imports` holds Python's to the same."""

import re

import pytest

from support.helpers import ROOT

CSRC = ROOT / "csrc"


def includes():
    """Each C++ file's path under csrc/, with each header that it names."""
    for path in [*CSRC.rglob("*.h"), *CSRC.rglob("*.cpp")]:
        for header in re.findall(r'^ *# *include [<"](.*?)[>"]', path.read_text(), re.M):
            yield path.relative_to(CSRC).as_posix(), header


def folder_of(path):
    return path.split("/")[0]


def test_a_folder_uses_only_those_above_it_in_the_manual():
    table = (ROOT / "docs/architecture.md").read_text().split("| `csrc/` |")[1].split("\n\n")[0]
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()[2:]]
    rank = {folder: number for number, folders in enumerate(rows) for folder in folders}
    assert set(rank) == {folder.name for folder in CSRC.iterdir()}

    uses = [(file, header) for file, header in includes() if (CSRC / header).exists()]
    across = [(file, header) for file, header in uses if folder_of(file) != folder_of(header)]
    assert across
    assert not [use for use in across if rank[folder_of(use[1])] >= rank[folder_of(use[0])]]
    assert not [use for use in includes() if ".." in use[1]]


@pytest.mark.parametrize("folder", ["backends", "families"])
def test_no_back_end_or_family_uses_another(folder):
    pattern = rf"{folder}/(\w+)/\S+ {folder}/(\w+)/"
    pairs = {found.groups() for use in includes() if (found := re.match(pattern, " ".join(use)))}
    assert pairs == {(each.name, each.name) for each in (CSRC / folder).iterdir() if each.is_dir()}


def test_only_a_family_includes_a_program():
    assert {folder_of(file) for file, x in includes() if x.startswith("kernels/")} == {"families"}


@pytest.mark.parametrize(
    ("pattern", "folders"),
    [
        ("torch/|ATen/|c10/", {"ops"}),
        ("pybind11/|Python.h", {"python"}),
        ("cuda|hip/|nvrtc", set()),
    ],
)
def test_only_one_folder_includes_pytorch_or_python_and_none_a_vendor(pattern, folders):
    users = {file for file, header in includes() if re.match(pattern, header)}
    assert {file.split("/")[-2] for file in users} == folders
