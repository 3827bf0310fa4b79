"""Takes clang's command line, and compiles with the LLVM of one ROCm release.

AMD's Python packages hold that LLVM as a library, and no clang. So a plain clang turns the source
into bitcode without running a pass, and the library does the rest. rocm_releases.py installs a copy
of this file in each release's folder, beside the links `front`, `linker` and `llvm.so`.
"""

import ctypes
import subprocess
import sys
from ctypes import byref, c_char_p, c_int, c_void_p
from pathlib import Path

FOLDER = Path(__file__).parent
LIBRARY = FOLDER / "llvm.so"
TRIPLE = b"amdgcn-amd-amdhsa"
# Values of the enumerations in llvm-c/TargetMachine.h.
AGGRESSIVE, POSITION_INDEPENDENT, DEFAULT_CODE_MODEL, OBJECT_FILE = 3, 2, 0, 1


class Llvm:
    """The C interface. An attribute is a function, without its prefix."""

    def __init__(self):
        self.library = ctypes.CDLL(str(LIBRARY))

    def __getattr__(self, name):
        function = getattr(self.library, f"LLVM{name}")
        function.restype = c_void_p
        return lambda *arguments: c_void_p(function(*arguments))

    def checked(self, name, *arguments):
        """Calls a function that gives a status, and whose last parameter receives a message."""
        function, message = getattr(self.library, f"LLVM{name}"), c_char_p()
        function.restype = c_int
        if function(*arguments, byref(message)):
            sys.exit(f"LLVM{name}: {message.value.decode()}")

    def made(self, name, *arguments):
        """The same, where the parameter before the message receives a handle."""
        handle = c_void_p()
        self.checked(name, *arguments, byref(handle))
        return handle


def generate(bitcode, architecture, options, destination):
    """What clang's -O3 does for HIP after it has parsed."""
    llvm = Llvm()
    for option in options:  # clang refuses one that it lacks, and the C interface says nothing.
        if option.lstrip("-").partition("=")[0].encode() + b"\0" not in LIBRARY.read_bytes():
            sys.exit(f"Unknown command line argument '{option}'")
    for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
        # Some releases export one function for all targets, and others one for each.
        names = f"InitializeAMDGPU{part}", f"InitializeAll{part}s"
        next(getattr(llvm, name) for name in names if hasattr(llvm, name))()
    words = [word.encode() for word in ["llvm", "-amdgpu-internalize-symbols", *options]]
    llvm.ParseCommandLineOptions(len(words), (c_char_p * len(words))(*words), None)

    contents = llvm.made("CreateMemoryBufferWithContentsOfFile", bytes(bitcode))
    module = llvm.made("ParseIRInContext", llvm.ContextCreate(), contents)
    target = llvm.made("GetTargetFromTriple", TRIPLE)
    settings = AGGRESSIVE, POSITION_INDEPENDENT, DEFAULT_CODE_MODEL
    machine = llvm.CreateTargetMachine(target, TRIPLE, architecture.encode(), b"", *settings)
    llvm.SetModuleDataLayout(module, llvm.CreateTargetDataLayout(machine))

    tuning = llvm.CreatePassBuilderOptions()
    llvm.PassBuilderOptionsSetLoopUnrolling(tuning, True)
    llvm.PassBuilderOptionsSetLoopInterleaving(tuning, True)
    llvm.PassBuilderOptionsSetLoopVectorization(tuning, True)
    llvm.PassBuilderOptionsSetSLPVectorization(tuning, True)
    if error := llvm.RunPasses(module, b"default<O3>", machine, tuning):
        sys.exit(ctypes.string_at(llvm.GetErrorMessage(error)).decode())
    llvm.checked("TargetMachineEmitToFile", machine, module, bytes(destination), OBJECT_FILE)


def run(link, *arguments):
    """By the link's own name for the program, from which clang and lld tell what they are."""
    if status := subprocess.run([(FOLDER / link).readlink(), *arguments]).returncode:
        sys.exit(status)


def main(release_flags):
    for_front, for_llvm, words = list(release_flags), [], iter(sys.argv[1:])
    for word in words:
        if word == "-o":
            output = Path(next(words))
        elif word == "-mllvm":
            for_llvm.append(next(words))
        else:
            for_front.append(word)
    [architecture] = [w.partition("=")[2] for w in for_front if w.startswith("--offload-arch=")]
    bitcode, relocatable = output.with_suffix(".bc"), output.with_suffix(".o")
    run("front", *for_front, "-c", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", bitcode)
    generate(bitcode, architecture, for_llvm, relocatable)
    run("linker", "-shared", "--no-undefined", relocatable, "-o", output)
