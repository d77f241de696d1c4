"""Selection of the positive class, and alignment of labels that are passed from Python."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

import elmtorch
from elmtorch import ELMClassifier, InputError
from elmtorch.data import as_samples
from elmtorch.data.images import write_phantoms
from elmtorch.data.positive_class import select_positive_class
from elmtorch.transforms import ImageSettings

# Each pair is (negative, positive).
UNAMBIGUOUS_CLASS_PAIRS = [
    ("benign", "non-benign"),
    ("no stroke", "stroke"),
    ("0", "1"),
    ("0.0", "1.0"),
    ("-1", "1"),
    ("False", "True"),
    ("nein", "ja"),
    ("-", "+"),
    ("ER-", "ER+"),
    ("Normal", "COVID-19"),
    ("control", "Hepatitis B"),
    ("healthy", "non-small cell carcinoma"),
    ("HPV-negative", "HPV-positive"),
    ("no-recurrence-events", "recurrence-events"),
    ("alive", "dead"),
    ("NonDemented", "Demented"),
    ("nondiabetic", "diabetic"),
    ("tumour free", "tumour"),
    ("normal", "abnormal"),
]
AMBIGUOUS_CLASS_PAIRS = [
    ("healed", "not healed"),
    ("living", "not living"),
    ("disease-free", "not disease-free"),
    ("1", "2"),
    ("2", "4"),
    ("良性", "恶性"),
    ("Hasta", "Sagl\u0131kl\u0131"),
    ("ALL", "AML"),
    ("benign", "normal"),
    ("responder", "non-responder"),
    ("low", "high"),
    ("grade 0", "grade 1"),
    ("M", "F"),
    ("M", "N"),
]


@pytest.mark.parametrize("names", UNAMBIGUOUS_CLASS_PAIRS)
def test_unambiguous_positive_class_is_selected_in_any_order(names):
    for classes in names, names[::-1]:
        for codes in [0, 0, 1], [0, 1, 1]:
            positive_index, is_guess = select_positive_class(list(classes), np.array(codes), None)
            assert classes[positive_index] == names[1]
            assert not is_guess


@pytest.mark.parametrize("names", AMBIGUOUS_CLASS_PAIRS)
def test_sensitivity_target_with_ambiguous_positive_class_raises(clinic, names):
    rows = clinic[["age", "crp"]]
    labels = list(names) * 20
    with pytest.raises(InputError, match="positive="):
        ELMClassifier(sensitivity=0.9).fit(rows, labels)
    with pytest.raises(InputError, match="positive="):
        elmtorch.compare(rows, labels, models=[{"sensitivity": 0.9}])
    model = ELMClassifier(hidden=5, sensitivity=0.9, positive=names[0]).fit(rows, labels)
    assert not model.model_.threshold.isnan()


def test_results_mark_a_guessed_positive_class_and_report_each_recall(clinic, tmp_path):
    results = elmtorch.cross_validate(clinic[["age", "crp"]], [1, 2] * 20, repeats=1, jobs=1, out=tmp_path)
    stored_results = json.loads((tmp_path / "results.json").read_text())
    predictions = pd.read_csv(tmp_path / "predictions.csv")
    expected = recall_score(predictions.label, predictions.predicted, average=None)
    assert stored_results["positive_is_guess"]
    assert any("a guess" in line for line in stored_results["summary"])
    assert stored_results["models"]["ELM"]["recall"] == pytest.approx(dict(zip("12", expected, strict=True)))
    np.testing.assert_allclose(results.table()[["recall_1", "recall_2"]].iloc[0], expected)


def test_series_with_a_misaligned_index_raises(clinic):
    rows = clinic[["age", "crp"]]
    shuffled = clinic.sample(frac=1, random_state=0)
    for call in (
        lambda: as_samples(rows, shuffled.diagnosis),
        lambda: as_samples(rows, clinic.diagnosis, shuffled.patient_id),
        lambda: ELMClassifier().fit(rows, shuffled.diagnosis),
        lambda: ELMClassifier().fit(rows, clinic.diagnosis, sample_weight=shuffled.age),
    ):
        with pytest.raises(InputError, match="another order"):
            call()
    assert len(as_samples(shuffled[["age"]], shuffled.diagnosis)) == 40


def test_concatenated_data_sets_match_classes_by_name(tmp_path):
    first_directory = write_phantoms(tmp_path / "a", 4)
    second_directory = write_phantoms(tmp_path / "b", 4, seed=1)
    (second_directory / "lesion").rename(second_directory / "tumour")
    dataset = Subset(
        ConcatDataset([ImageFolder(first_directory), ImageFolder(second_directory)]), range(7, -1, -1)
    )
    samples = as_samples(dataset, settings=ImageSettings(size=32, clahe=0))
    names = [samples.schema.classes[label] for label in samples.labels[::-1]]
    assert names == ["lesion"] * 2 + ["normal"] * 4 + ["tumour"] * 2


@pytest.mark.parametrize("label_type", [int, float, bool])
def test_class_weight_keys_match_labels_as_in_scikit_learn(clinic, label_type):
    rows = clinic[["age", "crp"]]
    labels = np.arange(40) % 2
    expected = ELMClassifier(hidden=5, class_weight={"0": 1, "1": 9}).fit(rows, labels).predict_proba(rows)
    for weights in {0: 1, 1: 9}, {True: 9}, {1.0: 9}, {0: 1, 1: 9, 2: 5}:
        model = ELMClassifier(hidden=5, class_weight=weights).fit(rows, labels.astype(label_type))
        np.testing.assert_allclose(model.predict_proba(rows), expected)
    with pytest.raises(InputError, match="class_weight"):
        ELMClassifier(class_weight={2: 5}).fit(rows, labels.astype(label_type))
