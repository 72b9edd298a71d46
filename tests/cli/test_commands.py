import subprocess
import sys

import pandas as pd
import pytest

from dcasefast import diagnostics
from dcasefast.features import LogMelSettings
from dcasefast.training import demo
from tests.support.command_line import run_command
from tests.support.tones import PITCHES, QUICK_FLAGS, write_tones


def test_train_then_predict(tmp_path, capsys):
    audio, sheet = write_tones(tmp_path)
    flags = ["--labels", sheet, "--out", tmp_path / "run", "--valid-fold", 1, "--steps", 25, *QUICK_FLAGS]
    (audio / "07.wav").write_bytes((audio / "07.wav").read_bytes()[:-1000])
    assert run_command("train", audio, *flags, "--mixup", 0) == 0  # with it, so few steps learn only by luck
    shown = capsys.readouterr()
    assert "Fold 1, 6 clips: accuracy 1.000" in shown.out and "warning: 07.wav" in shown.err
    (audio / "[bold]empty.wav").touch()
    assert run_command("predict", tmp_path / "run", audio, "--out", tmp_path / "out") == 0
    shown = capsys.readouterr()
    assert "Scored 18 of 19" in shown.out and "failed: [bold]empty.wav" in shown.err
    scores = pd.read_csv(tmp_path / "out" / "scores.csv", index_col="filename")
    assert scores.idxmax(axis=1).tolist() == list(PITCHES) * 6


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train missing --labels labels.csv --out run", "missing: no such folder"),
        ("train audio --labels missing.csv --out run", "missing.csv"),
        ("train audio --labels columns.csv --out run", "column"),
        ("train audio --labels absent.csv --out run", "gone.wav"),
        ("train audio --labels broken.csv --out run", "broken.wav"),
        ("train audio --labels alike.csv --out run", "the same labels"),
        ("train audio --labels labels.csv --out labels.csv", "labels.csv"),
        ("train audio --labels labels.csv --out run --model cnn7", "unknown model 'cnn7'"),
        ("train audio --labels labels.csv --out run --valid-fold 9", "folds 1, 2, 3"),
        ("train audio --labels labels.csv --out run --steps 0", "steps"),
        ("train audio --labels labels.csv --out run --n-mels 4", "n_mels"),
        ("train audio --labels labels.csv --out run --device cuda:99", "cuda:99"),
        (
            "train audio --labels labels.csv --out run --n-mels 8 --batch-size 1 --crop-seconds 0.1",
            "batch_size",
        ),
        ("predict missing audio --out out", "missing: no such run"),
        ("predict audio audio --out out", "no run.json"),
        ("demo --out audio", "holds other files"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    audio, _ = write_tones(tmp_path)
    (audio / "broken.wav").write_text("not audio")
    (tmp_path / "columns.csv").write_text("filename,fold\n00.wav,1\n")
    for name, row in (("absent", "gone.wav,y"), ("broken", "broken.wav,y"), ("alike", "01.wav,x")):
        (tmp_path / f"{name}.csv").write_text(f"filename,label\n00.wav,x\n{row}\n")
    message = run_command(*command.split())
    assert message.startswith("error: ") and cause in message and "\n" not in message


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "dcasefast", "train", "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "--valid-fold" in shown.stdout
    heavy = {
        "torch",
        "pandas",
        "scipy",
        "matplotlib",
        "sklearn",
        "timm",
        "onnx",
        "onnxruntime",
        "jinja2",
        "PIL",
    }
    assert "typer" in imported and not imported & heavy


def test_the_demo_learns_to_detect_events(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_CLIPS", 40)
    monkeypatch.setattr(demo, "_RECIPE", demo._RECIPE.replace(front_end=LogMelSettings(32000, n_mels=8)))
    assert run_command("demo", "--out", tmp_path, "--steps", 30) == 0
    assert (tmp_path / "detections.png").read_bytes().startswith(b"\x89PNG")
    true, found = (
        pd.read_csv(tmp_path / name, sep="\t") for name in ("labels.tsv", "predictions/events.tsv")
    )
    true = true[true.fold == 4]
    pairs = true.merge(found, on=["filename", "event_label"])
    close = ((pairs.onset_x - pairs.onset_y).abs() < 0.25) & ((pairs.offset_x - pairs.offset_y).abs() < 0.25)
    assert 2 * close.sum() / (len(true) + len(found)) > 0.6


def test_doctor_passes_and_notices_a_wrong_or_idle_kernel(monkeypatch, capsys):
    assert run_command("doctor") == 0
    assert "All kernels agree" in capsys.readouterr().out
    right = diagnostics.logmel
    monkeypatch.setattr(diagnostics, "_LAYER_CHECKS", {})
    monkeypatch.setattr(diagnostics, "logmel", lambda *arguments: 1.01 * right(*arguments))
    monkeypatch.setattr(diagnostics, "mixup_batch", diagnostics.mixup_batch_plain)
    assert "checks failed" in run_command("doctor")
    shown = capsys.readouterr().out
    assert "WRONG" in shown and "NO KERNEL RAN" in shown


def test_bench_sets_each_kernel_beside_stock(monkeypatch, capsys):
    monkeypatch.setattr(diagnostics, "_TIMED_FRAMES", 16)
    assert "no-such-model" in run_command("bench", "--batch-size", 1, "--model", "no-such-model")
    assert run_command("bench", "--batch-size", 1, "--seconds", 0, "--model", "crnn-small") == 0
    assert "crnn-small, forward and backward" in capsys.readouterr().out
    assert run_command("bench", "--batch-size", 1, "--seconds", 0) == 0
    rows = [line.rsplit(maxsplit=3) for line in capsys.readouterr().out.splitlines() if line.endswith("x")]
    assert [row[0] for row in rows] == list(diagnostics._TIMED)
    assert all(float(ours) > 0 and float(stock) > 0 for _, ours, stock, _ in rows)
