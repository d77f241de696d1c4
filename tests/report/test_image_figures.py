import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from elmtorch.data.images import folder_samples
from elmtorch.report import save_heat_map, write_report
from elmtorch.report.chapters import build_dataset_chapter
from elmtorch.report.sections.classes import find_misclassifications
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def image_results(make_results, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(12):
        path = tmp_path / "scans" / "ab"[index % 2] / f"$脳{index}$.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(40, 50, 3), dtype=np.uint8)).save(path)
    return make_results({"ELM": 0}, folder_samples(tmp_path / "scans", ImageSettings(size=32)))


def test_misclassifications_are_ordered_by_confidence_with_one_per_group(make_results):
    model = make_results({"accurate": 20}).models["accurate"]
    true_class_probability_by_sample = {4: 0.3, 8: 0.1}  # both samples have class 0
    for split, fold in zip(model.splits, model.folds, strict=True):
        probabilities = fold.predictions["probabilities"]
        for index, probability in true_class_probability_by_sample.items():
            probabilities[split.test == index] = [probability, 1 - probability]
        fold.predictions["predicted"] = probabilities.argmax(axis=1)

    errors = find_misclassifications(model)
    assert errors.indices.tolist() == [8, 4]
    assert errors.predicted_classes.tolist() == [1, 1]
    assert errors.true_class_probabilities == pytest.approx([0.1, 0.3])

    merged_groups = np.where(model.samples.groups == 4, 8, model.samples.groups)
    merged_model = replace(model, samples=replace(model.samples, groups=merged_groups))
    assert find_misclassifications(merged_model).indices.tolist() == [8]


def test_image_report_shows_stages_and_largest_errors(image_results, tmp_path):
    page = write_report(image_results, tmp_path / "out").read_text("utf-8")
    assert "3-level haar wavelet" in page
    stages_svg = (tmp_path / "out/figures/stages.svg").read_text("utf-8")
    assert all(stage in stages_svg for stage in ("Original", "CLAHE", "Wavelet"))
    largest_error_index = find_misclassifications(image_results.models["ELM"]).indices[0]
    file_name = Path(image_results.samples.ids[largest_error_index]).name
    assert file_name in (tmp_path / "out/figures/mistakes.svg").read_text("utf-8")


def test_image_report_with_deleted_files_shows_warning(image_results, tmp_path):
    shutil.rmtree(tmp_path / "scans")
    block, *tables = build_dataset_chapter(image_results).sections["Images"]
    assert block.title == "The images could not be shown"
    assert [table.name for table in tables] == ["dimensions", "folds"]


def test_heat_map_is_red_only_where_evidence_is_positive(tmp_path):
    evidence = torch.zeros(60, 60)
    evidence[:20, 40:] = 3
    red_image = torch.tensor([0.8, 0.4, 0.2]).reshape(3, 1, 1).expand(3, 60, 60)
    path = save_heat_map(red_image, evidence, tmp_path / "heat.png", title="$脳$")
    pixels = np.array(Image.open(path).convert("RGB").resize((79, 40)), dtype=int)  # 10 pixels per inch
    red_minus_blue = pixels[..., 0] - pixels[..., 2]
    assert red_minus_blue[10, 62] > 80  # the overlay's top right corner
    assert red_minus_blue[30, 40] == 0  # its bottom left corner
    assert red_minus_blue[10, 28] == 153  # the image without an overlay retains its color


def test_heat_map_with_unknown_suffix_raises(tmp_path):
    with pytest.raises(InputError, match=r"image format '\.doc'"):
        save_heat_map(torch.zeros(1, 60, 60), torch.zeros(60, 60), tmp_path / "heat.doc")
