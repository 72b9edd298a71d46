"""`dcasefast train`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from ..errors import InputError
from ..features import PRESETS
from ..training.recipe import CHECKPOINT_SECONDS, FRONT_END_SETTINGS, Recipe
from .label_options import LABELS_HELP, Blank, Columns, Encoding, GroupBy, Unlisted, label_keywords
from .options import Device, Overrides, parse_overrides
from .report import point_to_report
from .show import figures_text, progress_bars, warn_of_files
from .tasks import print_task_result, run_chain


def train(
    context: Context,
    audio: Annotated[
        Path, Argument(metavar="AUDIO", help="The folder of recordings, or a DCASE data set's.")
    ],
    out: Annotated[Path, Option(help="The run folder. The same command resumes a run that was stopped.")],
    labels: Annotated[
        list[Path] | None,
        Option(help=f"{LABELS_HELP} It can be repeated."),
    ] = None,
    unlabelled: Annotated[
        Path | None, Option(help="A folder or list of recordings to learn from through a mean teacher.")
    ] = None,
    recipe: Annotated[str | None, Option(help="A name from `dcasefast recipes`, or a TOML file.")] = None,
    overrides: Overrides = None,
    valid_fold: Annotated[str | None, Option(help="The fold to validate on and not train on.")] = None,
    folds: Annotated[
        int | None, Option(help="How many folds to deal labels into that have none.  [default: 5]")
    ] = None,
    group_by: GroupBy = None,
    model: Annotated[str, Option(help="Such as cnn5-max, crnn-small or crnn-resnet50.")] = Recipe.model,
    init: Annotated[
        Path | None, Option(help="A run whose weights and front end training starts from.")
    ] = None,
    steps: Annotated[int | None, Option(help="Updates.  [default: from the number of clips]")] = None,
    batch_size: Annotated[int, Option(help="Examples in an update.")] = Recipe.batch_size,
    seed: Annotated[int, Option(help="Decides the initial weights and every batch.")] = Recipe.seed,
    crop_seconds: Annotated[float | None, Option(help="An example's length.  [default: by label]")] = None,
    crop_loudness: Annotated[
        float, Option(help="Crops hold a frame this loud: 0 is a clip's quietest, 1 its loudest.")
    ] = Recipe.crop_loudness,
    learning_rate: Annotated[float, Option(help="AdamW's peak rate.")] = Recipe.learning_rate,
    weight_decay: Annotated[float, Option(help="AdamW's decay.")] = Recipe.weight_decay,
    mixup: Annotated[float, Option(help="Weights follow Beta(this, this); 0 mixes nothing.")] = Recipe.mixup,
    mixup_on: Annotated[str, Option(help="What is mixed: features or waveforms.")] = Recipe.mixup_on,
    time_mask: Annotated[float, Option(help="The widest mask, as a share of the crop.")] = Recipe.time_mask,
    mel_mask: Annotated[float, Option(help="The widest mask, as a share of the bands.")] = Recipe.mel_mask,
    level_shift: Annotated[
        float, Option(help="The largest random change of level, in standard deviations.")
    ] = Recipe.level_shift,
    balanced: Annotated[bool, Option(help="Draw every class equally often.")] = Recipe.balanced,
    collar: Annotated[
        float | None, Option(help="How exact an event's times must be, in seconds.  [default: by its length]")
    ] = None,
    preset: Annotated[str | None, Option(help=f"A published front end: {', '.join(PRESETS)}.")] = None,
    sample_rate: Annotated[int | None, Option(help="Front end: the rate that audio is brought to.")] = None,
    n_fft: Annotated[int | None, Option(help="Front end: samples in a frame.")] = None,
    hop_length: Annotated[int | None, Option(help="Front end: samples between frames.")] = None,
    n_mels: Annotated[int | None, Option(help="Front end: mel bands.")] = None,
    fmin: Annotated[float | None, Option(help="Front end: the lowest frequency.")] = None,
    fmax: Annotated[float | None, Option(help="Front end: the highest frequency.")] = None,
    features: Annotated[Path | None, Option(help="A feature store to keep and share between runs.")] = None,
    columns: Columns = None,
    blank_labels: Blank = None,
    unlisted: Unlisted = None,
    encoding: Encoding = "utf-8",
    device: Device = None,
    precision: Annotated[str, Option(help="On a GPU: bf16, fp16 or fp32.")] = Recipe.precision,
    cuda_graph: Annotated[bool, Option(help="On a GPU, replay the step as a graph.")] = Recipe.cuda_graph,
    deterministic: Annotated[bool, Option(help="Repeat bit for bit on a GPU too.")] = Recipe.deterministic,
    fused: Annotated[bool, Option(help="Use our kernels rather than stock layers.")] = Recipe.fused,
    report: Annotated[bool, Option(help="Write report.html, which holds excerpts of held-out audio.")] = True,
    checkpoint_seconds: Annotated[float, Option(help="The time between checkpoints.")] = CHECKPOINT_SECONDS,
) -> None:
    """Train a classifier, tagger or event detector on labelled recordings, or on a DCASE data set.

    With --recipe, the recipe's settings take the place of the defaults shown here.
    """
    names = [*FRONT_END_SETTINGS, *(field.name for field in dataclasses.fields(Recipe))]
    flags = [
        name for name in names if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"
    ]
    settings = {name: context.params[name] for name in flags} | parse_overrides(overrides)
    label_options = label_keywords(context.params)
    if folds is not None:
        label_options["folds"] = folds
    if recipe is not None:
        from ..tasks import load_recipe

        if (task_recipe := load_recipe(recipe, **settings)).chain:
            return run_chain(
                audio,
                out,
                task_recipe,
                labels=labels or None,
                unlabelled=unlabelled,
                valid_fold=valid_fold,
                device=device,
                features=features,
                report=report,
                checkpoint_seconds=checkpoint_seconds,
                **label_options,
            )
        if labels or unlabelled or label_options:
            raise InputError(
                "a recipe's task reads its own labels: leave out --labels, --unlabelled and the label options"
            )
        task_recipe = load_recipe(
            recipe, **settings | parse_overrides([f"fold={valid_fold}"] if valid_fold else [])
        )

        from ..tasks.runner import train_task

        with progress_bars() as progress:
            outcome = train_task(
                audio,
                task_recipe,
                out,
                device=device,
                features=features,
                report=report,
                checkpoint_seconds=checkpoint_seconds,
                progress=progress,
            )
        print(f"Trained {task_recipe.training.model} with {task_recipe.name}: {out}")
        return print_task_result(outcome)
    if not labels:
        raise InputError("give --labels for your own recordings, or --recipe for a DCASE data set")
    own_recipe = Recipe.from_settings(settings)

    from ..training import api as job

    with progress_bars() as progress:
        result = job.train(
            audio,
            labels,
            out,
            unlabelled=unlabelled,
            valid_fold=valid_fold,
            recipe=own_recipe,
            device=device,
            features=features,
            report=report,
            **label_options,
            checkpoint_seconds=checkpoint_seconds,
            progress=progress,
        )
    warn_of_files("warning", result.record["remarks"])
    steps = result.record["recipe"]["steps"]
    clips = {part: data["clips"] for part, data in result.record["data"].items()}
    print(f"Trained {result.record['recipe']['model']} on {clips['training']} clips for {steps} steps: {out}")
    kinds = {"weak": "tagged", "pseudo": "pseudo-labelled", "unlabelled": "unlabelled"}
    if more := [f"{clips[pool]} {kind}" for pool, kind in kinds.items() if pool in clips]:
        print(f"Each batch also drew on {' and '.join(more)} clips.")
    if valid_fold is None:
        print("Nothing was validated: hold a fold out with --valid-fold, as in --valid-fold 1.")
    else:
        print(f"Fold {valid_fold}, {clips['validation']} clips: {figures_text(result.metrics)}")
    if "event_f1" in result.metrics:
        print(f"Event F1 is the mean over classes, with a collar of {result.record['recipe']['collar']:g} s.")
    point_to_report(out)
