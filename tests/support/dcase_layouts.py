"""Tiny data sets laid out as each task's download is. A class is a tone of its own pitch, in noise."""

import numpy as np
import soundfile

from dcasefast._core.tables import write_table
from dcasefast.data.directions import to_vectors
from dcasefast.features.filters import hz_to_mel, mel_to_hz
from dcasefast.metrics import DESED_CLASSES, SCENE_CLASSES, SELD_CLASSES

RATE, CLIP_SECONDS = 8000, 0.25
# 64 frames a second, as in the recipes.
SMALL = {"sample_rate": RATE, "n_fft": 256, "hop_length": 125, "n_mels": 16, "batch_size": 16}
PITCHES = mel_to_hz(np.linspace(*hz_to_mel(np.array([250.0, 3300.0]), "slaney"), 12), "slaney")
TAGS = ("Bark", "Bathtub_(filling_or_washing)", "Bus", "Buzz", "Chink_and_clink", "Hi-hat", "Meow", "Zipper")
SUBTYPES = {1: "123X", 2: "1234X", 3: "1", 4: "123X", 5: "1234X", 6: "123X", 7: "1234X", 8: "1"}
FINE = [
    f"{category}-{sub}_kind-{category}{sub.lower()}" for category in SUBTYPES for sub in SUBTYPES[category]
]
COARSE = [f"{category}_group-{category}" for category in SUBTYPES]
SCENE_FOLDERS = {"a": "", "b": "mobile-", "c": "openset-"}


def write_audio(path, rng, events, seconds=CLIP_SECONDS, channels=1):
    """Events are (pitch, onset, offset), and may add each channel's gain."""
    time = np.arange(round(seconds * RATE)) / RATE
    wave = rng.normal(0, 0.003, (len(time), channels))
    for pitch, onset, offset, *gains in events:
        tone = np.sin(2 * np.pi * PITCHES[pitch] * time + rng.uniform(0, 6)) * rng.uniform(0.1, 0.2)
        wave += np.outer(tone * (onset <= time) * (time < offset), gains or 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, RATE, "PCM_16")


def write_tags(path, rng, pitches, seconds=CLIP_SECONDS, channels=1):
    write_audio(path, rng, [(pitch, 0, seconds) for pitch in pitches], seconds, channels)


def scenes(parent, subtask):
    rng, stem = np.random.default_rng(1), f"TAU-urban-acoustic-scenes-2019-{SCENE_FOLDERS[subtask]}"
    root, meta = parent / f"{stem}development", []
    for part, locations in (("train", range(6)), ("evaluate", range(6, 9))):
        rows = []
        for pitch, scene in enumerate([*SCENE_CLASSES, *["unknown"] * (subtask == "c")]):
            for location in locations:
                device = "abc"[location % 3] if subtask == "b" else "a"
                name = f"audio/{scene}-lyon-{location}-{len(meta)}-{device}.wav"
                write_tags(root / name, rng, [pitch] * (scene != "unknown"), channels=1 + (subtask == "a"))
                rows.append((name, scene))
                meta.append((name, scene, f"lyon-{location}", device))
        write_table(root / f"evaluation_setup/fold1_{part}.csv", [("filename", "scene_label"), *rows], "\t")
    write_table(root / "evaluation_setup/fold1_test.csv", [["filename"], *(row[:1] for row in rows)])
    write_table(root / "meta.csv", [("filename", "scene_label", "identifier", "source_label"), *meta], "\t")
    for part in ("leaderboard", "evaluation"):
        names = [f"audio/{pitch}.wav" for pitch in range(3)]
        for pitch, name in enumerate(names):
            write_tags(parent / f"{stem}{part}" / name, rng, [pitch])
        write_table(
            parent / f"{stem}{part}/evaluation_setup/test.csv", zip(["filename", *names], strict=True)
        )
    return root


def freesound(root, zenodo=False):
    """Clips are shorter and longer than a segment, and a tenth of the noisy ones have a wrong label."""
    rng = np.random.default_rng(2)
    for part, count in (("train_curated", 48), ("train_noisy", 48), ("test", 3)):
        folder, rows = root / (f"FSDKaggle2019.audio_{part}" if zenodo else part), []
        for _ in range(count):
            name, tags = f"{rng.integers(1 << 32):08x}.wav", rng.permutation(len(TAGS))[: rng.integers(1, 3)]
            write_tags(folder / name, rng, tags, rng.uniform(0.1, 0.5))
            tags = (tags + (part == "train_noisy" and rng.random() < 0.1)) % len(TAGS)
            rows.append([name, ",".join(TAGS[tag] for tag in tags), *["CC0", len(rows)] * zenodo])
        if zenodo:
            header = ["fname", "labels", "license", "freesound_id"]
            write_table(root / f"FSDKaggle2019.meta/{part}_post_competition.csv", [header, *rows])
        elif part == "test":
            zeros = ([row[0], *[0] * len(TAGS)] for row in rows)
            write_table(root / "sample_submission.csv", [["fname", *TAGS], *zeros])
        else:
            write_table(root / f"{part}.csv", [["fname", "labels"], *rows])
    return root


