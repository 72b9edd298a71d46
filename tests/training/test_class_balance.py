"""Simulated teachers, whose clips' true classes are known."""

import numpy as np
import pytest
import torch

from dcasefast.training.class_balance import ClassBalance

EXAMPLES = 32


def labelled(shares, bias, margin, steps=600):
    """The balance after `steps`, and the last half's true classes, scores and labels."""
    rng, balance, seen = np.random.default_rng(0), ClassBalance(len(shares), EXAMPLES), []
    for _ in range(steps):
        classes = rng.choice(len(shares), EXAMPLES, p=shares / shares.sum())
        logits = margin * np.eye(len(shares))[classes] + bias + rng.standard_normal((EXAMPLES, len(shares)))
        scores = torch.from_numpy(logits).float().softmax(1)
        seen.append((torch.from_numpy(classes), scores, balance(scores)))
    return balance, *map(torch.cat, zip(*seen[steps // 2 :], strict=True))


def accuracy(scores, classes):
    return (scores.argmax(1) == classes).float().mean()


def test_in_an_even_pool_the_offsets_undo_a_teachers_bias():
    bias = np.linspace(-0.8, 0.8, 25)
    balance, classes, scores, labels = labelled(np.ones(25), bias, margin=2.5)
    np.testing.assert_allclose(balance.offsets, -2 * bias, atol=0.4)  # the logits are doubled
    assert accuracy(labels, classes) > accuracy(scores, classes) + 0.03


def test_in_a_pool_with_rare_classes_the_offsets_stay_small(monkeypatch):
    shares = np.geomspace(1, 1 / 30, 25)
    balance, classes, _, labels = labelled(shares, 0, margin=4)
    assert 1 < balance.offsets.abs().max() < 1.21
    monkeypatch.setattr("dcasefast.training.class_balance._UNEVEN_LIMIT", 3.4)
    *_, as_if_even = labelled(shares, 0, margin=4)
    assert accuracy(labels, classes) > accuracy(as_if_even, classes) + 0.1


@pytest.mark.parametrize("shares", [(75, 25), (65, 35), (50, 30, 20), (45, 45, 10)])
@pytest.mark.parametrize("margin", [1.5, 2.5])
def test_a_few_classes_of_different_sizes_keep_their_clips(shares, margin):
    _, classes, scores, labels = labelled(np.array(shares, float), 0, margin)
    assert accuracy(labels, classes) > accuracy(scores, classes) - 0.025


def test_a_class_that_fills_the_pool_keeps_its_clips():
    balance, _, scores, labels = labelled(np.array([30.0, *np.ones(9)]), 0, margin=1.5)
    assert not balance.offsets.any() and torch.equal(labels.argmax(1), scores.argmax(1))


def test_tied_and_certain_scores_keep_the_state_finite():
    balance = ClassBalance(3, 3)
    for scores in (torch.full((3, 3), 1 / 3), torch.eye(3)):
        for _ in range(50):
            torch.testing.assert_close(balance(scores), scores)
        torch.testing.assert_close(balance.shares, torch.full((3,), 1 / 3))
