import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elmtorch import InputError
from elmtorch.splits import Splitting


@given(
    group_sizes=st.lists(st.integers(1, 12), min_size=15, max_size=40),
    seed=st.integers(0, 99),
    holdout=st.sampled_from([None, 0.3]),
)
def test_splits_separate_groups_and_keep_every_class_on_both_sides(group_sizes, seed, holdout):
    groups = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(group_sizes)), group_sizes))
    labels = groups % 3
    splits = Splitting(repeats=2, seed=seed, holdout=holdout).make_splits(labels, groups, ["a", "b", "c"])
    for split in splits:
        assert set(groups[split.train]).isdisjoint(groups[split.test])
        assert sorted([*split.train, *split.test]) == list(range(len(labels)))
        assert set(labels[split.train]) == set(labels[split.test]) == {0, 1, 2}
    if holdout is None:
        test_counts = np.bincount(np.concatenate([split.test for split in splits]))
        assert (test_counts == 2).all()


def test_folds_are_stratified_and_equal_in_size():
    labels = np.repeat([0, 1], [83, 17])
    splits = Splitting().make_splits(labels, np.arange(100), ["a", "b"])
    class_counts = np.array([np.bincount(labels[split.test]) for split in splits])
    assert np.ptp(class_counts, axis=0).max() == 1
    assert (class_counts.sum(axis=1) == 20).all()


def test_repeats_with_unequal_groups_give_distinct_partitions():
    groups = np.repeat(np.arange(20), np.arange(1, 21))
    partitions = [set() for _ in range(20)]
    for split in Splitting(repeats=20).make_splits(groups % 2, groups, ["a", "b"]):
        partitions[split.repeat].add(tuple(split.test))
    assert len(set(map(frozenset, partitions))) == 20


def test_class_with_fewer_samples_than_folds_raises():
    labels = np.repeat([0, 1], [20, 3])
    with pytest.raises(InputError, match="'rare' has 3 sample"):
        Splitting().make_splits(labels, np.arange(23), ["common", "rare"])


def test_class_with_one_group_raises():
    labels = np.repeat([0, 1], [20, 6])
    with pytest.raises(InputError, match="'rare' is one patient"):
        Splitting().make_splits(labels, np.arange(26).clip(max=20), ["common", "rare"])


@pytest.mark.parametrize(("name", "value"), [("folds", 1), ("repeats", 0), ("seed", -1), ("holdout", 1.5)])
def test_invalid_setting_error_names_parameter_and_value(name, value):
    with pytest.raises(InputError, match=f"{name} must be .*; got {value}"):
        Splitting(**{name: value}).make_splits(np.arange(20) % 2, np.arange(20), ["a", "b"])
