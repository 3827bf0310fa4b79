"""Checks that ptxas has kept the values of wgmma's register operands. It needs no GPU.

It reads a kernel's PTX and its machine code, and follows each operand's registers back, through
copies and spills, to the instructions that computed them. The two listings must agree:

- A value that the PTX computes outside a loop is not computed inside it in the machine code.
- Two wgmmas that take one value in the PTX take one value in the machine code.

Also, nothing may write an operand's register between its wgmma and the wait for that.
"""

import ctypes
import importlib.metadata
import re
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field

import networkx

from tilelang_torch import _compiler

READS_FIRST_OPERAND = ("BAR", "BRX", "NANOSLEEP", "RET", "WARPSYNC")
WRITES_AFTER_A_PREDICATE = ("ATOM", "LOP3", "SHFL")
COPY = re.compile(r"(?:MOV|IMAD\.MOV\.U32|IMAD\.U32) R\d+, (?:RZ, RZ, )?(R\w+|-?0x\w+)$")


@dataclass
class Instruction:
    text: str
    is_conditional: bool
    writes: dict = field(default_factory=dict)  # Each register, and the one it copies or None.
    operand: list = field(default_factory=list)  # Of a wgmma, if that is in registers.
    jumps_to: int | None = None
    falls_through: bool = True


def disassembler():
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    return next(file.locate() for file in files if file.name == "nvdisasm")


def compiled(source):
    """The PTX and the binary, from the NVRTC that the product has loaded."""
    major = re.search(r"\d+", _compiler.toolchain("sm_90a").name)[0]
    nvrtc, program, size = ctypes.CDLL(f"libnvrtc.so.{major}"), ctypes.c_void_p(), ctypes.c_size_t()
    options = (ctypes.c_char_p * 3)(b"-arch=sm_90a", b"-std=c++17", b"-default-device")
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    assert nvrtc.nvrtcCompileProgram(program, len(options), options) == 0
    results = []
    for kind in ("PTX", "CUBIN"):
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        results.append(ctypes.create_string_buffer(size.value))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, results[-1])
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return results[0].value.decode(), results[1].raw


def has_operands(source):
    return "wgmma_rs" in source.partition("\nKERNEL(")[2]


