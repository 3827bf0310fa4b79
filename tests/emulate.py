"""Runs a command on rocjitsu, AMD's emulator, which executes machine code under the HIP runtime.

    python tests/emulate.py -- python -m tilelang_torch selftest --quick
    python tests/emulate.py --rocm 7.2 --units 4 -- python -m pytest tests/families/gemm -k gfx942

ROCJITSU is the path of the emulator's launcher, unless PATH has it. The exit status is the
command's, or 1 if the emulator saw a race or no kernel. See docs/emulator.md.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.rocm_releases import RELEASES

FOLDER = "share/rocjitsu/configs"
MODELS = {
    "gfx942": "gfx942_cdna3_kmd.json",
    "gfx1100": "gfx1100_w7900.json",
    "gfx1151": "gfx1151.json",
    "gfx1201": "gfx1201_r9700.json",
}
SIMDS = 4  # Of a compute unit, or of a workgroup processor.
MOST_RACES_SHOWN = 5


def find_launcher():
    name = os.environ.get("ROCJITSU", "rocjitsu")
    if not (path := shutil.which(name)):
        sys.exit(f"There is no program {name}. Set ROCJITSU to the emulator's launcher.")
    return Path(path).resolve()


def model_of(launcher, target, units):
    """The emulator's own description of the GPU, from where it is installed."""
    path = launcher.parents[1] / FOLDER / MODELS[target]
    if not path.exists():
        sys.exit(f"There is no {path}. ROCJITSU must be an installed rocjitsu.")
    model = json.loads(path.read_text())
    if units:
        model["vm"]["gpu"]["device"]["simd_count"] = units * SIMDS
    return json.dumps(model)


def environment(folder, target):
    settings = {"ROCJITSU_RUNTIME_DIR": str(folder), "EMULATED_TARGET": target}
    settings |= {"RJ_RACE": "1", "RJ_SINKS": "file", "RJ_SINK_DIR": str(folder)}
    # conda-forge's HIP needs its own libstdc++, and PyTorch would load the system's first.
    library = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib/libstdc++.so.6")
    if library.exists():
        settings["LD_PRELOAD"] = f"{library} {os.environ.get('LD_PRELOAD', '')}"
    return {**os.environ, **settings}


def run(launcher, target, units, command):
    """The command's status, and what the race detector wrote in all of its processes."""
    with tempfile.TemporaryDirectory(prefix="emulate-") as name, ThreadPoolExecutor() as pool:
        folder = Path(name)
        (folder / "model.json").write_text(model_of(launcher, target, units))
        os.mkfifo(folder / "race.log")  # Each process would empty a plain file.
        log = pool.submit((folder / "race.log").read_text)
        with (folder / "race.log").open("w"):  # The reader goes on between two processes.
            command = [launcher, "--config", folder / "model.json", "--", *command]
            status = subprocess.run(command, env=environment(folder, target)).returncode
        return status, log.result()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", choices=MODELS, default="gfx942")
    parser.add_argument("--rocm", choices=RELEASES, help="the release whose LLVM compiles")
    parser.add_argument("--units", type=int, help="few compute units give small calls large tiles")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args(arguments)
    if options.units is not None and options.units < 1:
        parser.error("--units must be at least 1")
    launcher = find_launcher()
    if release := RELEASES.get(options.rocm):
        release.install()
        os.environ.update(release.settings())

    status, log = run(launcher, options.target, options.units, options.command)
    races = [part.partition("END_RACE")[0] for part in f"\n{log}".split("\nRACE ")[1:]]
    launches = log.count("Kernel dispatch")
    for race in races[:MOST_RACES_SHOWN]:
        print(race.partition("\n")[2], file=sys.stderr)
    summary = f"{launches} launches, the runtime's own included, and {len(races)} races"
    print(f"Emulated {options.target}: {summary}", file=sys.stderr)
    return 128 - status if status < 0 else status or int(bool(races) or not launches)


if __name__ == "__main__":
    sys.exit(main())
