"""The figures and tables that docs/papers.md maps to those of the ELM-SSA paper."""

import re
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import pywt
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from elmtorch.data import Source, load_samples
from elmtorch.evaluation import evaluate
from elmtorch.evaluation.config import Analysis
from elmtorch.evaluation.output import REPORT_ATTACHMENT_PATTERN
from elmtorch.report.chapters import build_dataset_chapter
from elmtorch.report.figures.base import Chart, use_report_style
from elmtorch.report.sections import image_timing
from elmtorch.report.sections.images import build_images_section, compute_sub_bands
from elmtorch.report.sections.networks import build_networks_section
from elmtorch.splits import Splitting
from elmtorch.transforms import ImageSettings, build_extractor

pytestmark = pytest.mark.filterwarnings("error")


def get_columns(table):
    return {column.title: column.values for column in table.columns}


def get_legend_labels(legend):
    return [text.get_text() for text in legend.get_texts()]


def assign_networks(results):
    for name, model in results.models.items():
        model.settings["network"] = name.partition("-")[0].lower()
    return results


@pytest.fixture(scope="module")
def image_study():
    samples = load_samples(Source(path="phantoms", images=ImageSettings(size=32, level=2)))
    models = {
        "ELM-SSA": {"swarm": "ssa", "hidden": 5, "fitness": "error", "validation": "train"},
        "RBFN": {"network": "rbfn", "hidden": 3, "epochs": 2},
        "Bayes": {"estimator": "sklearn.naive_bayes.GaussianNB"},
    }
    shared = {"pca": 0.95, "population": 4, "iterations": 2}
    (results,) = evaluate(samples, models=models, shared=shared, baselines=False, folds=2, repeats=1, jobs=1)
    return results


@pytest.fixture(scope="module")
def attachment_by_path(image_study):
    with use_report_style():
        attachments = build_dataset_chapter(image_study).attachments
    return {
        f"figures/{block.name}.svg" if isinstance(block, Chart) else f"tables/{block.name}.csv": block
        for block in attachments
    }


def test_image_study_has_every_documented_output(attachment_by_path):
    manual = (Path(__file__).parents[2] / "docs/papers.md").read_text(encoding="utf-8")
    documented_paths = set(re.findall(r"`((?:figures|tables)/\w+\.\w+)`", manual))
    assert documented_paths - set(attachment_by_path) == {"figures/sweep1.svg", "tables/sweep1.csv"}
    assert all(map(REPORT_ATTACHMENT_PATTERN.fullmatch, attachment_by_path))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.sampled_from(["haar", "db2", "bior2.2"]), st.integers(1, 2), st.integers(24, 31))
