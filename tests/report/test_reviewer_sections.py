import re

import numpy as np
import pytest
import torch

from elmtorch.data.context import Context
from elmtorch.evaluation.config import Analysis
from elmtorch.evaluation.statistics.sample_size import compute_binary_sample_sizes
from elmtorch.report.blocks import Chapter
from elmtorch.report.sections.associations import build_associations_section
from elmtorch.report.sections.checklist import CHECKLIST_ITEMS, build_checklist_section
from elmtorch.report.sections.decision_curves import build_decision_blocks
from elmtorch.report.sections.sample_size import build_sample_size_section
from elmtorch.report.sections.subgroups import build_subgroups_section

pytestmark = pytest.mark.filterwarnings("error")


def get_columns(table):
    return {column.title: list(column.values) for column in table.columns}


def get_checklist_rows(results, *section_lists):
    chapters = [
        Chapter("", "", [], {title: [] for title in titles}, number)
        for number, titles in enumerate(section_lists, start=1)
    ]
    _, table = build_checklist_section(results, chapters)
    return {
        number.text: (status.text, [link.anchor for link in section.links])
        for number, _, status, section, _ in table.format_rows()
    }


@pytest.fixture(scope="module")
def results(make_results, make_samples):
    features = torch.tensor(np.random.default_rng(0).normal(size=(120, 3)))
    context = Context(subgroups={"sex": np.where(np.arange(120) < 31, "f", "m")})
    samples = make_samples(columns=["age", "dose", "score"], features=features, context=context)
    results = make_results({"ELM": 1.5, "score": 0.5}, samples, external=samples)
    results.models["ELM"].settings["features"] = ["age", "dose"]
    results.models["score"].settings |= {"features": ["score"], "score": True}
    results.analysis = Analysis(thresholds=[0.15, 0.3])
    return results


def test_subgroups_count_each_event_once(results):
    for study in results, results.external_results:
        columns = get_columns(build_subgroups_section(study, "ELM")[-1])
        assert columns["Samples"] == [31, 89]
        assert columns["Events"] == [15, 45]


def test_decision_table_has_declared_thresholds(results):
    _, table = build_decision_blocks(list(results.models.values()), results.analysis.thresholds)
    columns = get_columns(table)
    assert columns["Threshold"] == [0.15, 0.3]
    assert columns["Treat all"][1].mean == pytest.approx(0.5 - 0.5 * 0.3 / 0.7)


def test_odds_ratios_exclude_score_and_state_the_penalty(results):
    (table,) = build_associations_section(results)
    assert get_columns(table)["Column"] == ["age", "dose"]
    assert "logistic regression of 'ill' without a penalty" in table.caption


def test_development_size_uses_default_and_held_out_r2(results):
    text, table = build_sample_size_section(results)
    assert "120 patients for 2 parameters" in text.lines[0]
    assert "require 385 patients, and are not met" in text.lines[0]
    held_out_r2 = 1 - np.exp(2 * (results.models["ELM"].scores["log_loss"] - np.log(2)))
    columns = get_columns(table)
    for title, r2 in ("default", 0.15 * 0.75), ("held-out", held_out_r2):
        assert columns[f"Patients at {title} R²"][:3] == list(
            compute_binary_sample_sizes(2, r2, 0.5).values()
        )


def test_validation_size_scales_with_squared_interval_width(results):
    _, low, high = results.external_results.interval("ELM", "auc")
    columns = get_columns(build_sample_size_section(results.external_results)[-1])
    assert columns["Patients"][0] == np.ceil(120 * ((high - low) / 0.1) ** 2)


def test_checklist_has_27_items_and_52_subitems():
    numbers = [item.number for item in CHECKLIST_ITEMS]
    assert len(set(numbers)) == 52
    assert list(dict.fromkeys(int(re.match(r"\d+", number)[0]) for number in numbers)) == list(range(1, 28))


def test_checklist_links_only_to_existing_sections_of_its_scope(results):
    titles = ["Data", "Results", "Methods"]
    rows = get_checklist_rows(results, titles)
    assert rows["12a"] == ("Reported", ["part-1-methods"])
    assert rows["12g"] == ("Not applicable", [])
    assert rows["10"] == rows["17"] == ("Author must supply", [])
    assert rows["23a"] == ("Partly reported", ["part-1-results"])

    rows = get_checklist_rows(results, titles, titles)
    assert rows["12g"] == ("Reported", ["part-2-methods"])
    assert rows["20b"][1] == ["part-1-data", "part-2-data"]

    rows = get_checklist_rows(results.external_results, titles)
    assert rows["12a"] == ("Not applicable", [])
    assert rows["12g"] == ("Reported", ["part-1-methods"])
