"""A quick part of the leak benchmark: every layout gives the right groups, directly or after a question."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS, run_trial

import elmtorch
from elmtorch.transforms import ImageSettings

IMAGE_SETTINGS = ImageSettings(size=64, clahe=0, backbone="none")
IMAGE_PREFIXES = ("files", "folders", "ImageFolder", "listing", "images", "no patients: files")
IMAGE_LAYOUTS = [name for name in LAYOUTS if name.startswith(IMAGE_PREFIXES)]
SYNTHETIC_LAYOUTS = [name for name in LAYOUTS if name.startswith("synthetic")]
TABLE_LAYOUTS = [name for name in LAYOUTS if name not in IMAGE_LAYOUTS + SYNTHETIC_LAYOUTS]


@pytest.mark.parametrize("name", TABLE_LAYOUTS)
def test_table_layout_gives_the_true_groups(name):
    assert run_trial(name, 0, IMAGE_SETTINGS).errors == []


@settings(max_examples=10)
@given(name=st.sampled_from([name for name in LAYOUTS if name.startswith("id")]), seed=st.integers(1, 2**32))
def test_random_id_scheme_gives_the_true_groups(name, seed):
    assert run_trial(name, seed, IMAGE_SETTINGS).errors == []


@pytest.mark.parametrize("name", IMAGE_LAYOUTS)
def test_image_layout_gives_the_true_groups(name):
    trial = run_trial(name, 0, IMAGE_SETTINGS)
    assert trial.errors == []
    assert trial.has_question == name.endswith(("fewer than ten patients", "batch prefixes"))


@pytest.mark.parametrize("name", SYNTHETIC_LAYOUTS)
def test_synthetic_rows_are_excluded(name):
    trial = run_trial(name, 1, IMAGE_SETTINGS)
    assert len(set(trial.patients)) == 400
    assert len(trial.samples) <= 425
    assert any("class_weight" in warning for warning in trial.samples.warnings)


@pytest.mark.slow
def test_random_labels_score_at_chance():
    trials = [run_trial(name, 2, IMAGE_SETTINGS) for name in (TABLE_LAYOUTS + SYNTHETIC_LAYOUTS)[::6]]
    studies = [elmtorch.cross_validate(trial.samples, folds=3, repeats=1, jobs=1) for trial in trials]
    assert np.mean([study.table()["auc"].iloc[0] for study in studies]) < 0.56
