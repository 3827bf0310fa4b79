"""The script that runs a command on AMD's emulator, with a mock of the emulator's launcher."""

import json

import pytest

import emulate

MODEL_FILE = f"{emulate.FOLDER}/{emulate.MODELS['gfx942']}"
LAUNCHER = '#!/bin/sh\nexport MODEL="$2"\nshift 3\nexec "$@"\n'
MODEL = {"vm": {"gpu": {"device": {"simd_count": 1280, "simd_per_cu": 4}}}}
LAUNCH = 'echo "[rocjitsu] Kernel dispatch: k" > "$RJ_SINK_DIR/race.log"'
RACE = r'printf "RACE type=LDS\nRace on LDS byte 8\nEND_RACE\n" > "$RJ_SINK_DIR/race.log"'


@pytest.fixture
def installed(tmp_path, monkeypatch):
    launcher = tmp_path / "bin/rocjitsu"
    model = tmp_path / MODEL_FILE
    for path, text in (launcher, LAUNCHER), (model, json.dumps(MODEL)):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    launcher.chmod(0o755)
    monkeypatch.setenv("ROCJITSU", str(launcher))


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        (f"{LAUNCH}; {LAUNCH}", 0, "2 launches"),
        (f"{RACE}; {LAUNCH}", 1, "Race on LDS byte 8"),
        (f"{LAUNCH}; exit 7", 7, "0 races"),
        (f"{LAUNCH}; kill -TERM $$", 143, "1 launches"),
        ("true", 1, "0 launches"),
    ],
    ids=["passes", "races", "fails", "dies", "launches nothing"],
)
def test_the_status_covers_the_command_and_the_detector(installed, capfd, script, status, message):
    assert emulate.main(["--", "sh", "-c", script]) == status
    assert message in capfd.readouterr().err


def test_the_gpu_gets_the_units_asked_for(installed, capfd):
    emulate.main(["--units", "3", "--", "sh", "-c", 'cat "$MODEL"'])
    assert json.loads(capfd.readouterr().out)["vm"]["gpu"]["device"]["simd_count"] == 12


def test_what_is_missing_is_named(installed, tmp_path, monkeypatch):
    (tmp_path / MODEL_FILE).unlink()
    with pytest.raises(SystemExit, match=MODEL_FILE):
        emulate.main(["true"])
    monkeypatch.setenv("ROCJITSU", "/no/such/file")
    with pytest.raises(SystemExit, match="Set ROCJITSU"):
        emulate.main(["true"])
