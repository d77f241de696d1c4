import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.inspection import permutation_importance

from elmtorch import InputError
from elmtorch.explain import column_importance
from elmtorch.outcomes import Classes
from elmtorch.rows import Rows
from elmtorch.schema import Column, Schema
from elmtorch.training import Recipe, fit


@pytest.fixture(scope="module")
def held_out_case():
    """Return a model whose label depends only on "marker" and "ward", with held-out features and labels."""
    generator = np.random.default_rng(0)
    features = np.c_[generator.normal(size=(600, 4)), generator.integers(4, size=600)]
    signal = 2 * features[:, 2] + 2 * (features[:, 4] == 1)
    labels = (signal + generator.normal(size=600) > 0.5).astype(int)
    features[::9, 0] = np.nan
    columns = [*map(Column, ["age", "noise", "marker", "dose"]), Column("ward", list("abcd"))]
    schema = Schema(outcome=Classes(classes=["well", "ill"], positive=1), columns=columns)
    features = torch.tensor(features)
    classifier = fit(Recipe(), Rows(features[:300], torch.tensor(labels[:300])), schema)
    return classifier, features[300:], labels[300:]


def test_importance_ranks_informative_columns_first_with_one_row_per_column(held_out_case):
    classifier, features, labels = held_out_case
    original_features = features.clone()
    table = column_importance(classifier, features, labels)
    assert table["column"].tolist()[:2] == ["marker", "ward"]
    assert len(table) == 5
    assert table["importance"][2:].max() < table["importance"][1] / 4
    torch.testing.assert_close(features, original_features, equal_nan=True)


def test_importance_matches_scikit_learn(held_out_case):
    classifier, features, labels = held_out_case

    class FittedEstimator(ClassifierMixin, BaseEstimator):
        classes_ = np.arange(2)

        def fit(self, X, y):
            return self

        def predict_proba(self, X):
            return classifier.from_features(torch.tensor(X)).detach().numpy()

    expected = permutation_importance(
        FittedEstimator(), features.numpy(), labels, scoring="neg_log_loss", n_repeats=30, random_state=0
    )
    actual = column_importance(*held_out_case, repeats=30).set_index("column")["importance"]
    names = [column.name for column in classifier.schema.columns]
    standard_error = expected.importances_std * (2 / 30) ** 0.5  # the two use different permutations
    assert (abs(actual[names] - expected.importances_mean) < 4 * standard_error).all()


def test_importance_does_not_depend_on_the_batch_size(held_out_case, monkeypatch):
    expected = column_importance(*held_out_case)["importance"]
    monkeypatch.setattr("elmtorch.explain.permutation_importance.MAX_LOSS_ROW_COUNT", 1)
    monkeypatch.setattr("elmtorch.explain.incremental.MAX_BATCH_VALUE_COUNT", 500)
    np.testing.assert_allclose(column_importance(*held_out_case)["importance"], expected, atol=1e-6)


def test_importance_rejects_a_single_row(held_out_case):
    classifier, features, labels = held_out_case
    with pytest.raises(InputError, match="at least 2 labelled rows"):
        column_importance(classifier, features[:1], labels[:1])


def test_importance_rejects_mismatched_labels(held_out_case):
    classifier, features, labels = held_out_case
    with pytest.raises(InputError, match="300 rows but 5 labels"):
        column_importance(classifier, features, labels[:5])
