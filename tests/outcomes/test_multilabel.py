"""Multi-label outcomes: reading the labels, the metrics and the estimators."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.base import clone
from sklearn.metrics import average_precision_score, f1_score, log_loss, recall_score, roc_auc_score
from torch.utils.data import TensorDataset

import elmtorch
from elmtorch import ELMMultilabel, InputError
from elmtorch.data import as_samples
from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.data.multilabel import read_delimited_findings
from elmtorch.outcomes import Multilabel

NAMES = ["Effusion", "Mass", "Nodule"]
PATTERNS = [[1, 0], [0, 1], [1, 1], [0, 0]]


def make_table(**label_columns):
    rng = np.random.default_rng(0)
    columns = {name: np.resize(np.array(cells, dtype=object), 40) for name, cells in label_columns.items()}
    return pd.DataFrame({"age": rng.normal(60, 9, 40), "marker": rng.normal(size=40)} | columns)


def simulate(row_count, seed=0):
    """Return features, indicators and the true probabilities. Each label depends on its own column."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 4))
    probabilities = 1 / (1 + np.exp(-(2 * X[:, :3] - [0, 1, 3])))
    return X, (rng.random(probabilities.shape) < probabilities).astype(float), probabilities


@pytest.mark.parametrize(
    "cells",
    [
        ["Effusion", "Mass", "Effusion|Mass", "No Finding"],
        ["Effusion", "Mass", "mass; Effusion", "none"],
        ["Effusion", "Mass", "Effusion, Mass", "Normal"],
        ["Effusion", "Mass", "Effusion|Mass", ""],
        ["['Effusion']", "['Mass']", "['Effusion', 'Mass']", "[]"],
    ],
)
def test_delimited_findings_in_a_file_are_separate_labels(cells, tmp_path):
    make_table(finding=cells).to_csv(tmp_path / "table.csv", index=False)
    samples = as_samples(tmp_path / "table.csv")
    assert samples.schema.classes == NAMES[:2]
    assert samples.labels.tolist() == PATTERNS * 10


@pytest.mark.parametrize("combined", ["Effusion+Mass", "Effusion/Mass", "Effusion and Mass", "Effusion Mass"])
def test_combination_that_could_be_a_class_raises_a_question(combined):
    table = make_table(finding=["Effusion", "Mass", combined, "none"])
    with pytest.raises(AmbiguousDataError, match="combines names"):
        as_samples(table)
    assert as_samples(table, outcome="multilabel").labels.tolist() == PATTERNS * 10
    assert combined in as_samples(table, outcome="classes").schema.classes


@pytest.mark.parametrize(
    "cells",
    [
        ["Carcinoma, NOS", "Adenoma, NOS", "Carcinoma", "normal"],
        ["ER+/HER2-", "ER+/HER2+", "ER-/HER2-"],
        ["mild", "very mild", "non smoker", "smoker"],
        ["0", "1", "5", "0,5", "1,5"],
    ],
)
def test_class_names_with_a_delimiter_remain_classes(cells):
    assert as_samples(make_table(label=cells)).outcome.name == "classes"


def test_lists_are_recognized_without_single_findings_and_with_mixed_delimiters():
    assert as_samples(make_table(label=["A|B", "C"])).schema.classes == ["A", "B", "C"]
    assert as_samples(make_table(label=["A|B", "A; B", "A,B", "A", "B"])).schema.classes == ["A", "B"]
    assert as_samples(make_table(label=["A+B", "A", "C"]), outcome="multilabel").schema.classes == [
        "A",
        "B",
        "C",
    ]
    with pytest.raises(AmbiguousDataError, match="'1,2' of 'label' combines"):
        as_samples(make_table(label=["1", "2", "3", "1,2", "2,3"]))


def test_single_label_classifier_warns_about_delimited_findings():
    with pytest.warns(UserWarning, match="ELMMultilabel"):
        elmtorch.ELMClassifier(scale=0.5).fit(simulate(40)[0], ["A", "B", "A|B", "none"] * 10)


