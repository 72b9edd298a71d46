"""What the ranks of tests/training/test_ranks.py run: `python rank_jobs.py JOB FOLDER`."""

import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import dcasefast
from dcasefast import cli, distributed
from dcasefast.data.store import workers, writers
from tests.support.tones import QUICK, QUICK_FLAGS

FROZEN = QUICK | {"model": "crnn-small", "steps": 6, "valid_fold": 3, "freeze_batch_norm": True}
FROZEN_FLAGS = [
    *QUICK_FLAGS,
    "--model=crnn-small",
    "--steps=6",
    "--no-report",
    "--valid-fold=3",
    "--set=freeze_batch_norm=true",
]
FILES_BEFORE_THE_END = 5
RECIPES = {
    "dcase2019-task3": {
        "sample_rate": 8000,
        "n_fft": 256,
        "hop_length": 250,
        "model": "cnn5-avg",
        "crop_seconds": 0.5,
    },
    "dcase2018-task4": {
        "model": "crnn-small",
        "hop_length": 664,
        "crop_seconds": 1,
        "tagger_model": "crnn-small",
        "tagger_folds": 2,
    },
}


def train(folder, name, sheet="labels.csv", **settings):
    """The state that this process is left with, which its rank need not have saved."""
    from dcasefast.training import trainer

    with mock.patch.object(trainer, "run_steps", wraps=trainer.run_steps) as loop:
        dcasefast.train(folder / "audio", folder / sheet, folder / name, **FROZEN | settings, report=False)
    return loop.call_args.args[0].state()


def train_task(folder, recipe, name):
    settings = RECIPES[recipe] | {"steps": 2, "batch_size": 8, "n_mels": 8}
    with (
        mock.patch("dcasefast.training.trainer.draw_curves"),
        mock.patch("dcasefast.training.loop.VALIDATIONS", 1),
    ):
        return dcasefast.train_task(folder / "data" / recipe, recipe, folder / name, report=False, **settings)


def at_step(step, action):
    return lambda stage, done, *_: action() if (stage, done) == ("Training", step) else None


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def command(*words):
    cli.main(list(map(str, words)))


def training(folder):
    import torch

    with distributed.joined():
        rank = distributed.rank()
        states = {
            "frozen": train(folder, "frozen"),
            "teacher": train(
                folder, "teacher", freeze_batch_norm=False, unlabelled=folder / "more", batch_size=7
            ),
        }
        torch.save(states, folder / f"states{rank}.pt")
        try:
            train(folder, "disagreeing", seed=rank)
        except dcasefast.InputError as error:
            print(error)
        try:
            command(
                "train",
                folder / "audio",
                "--labels",
                folder / "labels.csv",
                "--out",
                folder / "stopped",
                *FROZEN_FLAGS,
            )
        except SystemExit as end:
            assert not end.code
        for name in RECIPES:
            train_task(folder, name, name)
        train(folder, "killed", checkpoint_seconds=0, progress=at_step(3, die) if rank else None)


def extraction(folder):
    """Notes each file that is read. While `folder` has a file "kill", rank 1 dies and rank 0 is held up."""
    extract, count = workers.Worker.work, 0

    def noting(worker, item):
        nonlocal count
        if count == FILES_BEFORE_THE_END and (folder / "kill").exists():
            if distributed.rank():
                worker._writer.commit_if_due()
                while not (folder / "held up").exists():
                    time.sleep(0.01)
                die()
            (folder / "held up").touch()
            while not worker._stopping:
                time.sleep(0.01)
        else:
            with (folder / "read.txt").open("a") as file:
                file.write(f"{os.environ['WORLD_SIZE']} {distributed.rank()} {item[0]}\n")
        count += 1
        return extract(worker, item)

    workers.Worker.work = noting
    # Rank 1 has published what it has done. Rank 0 will have published nothing when it is told to stop.
    writers._COMMIT_SECONDS = 0 if int(os.environ["RANK"]) else 1000
    command("extract", folder / "audio", "--out", folder / "store", "--workers", 1)


def full_disk(folder):
    def refuse(*_):
        raise OSError(28, os.strerror(28))

    if int(os.environ["RANK"]):
        writers.ShardWriter.write = refuse
    command("extract", folder / "audio", "--out", folder / "store")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
