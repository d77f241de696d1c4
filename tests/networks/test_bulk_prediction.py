"""Prediction of many rows at once equals prediction of few."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from elmtorch.functional.tree_bitsets import MAX_BITSET_DEPTH, find_leaves_by_bitsets
from elmtorch.networks import ELM
from elmtorch.rows import Rows
from elmtorch.training import Recipe, fit


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 200), st.integers(1, MAX_BITSET_DEPTH), st.integers(0, 1000))
def test_bitset_leaves_equal_scikit_learn(row_count, depth, seed):
    generator = np.random.default_rng(seed)
    features = 2 * generator.integers(8, size=(150, 3))
    rows = generator.integers(-1, 16, size=(row_count, 3)).astype(float)  # odd values equal a threshold
    targets = [generator.normal(size=150), np.zeros(150), features[:, 0] > 4]  # deep, one leaf, one split
    regressors = [DecisionTreeRegressor(max_depth=depth, random_state=0).fit(features, y) for y in targets]
    trees = [regressor.tree_ for regressor in regressors]
    roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
    children = []
    for root, tree in zip(roots, trees, strict=True):
        pairs = np.c_[tree.children_left, tree.children_right]
        children.append(root + np.where(pairs < 0, np.arange(tree.node_count)[:, None], pairs))
    columns = np.concatenate([tree.feature for tree in trees]).clip(min=0)
    thresholds = np.concatenate([tree.threshold for tree in trees])

    leaves = find_leaves_by_bitsets(rows, roots, columns, thresholds, np.concatenate(children), depth)

    expected = [regressor.apply(rows) for regressor in regressors]
    np.testing.assert_array_equal(leaves - roots[:, None], expected)


@pytest.mark.parametrize(("output_factors", "is_merged"), [([1.0], True), ([1.0, -1.0], True), (None, False)])
def test_sine_pairs_are_merged_only_for_a_readout_of_rank_one(output_factors, is_merged):
    generator = torch.Generator().manual_seed(0)
    elm = ELM(3, 2, hidden=20, activation="sine", generator=generator)
    elm.weight[1::2] = elm.weight[::2]
    x = torch.randn(50, 3, generator=generator, dtype=torch.float64)
    readout = torch.randn(2, 20, generator=generator, dtype=torch.float64) / 20
    if output_factors:
        readout = torch.tensor(output_factors).outer(readout[0])

    forward = elm._merge_sine_pairs(readout)

    assert (forward is not None) == is_merged
    if is_merged:
        expected = (x @ elm.weight.T + elm.bias).sin() @ readout.T
        torch.testing.assert_close(forward(x.float()), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("class_count", [2, 3])
def test_default_model_predicts_a_row_as_it_does_in_bulk(class_count):
    x = torch.randn(10_000, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    labels = ((x[:, 0] > 0.3).long() + (x[:, 1] * x[:, 2] > 0)) % class_count
    x[::7, 3] = torch.nan
    model = fit(Recipe(), Rows(x[:200], labels[:200]))

    outputs = model(x)

    torch.testing.assert_close(outputs[:1], model(x[:1]), atol=1e-6, rtol=0)
    torch.testing.assert_close(outputs[::9], model(x[::9]), atol=1e-6, rtol=0)