def test_blank_cell_is_unknown_only_beside_an_explicit_absence():
    samples = as_samples(make_table(finding=["Effusion", "Effusion|Mass", "No Finding", None]))
    assert samples.labels.tolist() == [[1, 0], [1, 1], [0, 0]] * 10
    table = make_table(A=["X", None, "x", None], B=[1, 0, None, 1], C=["yes", "no", "no", "n/a"])
    assert as_samples(table, "A,B,C").labels[:4].tolist() == [[1, 1, 1], [0, 0, 0], [1, -1, 0], [0, 1, -1]]


def test_uncertain_mark_must_be_declared():
    table = make_table(A=[1, -1, 0, 1], B=[0, 1, 1, 1])
    with pytest.raises(InputError, match="'A' must hold a value for present"):
        as_samples(table, ["A", "B"])
    assert as_samples(table, ["A", "B"], missing=[-1]).labels[1].tolist() == [-1, 1]
    assert as_samples(table, ["A", "B"], positive=1).labels[1].tolist() == [0, 1]


def test_every_form_of_labels_gives_the_same_indicators():
    table = make_table(Effusion=[1, 0, 1, 0], Mass=[0, 1, 1, 0])
    features = table[["age", "marker"]]
    matrix = table[NAMES[:2]].to_numpy(int)
    name_sets = [{"Effusion"}, {"Mass"}, {"Effusion", "Mass"}, set()] * 10
    for samples in (
        as_samples(table, outcome="multilabel"),
        as_samples(table, NAMES[:2]),
        as_samples(table, table[NAMES[:2]]),
        as_samples(features, name_sets),
        as_samples(features.to_numpy(), matrix),
        as_samples(TensorDataset(torch.tensor(features.to_numpy()), torch.tensor(matrix))),
        as_samples(torch.rand(40, 1, 16, 16, generator=torch.Generator().manual_seed(0)), matrix),
    ):
        assert samples.labels.tolist() == PATTERNS * 10
        assert len(samples.schema.columns) == (0 if samples.schema.images else 2)


def test_exclusive_indicator_columns_are_classes():
    samples = as_samples(make_table(A=[1, 0, 0], B=[0, 1, 0], C=[0, 0, 1]), "A,B,C")
    assert (samples.outcome.name, samples.schema.classes) == ("classes", ["A", "B", "C"])
    assert samples.labels[:4].tolist() == [0, 1, 2, 0]


def test_image_table_with_indicator_columns_raises_a_question(tmp_path):
    rng = np.random.default_rng(0)
    table = make_table(Effusion=[1, 0, 1, 0], Mass=[0, 1, 1, 0])
    table.insert(0, "file", [f"{rng.integers(16**8):08x}.png" for _ in range(40)])
    for name in table["file"]:
        Image.fromarray(rng.integers(0, 255, (16, 16), np.uint8)).save(tmp_path / name)
    table.to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(AmbiguousDataError, match="each mark a finding"):
        as_samples(tmp_path / "labels.csv")
    assert as_samples(tmp_path / "labels.csv", outcome="multilabel").labels.tolist() == PATTERNS * 10


def test_new_data_is_read_with_the_labels_of_the_model():
    schema = as_samples(make_table(finding=["Effusion", "Mass", "Effusion|Mass", "No Finding"])).schema
    samples = as_samples(make_table(finding=["mass|Hernia", "Hernia", "Mass", "No Finding"]), like=schema)
    assert samples.labels[:4].tolist() == [[0, 1], [0, 0], [0, 1], [0, 0]]
    assert any("lacks are not scored: Hernia" in warning for warning in samples.warnings)
    samples = as_samples(make_table(Mass=[1, 0], Effusion=[0, 0]), "Mass,Effusion", like=schema)
    assert samples.labels[:2].tolist() == [[0, 1], [0, 0]]


