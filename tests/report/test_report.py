import csv
import re
import shutil
import subprocess
from base64 import b64decode
from dataclasses import asdict, replace
from html import unescape
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from elmtorch.evaluation.output import REPORT_ATTACHMENT_PATTERN
from elmtorch.evaluation.results import Results
from elmtorch.report import write_report
from elmtorch.report.chapters import build_dataset_chapter
from elmtorch.report.figures.base import Chart, use_report_style
from elmtorch.report.sections import ClassificationSections
from elmtorch.report.sections.search import create_convergence_chart
from elmtorch.report.tables import ReportColumn, ReportTable
from elmtorch.splits import Splitting
from elmtorch.training import Recipe
from elmtorch.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

# Names that HTML, a spreadsheet, mathtext, LaTeX or a font could misinterpret.
HTML_NAME = "<b>ill</b> & co"
FORMULA_NAME = "=1+2"
LATEX_NAME = r"_cost $\frac{$ 5%"
NON_LATIN_NAME = "健康 здоров हिन्दी"


class Report(NamedTuple):
    results: Results
    directory: Path
    page: str


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_svg_texts(path):
    return {node.text for node in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")}


def build_attachments(results, attachment_type):
    """Return the report's charts or tables, by name."""
    with use_report_style():
        attachments = build_dataset_chapter(results).attachments
    return {block.name: block for block in attachments if isinstance(block, attachment_type)}


@pytest.fixture(scope="module")
def report(tmp_path_factory, make_results, make_samples):
    """Write a report on a table, with special characters in every name."""
    samples = make_samples(
        name="<i>set",
        classes=[NON_LATIN_NAME, HTML_NAME],
        columns=[LATEX_NAME, "bell\x07\udcff", FORMULA_NAME],
        warnings=["<u>The size leaks the label."],
    )
    signal_by_model = {"weak": 0.5, LATEX_NAME: 4, FORMULA_NAME: 1}
    results = make_results(signal_by_model, samples, external=samples, with_search=True)
    results.failures = {"broken": "It <s>diverged."}
    directory = tmp_path_factory.mktemp("report")
    with matplotlib.rc_context({"text.usetex": True}):  # a user's setting, to be ignored and then restored
        page = write_report(results, directory).read_text(encoding="utf-8")
        assert matplotlib.rcParams["text.usetex"]
    return Report(results, directory, page)


def test_verdict_and_warnings_precede_all_sections(report):
    summary, sections, external_sections = unescape(report.page).split("<h2>Data</h2>")
    assert report.results.verdict.winner == LATEX_NAME
    assert "<h2>" not in summary
    for text in (report.results.verdict.headline, "leaks the label", "broken failed"):
        assert text in summary
    expected_titles = [
        "Results",
        "Differences",
        "Curves",
        "Errors",
        "Features",
        "Methods",
        "TRIPOD+AI",
        "Search",
        "Time",
    ]
    assert re.findall("<h2>(.*)</h2>", sections) == expected_titles
    assert re.findall("<h2>(.*)</h2>", external_sections) == [
        "Results",
        "Differences",
        "Curves",
        "Errors",
        "Sample size",
        "Methods",
    ]
    assert re.findall("<summary><h2>(.*)</h2>", sections) == ["Search", "Time"]


def test_every_internal_link_has_one_target(report):
    element_ids = re.findall(' id="([^"]*)"', report.page)
    assert len(element_ids) == len(set(element_ids))
    assert set(re.findall('href="#([^"]*)"', report.page)) <= set(element_ids)
    assert '<a href="#part-2-data">Data (external)</a>' in report.page


def test_methods_section_has_data_hash_and_swarm_settings(report):
    methods_section = report.page.split("<h2>Methods</h2>")[1]
    assert report.results.data_hash in methods_section
    assert "tuned by the salp swarm algorithm (population = 50" in methods_section


def test_page_embeds_every_figure_and_links_every_file(report):
    image_sources = re.findall('src="([^"]*)"', report.page)
    embedded_svgs = {b64decode(source.removeprefix("data:image/svg+xml;base64,")) for source in image_sources}
    assert embedded_svgs == {path.read_bytes() for path in report.directory.glob("figures/*.svg")}
    linked_paths = {report.directory / link for link in re.findall('href="([^#"]*)"', report.page)}
    assert linked_paths == set(report.directory.glob("*/*"))


def test_every_figure_has_pdf_with_truetype_fonts(report):
    svg_paths = list(report.directory.glob("figures/*.svg"))
    assert svg_paths
    for svg_path in svg_paths:
        pdf = svg_path.with_suffix(".pdf").read_bytes()
        assert pdf.startswith(b"%PDF")
        assert b"/FontFile2" in pdf


def test_results_csv_has_unrounded_intervals(report):
    best_row = read_csv_rows(report.directory / "tables/results.csv")[0]
    interval = tuple(float(best_row[column]) for column in ("AUC", "AUC low", "AUC high"))
    assert interval == report.results.interval(LATEX_NAME, "auc")


def test_comparison_csv_is_relative_to_first_model(report):
    models = report.results.models
    expected_improvement = models[LATEX_NAME].scores["accuracy"] / models["weak"].scores["accuracy"] - 1
    best_row = read_csv_rows(report.directory / "tables/comparison.csv")[0]
    assert float(best_row["Accuracy improvement"]) == pytest.approx(expected_improvement)
    assert float(best_row["Speed-up"]) == pytest.approx(1.5 / 5)


def test_search_csv_has_final_fitness_and_test_loss(report):
    expected_error_rate = 1 - report.results.models["weak"].scores["accuracy"]
    first_row = read_csv_rows(report.directory / "tables/search.csv")[0]
    assert float(first_row["Last generation"]) == pytest.approx(0.1)
    assert float(first_row["Held out"]) == pytest.approx(expected_error_rate)


def test_convergence_chart_for_distillation_prints_test_loss_as_text(make_results):
    (model,) = make_results({"tiny": 0.1}, with_search=True).models.values()
    model.settings = asdict(Recipe(swarm="ssa"))  # the default fitness selects distillation
    for fold in model.folds:
        fold.history = [0.03, 0.01]
    test_loss = ClassificationSections().compute_test_loss(model)
    (axes,) = create_convergence_chart([model]).figure.axes
    _, y_max = axes.get_ylim()
    assert y_max < 0.04 < test_loss
    assert [text.get_text() for text in axes.texts] == [f"{test_loss:.3f}"]


def test_names_are_escaped_in_every_format(report):
    assert not re.search("<[bius]>", report.page)
    assert HTML_NAME in unescape(report.page)
    assert {NON_LATIN_NAME, HTML_NAME} <= read_svg_texts(report.directory / "figures/confusion.svg")
    assert LATEX_NAME in read_svg_texts(report.directory / "figures/roc.svg")
    assert {LATEX_NAME, "bell  "} <= read_svg_texts(report.directory / "figures/selection.svg")
    assert read_csv_rows(report.directory / "tables/results.csv")[1]["Model"] == f"'{FORMULA_NAME}"
    latex_table = (report.directory / "tables/results.tex").read_text()
    assert r"\_cost \$\textbackslash{}frac\{\$ 5\% & " in latex_table


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_tables_compile(report, tmp_path):
    column = ReportColumn("#1", ["a", "[b]", "*c", r"\end{tabular} ~^|<>&"])
    ReportTable("symbols", "", [column]).save(tmp_path)
    shutil.copy(report.directory / "tables/results.tex", tmp_path)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}"
        r"\begin{document}\input{symbols}\input{results}\end{document}"
    )
    command = ["pdflatex", "-interaction=batchmode", "paper"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0


def test_every_attachment_path_matches_reserved_pattern(report):
    paths = [path.relative_to(report.directory).as_posix() for path in report.directory.glob("*/*")]
    assert paths
    assert [path for path in paths if not REPORT_ATTACHMENT_PATTERN.fullmatch(path)] == []


def test_new_report_removes_stale_figures_and_keeps_user_files(report, make_results, tmp_path):
    directory = shutil.copytree(report.directory, tmp_path / "out")
    user_file = directory / "figures/custom.svg"
    user_file.write_text("custom")
    results = make_results({"ELM": 0}, splitting=Splitting(holdout=0.3, repeats=1))
    page = write_report(results, directory).read_text()
    assert "ELM is not shown to do better than chance." in page
    page_without_images = re.sub('src="[^"]*"', "", page)
    assert not re.search(r"\bnan\b", page_without_images)
    assert not (directory / "figures/convergence.svg").exists()
    assert user_file.read_text() == "custom"


def test_report_on_several_datasets_ranks_models_and_prefixes_files(make_results, make_samples, tmp_path):
    studies = [
        make_results({"a": 1, "b": 3, "unranked": 2}, make_samples("../first")),
        make_results({"a": 1, "b": 3}, make_samples("second", classes=["x", "y", "z"])),
    ]
    assert "Across 2 data sets the models cannot be told apart" in write_report(studies, tmp_path).read_text()
    ranks = {row["Model"]: row["Mean rank"] for row in read_csv_rows(tmp_path / "tables/data_sets.csv")}
    assert ranks == {"b": "1.0", "a": "2.0", "unranked": ""}
    assert [row["Class"] for row in read_csv_rows(tmp_path / "tables/set2_classes.csv")] == ["x", "y", "z"]
    assert {"x", "y", "z"} <= read_svg_texts(tmp_path / "figures/set2_roc.svg")


def test_sweep_points_are_excluded_from_results_table(make_results):
    results = make_results({"nested": 1, "10": 5, "20": 1})
    for name in ("10", "20"):
        sweep_point = {"hidden": int(name)}
        results.models[name] = replace(results.models[name], sweep_point=sweep_point, sweep_name="nested")
    for fold in results.models["nested"].folds:
        fold.tuned_settings = {"hidden": 20}
    tables = build_attachments(results, ReportTable)
    assert tables["results"].columns[0].values == ["nested"]
    setting_column, fold_count_column = tables["sweep1"].columns[:2]
    assert setting_column.values == ["10", "20"]
    assert fold_count_column.values == [0, 10]


def test_charts_of_sixteen_models_have_six_colors_and_no_clipped_text(make_results, make_samples):
    signal_by_model = {
        f"A network with a really rather long name, number {index}": index / 8 for index in range(16)
    }
    samples = make_samples(classes=["No finding at all", "Haemorrhage"])
    charts = build_attachments(make_results(signal_by_model, samples, with_search=True), Chart)
    colored_lines = charts["roc"].figure.axes[0].lines[:6]
    assert len({line.get_color() for line in colored_lines}) == 6
    with use_report_style():
        for name, chart in charts.items():
            content_box = chart.figure.get_tightbbox()
            assert min(content_box.min) >= -0.01, name
            assert (content_box.max <= chart.figure.get_size_inches() + 0.01).all(), name


def test_many_classes_with_two_patient_class_gives_pooled_scores(make_results, make_samples):
    indices = np.arange(400)
    is_first_class = indices % 40 == 0
    groups = np.where(is_first_class, indices // 200 * 200, indices)
    samples = make_samples(classes=[f"c{index}" for index in range(40)], row_count=400, groups=groups)
    tables = build_attachments(make_results({"a": 3}, samples), ReportTable)
    assert "Pooled" in tables["results"].caption
    assert sum(tables["confusion"].columns[-1].values) == 2 * 400  # each sample is tested in two repeats


def test_unwritable_output_directory_raises_with_its_path(make_results, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot write in .*file"):
        write_report(make_results({"a": 1}), tmp_path / "file")
