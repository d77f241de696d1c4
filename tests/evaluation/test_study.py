"""Whole studies: data leakage, sweeps, seeds, budgets, failures and verdicts."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier

from elmtorch import InputError, compare, cross_validate
from elmtorch.evaluation import evaluate, fold_runner, inner_splits
from elmtorch.training import Training

SPLIT_OPTIONS = {"folds": 3, "repeats": 1, "jobs": 1}
SMALL_SWARM = {"swarm": "ssa", "population": 8, "iterations": 4}
UNREGULARIZED_ELM = {"hidden": 10, "ridge": 0.0, "fitness": "error", "validation": "train"}


def get_only_model(results):
    (model,) = results.models.values()
    return model


def test_auc_with_random_labels_is_near_chance(make_samples):
    models = {
        "default": {},
        "unregularized": UNREGULARIZED_ELM | SMALL_SWARM,
        "feature selection": SMALL_SWARM | {"select_features": True},
    }
    datasets = {seed: make_samples(row_count=150, signal=0, seed=seed) for seed in range(4)}
    table = compare(datasets, models=models, baselines=False, **SPLIT_OPTIONS)
    assert table["auc"].groupby("model").mean().between(0.42, 0.58).all()


def test_fitted_tensors_do_not_depend_on_test_rows(make_samples, monkeypatch):
    classifiers = []

    class RecordingTraining(Training):
        def classifier(self):
            classifiers.append(super().classifier())
            return classifiers[-1]

    monkeypatch.setattr(fold_runner, "Training", RecordingTraining)
    monkeypatch.setattr(inner_splits, "INNER_FOLD_COUNT", 2)  # each fit takes a second
    model = SMALL_SWARM | {"pca": 0.9, "select_features": True, "sensitivity": 0.9, "tune": {"hidden": [2]}}
    samples = make_samples()
    original = cross_validate(samples, model=model, holdout=0.3, repeats=1)
    fit_count = len(classifiers)

    samples.features[original.splits[0].test] *= -100
    perturbed = cross_validate(samples, model=model, holdout=0.3, repeats=1)

    original_probabilities = get_only_model(original).folds[0].predictions["probabilities"]
    perturbed_probabilities = get_only_model(perturbed).folds[0].predictions["probabilities"]
    assert not np.allclose(original_probabilities, perturbed_probabilities)
    for expected, actual in zip(classifiers[:fit_count], classifiers[fit_count:], strict=True):
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0, equal_nan=True)


def test_scores_with_duplicated_rows_match_the_original(make_samples):
    samples = make_samples(row_count=150, signal=1)
    features = samples.features.numpy()
    datasets = {
        "original": (features, samples.labels),
        "duplicated": (features.repeat(3, axis=0), samples.labels.repeat(3)),
    }
    table = compare(datasets, models=[{}, KNeighborsClassifier(1)], baselines=False, repeats=2, jobs=1)
    scores = table[["accuracy", "auc"]]
    np.testing.assert_allclose(scores.loc["duplicated"], scores.loc["original"], atol=0.04)


def test_sweep_verdict_uses_only_the_model_tuned_on_inner_folds(make_samples):
    models = {"ELM": {"ridge": 0.0, "sweep": {"hidden": [1, 12]}}}

    (results,) = evaluate(
        make_samples(row_count=150, signal=3), models=models, baselines=False, **SPLIT_OPTIONS
    )

    tuned_model = results.models["ELM (picked by inner folds)"]
    assert list(results.verdict.p_chance) == [tuned_model.name]
    assert {"hidden": 12} in [fold.tuned_settings for fold in tuned_model.folds]
    for index, fold in enumerate(tuned_model.folds):
        point_fold = results.models[f"ELM (hidden={fold.tuned_settings['hidden']})"].folds[index]
        np.testing.assert_array_equal(
            fold.predictions["probabilities"], point_fold.predictions["probabilities"]
        )


def test_fold_seeds_are_distinct_and_derive_from_random_state(make_samples):
    models = {"first": {"hidden": 5}, "same": {"hidden": 5}, "reseeded": {"hidden": 5, "random_state": 1}}
    (results,) = evaluate(make_samples(), models=models, baselines=False, **SPLIT_OPTIONS)
    seeds = {name: [fold.seed for fold in model.folds] for name, model in results.models.items()}
    assert seeds["first"] == seeds["same"]
    assert len({*seeds["first"], *seeds["reseeded"]}) == 6


def test_swarms_use_equal_budgets_and_an_unequal_budget_warns(make_samples):
    (results,) = evaluate(
        make_samples(),
        methods=["ssa", "pso", "de", "srlpso", "random"],
        models={"longer": {"swarm": "ssa", "iterations": 9}},
        shared={"population": 8, "iterations": 4},
        baselines=False,
        **SPLIT_OPTIONS,
    )
    *evaluation_counts, longer_count = (model.folds[0].evaluations for model in results.models.values())
    assert len(set(evaluation_counts)) == 1
    assert longer_count == 2 * evaluation_counts[0]
    assert "longer has 8 x 9" in results.warnings[0]


def test_selection_frequency_is_highest_for_the_informative_column(make_samples):
    model = {"swarm": "ssa", "population": 12, "iterations": 8, "select_features": True}
    results = cross_validate(make_samples(row_count=150, signal=3), model=model, **SPLIT_OPTIONS)
    frequencies = get_only_model(results).selection_frequencies
    assert frequencies["a"] == 1
    assert frequencies["b"] + frequencies["c"] + frequencies["d"] < 3


def test_baselines_with_a_class_of_two_patients_have_pooled_scores(make_samples):
    labels = np.repeat([0, 1, 2], [24, 24, 6])
    samples = make_samples(classes="abc", labels=labels, groups=np.arange(54) // 3, signal=3)
    (results,) = evaluate(
        samples,
        methods=["ssa"],
        models={"Random forest": RandomForestClassifier(10)},
        shared={"population": 6, "iterations": 2},
        **SPLIT_OPTIONS,
    )
    assert not results.failures
    for model in results.models.values():
        assert model.is_pooled
        assert model.scores["auc"] > 0.7


def test_failed_model_does_not_affect_the_others(make_samples):
    models = {"failing": KNeighborsClassifier(500), "working": GaussianNB()}
    table = compare(make_samples(), models=models, baselines=False, **SPLIT_OPTIONS)
    assert table.loc["working", "auc"] > 0.8
    assert "n_neighbors" in table.loc["failing", "error"]


def test_failure_of_every_model_raises_its_cause(make_samples):
    with pytest.raises(InputError, match="n_neighbors"):
        cross_validate(make_samples(), model=KNeighborsClassifier(500), **SPLIT_OPTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": 0}, "jobs"),
        ({"device": "abacus"}, "abacus"),
        ({"folds": 40}, "too few"),
        ({"models": [GaussianNB(), GaussianNB()]}, "named 'GaussianNB'"),
    ],
)
def test_invalid_setting_raises_before_any_output_is_written(make_samples, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        compare(make_samples(), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_path_frame_and_arrays_give_the_same_scores(make_samples, tmp_path):
    samples = make_samples()
    features = samples.features.numpy()
    groups = np.arange(60) // 4
    frame = pd.DataFrame(features, columns=list("abcd")).assign(ill=samples.labels, patient=groups)
    frame.to_csv(tmp_path / "table.csv", index=False)
    options = {"models": [GaussianNB()], "baselines": False, **SPLIT_OPTIONS}

    expected = compare(features, samples.labels, groups, **options)["log_loss"].item()
    table = compare({"file": tmp_path / "table.csv", "frame": frame}, "ill", "patient", **options)

    assert table["log_loss"].tolist() == pytest.approx([expected, expected])


@pytest.mark.parametrize("network", ["elm", "flann", "rbfn", "bpnn"])
def test_every_network_and_method_is_accurate_on_wisconsin(real_data, network):
    table = compare(
        real_data / "uci" / "breast-cancer-wisconsin.data",
        networks=[network],
        methods=["conventional", "ssa", "pso", "de", "srlpso"],
        shared={"population": 30, "iterations": 50, "calibration": "none"},
        baselines=False,
        holdout=0.4,
        repeats=1,
        jobs=1,
    )
    assert len(table) == 5
    assert (table["accuracy"] > 0.92).all(), table


def test_single_holdout_has_an_interval_and_a_verdict(make_samples):
    results = cross_validate(make_samples(row_count=200), model=GaussianNB(), holdout=0.3, repeats=1)
    mean, low, high = results.interval("GaussianNB", "auc")
    assert 0.5 < low < mean < high
    assert mean == pytest.approx(get_only_model(results).scores["auc"])
    assert results.verdict.beats_chance


def test_high_auc_on_three_positive_patients_does_not_beat_chance(make_samples):
    samples = make_samples(labels=np.repeat([0, 1], [90, 9]), groups=np.arange(99) // 3, signal=3)
    results = cross_validate(samples, model=GaussianNB(), repeats=3, jobs=1)
    assert get_only_model(results).scores["auc"] > 0.9
    assert not results.verdict.beats_chance
