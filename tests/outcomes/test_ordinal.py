"""Ordinal outcomes: the order of the grades, proportional odds, the metrics and the estimators."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import somersd
from sklearn.base import clone
from sklearn.metrics import cohen_kappa_score, get_scorer, roc_auc_score

import elmtorch
from elmtorch import ELMOrdinal, InputError
from elmtorch.data import as_samples
from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.data.grades import order_grades
from elmtorch.functional.proportional_odds import compute_grade_probabilities, fit_proportional_odds
from elmtorch.outcomes import Ordinal

GRADES = ["none", "mild", "moderate", "severe"]
OUTCOME = Ordinal(classes=GRADES)


def simulate(row_count, seed=0):
    """Return features, grade indices and the true cumulative probabilities."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    cumulative = 1 / (1 + np.exp(-(2 * X[:, :1] - X[:, 1:2] + [1.5, 0, -2.5])))
    return X, (rng.random((row_count, 1)) < cumulative).sum(axis=1), cumulative


def make_table(grades):
    X, _, _ = simulate(40)
    return pd.DataFrame(X, columns=["a", "b", "c"]).assign(grade=np.resize(grades, 40))


def predict_from_logits(logits):
    probabilities = compute_grade_probabilities(torch.from_numpy(logits))
    return {name: values.numpy() for name, values in OUTCOME.answer(probabilities, {}).items()}


@pytest.mark.parametrize(
    "names",
    [
        ["-1", "0", "0,5", "2", "10"],
        ["Stage 0", "Stage I", "Stage IIA", "stage IIb", "Stage III", "Stage IV"],
        ["I", "IV", "V", "IX"],
        ["T1a", "T1b", "T2", "T10"],
        ["CIN-1", "CIN-2", "CIN-3"],
        ["0 - none", "1 - mild", "2 = severe"],
        ["1+", "2+", "3+"],
    ],
)
def test_numbered_grades_are_ordered_by_their_numerals(names):
    assert order_grades(names[::-1], [], "grade") == list(range(len(names)))[::-1]


@pytest.mark.parametrize(
    "names",
    [
        ["high", "low", "medium"],
        ["A", "B", "C"],
        ["1 week", "2 days", "3 months"],
        ["<5", "5-10", ">10"],
        ["Stage I", "Stage II", "Stage X"],
        ["1", "2", "unknown"],
    ],
)
def test_other_grades_raise_a_question(names):
    with pytest.raises(AmbiguousDataError, match="order of the grades"):
        order_grades(names, [], "grade")


def test_every_declaration_gives_the_same_order(tmp_path):
    table = make_table(GRADES)
    with pytest.raises(AmbiguousDataError, match="order="):
        as_samples(table, "grade", outcome="ordinal")
    categorical = table["grade"].astype(pd.CategoricalDtype(GRADES, ordered=True))
    table.assign(grade=categorical).to_stata(tmp_path / "table.dta", write_index=False)
    for samples in (
        as_samples(table, "grade", order=[*map(str.title, GRADES), "Fatal"]),
        as_samples(table, "grade", dictionary={"settings": {"order": GRADES}}),
        as_samples(table, "grade", outcome="ordinal", dictionary={"columns": {"grade": {"levels": GRADES}}}),
        as_samples(table.assign(grade=categorical), "grade", outcome="ordinal"),
        as_samples(table[["a", "b"]], categorical, outcome="ordinal"),
        as_samples(tmp_path / "table.dta", "grade", outcome="ordinal"),
    ):
        assert samples.outcome == OUTCOME
        assert samples.labels.tolist() == [0, 1, 2, 3] * 10


def test_class_directories_take_the_declared_order(tmp_path):
    rng = np.random.default_rng(0)
    for name in GRADES * 2:
        (tmp_path / name).mkdir(exist_ok=True)
        pixels = rng.integers(0, 255, (16, 16), np.uint8)
        Image.fromarray(pixels).save(tmp_path / name / f"{rng.integers(16**8):08x}.png")
    samples = as_samples(tmp_path, order=GRADES)
    assert [GRADES[label] for label in samples.labels] == [name.split("/")[0] for name in samples.ids]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": GRADES[:3]}, "also include 'severe'"),
        ({"order": [*GRADES, "Mild"]}, "lists a grade twice"),
        ({"order": GRADES, "outcome": "classes"}, "goes with ordinal"),
        ({"order": GRADES, "positive": "severe"}, "ordinal has neither"),
    ],
)
def test_invalid_order_raises(options, message):
    with pytest.raises(InputError, match=message):
        as_samples(make_table(GRADES), "grade", **options)