def test_sub_bands_match_pywavelets(wavelet, level, height):
    image = torch.rand(1, height, 28, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    approximation, (horizontal, vertical, diagonal), *_ = pywt.wavedec2(image.numpy(), wavelet, level=level)
    expected_bands = {
        "Approximation": approximation,
        "Horizontal detail": horizontal,
        "Vertical detail": vertical,
        "Diagonal detail": diagonal,
    }
    bands = compute_sub_bands(image, wavelet, level)
    for title, expected_band in expected_bands.items():
        np.testing.assert_allclose(bands[title], expected_band, atol=1e-9)


@pytest.mark.parametrize(
    ("bands", "expected_indices"),
    [("approximation", [4]), ("coarsest", [4, 5, 6, 7]), ("all", [1, 2, 3, 4, 5, 6, 7])],
)
def test_sub_bands_chart_marks_bands_used_as_features(image_study, bands, expected_indices):
    extractor = build_extractor(ImageSettings(size=32, level=2, bands=bands))
    model = replace(image_study.models["RBFN"], samples=replace(image_study.samples, extractor=extractor))
    captions = [text.get_text() for text in build_images_section(model)[1].figure.texts]
    assert [index for index, caption in enumerate(captions) if "Used" in caption] == expected_indices


def test_dimension_tables_count_features_and_split_sizes(image_study, attachment_by_path):
    dimensions = get_columns(attachment_by_path["tables/dimensions.csv"])
    assert dimensions["Extracted features"] == [8 * 8]
    assert 0 < dimensions["Components after PCA"][0] < 8 * 8
    folds = get_columns(attachment_by_path["tables/folds.csv"])
    lesion_count = np.sum(image_study.samples.labels == image_study.samples.schema.classes.index("lesion"))
    assert sum(folds["Test: lesion"]) == lesion_count
    assert np.add(folds["Training"], folds["Test"]).tolist() == [len(image_study.samples)] * 2


def test_reduction_time_is_part_of_prediction_time(image_study):
    for model in image_study.models.values():
        assert all(0 < fold.reduction_seconds < fold.seconds["prediction"] for fold in model.folds)


@pytest.mark.parametrize("slice_count", [1, 4])
def test_time_per_image_divides_fold_times_and_adds_extraction(image_study, monkeypatch, slice_count):
    monkeypatch.setattr(image_timing, "perf_counter", count(step=0.005).__next__)
    model = image_study.models["RBFN"]
    samples = replace(model.samples, slices=[[file] * slice_count for file in model.samples.files])
    folds = [
        replace(
            fold, seconds={"prediction": 0.003 * len(split.test)}, reduction_seconds=0.002 * len(split.test)
        )
        for split, fold in zip(model.splits, model.folds, strict=True)
    ]
    model = replace(model, samples=samples, folds=folds)
    other_extractor_model = replace(model, name="other", settings={"images": {"size": 64}})
    unmeasured_model = replace(
        model, name="old", folds=[replace(fold, reduction_seconds=None) for fold in folds]
    )

    _, table = image_timing.build_image_time_blocks([model, other_extractor_model, unmeasured_model])
    assert get_columns(table) == {
        "Model": ["RBFN"],
        "Extraction (ms)": pytest.approx([5 * slice_count]),
        "Reduction (ms)": pytest.approx([2]),
        "Prediction (ms)": pytest.approx([1]),
        "Total (ms)": pytest.approx([5 * slice_count + 3]),
    }


def test_gain_table_matches_worked_example(make_results):
    results = assign_networks(make_results({"ELM": 0, "ELM-SSA": 1, "RBFN": 3}))  # 1, 2 and 4 seconds
    for model, accuracy in zip(results.models.values(), [0.5, 0.6, 0.8], strict=True):
        model.scores["accuracy"] = accuracy
    columns = get_columns(build_networks_section(results)[-1])
    assert columns["Model"] == ["ELM-SSA", "ELM", "RBFN"]
    assert columns["Accuracy gain"][1:] == pytest.approx([0.2, -0.25])
    assert columns["Speed-up"][1:] == [0.5, 2]

    results = replace(results, analysis=Analysis(reference="RBFN"))
    columns = get_columns(build_networks_section(results)[-1])
    assert columns["Accuracy gain"][1:] == pytest.approx([0.6, 1 / 3])
    assert columns["p"][1:] == list(results.reference_comparison.p.values())


@pytest.mark.parametrize("classes", ["ab", "abc"])
def test_network_roc_areas_match_scikit_learn(make_results, make_samples, classes):
    results = assign_networks(
        make_results({"ELM": 0, "RBFN": 1, "ELM-PSO": 2}, make_samples(classes=classes))
    )
    chart, gain_table = build_networks_section(results)
    assert gain_table is None  # there is neither a reference nor ELM-SSA
    assert [axes.get_title() for axes in chart.figure.axes] == ["ELM", "RBFN"]
    curves = [line for axes in chart.figure.axes for line in axes.lines[1:]]
    for name, curve in zip(["ELM", "ELM-PSO", "RBFN"], curves, strict=True):
        fold_aucs = [
            roc_auc_score(
                np.eye(len(classes))[results.samples.labels[split.test]], fold.predictions["probabilities"]
            )
            for split, fold in zip(results.splits, results.models[name].folds, strict=True)
        ]
        assert np.trapezoid(curve.get_ydata(), curve.get_xdata()) == pytest.approx(
            np.mean(fold_aucs), abs=0.01
        )


def test_last_ranked_featured_model_is_named_in_roc_legend(make_results):
    signal_by_model = {"ELM-SSA": 0} | {f"model {index}": 3 for index in range(7)}
    results = make_results(signal_by_model, splitting=Splitting(folds=2, repeats=1))
    sections = build_dataset_chapter(results).sections
    assert get_legend_labels(sections["Curves"][0].figure.legends[0])[5:7] == ["ELM-SSA", "2 more"]
    assert "Networks" not in sections
