"""Scoring of an external test set, and exclusion of its overlap with the training set."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from elmtorch import InputError, cross_validate

SPLIT_OPTIONS = {"folds": 3, "repeats": 1, "jobs": 1}


def test_external_set_is_predicted_by_a_fit_on_all_samples(make_samples):
    samples = make_samples()
    external = make_samples(seed=1)

    results = cross_validate(samples, model=LogisticRegression(), external=external, **SPLIT_OPTIONS)

    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    pipeline.fit(samples.features.numpy(), samples.labels)
    actual = results.models["LogisticRegression"].external.predictions["probabilities"]
    np.testing.assert_allclose(actual, pipeline.predict_proba(external.features.numpy()))
    assert results.external_verdict.beats_chance
    assert not results.warnings


def test_external_set_combines_with_a_learning_curve(make_samples):
    results = cross_validate(
        make_samples(),
        model=GaussianNB(),
        external=make_samples(seed=1),
        learning_curve=True,
        **SPLIT_OPTIONS,
    )
    assert list(results.learning_curve) == [0.25, 0.5, 0.75, 1.0]
    assert results.external_verdict.beats_chance


def test_external_set_excludes_training_patients_and_duplicate_rows(make_samples):
    samples = make_samples(patients=[f"P{index}" for index in range(60)])
    # Row 0 is a training patient, row 2 duplicates a training row, and row 1 has the same patient as row 2.
    patient_ids = ["p7 ", "Q1", "Q1", *(f"Q{index}" for index in range(3, 60))]
    external = make_samples(seed=1, patients=patient_ids, groups=np.r_[0, 1, 1, 3:60])
    external.features[2] = samples.features[9]

    results = cross_validate(samples, model=GaussianNB(), external=external, **SPLIT_OPTIONS)

    assert results.external.ids == external.ids[3:]
    assert "3 of the 60" in results.warnings[0]
    with pytest.raises(InputError, match="60 of the 60"):
        cross_validate(samples, external=replace(samples, patients=None), **SPLIT_OPTIONS)


def test_external_set_excludes_a_resized_copy_of_a_training_image(tmp_path):
    rng = np.random.default_rng(0)
    for site, label, index in product("ab", "xy", range(6)):
        directory = tmp_path / site / label
        directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(16, 16), dtype=np.uint8)).resize((64, 64))
        image.save(directory / f"{site}{label}{index}.png")
    Image.open(tmp_path / "a/x/ax0.png").resize((90, 90)).save(tmp_path / "b/x/resized.jpg")

    results = cross_validate(tmp_path / "a", external=tmp_path / "b", images={"size": 32}, **SPLIT_OPTIONS)

    assert len(results.external) == 12
    assert "resized.jpg" in results.warnings[0]