def test_proportional_odds_fit_equals_statsmodels():
    # OrderedModel(grades, x, distr="logit").fit(method="bfgs", gtol=1e-9), whose thresholds are -offsets
    grades = [0, 0, 1, 0, 1, 2, 1, 0, 2, 1, 2, 2]
    coefficients, offsets = fit_proportional_odds(np.arange(1.0, 13)[:, None] - 6.5, np.eye(3)[grades] / 12)
    assert [*coefficients, *-offsets] == pytest.approx([0.499468, -1.159035, 1.075234], abs=1e-4)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.floats(-800, 800), st.lists(st.floats(1e-9, 20), min_size=3, max_size=3))
def test_cumulative_probabilities_are_monotone(score, gaps):
    logits = score - np.cumsum([gaps], axis=1)
    predictions = predict_from_logits(logits)
    assert (np.diff(np.r_[1, predictions["cumulative"][0], 0]) <= 0).all()
    assert predictions["probabilities"].sum() == pytest.approx(1)
    np.testing.assert_allclose(predictions["cumulative"], torch.from_numpy(logits).sigmoid(), atol=1e-12)


def test_metrics_equal_scipy_and_scikit_learn():
    X, grades, _ = simulate(120)
    scores = X[:, :1].round(1)  # with ties
    predictions = predict_from_logits(2 * scores + [1.5, 0, -2.5])
    metrics = OUTCOME.compute_metrics(grades, predictions)
    predicted = predictions["predicted"]
    assert metrics["c_index"] == pytest.approx((1 + somersd(grades, scores[:, 0]).statistic) / 2)
    assert metrics["weighted_kappa"] == pytest.approx(
        cohen_kappa_score(grades, predicted, weights="quadratic")
    )
    assert metrics["mae"] == pytest.approx(np.abs(grades - predicted).mean())
    assert metrics["auc_at_least_moderate"] == pytest.approx(roc_auc_score(grades >= 2, scores))


def test_influence_values_match_the_jackknife():
    X, grades, _ = simulate(100)
    predictions = predict_from_logits(2 * X[:, :1] + [1.5, 0, -2.5])
    influences = OUTCOME.compute_influences(grades, predictions)
    influences["c_index"] = OUTCOME.lead_terms(grades, predictions)[1]
    replicates = pd.DataFrame(
        OUTCOME.compute_metrics(grades[rows], {name: values[rows] for name, values in predictions.items()})
        for rows in map(list, reversed(list(combinations(range(100), 99))))
    )
    for name in OUTCOME.fold_metrics:
        differences = replicates[name].mean() - replicates[name]
        assert np.linalg.norm(influences[name] - differences) < 0.1 * np.linalg.norm(differences), name


def test_estimator_recovers_the_cumulative_probabilities(tmp_path):
    X, grades, _ = simulate(500)
    X_new, new_grades, true_cumulative = simulate(400, seed=1)
    names = np.array(GRADES)
    with pytest.raises(InputError, match="order must list"):
        ELMOrdinal().fit(X, names[grades])
    model = clone(ELMOrdinal(order=GRADES, random_state=0)).fit(X, names[grades])
    cumulative = model.predict_cumulative(X_new)
    assert np.abs(cumulative - true_cumulative).mean() < 0.05
    assert model.predict(X_new).tolist() == names[(cumulative > 0.5).sum(axis=1)].tolist()
    assert model.score(X_new, names[new_grades]) > 0.8
    true_probabilities = -np.diff(cumulative, prepend=1, append=0)[np.arange(400), new_grades]
    assert get_scorer("neg_log_loss")(model, X_new, names[new_grades]) == pytest.approx(
        np.log(true_probabilities).mean()
    )
    table = elmtorch.load(model.save(tmp_path / "model.pt")).predict(X_new)
    np.testing.assert_allclose(table[[f"at_least_{name}" for name in GRADES[1:]]], cumulative)
    np.testing.assert_allclose(
        table[[f"probability_{name}" for name in model.classes_]], model.predict_proba(X_new)
    )


def test_partial_fit_calibrates_a_middle_grade_that_equals_the_mean():
    rng = np.random.default_rng(0)
    grades = np.repeat([0, 1, 2], 100)
    model = ELMOrdinal(scale=0.5, random_state=0)
    for _ in range(2):
        X = rng.normal(size=(300, 3)) + grades[:, None]
        model.partial_fit(X, grades)
    np.testing.assert_allclose(model.predict_proba(X).mean(axis=0), 1 / 3, atol=0.03)
