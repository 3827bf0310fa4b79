"""The LLVM of each ROCm release, as a compiler that the product can use.

    python tests/support/rocm_releases.py 6.4 10.0    installs those in build/rocm_releases

It needs pip, micromamba, a C compiler, and LLVM 22 with lld. It does not need PyTorch.
"""

import fcntl
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

FOLDER = (Path(__file__).parents[2] / "build/rocm_releases").resolve()
RADEONS = "gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201"
TARGETS = "gfx942", "gfx950", "gfx90a", *RADEONS


@dataclass(frozen=True)
class Release:
    name: str
    package: str
    """AMD's, on PyPI."""
    major: int
    """The `__clang_major__` of the release's own clang."""
    front: int
    """The plain clang that parses. AMD branches before LLVM's release of the same number, and
    cannot read bitcode that is newer than its branch."""
    targets: tuple[str, ...] = TARGETS

    def __str__(self):
        return self.name

    @property
    def folder(self):
        return FOLDER / self.name

    @property
    def is_installed(self):
        links = (self.folder / name for name in (self.package, "front", "linker", "llvm.so"))
        return all(link.exists() for link in links)

    def install(self):
        """Waits for any other process that is at it."""
        FOLDER.mkdir(parents=True, exist_ok=True)
        with (FOLDER / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.is_installed:
                return
            print(f"Installing the LLVM of ROCm {self} in {self.folder}", file=sys.stderr)
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir()
            (self.folder / "linker").symlink_to(program("ld.lld-22"))
            (self.folder / "front").symlink_to(plain_clang(self.front))
            unpack_library(self.package, self.folder / "llvm.so")
            stand_in_for_compression(self.folder)
            (self.folder / self.package).touch()  # Last, since it says that the rest is whole.

    def settings(self):
        """The environment that makes it the product's compiler.

        The kernel cache knows a compiler by its file's path and time. So each release has its own
        file, which changes when its library or rocm_clang.py does, and only then.
        """
        flags = ["-U__clang_major__", f"-D__clang_major__={self.major}"]
        body = Path(__file__).with_name("rocm_clang.py").read_text()
        text = f"#!/usr/bin/env python3\n{body}\n\nmain({flags})\n"
        compiler = self.folder / "clang"
        if not compiler.exists() or compiler.read_text() != text:
            with tempfile.TemporaryDirectory(dir=self.folder) as drafts:
                draft = Path(drafts, "clang")
                draft.write_text(text)
                draft.chmod(0o755)
                draft.replace(compiler)
        return {"TILELANG_TORCH_HIP_COMPILER": "clang", "TILELANG_TORCH_CLANG": str(compiler)}


RELEASES = {
    release.name: release
    for release in [
        Release("6.4", "rocm-llvm-python==6.4.4.555.43", 19, 19, ("gfx942", "gfx90a", *RADEONS)),
        Release("7.0", "rocm-llvm-python==7.0.2.555.43", 20, 20),
        Release("7.1", "rocm-llvm-python==7.1.1.562.45", 20, 20),
        Release("7.2", "rocm-llvm-python==7.2.2.562.46", 22, 21),
        Release("10.0", "rocm-bindings-compiler==10.0.0.0.1.2", 23, 22),
    ]
}
OLDEST, *_, NEWEST = RELEASES


def program(name):
    return shutil.which(name) or sys.exit(f"ROCm's compilers need {name}, and PATH has none.")


def plain_clang(major):
    """The system's, or else conda-forge's."""
    name = f"clang-{major}"
    prefix = FOLDER / name
    if not (shutil.which(name) or (prefix / "bin" / name).exists()):
        options = ["--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        subprocess.run([program("micromamba"), "create", *options, name], check=True)
    return shutil.which(name) or prefix / "bin" / name


def unpack_library(package, destination):
    """The library does not depend on the Python release, so any wheel of the package will do."""
    with tempfile.TemporaryDirectory(dir=destination.parent) as downloads:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--disable-pip-version-check", "--python-version", "3.11", "--dest", downloads]
        subprocess.run([*command, package], check=True)
        [wheel] = Path(downloads).glob("*.whl")
        with zipfile.ZipFile(wheel) as files:
            [name] = [x for x in files.namelist() if x.endswith(("/librocmllvm.so", "/libLLVM.so"))]
            destination.write_bytes(files.read(name))


def stand_in_for_compression(folder):
    """ROCm 10 links to copies of zlib and zstd under its own names, which the package leaves out.
    Compiling compresses nothing, so functions that trap will do."""
    command = [program("llvm-nm-22"), "--dynamic", "--undefined-only", folder / "llvm.so"]
    wanted = re.findall(r"(\w+)@(AMDROCM_SYSDEPS\S+)", subprocess.check_output(command, text=True))
    if not wanted:
        return
    source = "".join(f"void {name}(void) {{ __builtin_trap(); }}\n" for name, _ in wanted)
    (folder / "versions").write_text(f"{wanted[0][1]} {{ global: *; }};")
    for name in ("librocm_sysdeps_z.so.1", "librocm_sysdeps_zstd.so.1"):
        command = [program("cc"), "-shared", "-fPIC", "-Wl,--version-script=versions", "-o", name]
        subprocess.run([*command, "-x", "c", "-"], input=source, text=True, cwd=folder, check=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or RELEASES:
        if name not in RELEASES:
            sys.exit(f"There is no release {name}. Choose among {', '.join(RELEASES)}.")
        RELEASES[name].install()
        RELEASES[name].settings()