def seld(root, recordings=6, azimuths=range(-180, 180, 10)):
    """Three classes, one at a time, as plane waves."""
    rng = np.random.default_rng(3)
    for split in (1, 2, 3, 4, None):
        for number in range(1, 1 + (recordings if split else 1)):
            rows, events = [], []
            for second in range(4):
                label, onset, offset = 4 * rng.integers(3), second + 0.125, second + 0.875
                azimuth, elevation = rng.choice(azimuths), 10 * rng.integers(3)
                x, y, z = to_vectors([azimuth, elevation])
                events.append((label, onset, offset, 1, y, z, x))
                rows.append((SELD_CLASSES[label], onset, offset, elevation, azimuth, 1))
            name = f"split{split}_ir0_ov1_{number}" if split else f"split0_{number}"
            write_audio(root / f"foa_{'dev' if split else 'eval'}" / f"{name}.wav", rng, events, 4, 4)
            if split:
                header = ("sound_event_recording", "start_time", "end_time", "ele", "azi", "dist")
                write_table(root / "metadata_dev" / f"{name}.csv", [header, *rows])
    return root


def domestic(root):
    """Four classes in clips of a second. A set's last clip has no events; YouTube's sets lack two."""
    rng = np.random.default_rng(4)
    for part, count in (("train/weak", 32), ("train/synthetic", 32), ("validation", 16), ("eval/public", 2)):
        weak, strong = [], []
        for index in range(count + 2 * (part in ("train/weak", "validation"))):
            name, label, onset = f"Y-clip{index}_0.000_10.000.wav", index % 4 * 3, 0.125 * rng.integers(4)
            events = [(label, onset, onset + 0.625)] * (index != count - 1)
            if index < count:
                write_audio(root / "audio" / part / name, rng, events, 1)
            elif index == count:
                (root / "audio" / part / name).touch()
            weak += [(name, DESED_CLASSES[label])] * len(events)
            strong.append(
                (name, onset, onset + 0.625, DESED_CLASSES[label]) if events else (name, "", "", "")
            )
        sheet = root / "metadata" / f"{part}{'/validation' * (part == 'validation')}.tsv"
        if part == "train/weak":
            write_table(sheet, [("filename", "event_labels"), *weak], "\t")
        else:
            write_table(sheet, [("filename", "onset", "offset", "event_label"), *strong], "\t")
    return root


def urban(root):
    """Each category's first tag occurs. One volunteer sometimes misses it, and staff judge little."""
    rng, rows = np.random.default_rng(5), []
    for split, count in (("train", 48), ("validate", 16), ("audio-eval", 2)):
        for index in range(count):
            name, category = f"{len(split):02d}_{index:06d}.wav", 1 + index % 8
            write_tags(root / split / name, rng, [category])
            fine = [int(tag.startswith(f"{category}-1")) for tag in FINE]
            true = np.array([*fine, *(tag.startswith(f"{category}_") for tag in COARSE)], int)
            votes = {11: true, 12: true, 13: true * (index % 3 > 0), -1: np.where(true, 1, -1)}
            for annotator, vote in {"train": votes, "validate": votes | {0: true}}.get(split, {}).items():
                proximity = ["near" if present > 0 else -1 for present in vote[: len(FINE)]]
                rows.append([split, 0, name, annotator, *vote[: len(FINE)], *proximity, *vote[len(FINE) :]])
    titles = [
        f"{tag}_{kind}"
        for tags, kind in ((FINE, "presence"), (FINE, "proximity"), (COARSE, "presence"))
        for tag in tags
    ]
    write_table(
        root / "annotations.csv", [["split", "sensor_id", "audio_filename", "annotator_id", *titles], *rows]
    )
    lines = ["fine:"]
    for category, subtypes in SUBTYPES.items():
        lines += [f"  {category}:", *(f"    {sub}: kind-{category}{sub.lower()}" for sub in subtypes)]
    lines += ["coarse:", *(f"  {category}: group-{category}" for category in SUBTYPES)]
    (root / "dcase-ust-taxonomy.yaml").write_text("\n".join(lines))
    return root


def domestic_2018(root):
    """Three classes in clips of a second. Each set lacks one clip, and has a stub for another."""
    rng = np.random.default_rng(6)
    for part, count in (("train/weak", 30), ("train/unlabel_in_domain", 12), ("test", 9), ("eval", 6)):
        rows = []
        for index in range(count + 2):
            name, label = f"Y-{part[-2:]}{index}_0.000_10.000.wav", index % 3 * 3
            onset, path = 0.125 * rng.integers(4), root / "audio" / part / name
            if index < count:
                write_audio(path, rng, [(label, onset, onset + 0.625)], 1)
            elif index == count:
                path.touch()
            rows.append({"filename": name, "onset": onset, "offset": onset + 0.625})
            rows[-1] |= dict.fromkeys(("event_label", "event_labels"), DESED_CLASSES[label])
        titles = {"train/weak": ["event_labels"], "train/unlabel_in_domain": []}
        titles = ["filename", *titles.get(part, ["onset", "offset", "event_label"])]
        sheet = root / "metadata" / (f"{part}.csv" if "/" in part else f"{part}/{part}.csv")
        write_table(sheet, [titles, *([row[title] for title in titles] for row in rows)], "\t")
    return root
