"""`make gpu-check`'s script, with stand-ins for the programs that need a card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_check.sh"
STAND_IN = f"""#!/bin/sh
case "$*" in
  *gpu_targets.py*) exec "{sys.executable}" "$@" ;;
  *"$FAILING"*) exit 1 ;;
esac
"""


@pytest.fixture
def check(tmp_path):
    """Runs the script. Returns its exit status and each step's outcome."""
    for name in ("python3", "compute-sanitizer"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)

    def run(*steps, failing="nothing fails"):
        path = f"{tmp_path}:{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "PYTHON": "python3", "FAILING": failing}
        ended = subprocess.run(
            ["bash", SCRIPT, "results", *steps], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return ended.returncode, dict(line.split()[:2] for line in ended.stdout.splitlines())

    return run


@pytest.mark.parametrize(("failing", "step"), [("racecheck", "racecheck"), ("test_gpu_cnn.py", "cnn")])
def test_a_failed_step_fails_the_check_and_stops_no_other(check, failing, step):
    status, outcomes = check(failing=failing)
    assert status == 1 and outcomes.pop(step) == "FAILED" and set(outcomes.values()) == {"passed"}
    assert {"tests", "memcheck", "initcheck", "logmel", "predict", "training", "targets"} <= set(outcomes)


def test_steps_can_be_chosen(check):
    assert check("gru", "tests") == (0, dict.fromkeys(["card", "build", "tests", "gru", "targets"], "passed"))
    assert check("gru", "test") == (2, {})


def test_nothing_runs_without_a_card(check):
    assert check(failing="get_device_name") == (1, {"card": "FAILED"})


def test_targets_are_judged_against_the_fastest_peer(check, tmp_path):
    times = {"dcasefast": 4, "stock bf16": 12, "stock fp16, graphed": 7, "torch.compile bf16, graphed": 10}
    rows = [{"case": "cnn9-avg training step, batch 32", "ms": times}]
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "gpu_cnn.card.json").write_text(json.dumps({"results": rows}))
    check("doctor")
    lines = (tmp_path / "results" / "targets.log").read_text().splitlines()
    assert [line.split()[:4] for line in lines if "cnn9-avg training step" in line] == [
        ["met", "4", "<=", "4.5"],
        ["MISSED", "1.75", ">=", "2"],
        ["met", "2.5", ">=", "2"],
        ["not", "measured", "-", "<="],
    ]
