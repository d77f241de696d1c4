"""Tests of a prespecified reference model against the other models."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import wilcoxon
from sklearn.dummy import DummyClassifier

from elmtorch import InputError
from elmtorch.evaluation import evaluate
from elmtorch.evaluation.statistics import holm, judge_reference, signed_rank_test
from elmtorch.report.figures.ranking import find_cliques

STUDY_OPTIONS = {
    "methods": ["hho", "random"],
    "models": {"Dummy": DummyClassifier()},
    "shared": {
        "ridge": 0.0,
        "hidden": 4,
        "fitness": "error",
        "validation": "train",
        "population": 5,
        "iterations": 2,
    },
    "baselines": False,
    "repeats": 1,
    "jobs": 1,
}


def make_dataset(seed):
    features = np.random.default_rng(seed).normal(size=(80, 3))
    return features, (features[:, 0] + features[:, 1] > 0).astype(int)


def test_reference_is_tested_within_and_across_datasets(tmp_path):
    datasets = [make_dataset(0), make_dataset(1)]

    results, _ = evaluate(datasets, reference="ELM-HHO", out=tmp_path, **STUDY_OPTIONS)

    # With two models, the verdict's test of the pair needs no correction.
    p_values = []
    for other_name in "ELM-random", "Dummy":
        pair = replace(results, models={name: results.models[name] for name in ("ELM-HHO", other_name)})
        p_values += pair.verdict.p_leader.values()
    assert list(results.reference_comparison.p.values()) == pytest.approx(holm(p_values))
    assert "beats Dummy" in results.reference_comparison.text
    assert json.loads((tmp_path / "results.json").read_text())["reference"]["p"]["Dummy"] == 1
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    for text in "against each other model", "Fitness reached", "Critical-difference", "Harris":
        assert text in html


def test_unknown_reference_raises():
    with pytest.raises(InputError, match="Unknown reference model"):
        evaluate(*make_dataset(0), reference="HHO", **STUDY_OPTIONS)


def test_reference_across_datasets_uses_wilcoxon_test():
    high_scores, low_scores = np.random.default_rng(0).normal([[1], [0]], 0.5, (2, 12))
    differences = {
        "B": signed_rank_test(high_scores, low_scores),
        "C": signed_rank_test(low_scores, high_scores),
        "D": signed_rank_test(high_scores, high_scores),
    }
    assert differences["B"].p == wilcoxon(high_scores, low_scores).pvalue
    expected = "A, tested against each other model, beats B; loses to C; cannot be told apart from D."
    assert judge_reference("A", differences, "").text == expected


def test_cliques_are_the_longest_rank_ranges_within_the_critical_difference():
    assert find_cliques([1.0, 1.5, 2.4, 3.0, 6.0], 1.5) == [(1.0, 2.4), (1.5, 3.0)]
