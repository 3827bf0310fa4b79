"""The instructions of an AMD code object, as llvm-objdump lists them."""

from __future__ import annotations

import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache

from .. import _compiler

# Those of csrc/analysis/compute_unit.h. The first that matches holds.
KINDS = {
    "matrix": r"v_(mf|wm)ma",
    "transcendental": r"v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos)_",
    "packed": r"v_pk_\w+_f32",
    "vector": r"v_",
    "shared_read": r"ds_(read|load)",
    "shared_write": r"ds_(write|store)",
    "permute": r"ds_",
    **{kind: rf"(buffer|global|flat|scratch)_{kind}" for kind in ("load", "store", "atomic")},
    "wait": r"s_wait",
    "nop": r"s_nop",
    "hint": r"s_delay_alu",  # Not the model's. It describes its neighbours, and takes no turn.
    "barrier": r"s_barrier(_wait)?$",
    "priority": r"s_setprio",
    "scalar": r"",
}
# RDNA 4 has an instruction for each counter, and one for both, with a byte for each.
RDNA4_WAITS = {"vmcnt": "s_wait_loadcnt", "lgkmcnt": "s_wait_dscnt"}
ACCESSES = ("shared_read", "shared_write", "permute", "load", "store", "atomic")


@cache
def kind_of(name: str) -> str:
    return next(kind for kind, pattern in KINDS.items() if re.match(pattern, name))


@dataclass(frozen=True)
class Instruction:
    address: int
    name: str
    operands: str = ""
    target: int | None = None
    """Where it branches to."""

    @property
    def kind(self) -> str:
        return kind_of(self.name)

    @property
    def dwords(self) -> int:
        """What an access to LDS or to memory moves for each lane. A part of one counts as one."""
        if shared := re.match(r"ds_(?:(?:read|write|load_|store_)(2))?.*?_[biuf](\d+)", self.name):
            return int(shared[1] or 1) * max(1, int(shared[2]) // 32)
        if bits := re.search(r"_b(\d+)$", self.name):
            return max(1, int(bits[1]) // 32)
        several = re.search(r"(?:dword|_)x(\d)", self.name)
        return int(several[1]) if several else 1

    def leaves(self, counter: str) -> int | None:
        """How many accesses a wait leaves in flight, if it waits for "vmcnt" or "lgkmcnt"."""
        if self.name == RDNA4_WAITS[counter]:
            return int(self.operands, 0)
        if re.fullmatch(r"s_wait_(load|store)cnt_dscnt", self.name):
            first, shared = divmod(int(self.operands, 0), 256)
            return shared if counter == "lgkmcnt" else first if "load" in self.name else None
        count = re.search(rf"{counter}\((\d+)\)", self.operands)
        return int(count[1]) if count else None

    def mfma_cycles(self, unit: _compiler.ComputeUnit) -> int:
        shape = re.match(r"v_(?:mf|wm)ma_[fi]32_(\d+)x\d+x\d+_?\D+(\d+)", self.name)
        return unit.matrix_cycles(int(shape[1]), int(shape[2])) if shape else 0


def find_objdump() -> str | None:
    names = [f"llvm-objdump-{release}" for release in range(30, 18, -1)]
    names += ["/opt/rocm/llvm/bin/llvm-objdump", "llvm-objdump"]
    return next(filter(None, map(shutil.which, names)), None)


def disassemble(code_object: bytes) -> str:
    objdump = find_objdump()
    if objdump is None:
        raise RuntimeError("disassembling AMD's code needs llvm-objdump 19 or later. Install LLVM.")
    result = subprocess.run([objdump, "--disassemble", "-"], input=code_object, capture_output=True)
    if result.returncode != 0:
        raise RuntimeError(f"{objdump} failed: {result.stderr.decode().strip()}")
    return result.stdout.decode()


def parse(listing: str) -> list[Instruction]:
    """The listing's one kernel, without the padding after it."""
    instructions = []
    for name, operands, digits in re.findall(r"^\t(\w+) *(.*?) *// ([0-9A-F]+):", listing, re.M):
        address, target = int(digits, 16), None
        if re.match(r"s_c?branch", name):  # The operand counts words, in 16 bits with a sign.
            target = address + 4 + 4 * ((int(operands) + 0x8000) % 0x10000 - 0x8000)
        instructions.append(Instruction(address, name, operands, target))
    while instructions and instructions[-1].name in ("s_nop", "s_code_end"):
        instructions.pop()
    return instructions
