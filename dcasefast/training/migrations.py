"""Training records of earlier versions, as today's. Runs that those versions began still resume."""

from .._core.formats import Content

# Versions 1 and 2 did not note which settings were asked for. These are the ones that a rule could decide.
_DECIDED_BY_RULES = (
    *("sample_rate", "n_fft", "hop_length", "win_length", "fmin", "fmax", "steps", "crop_seconds", "collar"),
    *("frames_per_step", "event_share", "noise_share", "target_gap_seconds", "time_mask", "median_seconds"),
    *("tune_on", "background_class", "model", "decoding"),
)


def record_from_1(record: Content) -> Content:
    """Each setting that version 2 added has the value that does what was done without it."""
    added = {
        **{"imagenet": False, "mixup_on": "features", "neighbours": None, "freeze_batch_norm": False},
        **{"strong_share": 1.0, "weak_share": 1.0, "pseudo_share": 1.0, "unlabelled_share": 2.0},
        **{"consistency": 2.0, "consistency_ramp": 0.25, "teacher_decay": 0.999, "init": None},
        **{"frames_per_step": None, "event_share": 0.0, "noise_share": 0.0, "target_gap_seconds": 0.0},
        **{"median_seconds": 0.0, "collar": 0.2, "tune_on": "nothing"},
    }
    return record | {"recipe": added | record["recipe"]}


def record_from_2(record: Content) -> Content:
    """Its split did not balance guessed groups, follow a starting run, or look for every kind of copy."""
    added = {
        **{"background_class": None, "mixup_share": 1.0, "background_share": 0.0, "time_stretch": 0.0},
        **{"mel_shift": 0.0, "equaliser_db": 0.0, "teacher": "mean", "optimiser": "adamw", "minutes": None},
        **{"peak_matching_db": 0.0, "patience": None, "decoding": "median", "pseudo_as_unlabelled": False},
        "merge_ratio": 3.0,
    }
    recipe = added | record["recipe"]
    return record | {"recipe": recipe, "decided": list(_DECIDED_BY_RULES), "old_split": True}
