"""scikit-learn estimators as the models of a study."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from elmtorch import cross_validate
from elmtorch.schema import Column

SPLIT_OPTIONS = {"folds": 3, "repeats": 1, "jobs": 1}


def test_estimator_scores_match_cross_val_score(make_samples):
    samples = make_samples()
    samples.features[::7, 0] = torch.nan

    results = cross_validate(samples, model=LogisticRegression(), **SPLIT_OPTIONS)

    pipeline = make_pipeline(SimpleImputer(strategy="median"), StandardScaler(), LogisticRegression())
    splits = [(split.train, split.test) for split in results.splits]
    expected = -cross_val_score(
        pipeline, samples.features.numpy(), samples.labels, cv=splits, scoring="neg_log_loss"
    )
    np.testing.assert_allclose(results.models["LogisticRegression"].fold_scores["log_loss"], expected)


def test_categorical_column_is_one_hot_encoded(make_samples):
    """The middle of three codes is not linearly separable from the others."""
    codes = np.arange(60) % 3
    samples = make_samples(labels=(codes == 1).astype(np.int64), signal=0)
    samples.features[:, 2] = torch.tensor(codes)
    samples.schema.columns[2] = Column("c", ["x", "y", "z"])
    results = cross_validate(samples, model=LogisticRegression(), **SPLIT_OPTIONS)
    assert results.models["LogisticRegression"].scores["accuracy"] == 1


def test_estimator_without_probabilities_is_calibrated(make_samples):
    results = cross_validate(make_samples(signal=4), model=LinearSVC(), **SPLIT_OPTIONS)
    scores = results.models["LinearSVC"].scores
    assert scores["auc"] > 0.95
    assert scores["log_loss"] < 0.5


@pytest.mark.parametrize("wrapper", ["tune", "search", "pipeline", "calibration", "voting"])
def test_inner_folds_keep_each_patient_on_one_side(make_samples, wrapper):
    class RecordingNeighbors(KNeighborsClassifier):
        min_distances: ClassVar = []

        def predict_proba(self, X):
            distances, _ = self.kneighbors(X)
            self.min_distances.append(distances.min())
            return super().predict_proba(X)

    # Each patient has three identical rows, so a patient on both sides would give a distance of zero.
    patients = make_samples(row_count=30)
    groups = np.tile(np.arange(30), 3)
    samples = make_samples(labels=patients.labels[groups], features=patients.features[groups], groups=groups)
    grid = {"n_neighbors": [1, 5]}
    search = GridSearchCV(RecordingNeighbors(), grid, cv=3, scoring="roc_auc")
    models = {
        "tune": {"estimator": RecordingNeighbors(), "tune": grid},
        "search": search,
        "pipeline": make_pipeline(search),
        "calibration": CalibratedClassifierCV(search),
        "voting": VotingClassifier([("search", search)], voting="soft"),
    }

    cross_validate(samples, model=models[wrapper], holdout=0.3, repeats=1)

    assert len(RecordingNeighbors.min_distances) > 6
    assert min(RecordingNeighbors.min_distances) > 0.01


@pytest.mark.filterwarnings("ignore")
def test_stack_with_nested_inner_folds_is_fitted(make_samples):
    stack = StackingClassifier([("base", LogisticRegressionCV(alphas=2, cv=2))], cv=2)
    results = cross_validate(make_samples(row_count=120), model=stack, folds=2, repeats=1)
    assert results.verdict.leader == "StackingClassifier"


@pytest.mark.filterwarnings("error")
def test_estimator_warning_is_reported_once_and_not_printed(make_samples, capsys):
    results = cross_validate(make_samples(), model=LogisticRegression(max_iter=1), **SPLIT_OPTIONS)
    (warning,) = results.warnings
    assert "in 3 of 3 folds" in warning
    assert capsys.readouterr() == ("", "")
