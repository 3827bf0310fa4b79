"""The families of kernels. Each module or package in this folder is one, and has a `FAMILY`."""

import pkgutil
from importlib import import_module

from .._base import flops
from .._base.family import Family
from .._base.references import REFERENCES

FAMILIES: list[Family] = [
    import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)
]
SUBJECTS = {subject.name: subject for family in FAMILIES for subject in family.subjects}

for _family in FAMILIES:
    REFERENCES.update(_family.references)
    flops.register(_family.flops)
