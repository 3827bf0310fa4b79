"""The disk cache, among processes that share it, get killed, or find the disk full or damaged."""

import os
import re
import resource
import signal
import tempfile
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import stand_ins
import tilelang_torch as tlt
from support.helpers import CACHE_VARIABLE, gemm, on, output_of, start_script
from support.processes import new_process, run_alone
from tilelang_torch.__main__ import main

AWKWARD = """-für 'ein' "Kernel"; $(exit 1) `x` *"""


def product(device="cpu"):
    """Checks the process's first call, and says where its kernel came from."""
    x = torch.randint(-4, 5, (8, 64), device=device).float()
    assert torch.equal(gemm(x, x.T), x @ x.T)
    return {(1, 0): "compiled", (0, 1): "hit"}[tlt.stats().compiles, tlt.stats().disk_hits]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty one. The processes' temporary files are the test's own too."""
    (tmp_path / AWKWARD).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / AWKWARD))
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / AWKWARD / "caches" / AWKWARD))
    return Path(os.environ[CACHE_VARIABLE])


@on("cpu", "gpu")
def test_eight_processes_share_a_cold_cache(place, cache):
    with ExitStack() as stack:
        rivals = [stack.enter_context(new_process()) for _ in range(8)]
        for process in rivals:
            process.submit(int).result()  # All are up before any begins.
        outcomes = [process.submit(product, place.device) for process in rivals]
        assert "compiled" in [outcome.result() for outcome in outcomes]
    assert run_alone(product, place.device) == "hit"

    (entry,) = cache.iterdir()
    assert cache.stat().st_mode & 0o077 == 0
    assert {"build", "report", "gemm.log"} < {file.name for file in entry.iterdir()}


def test_a_hit_runs_no_compiler_and_another_compiler_misses(cache, tmp_path):
    runs = tmp_path / "runs"
    settings = stand_ins.compiler(tmp_path / AWKWARD / "c++", f'echo run >> "{runs}"')
    outcomes = [run_alone(product, **settings) for _ in range(2)]
    assert (outcomes, runs.read_text()) == (["compiled", "hit"], "run\n")
    stand_ins.compiler(tmp_path / AWKWARD / "c++", "# A new release.")
    assert run_alone(product, **settings) == "compiled"


def test_every_file_truncated_and_corrupted(cache):
    def truncated(contents):
        return contents[: len(contents) // 2]

    def corrupted(contents):
        return contents[:-2000] + bytes(byte ^ 1 for byte in contents[-2000:])

    assert run_alone(product) == "compiled"
    files = list(cache.glob("*/*"))
    assert {file.name for file in files} == {"build", "report", "gemm.cpp", "gemm.log"}
    for file in files:
        for damaged in (truncated, corrupted):
            file.write_bytes(damaged(file.read_bytes()))
            assert run_alone(product) == ("compiled" if file.name == "build" else "hit")
    assert run_alone(product) == "hit"


def test_a_process_killed_while_it_compiles(cache, tmp_path):
    once = f'mkdir "{tmp_path}/killed" && kill -KILL $PPID && exit'
    settings = stand_ins.compiler(tmp_path / "c++", once)
    with pytest.raises(BrokenProcessPool):
        run_alone(product, **settings)
    assert [run_alone(product, **settings) for _ in range(2)] == ["compiled", "hit"]


def product_that_dies_at_a_file_of(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    return product()


def test_a_process_killed_while_it_writes_an_entry(cache, tmp_path):
    settings = stand_ins.compiler(tmp_path / "c++", "ulimit -S -f unlimited")
    run_alone(product, **settings)
    size = next(cache.glob("*/build")).stat().st_size - 100
    main(["cache", "clear"])
    with pytest.raises(BrokenProcessPool):
        run_alone(product_that_dies_at_a_file_of, size, **settings)
    assert [file.stat().st_size for file in cache.glob(".*/build")] == [size]
    assert [run_alone(product, **settings) for _ in range(2)] == ["compiled", "hit"]


def test_a_full_disk_costs_only_time(cache, tmp_path):
    script = """
        import os
        def product(full_folder):
            if os.fork() == 0:
                os.environ["STAND_IN_FULL_FOLDER"] = full_folder
                x = torch.ones(8, 64)
                total = torch.ops.tilelang.gemm(x, x.T).sum().item()
                print(total, tlt.stats().compiles, flush=True)
                os._exit(0)
            os.wait()
            print(len(os.listdir(os.environ["TILELANG_TORCH_CACHE_DIR"])), flush=True)
        product(os.environ["TMPDIR"])  # It holds the cache too.
        product("nowhere")
        product("/")  # A hit needs no disk at all.
    """
    output = output_of(start_script(script, LD_PRELOAD=stand_ins.full_disk()))
    assert output.splitlines() == ["4096.0 1", "0", "4096.0 1", "1", "4096.0 0", "1"]


def product_without_privileges():
    if os.geteuid() == 0:
        os.setuid(65533)
    return product()


def test_a_home_that_cannot_be_written_costs_only_time():
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o555)
        settings = {"HOME": home, "TMPDIR": home, "XDG_CACHE_HOME": "", CACHE_VARIABLE: ""}
        assert run_alone(product_without_privileges, **settings) == "compiled"
        assert not list(Path(home).iterdir())


def test_the_command_lists_and_clears(cache, capsys, monkeypatch):
    def output(*words):
        main(["cache", *words])
        return capsys.readouterr().out

    assert output() == f"{cache}: 0 programs, 0.0 MB of at most 1024 MB\n"
    run_alone(product)
    (entry,) = cache.iterdir()
    (cache / "notes").write_text("The user's own.")
    monkeypatch.setenv("TILELANG_TORCH_CACHE_MB", "50")
    assert re.fullmatch(rf"[-\d :]+ kB  {entry.name}\n.*: 1 program, .* 50 MB\n", output("list"))
    assert "removed 1 program," in output("clear")
    assert [path.name for path in cache.iterdir()] == ["notes"]
    cache.chmod(0o777)
    with pytest.raises(SystemExit, match="can be written by other users"):
        output()
