"""A snapshot notices any edit of a table's bits."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dcasefast.compat.snapshot import Snapshot


@pytest.mark.backends("cpu")
@given(size=st.integers(1, 13000), share=st.sampled_from([0, 0.01, 0.5]))
def test_any_edit_of_a_sparse_or_dense_table(backend, size, share):
    rng = np.random.default_rng(size)
    table = np.where(rng.random(size) < share, rng.random(size) + 1, 0).astype(np.float32)
    original, is_current = table.copy(), backend.kernels.snapshot(table)
    for place in [0, size - 1, *rng.integers(size, size=3), *np.flatnonzero(table)[:3]]:
        for value in (0.0, -0.0, 3.0, np.nan):
            table[place] = value
            assert is_current() == is_current() == (table.tobytes() == original.tobytes())
        table[:] = original
    assert is_current()
    table[:] = np.roll(original, 1)  # as many zeros as before
    assert is_current() == (table.tobytes() == original.tobytes())


@pytest.mark.parametrize("view", [lambda table: table, lambda table: table.T, lambda table: table[::2, 1:]])
def test_edits_that_torch_does_not_record_show_in_any_layout(view):
    table = torch.eye(40)
    snapshot = Snapshot([view(table)])
    assert snapshot.is_current()
    table.data[38, 39] = 1
    assert not snapshot.is_current()