def test_feature_that_copies_one_label_raises_a_question():
    table = make_table(drain=[1, 0, 1, 0], Effusion=[1, 0, 1, 0], Mass=[0, 1, 1, 0])
    assert [question.column for question in as_samples(table, NAMES[:2]).questions] == ["drain"]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.sampled_from(NAMES), unique=True), max_size=12), st.sampled_from(["|", "; ", ","])
)
def test_delimited_findings_round_trip(rows, delimiter):
    rows = [*rows, NAMES, *([name] for name in NAMES)]
    findings = read_delimited_findings(pd.Series([delimiter.join(row) or "No Finding" for row in rows]))
    assert findings.values.tolist() == [[name in row for name in NAMES] for row in rows]


def test_metrics_equal_scikit_learn_on_the_known_rows():
    _, y, probabilities = simulate(300)
    probabilities = probabilities.round(1).clip(0.05, 0.95)  # with ties
    y[:40, 1] = -1
    outcome = Multilabel(labels=NAMES)
    predictions = {"probabilities": probabilities}
    scores = outcome.compute_metrics(y, predictions)
    scores |= {name: value for name, (value, _) in outcome.compute_secondary_metrics(y, predictions).items()}
    known = [(y[y[:, index] >= 0, index], probabilities[y[:, index] >= 0, index]) for index in range(3)]
    oracles = {
        "auc": roc_auc_score,
        "log_loss": log_loss,
        "average_precision": average_precision_score,
        "f1": lambda labels, risks: f1_score(labels, risks >= 0.5),
        "sensitivity": lambda labels, risks: recall_score(labels, risks >= 0.5),
        "specificity": lambda labels, risks: recall_score(labels, risks >= 0.5, pos_label=0),
    }
    for name, oracle in oracles.items():
        assert scores[name] == pytest.approx(np.mean([oracle(*label) for label in known])), name
    assert scores["auc_Mass"] == pytest.approx(roc_auc_score(*known[1]))
    assert outcome.lead_terms(y, predictions)[0] == pytest.approx(scores["auc"])


def test_study_reports_each_label_and_survives_a_label_with_one_case():
    X, y, _ = simulate(200)
    labels = pd.DataFrame(y, columns=NAMES).assign(Hernia=np.arange(200) == 0)
    results = elmtorch.cross_validate(X, labels, repeats=1, folds=3, jobs=1)
    intervals = [results.interval("ELM", f"auc_{name}") for name in labels]
    assert results.interval("ELM", "auc").mean == pytest.approx(np.mean([mean for mean, _, _ in intervals]))
    assert all(0.5 < low < mean < high for mean, low, high in intervals[:2])


def test_estimator_is_calibrated_despite_unknown_labels(tmp_path):
    X, y, _ = simulate(600)
    y[::2, 0] = np.nan
    X_new, y_new, true_probabilities = simulate(500, seed=1)
    model = clone(ELMMultilabel(random_state=0)).fit(X, pd.DataFrame(y, columns=NAMES))
    probabilities = model.predict_proba(X_new)
    assert np.abs(probabilities - true_probabilities).mean(axis=0).max() < 0.08
    assert model.score(X_new, y_new) == pytest.approx(roc_auc_score(y_new, probabilities))
    assert (model.predict(X_new) == (probabilities >= 0.5)).all()
    loaded = elmtorch.load(model.save(tmp_path / "model.pt"))
    pd.testing.assert_frame_equal(
        loaded.predict_proba(X_new).reset_index(drop=True), pd.DataFrame(probabilities, columns=NAMES)
    )
    with pytest.raises(InputError, match="must hold 1, 0"):
        model.fit(X, np.full((600, 2), 2))


def test_partial_fit_stays_calibrated():
    X, y, _ = simulate(900)
    X_new, _, true_probabilities = simulate(500, seed=1)
    model = ELMMultilabel(random_state=0, scale=0.5)
    for rows in np.split(np.arange(900), 3):
        model.partial_fit(X[rows], y[rows])
    np.testing.assert_allclose(model.predict_proba(X_new).mean(0), true_probabilities.mean(0), atol=0.04)
