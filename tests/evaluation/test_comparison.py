"""Expansion of a comparison into model specifications, and the inner splits on which they are tuned."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.svm import SVC

from elmtorch import BPNNClassifier, ELMClassifier, InputError, Recipe
from elmtorch.evaluation import Comparison, ModelSpec
from elmtorch.evaluation.baselines import get_baselines
from elmtorch.evaluation.inner_splits import make_inner_splits
from elmtorch.outcomes import Regression


def build_models(**settings):
    return {model.name: model for model in Comparison(**settings).build_model_specs()}


def test_default_comparison_has_elm_ssa_and_the_baselines():
    swarm, random_search, *other_models = build_models().values()
    assert swarm.name == "ELM-SSA"
    assert random_search.learner.swarm == "random"
    assert [model.name for model in other_models] == ["Default ELM", "Logistic regression", "Random forest"]


def test_networks_and_methods_are_crossed_and_share_their_budget_with_random_search():
    models = build_models(
        networks={"elm": {"hidden": 7}, "bpnn": None},
        methods={"conventional": None, "pso": {"swarm_options": {"social": 1.0}}, "de": None},
        shared={"population": 12, "iterations": 3},
    )
    swarm_recipes = [model.learner for model in models.values() if getattr(model.learner, "swarm", None)]
    assert [(recipe.network, recipe.swarm, recipe.hidden) for recipe in swarm_recipes] == [
        ("elm", "pso", 7),
        ("elm", "de", 7),
        ("bpnn", "pso", None),
        ("bpnn", "de", None),
        ("elm", "random", 7),
    ]
    assert {(recipe.population, recipe.iterations) for recipe in swarm_recipes} == {(12, 3)}
    assert models["Default ELM"].learner == Recipe()


def test_baseline_equal_to_a_requested_model_is_not_added():
    assert len(build_models(methods=["conventional", "ssa", "random"])) == 5


def test_outcome_subclass_inherits_its_baselines():
    class Counts(Regression):
        pass

    assert list(get_baselines(Counts)) == ["Ridge regression", "Random forest"]


def test_sweep_expands_to_a_tuned_model_and_each_grid_point():
    sweep = {"hidden": np.array([5, 9]), "ridge": [0.0]}
    tuned_model, *points = build_models(models={"E": {"sweep": sweep}}, baselines=False).values()
    assert tuned_model.grid == {"hidden": [5, 9], "ridge": [0.0]}
    assert [point.name for point in points] == ["E (hidden=5, ridge=0.0)", "E (hidden=9, ridge=0.0)"]
    assert [point.learner.hidden for point in points] == [5, 9]
    assert {point.sweep_name for point in points} == {tuned_model.name}


def test_class_path_and_instance_give_the_same_settings():
    settings = ModelSpec.from_description({"estimator": "sklearn.svm.SVC", "arguments": {"C": 3}}).to_dict()
    assert settings == ModelSpec.from_description(SVC(C=3)).to_dict()
    assert settings["estimator"] == "sklearn.svm.SVC"
    assert settings["arguments"]["C"] == 3


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (ELMClassifier(swarm="de", hidden=3), Recipe(swarm="de", hidden=3)),
        (BPNNClassifier(epochs=7), Recipe(network="bpnn", epochs=7)),
    ],
)
def test_elmtorch_estimator_is_converted_to_its_recipe(estimator, expected):
    assert ModelSpec.from_description(estimator).learner == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"networks": ["elmm"]}, "'elm'"),
        ({"methods": ["sas"]}, "sas"),
        ({"shared": {"hiden": 3}}, "Did you mean 'hidden'"),
        ({"networks": {"elm": 50}}, "mapping of settings.*got 50"),
        ({"models": {"custom": {"sweep": {"hidden": [5, -1]}}}}, "'custom'.*hidden"),
        ({"models": {"custom": {"tune": {"hidden": 5}}}}, "list of values"),
        ({"models": [{"sweep": {"hidden": range(1, 99), "members": range(1, 99)}}]}, "limit"),
        ({"models": ["sklearn.svm.SVM"]}, "Cannot import"),
        ({"models": ["os.getcwd"]}, "not a scikit-learn estimator"),
        ({"models": [{"estimator": "sklearn.svm.SVC", "C": 1}]}, "under arguments"),
        ({"models": [{"estimator": "sklearn.svm.SVC", "arguments": {"c": 1}}]}, "'c'"),
        ({"models": SVC()}, "must be a list"),
    ],
)
def test_invalid_comparison_raises(settings, message):
    with pytest.raises(InputError, match=message):
        build_models(**settings)


@given(seed=st.integers(0, 999))
def test_inner_splits_keep_groups_together_and_train_on_every_class(seed):
    rng = np.random.default_rng(seed)
    # Class 2 occurs only in group 12.
    groups = np.r_[rng.integers(12, size=50), 12, 12]
    labels = np.r_[rng.integers(2, size=50), 2, 2]
    for train_indices, test_indices in make_inner_splits(labels, groups, seed):
        assert set(groups[train_indices]).isdisjoint(groups[test_indices])
        assert set(labels[train_indices]) == {0, 1, 2}
