"""Prints the metadata of an AMD code object, for code_object.cpp: metadata.py FILE"""

import struct
import sys
from pathlib import Path

import msgpack

# An ELF note starts with the size of its contents, its type and its owner's name.
TYPE_AND_OWNER = struct.pack("<I8s", 32, b"AMDGPU")
FIELDS = (
    ".name",
    ".kernarg_segment_size",
    ".group_segment_fixed_size",
    ".max_flat_workgroup_size",
    ".wavefront_size",
)
IS_POINTER = {"global_buffer": 1, "by_value": 0}

before, _, after = Path(sys.argv[1]).read_bytes().partition(TYPE_AND_OWNER)
metadata = msgpack.unpackb(after[: int.from_bytes(before[-4:], "little")])
print(metadata["amdhsa.target"].removeprefix("amdgcn-amd-amdhsa--"))
for kernel in metadata["amdhsa.kernels"]:
    arguments = [each for each in kernel[".args"] if not each[".value_kind"].startswith("hidden_")]
    print(*(kernel[field] for field in FIELDS), len(arguments))
    for each in arguments:
        print(each[".offset"], each[".size"], IS_POINTER[each[".value_kind"]])