def machine_code_of(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        return subprocess.check_output([disassembler(), "-c", file.name], text=True)


def parse(listing, decode):
    """Inline assembly repeats its labels, so each piece of it has a number."""
    code, labels, jumps = [], defaultdict(dict), []
    assembly = 0
    for text in listing.split(";"):
        assembly += ".reg .pred" in text
        *names, text = re.split(r"(?<![:\w])([.$\w]+):(?!:)", " ".join(text.split()))
        for name in names[1::2]:
            labels[name][assembly] = len(code)
        condition, text = re.fullmatch(r"[{} ]*(@\S+ )?(.*)", text).groups()
        code.append(instruction := Instruction(text, bool(condition)))
        if jump := re.match(r"(?i)bra\b(?:\.uni)?(.*?) `?\(?([.$\w]+)\)?$", text):
            instruction.falls_through = bool(condition or jump[1])
            jumps.append((instruction, labels[jump[2]], assembly))
        elif re.match(r"(ret|EXIT|RET\S*|trap|BPT\.TRAP)\b", text):
            instruction.falls_through = bool(condition)
        elif not text.startswith("."):
            decode(instruction)
    for instruction, targets, assembly in jumps:
        instruction.jumps_to = targets.get(assembly, min(targets.values()))
    return code


def decode_ptx(instruction):
    opcode, _, rest = instruction.text.partition(" ")
    operands = re.findall(r"\{.*?\}|\[.*?\]|[^, ]+", rest)
    if operands and not operands[0].startswith("["):
        is_copy = opcode.startswith("mov.") and not any("{" in each for each in operands)
        written = re.findall(r"%\w+", operands[0])
        instruction.writes = dict.fromkeys(written, operands[1] if is_copy else None)
    if opcode.startswith("wgmma.mma_async") and operands[1].startswith("{"):
        instruction.operand = re.findall(r"%\w+", operands[1])


def decode_machine_code(instruction):
    opcode, _, rest = instruction.text.replace(".reuse", "").partition(" ")
    operands = rest.strip().split(", ")
    if opcode.startswith(WRITES_AFTER_A_PREDICATE) and re.fullmatch(r"P\w", operands[0]):
        del operands[0]
    widths = {r"\.128|LDSM.*\.4|[HI]MMA": 4, r"\.64\b|\.WIDE|CS2R$|LDSM.*\.2|^D[AFM]|F2F\.F64": 2}
    width = next((n for pattern, n in widths.items() if re.search(pattern, opcode)), 1)
    if product := re.match(r".GMMA\.64x(\d+)", opcode):
        width = int(product[1]) // 2
        instruction.operand = places(operands[1], 4)
    if opcode.startswith(("LDL", "STL")):
        sources = places(operands[1], width) or [None] * width
        instruction.writes = dict(zip(places(operands[0], width), sources, strict=False))
    elif not opcode.startswith(READS_FIRST_OPERAND) and not operands[0].startswith("["):
        copy = COPY.match(f"{opcode} {rest.strip()}")
        source = copy[1] if copy else "RZ" if operands[-1] == "SRZ" else None
        instruction.writes = dict.fromkeys(places(operands[0], width), source)


def places(first, count):
    """Consecutive registers, or words of the stack."""
    if register := re.fullmatch(r"R(\d+)", first):
        return [f"R{int(register[1]) + i}" for i in range(count)]
    slot = re.fullmatch(r"\[R1(?:\+(0x\w+))?\]", first)
    return [f"stack {int(slot[1] or '0', 16) + 4 * i}" for i in range(count)] if slot else []


class Listing:
    def __init__(self, code):
        self.code, self.graph = code, networkx.DiGraph()
        for at, instruction in enumerate(code):
            targets = [at + 1 if instruction.falls_through else None, instruction.jumps_to]
            self.graph.add_edges_from((at, to) for to in targets if to not in (None, len(code)))
        self.products = [at for at, instruction in enumerate(code) if instruction.operand]

    def loops_around(self, at):
        """Outermost first. Without its entries, a loop falls apart into the loops inside it."""
        graph, loops = self.graph, []
        while len(loop := networkx.descendants(graph, at) & networkx.ancestors(graph, at)) > 0:
            loops.append(loop := loop | {at})
            entries = {each for each in loop if not loop.issuperset(self.graph.pred[each])}
            graph = self.graph.subgraph(loop).copy()
            graph.remove_edges_from(list(graph.in_edges(entries)))
        return loops

    def origins(self, at):
        """The instructions that may have computed the registers of a wgmma's operand."""
        found, seen = set(), set()
        waiting = [(at, register) for register in self.code[at].operand]
        while waiting:
            later, register = waiting.pop()
            for earlier in self.graph.pred[later]:
                instruction = self.code[earlier]
                source = instruction.writes.get(register, register)
                found |= {earlier} if source is None else set()
                names = {source, register if instruction.is_conditional else None} - {None}
                waiting += (steps := {(earlier, name) for name in names} - seen)
                seen |= steps
        return frozenset(found)

    def writes_in_flight(self, at):
        """A state is a place, and the number of groups that have been closed since the wgmma."""
        waiting, seen = [(at, 0)], set()
        while waiting:
            place, groups = waiting.pop()
            instruction = self.code[place]
            if instruction.writes.keys() & self.code[at].operand:
                yield instruction.text
            wait = re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", instruction.text)
            if not wait or groups <= int(wait[1], 16):
                groups = min(groups + instruction.text.strip().endswith("gsb0"), 8)
                waiting += (steps := {(each, groups) for each in self.graph[place]} - seen)
                seen |= steps


class UnusedProducts(Exception):
    """ptxas left out a wgmma whose result nothing reads, so the two listings cannot be paired."""


def faults_in(source):
    if not has_operands(source):
        return []
    ptx, binary = compiled(source)
    ptx = re.sub(r"//.*", "", ptx).partition(".entry")[2]
    lines = re.findall(r"^(\.L\w+:)$|^\s+/\*\w+\*/(.*;)", machine_code_of(binary), re.MULTILINE)
    asked = Listing(parse(ptx, decode_ptx))
    made = Listing(parse("\n".join(map("".join, lines)), decode_machine_code))

    if len(made.products) < len(asked.products):
        raise UnusedProducts

    def depth(listing, at, origins):
        return sum(bool(loop & origins) for loop in listing.loops_around(at))

    faults, values = [], {}
    for in_ptx, at in zip(asked.products, made.products, strict=True):
        wanted, found, name = asked.origins(in_ptx), made.origins(at), made.code[at].text
        texts = sorted(made.code[each].text for each in found)
        if depth(made, at, found) > depth(asked, in_ptx, wanted):
            faults.append(f"a loop overwrites the operand of `{name}`: it comes from {texts}")
        if values.setdefault(wanted, found) != found:
            faults.append(f"the operand of `{name}` changed since its last use: {texts}")
        faults += [f"`{text}` writes while `{name}` reads" for text in made.writes_in_flight(at)]
    return faults
