"""The manual's examples run, and its links resolve."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import pytest

from elmtorch.outcomes import OUTCOMES

ROOT = Path(__file__).parents[1]
SOURCE_FILES = sorted((ROOT / "elmtorch").rglob("*.py"))
PAGES = [ROOT / "README.md", ROOT / "data" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their examples run whole studies or exports, which tests/evaluation, tests/report and tests/io cover.
SLOW_PAGE_NAMES = {"comparing.md", "report.md", "shipping.md"}


def read_text(path):
    return path.read_text(encoding="utf-8")


def find_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", read_text(page), re.M | re.S)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_text(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.slow if page.name in SLOW_PAGE_NAMES else ())
        for page in PAGES
        if find_python_blocks(page)
    ],
)
def test_python_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: OUTCOMES.pop("counts", None))
    namespace = {"__name__": __name__}
    for block in find_python_blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize(
    "path", [path for path in SOURCE_FILES if ">>>" in read_text(path)], ids=lambda path: path.name
)
def test_docstring_examples_pass(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    failure_count, example_count = doctest.testmod(module)
    assert failure_count == 0 < example_count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_text(page)):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target)


def test_api_reference_matches_the_docstrings():
    format_page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["format_page"]
    assert read_text(ROOT / "docs" / "api.md") == format_page()
