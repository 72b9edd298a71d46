import dataclasses

import numpy as np
import pytest

from dcasefast import InputError
from dcasefast.data.clips import ClipTable
from dcasefast.data.splits import assign_folds, check_groups_apart, groups_from_names, hold_out


def table_of(labels, groups=None):
    targets = np.eye(max(labels) + 1, dtype=np.float32)[labels]
    classes = [f"class {index}" for index in range(targets.shape[1])]
    names = [f"{index}.wav" for index in range(len(labels))]
    groups = None if groups is None else np.array(groups, str)
    return ClipTable(names, classes, targets, np.ones(len(labels), bool), groups=groups)


def test_each_class_is_spread_evenly():
    table = table_of([0] * 100 + [1] * 10 + [2] * 5)
    folds = assign_folds(table, 5)
    assert [table.targets[folds == fold].sum(0).tolist() for fold in "12345"] == [[20, 2, 1]] * 5


@pytest.mark.parametrize("seed", range(5))
def test_groups_stay_whole_and_balance_as_well_as_scikit_learns(seed):
    from sklearn.model_selection import StratifiedGroupKFold

    random = np.random.default_rng(seed)
    groups = random.geometric(0.03, 1000)
    labels = (groups + random.geometric(0.6, 1000)) % 6
    table = table_of(labels, groups)
    folds = assign_folds(table, 4)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)

    def spread(parts):
        return np.std([table.targets[part].sum(0) / table.targets.sum(0) for part in parts])

    peer = [held_out for _, held_out in StratifiedGroupKFold(4).split(labels, labels, groups)]
    assert spread([folds == fold for fold in "1234"]) <= 1.1 * spread(peer)
    order = random.permutation(1000)
    assert (assign_folds(table.select(order), 4) == folds[order]).all()


def test_no_fold_is_left_without_an_annotated_clip():
    table = table_of([0, 1, 2, 0, 0, 0])
    table = dataclasses.replace(table, annotated=np.arange(6) < 3)
    table.targets[3:] = 0
    assert sorted(assign_folds(table, 3)[:3]) == ["1", "2", "3"]
    with pytest.raises(InputError, match="4 folds need as many annotated recordings, but there are 3"):
        assign_folds(table, 4)


def test_a_leak_is_named_and_blank_groups_are_none():
    table = table_of([0, 1, 0, 1], ["", "", "pond", "pond"])
    check_groups_apart(table.select([0]), table.select([1, 2]), "labels.csv")
    with pytest.raises(InputError, match=r"'pond' would be both trained on \(2.wav\) and held out \(3"):
        check_groups_apart(table.select([2]), table.select([3]), "labels.csv")


def test_groups_come_from_a_folder_or_a_pattern():
    names = ["Pond/2021/bird0_007_1.ogg", "pond/bird0_007_2.ogg", "hum.ogg"]
    assert groups_from_names(names, "folder").tolist() == ["pond", "pond", "."]
    assert groups_from_names(names, r"bird0_(\d+)").tolist() == ["007", "007", ""]
    assert groups_from_names(names, "site") is None
    with pytest.raises(InputError, match="not a regular expression"):
        groups_from_names(names, "bird(")


def test_folds_are_made_only_where_the_labels_have_none():
    table = table_of([0, 1] * 10)
    held_out, is_test, _ = hold_out(table, 2)
    assert table.targets[held_out].sum(0).tolist() == [2, 2] and not is_test.any()
    held_out, is_test, _ = hold_out(
        dataclasses.replace(table, folds=np.repeat(["test", "train"], [8, 12])), "1", 2
    )
    assert (held_out[:8].sum(), held_out.sum(), is_test.sum()) == (0, 6, 8)
    own = dataclasses.replace(table, folds=np.repeat(["1", "2"], 10))
    assert hold_out(own, 2)[0].tolist() == [False] * 10 + [True] * 10
    for arguments, message in {(table, 6): "folds 1 to 5", (own, 1, 3): "folds needs"}.items():
        with pytest.raises(InputError, match=message):
            hold_out(*arguments)
