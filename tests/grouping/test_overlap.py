"""Which samples of a second data set belong to the patients of the first."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import elmtorch
from elmtorch.data import as_samples
from elmtorch.data.grouping.overlap import SampleFingerprints, hash_bytes
from elmtorch.data.images import write_phantoms
from elmtorch.transforms import ImageSettings

NUMBERS = np.arange(1, 101)


def make_visit(cohort, visit, template, column="patient_id", noise=0.8, numbers=NUMBERS):
    """Make one row per patient. Each cohort has other patients, and is sorted by a label that shows."""
    labels = np.arange(100) // 50
    values = np.random.default_rng(cohort).normal(size=(100, 8)) + 2 * labels[:, None]
    values += noise * np.random.default_rng([cohort, visit + 1]).normal(size=values.shape)
    ids = list(map(template.format, numbers))
    return pd.DataFrame(values).add_prefix("f").assign(**{column: ids}, label=labels)


def find_overlap(training_frame, test_frame):
    training = as_samples(training_frame)
    fingerprints = SampleFingerprints.from_samples(training, np.arange(len(training)))
    return fingerprints.find_overlap(as_samples(test_frame, like=training.schema))


@pytest.mark.parametrize(
    ("first", "second", "noise", "column"),
    [
        ("K{:03}_V1", "K{:03}_V2", 50, "tube"),
        ("K{:03}", "K{:03}_FU1", 50, "patient_id"),
        ("K{:03}V1", "K{:03}V2", 50, "patient_id"),
        ("pre_K{}", "post_K{}", 50, "tube"),
        ("K{:03}a", "K{:03}b", 0.8, "tube"),
        ("H2-{}-early", "H2-{}-late", 0.8, "patient_id"),
        ("{}", "{}", 0.8, "patient_id"),
        ("{}", "{}", 0.8, "tube"),
    ],
)
def test_same_patient_under_another_visit_is_matched(first, second, noise, column):
    visits = (make_visit(0, visit, template, column, noise) for visit, template in enumerate([first, second]))
    assert find_overlap(*visits).is_shared.all()


@pytest.mark.parametrize(
    ("first", "second"), [("{}", "{}"), ("P{:03}", "P{:03}"), ("{}_A", "{}_B"), ("A{}_V1", "B{}_V1")]
)
def test_two_cohorts_numbered_from_one_are_not_matched(first, second):
    overlap = find_overlap(make_visit(0, 0, first), make_visit(1, 0, second))
    assert not overlap.is_shared.any()
    assert overlap.is_coincidence.all() == (first == second)


def test_scattered_ids_are_matched_whatever_the_data():
    visits = (make_visit(cohort, 0, "HF{}", "study_id", numbers=NUMBERS**2) for cohort in range(2))
    assert find_overlap(*visits).is_shared.all()


def test_record_without_sample_hashes_matches_by_id_alone():
    training = as_samples(make_visit(0, 0, "{}"))
    fingerprints = SampleFingerprints(np.array([hash_bytes(b"7")]), training.features.numpy())
    test = as_samples(make_visit(1, 0, "{}"), like=training.schema)
    assert np.flatnonzero(fingerprints.find_overlap(test).is_shared).tolist() == [6]
    assert not replace(fingerprints, hashes=np.array([0])).find_overlap(test).is_shared.any()


def test_external_set_is_scored_without_training_patients_and_their_copies():
    training = make_visit(0, 0, "K{}")
    external = make_visit(1, 0, "K{}", numbers=NUMBERS + 98)
    external.iloc[10, :8] = training.iloc[0, :8].astype(float).round(1)
    results = elmtorch.cross_validate(training, external=external, repeats=1, jobs=1)
    assert set(external.patient_id) - set(results.external.ids) == {"K99", "K100", "K109"}


def test_rotated_copy_in_another_set_is_matched(tmp_path):
    image_settings = ImageSettings(size=64, clahe=0)
    training = ImageFolder(write_phantoms(tmp_path / "a", 40))
    others = list(ImageFolder(write_phantoms(tmp_path / "b", 20, seed=1)))
    test = as_samples(Subset([(training[3][0].rotate(12), 0), *others], range(21)), settings=image_settings)
    fingerprints = SampleFingerprints.from_samples(
        as_samples(training, settings=image_settings), np.arange(40)
    )
    assert fingerprints.find_overlap(test).is_shared.tolist() == [True] + [False] * 20
