"""Shapley values, partial dependence and formulas of tabular models, through ``Predictor``."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import elmtorch
from elmtorch import ELMClassifier, ELMRegressor, ELMSurvival, InputError
from elmtorch.cli import main
from elmtorch.predictor import Predictor

GENERATOR = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": GENERATOR.uniform(30, 90, 200),
        "dose": GENERATOR.uniform(0, 4, 200),
        "ward": GENERATOR.choice(list("abc"), 200),
    }
)
TARGETS = TABLE.age / 20 + ((TABLE.dose - 2) ** 2).where(TABLE.ward == "a", 0) + GENERATOR.normal(0, 0.1, 200)
SEARCH_SETTINGS = {"swarm": "ssa", "population": 10, "iterations": 8}


@pytest.fixture(scope="module")
def regressor():
    return ELMRegressor().fit(TABLE, TARGETS)


def compute_exact_shapley_values(model, row, reference_row):
    """Average each column's marginal contribution over every permutation of the columns."""
    orders = list(permutations(row))
    shapley_values = dict.fromkeys(row, 0.0)
    for order in orders:
        path = [reference_row]
        for name in order:
            path.append(path[-1] | {name: row[name]})
        for name, difference in zip(order, np.diff(model.predict(pd.DataFrame(path))), strict=True):
            shapley_values[name] += difference / len(orders)
    return shapley_values


def test_contributions_match_exact_shapley_values(regressor):
    contributions = Predictor(regressor.model_).contributions(TABLE[:5])
    np.testing.assert_allclose(contributions.sum(axis=1), regressor.predict(TABLE[:5]))
    reference_row = TABLE[["age", "dose"]].median().to_dict() | {"ward": TABLE.ward.mode()[0]}
    expected = compute_exact_shapley_values(regressor, TABLE.iloc[0].to_dict(), reference_row)
    expected["typical patient"] = regressor.predict(pd.DataFrame([reference_row]))[0]
    assert contributions.iloc[0].to_dict() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("column", ["age", "ward"])
def test_effect_is_the_mean_prediction_with_the_column_fixed(regressor, column):
    partial_dependence = Predictor(regressor.model_).effect(TABLE, column)["answer"]
    for value, actual in partial_dependence.iloc[:3].items():
        expected = regressor.predict(TABLE.assign(**{column: value})).mean()
        assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (ELMClassifier(**SEARCH_SETTINGS), TARGETS > 3.3),
        (ELMClassifier(ridge=0.0, hidden=4), TARGETS.clip(2, 4).astype(int)),
        (ELMRegressor(**SEARCH_SETTINGS), TARGETS),
        (ELMSurvival(**SEARCH_SETTINGS), np.c_[np.arange(200) % 4 > 0, np.exp(-TARGETS)]),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_formula_reproduces_the_prediction(model, labels):
    table_with_missing_values = TABLE.assign(dose=TABLE.dose.mask(TABLE.index % 9 == 8))
    source = Predictor(model.fit(table_with_missing_values, labels).model_).formula()
    for _, row in TABLE[:5].iterrows():
        namespace = {"x": row}
        exec(source, namespace)
        if "answer" in namespace:
            assert namespace["answer"] == pytest.approx(model.predict(row.to_frame().T)[0], abs=1e-4)
        else:
            # For two classes, the formula gives only the probability of the second.
            probabilities = list(pd.Series(namespace["probability"]))
            expected = model.predict_proba(row.to_frame().T)[0, -len(probabilities) :]
            assert probabilities == pytest.approx(expected, abs=1e-4)


def test_explain_command_accepts_a_model_fitted_on_all_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.assign(outcome=np.where(TARGETS > 3.3, "ill", "well")).to_csv("all.csv", index=False)
    TABLE[:1].to_csv("new.csv", index=False)
    main(["fit", "--data.path", "all.csv", "--data.fold", "all", "--out", "model"])
    main(["explain", "--ckpt_path", "model", "--limit", "5", "--out", "training"])
    main(["explain", "--ckpt_path", "model/model.pt", "--data.path", "new.csv", "--out", "new"])
    file_names = {path.name for path in (tmp_path / "training").glob("[!.]*")}
    assert file_names == {"contributions.csv", "effects.csv", "effects.png"}

    predictor = elmtorch.load("model")
    probability = predictor.predict_proba("new.csv").iloc[0, predictor.classifier.schema.positive]
    log_odds = pd.read_csv("new/contributions.csv", index_col=0).iloc[0].sum()
    assert expit(log_odds) == pytest.approx(probability)
    with pytest.raises(InputError, match="swarm"):
        predictor.formula()


def test_importance_keeps_a_feature_that_has_the_name_of_the_label_series(tmp_path):
    generator = np.random.default_rng(0)
    features = pd.DataFrame(generator.normal(size=(80, 3)), columns=["glucose", "age", "weight"])
    labels = features["glucose"] + generator.normal(size=80) > 0
    predictor = elmtorch.load(elmtorch.ELMClassifier().fit(features, labels).save(tmp_path / "model.pt"))
    expected = predictor.importance(features, labels.to_numpy())
    pd.testing.assert_frame_equal(predictor.importance(features, labels.rename("glucose")), expected)
