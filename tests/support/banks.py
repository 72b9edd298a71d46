"""Feature banks in the form that a store gives them."""

import numpy as np
import torch


def scattered(bank, stored):
    """A bank whose targets come in runs and whose clips end in padding, and its form with nothing per row."""
    rng = np.random.default_rng(1)
    features, padding, rows = bank.features.clone(), bank.features[0] + 5, len(bank.features)
    starts = torch.from_numpy(np.union1d(0, rng.integers(rows, size=rows // 6)))
    runs = bank.frame_targets[starts]
    targets = runs.repeat_interleave(starts.diff(append=torch.tensor([rows])), 0)
    values, places = [], torch.empty_like(bank.spans)
    for clip, (start, length) in reversed(list(enumerate(bank.spans.tolist()))):
        features[start + stored : start + length] = padding
        values.append(torch.full((rng.integers(7),), torch.nan))
        places[clip] = torch.tensor([sum(map(len, values)), min(stored, length)])
        values.append(features[start : start + min(stored, length)].flatten())
    flat = torch.cat([*values, padding.flatten()])
    flat = flat[: len(flat) // padding.numel() * padding.numel()].view(-1, *padding.shape)
    return bank._replace(features=features, frame_targets=targets), bank._replace(
        features=flat, frame_targets=runs, run_starts=starts, places=places, padding=padding
    )
