"""The recommendation, the autotuner and its file."""

import json
import random
import re
from functools import partial
from pathlib import Path

import pytest
import torch

import tilelang_torch as tlt
from support.helpers import check_gemm, each, flash_attn, gemm, on, output_of, start_script
from support.oracle import check_with_gradients
from support.programs import gemm_program, meta
from tilelang_torch import _compiler
from tilelang_torch.__main__ import main
from tilelang_torch._base import ranking, tuning_file
from tilelang_torch._commands import tune
from tilelang_torch._families.attention.formulas import plain_attention

VERSION_1 = Path(__file__).parents[1] / "data/tuning_version_1.json"
PROCESSORS = {"sm_90a": 132, "gfx942": 304, "gfx90a": 110, "gfx950": 256, "avx2": 8}


@pytest.fixture(autouse=True)
def untuned():
    yield
    _compiler.forget_tuned_configurations()


def task(target, *shape, operator="gemm", dtype="bfloat16", traits=("aligned",), processors=None):
    return _compiler.Task(operator, target, processors or PROCESSORS[target], dtype, shape, traits)


def blocks(target, m, n, k, **options):
    chosen = task(target, 1, m, n, k, **options).chosen()
    return -(-m // chosen["block_m"]) * -(-n // chosen["block_n"]) * chosen["splits"]


# ---- The recommendation ----


@each("target", ["sm_90a", "gfx942"])
def test_a_long_product_of_few_tiles_splits_k_to_fill_the_card(target):
    assert task(target, 1, 64, 256, 32768).chosen()["splits"] > 1
    assert 0.7 < blocks(target, 64, 256, 32768) / PROCESSORS[target] <= 1
    assert task(target, 1, 8192, 8192, 8192).chosen()["splits"] == 1


@each("width", [4096, 4608, 5120])
def test_few_pairs_of_processors_are_not_left_to_stream_twice_their_share(width):
    for shape in [(width, 16), (64, width)]:
        count = blocks("sm_90a", *shape, 12288, traits=("aligned", "b_transposed"))
        assert count >= 60
        assert count not in range(PROCESSORS["sm_90a"] // 2 + 1, 85)


def test_tiles_follow_the_number_of_processors():
    assert blocks("gfx942", 4096, 4096, 4096) == 304
    assert blocks("gfx942", 4096, 4096, 4096, processors=256) == 256


def test_a_target_has_only_the_knobs_that_it_honours():
    def knobs(target, **options):
        return set(task(target, 1, 4096, 4096, 4096, **options).chosen()) - {*ranking.TILE_FIELDS}

    assert knobs("sm_90a") == {"stages", "band", "occupancy", "cluster_x", "cluster_y"}
    assert knobs("gfx942") == {"waves_per_simd", "mfma_size", "xcd_order"}
    assert knobs("gfx90a") == {"waves_per_simd", "mfma_size"}  # It has one die.
    assert knobs("gfx942", dtype="float32") == {"waves_per_simd", "xcd_order"}
    assert knobs("avx2") == set()
    backward = task("sm_90a", 64, 4096, 64, 64, operator="flash_attn_backward")
    assert set(backward.chosen()) == {"block_m", "block_n", "threads", "stages", "occupancy"}


@pytest.mark.parametrize(
    ("target", "knob", "values"),
    [
        ("sm_90a", "cluster_y", (1, 2)),
        ("sm_90a", "occupancy", (1, 2)),
        ("sm_90a", "stages", (3, 4)),
        ("sm_90a", "band", (1, 16)),
        ("gfx942", "waves_per_simd", (1, 2)),
        ("gfx942", "mfma_size", (16, 32)),
        ("gfx942", "xcd_order", (0, 1)),
    ],
)
def test_each_knob_changes_the_kernel(target, knob, values):
    def source(value):
        x = torch.empty(512, 512, dtype=torch.bfloat16, device="meta")
        tile = {"block_m": 64, "block_n": 128, "block_k": 64, "threads": 128}
        with ranking.trial(_compiler.Trial(task(target, 1, 512, 512, 512), tile | {knob: value})):
            return _compiler.sources(*gemm_program(target, x, x.T), target)

    assert source(values[0]) != source(values[1])


@each("target", list(PROCESSORS))
def test_the_recommendation_compiles_for_any_problem(target):
    draw = random.Random(target)
    for _ in range(12):
        dtype = draw.choice([torch.float16, torch.float32])
        sizes = [int(2 ** draw.uniform(0, 13)) for _ in range(3)]
        m, n, k = (-(-size // 8) * 8 for size in sizes) if draw.random() < 0.7 else sizes
        a, b = meta(m, k, dtype=dtype), meta(k, n, dtype=dtype)
        assert _compiler.sources(*gemm_program(target, a, b), target)


def test_the_largest_sizes_can_be_ranked():
    assert task("sm_90a", *[2**31 - 1] * 4).chosen()["splits"] == 1


def test_inspect_shows_the_ranking_and_its_reasons(capsys):
    main(["inspect", "gemm", "--target", "generic", "--shape", "512,512,512"])
    output = capsys.readouterr().out
    times = [float(each) for each in re.findall(r"([\d.]+) +[\d.]+  limited by \w+", output)]
    assert len(times) > 5
    assert times == sorted(times)
    assert "Using the recommended configuration: block_m=" in output
    assert "too much shared memory" in ranking.describe(task("sm_90a", 1, 4096, 4096, 4096))


# ---- The tuner ----


def test_each_product_of_a_call_is_tuned(tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "MOST_TILES", 1)
    monkeypatch.setattr(tune, "MOST_VARIANTS", 1)
    path = tmp_path / "tuning.json"
    main(["tune", "experts", "--shape", "32,64,16,2,2", "--device", "cpu", "--file", str(path)])
    assert sorted(each["shape"][3] for each in json.loads(path.read_text())["entries"]) == [16, 64]


@on("cpu", "gpu")
def test_a_later_process_uses_the_winner(place, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tune, "MOST_TILES", 3)
    monkeypatch.setattr(tune, "MOST_VARIANTS", 2)
    path = tmp_path / "new folder" / "für später.json"
    main([*f"tune gemm --shape 96,160,128 --device {place.device} --file".split(), str(path)])
    assert re.search(r" 3/3 block_m=\d+ .*: [\d.]+ us", capsys.readouterr().err)

    document = json.loads(path.read_text())
    (entry,) = document["entries"]
    assert entry["shape"] == [1, 96, 160, 128]
    assert entry["microseconds"] <= entry["recommended_microseconds"]
    assert entry["pytorch_microseconds"] > 0

    entry["configuration"] |= {"block_m": 64, "block_n": 48}  # No recommendation has this tile.
    path.write_text(json.dumps(document))
    script = f"""
        from tilelang_torch._base import ranking as _ranking
        torch.set_num_threads({torch.get_num_threads()})
        x = torch.ones(160, 128, dtype=torch.bfloat16, device="{place.device}")
        task = _ranking.task_of(lambda: torch.ops.tilelang.gemm(x[:90], x.T))
        print(task.chosen()["block_n"], torch.ops.tilelang.gemm(x[:90], x.T).unique().item())
    """
    assert output_of(start_script(script, **{tuning_file.VARIABLE: path})).split() == [
        "48",
        "128.0",
    ]


@on("cpu", "gpu")
@each("operator", ["flash_attn", "flash_attn_backward"])
def test_with_no_time_one_candidate_runs(place, operator, tmp_path, capsys):
    q, k, v = place.randn(3, 1, 2, 70, 64)
    found = tlt.tune(operator, q, k, v, is_causal=True, seconds=0, file=tmp_path / "file")
    assert capsys.readouterr().err.count(" us\n") == 1
    assert found.microseconds == found.recommended_microseconds > 0
    assert flash_attn(q, k, v, is_causal=True).isfinite().all()


@on("cpu")
def test_candidates_that_fail_or_are_wrong_are_skipped(place, tmp_path, capsys, monkeypatch):
    def unreliable(self, configuration, until=_compiler.Until.LAUNCHED):
        position = [each.configuration for each in self.ranking].index(configuration)
        if position == 0:
            raise RuntimeError("the compiler gave up")
        return call(self, configuration, until) + (position == 1) * 100

    call, (a, b) = tune.Search.call, place.randn(2, 64, 64)
    monkeypatch.setattr(tune.Search, "call", unreliable)
    found = tlt.tune("gemm", a, b, seconds=0, file=tmp_path / "file")
    assert re.search(
        r"skipped: the compiler gave up\n.*skipped: the error", capsys.readouterr().err
    )
    assert found.recommended_microseconds is None
    tuned = ranking.task_of(lambda: gemm(a, b))
    assert tuned.chosen() == found.configuration == ranking.candidates(tuned)[2].configuration


def test_bad_arguments(tmp_path):
    x, file = torch.ones(64, 64), tmp_path / "file"
    with pytest.raises(ValueError, match=r"operator is 'mm'.*gemm"):
        tlt.tune("mm", x, x, file=file)
    with pytest.raises(ValueError, match="seconds is -1"):
        tlt.tune("gemm", x, x, seconds=-1, file=file)
    with pytest.raises(ValueError, match="empty"):
        tlt.tune("gemm", x[:0], x, file=file)
    with pytest.raises(RuntimeError, match="a has shape"):
        tlt.tune("gemm", x[:, :3], x, file=file)
    with tlt.simulate("gfx942"), pytest.raises(RuntimeError, match="simulated"):
        tlt.tune("gemm", x, x, file=file)
    with pytest.raises(SystemExit, match="Give M,N,K"):
        main(["tune", "gemm", "--shape", "8,8,8", "--shape", "8,8", "--file", str(file)])
    assert not file.exists()
    with pytest.raises(ValueError, match="cannot be read"):
        tlt.tune("gemm", x, x, file=tmp_path)
    with pytest.raises(ValueError, match="cannot be written"):
        tlt.tune("gemm", x, x, file=VERSION_1 / "file")


# ---- The file ----


def test_a_file_of_version_1_opens_whole():
    tuning_file.adopt(VERSION_1)
    entries = tuning_file.read(VERSION_1)
    assert len(entries) == 4
    for tuned, entry in entries:
        assert tuned.chosen().items() >= entry["configuration"].items()
    with tlt.simulate("gfx942"):
        x = torch.randn(200, 512).bfloat16()
        assert ranking.task_of(lambda: gemm(x, x.T)).chosen()["splits"] == 3
        check_gemm(x, x.T)


def test_saving_replaces_only_its_own_entry(tmp_path):
    path = tmp_path / "file"
    path.write_text(VERSION_1.read_text())
    (first, entry), *others = tuning_file.read(path)
    neighbour = _compiler.Task(**first.fields() | {"shape": [1, 4090, 4096, 4096]})
    tuning_file.save(path, neighbour, {"configuration": entry["configuration"]})
    *kept, new = json.loads(path.read_text())["entries"]
    assert kept == [each for _, each in others]
    assert new["shape"][1] == 4090
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("block_m", "queries", "first_shifted"), [(48, 70, 64), (192, 192, 128)])
@on("sm_90a")
def test_a_backward_tile_of_any_height_sees_large_shifts(place, block_m, queries, first_shifted):
    q, (k, v) = place.randn(1, 1, queries, 64), place.randn(2, 1, 1, 32, 64)
    mask = torch.zeros(queries, 32).index_fill(0, torch.arange(first_shifted, queries), -1000)
    options = mask, 0.0, None, False, None, False
    results = torch.ops.tilelang.flash_attn_forward(q, k, v, *options)
    backward = partial(
        torch.ops.tilelang.flash_attn_backward, q, q, k, v, *results, *options, False, False
    )
    ranking.task_of(backward).adopt({"block_m": block_m, "block_n": 64, "threads": 128})
    plain = partial(plain_attention, attn_mask=mask)
    check_with_gradients((results[0], *backward()[:3]), plain, plain, (q, k, v), q)


ABSENT = object()


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("version", 2, "version is 2"),
        ("version", ABSENT, "version is missing"),
        ("entries", {}, "entries is {}. Give a list"),
        ("entries.1", 7, "entries[1] is 7. Give an object"),
        ("entries.1.operator", "conv", "entries[1].operator is 'conv'"),
        ("entries.1.target", "gfx1030", 'entries[1].target is "gfx1030"'),
        ("entries.1.target", "\ud800", "entries[1] has a name that is not valid Unicode"),
        ("entries.1.dtype", "int8", "entries[1].dtype is 'int8'"),
        ("entries.1.processors", True, "entries[1].processors is true"),
        ("entries.1.shape", [1, 2], "entries[1].shape is [1, 2]"),
        ("entries.1.shape.2", -1, "entries[1].shape[2] is -1"),
        ("entries.1.shape.2", 10**30, "entries[1].shape[2] is 1000"),
        ("entries.1.traits", ["fast"], "entries[1].traits has 'fast'"),
        ("entries.1.configuration", ABSENT, "entries[1].configuration is missing"),
        ("entries.1.configuration.block_m", ABSENT, "entries[1].configuration.block_m is missing"),
        ("entries.1.configuration.block_m", 0, "entries[1].configuration.block_m is 0"),
        ("entries.1.configuration.block_m", 1.5, "entries[1].configuration.block_m is 1.5"),
        ("entries.1.configuration.threads", 100, "threads is 100. Give a multiple of 64"),
        ("entries.1.configuration.mfma_size", 7, "mfma_size is 7"),
        ("entries.0.configuration.cluster_y", 2, "entries[0].configuration.cluster_y is 2"),
        ("entries.1.configuration.splits", 65, "entries[1].configuration.splits is 65"),
        ("entries.1.configuration.cluster_x", 2, "configuration.cluster_x is no knob of gfx942"),
    ],
)
def test_what_cannot_be_used_is_named_and_kept(tmp_path, caplog, field, value, message):
    record = document = json.loads(VERSION_1.read_text())
    *outer, last = (int(key) if key.isdigit() else key for key in field.split("."))
    for key in outer:
        record = record[key]
    record[last] = value
    if value is ABSENT:
        del record[last]
    path = tmp_path / "file"
    path.write_text(json.dumps(document))
    tuning_file.adopt(path)
    (warning,) = caplog.messages
    assert message in warning
    last_task, entry = tuning_file.read(VERSION_1)[-1]
    assert (last_task.chosen() == entry["configuration"]) == bool(outer)
    assert len(tuning_file.read(path)) == (3 if outer else 0)

    if outer:  # Even an entry for the same problem may be of use to a later release.
        own, entry = tuning_file.read(VERSION_1)[outer[1] if outer[1:] else last]
        tuning_file.save(path, own, entry)
        assert json.loads(path.read_text())["entries"] == [*document["entries"], entry]
    else:
        with pytest.raises(ValueError, match=re.escape(message)):
            tuning_file.save(path, last_task, entry)
        assert json.loads(path.read_text()) == document


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1.read_text().replace("gfx942", "gfx1250"), 'entries[1].target is "gfx1250"'),
        (VERSION_1.read_text()[:-20], "is malformed"),
    ],
    ids=["later", "damaged"],
)
def test_the_import_outlives_a_file_that_it_cannot_use(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    script = "print(tlt.inductor_options()['pre_grad_custom_pass'].uuid() is not None)"
    process = start_script(script, **{tuning_file.VARIABLE: tmp_path / "file"})
    output, errors = process.communicate(timeout=600)
    assert (process.returncode, output.strip(), errors.count(message)) == (0, "True", 1)


def test_saving_keeps_other_fields_and_the_files_permissions(tmp_path):
    path = tmp_path / "file"
    path.write_text(json.dumps({**json.loads(VERSION_1.read_text()), "machine": "für später"}))
    path.chmod(0o660)
    tuning_file.save(path, *tuning_file.read(path)[0])
    assert json.loads(path.read_text())["machine"] == "für später"
    assert (len(tuning_file.read(path)), path.stat().st_mode & 0o777) == (4, 0o660)


@each("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved(tmp_path, encoding):
    (tmp_path / "file").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert len(tuning_file.read(tmp_path / "file")) == 4


def test_an_empty_file_takes_its_first_entry(tmp_path):
    (tmp_path / "file").touch()
    own, entry = tuning_file.read(VERSION_1)[0]
    tuning_file.save(tmp_path / "file", own, entry)
    assert json.loads((tmp_path / "file").read_text()) == {"version": 1, "entries": [entry]}


@each("text", [b"[]", b'{"version": 1,', b"\xff\xfe\x00"])
def test_a_file_that_is_no_json_object_is_left_alone(tmp_path, text):
    (tmp_path / "file").write_bytes(text)
    with pytest.raises(ValueError, match="is malformed"):
        tlt.tune("gemm", torch.ones(8, 8), torch.ones(8, 8), file=tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == text
    assert gemm(torch.ones(8, 8), torch.ones(8, 8)).eq(8).all()
