"""The files of the fold cache, and the stability of its keys."""

import numpy as np
import pytest

from elmtorch import ELMClassifier, ELMRegressor, ELMSurvival
from elmtorch.evaluation import FoldResult, ModelSpec
from elmtorch.evaluation.fold_cache import FoldCache, compute_data_hash, compute_fold_key, compute_model_hash
from elmtorch.splits import Split

PREDICTIONS = {"probabilities": np.eye(2), "predicted": np.arange(2)}


def test_saved_fold_loads_with_every_field(tmp_path):
    fold = FoldResult(
        predictions=PREDICTIONS,
        threshold=0.3,
        seed=7,
        seconds={"training": 1.5},
        reduction_seconds=0.1,
        history=[0.4, 0.2],
        evaluations=12,
        search_status="improved",
        support=np.array([True, False]),
        explained_variance=np.array([0.9, 0.1]),
        tuned_settings={"hidden": 5},
        warnings=["did not converge"],
    )
    FoldCache(tmp_path).save("key", fold)
    np.testing.assert_equal(vars(FoldCache(tmp_path).load("key")), vars(fold))


def test_fold_with_any_corrupt_byte_loads_intact_or_not_at_all(tmp_path):
    cache = FoldCache(tmp_path)
    cache.save("key", FoldResult(predictions=PREDICTIONS))
    path = cache.directory / "key.npz"
    content = path.read_bytes()
    for index in range(len(content)):
        corrupt_content = bytearray(content)
        corrupt_content[index] ^= 0x41
        path.write_bytes(corrupt_content)
        if (fold := cache.load("key")) is not None:
            np.testing.assert_equal(fold.predictions, PREDICTIONS)


# The expected hashes below were computed by release 0.1.0. If one changes, its studies no longer resume.


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ({}, "4502a8e3c339efde2daeadacce54b145"),
        (
            {"swarm": "pso", "swarm_options": {"social": 1.0}, "tune": {"hidden": [3, 5]}},
            "6f93c27186bda11ca91891050d2c9314",
        ),
        ({"swarm": "ssa", "fitness": abs}, "ffe0a17c169483c48e91d44c15d574ad"),
        ("elmtorch.evaluation.cox.CoxRegression", "596256e85677c0be776cd26ee716bdb0"),
    ],
)
def test_model_hash_matches_the_release(description, expected):
    assert compute_model_hash(ModelSpec.from_description(description, "model")) == expected


def test_model_hash_of_nested_elmtorch_estimators_matches_the_release():
    """A list stands in for a meta-estimator, whose hash would include the version of scikit-learn."""
    estimators = [ELMClassifier(hidden=3), ELMClassifier(), ELMRegressor(), ELMSurvival()]
    assert (
        compute_model_hash(ModelSpec(name="model", learner=estimators)) == "930b2d78cdd4ef6462eed3c23a68485a"
    )


def test_data_hash_and_fold_keys_match_the_release(make_samples):
    samples = make_samples(row_count=4)
    samples.features[:] = 1
    split = Split(repeat=0, fold=1, train=np.array([0, 1]), test=np.array([2, 3]))
    assert compute_data_hash(samples) == "458148e578cba79f463b0f6b412350bc6087fd17439dfcd0354af799e0e4f9b2"
    assert compute_fold_key("prefix", split) == "1c223b9cb794029b30d00bc92483799e"
    assert compute_fold_key("prefix", None) == "757fd04c0b25ba27b55459ab6270b6e9"
