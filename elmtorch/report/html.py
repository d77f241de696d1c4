"""Output of the HTML report, and of a file for each figure and table."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from elmtorch.evaluation.output import REPORT_FILE, REPORT_PATTERNS
from elmtorch.evaluation.results import Results
from elmtorch.report.blocks import Attachment, Chapter
from elmtorch.report.chapters import APPENDIX_TITLES, build_chapters
from elmtorch.report.figures.base import Chart, use_report_style
from elmtorch.report.tables import ReportTable
from elmtorch.utils.errors import InputError
from elmtorch.utils.filesystem import atomic_write
from elmtorch.utils.outputs import open_output_directory


def write_report(results: Results | Sequence[Results], folder: str | Path) -> Path:
    """Write ``report.html``, ``figures/`` and ``tables/`` to a directory, and return the path of the page.

    The page is self-contained. An earlier report in the directory is replaced, with its figures and tables.
    A file that elmtorch did not write, or that was modified since, is never replaced.

    Args:
        results: The results of a study on one data set, or on each of several.
        folder: The output directory.
    """
    studies = [results] if isinstance(results, Results) else list(results)
    if not studies:
        raise InputError(f"results must contain at least one Results object; got {results!r}.")
    with open_output_directory(folder, "study", patterns=REPORT_PATTERNS, overwrite=True) as output:
        with use_report_style():
            chapters = build_chapters(studies)
            attachments = [attachment for chapter in chapters for attachment in chapter.attachments]
            output.reserve(REPORT_FILE, *_iter_relative_paths(attachments))
            svg_by_name = _save_attachments(attachments, output.directory)
        page_path = output.directory / REPORT_FILE
        _write_bytes(page_path, _render_page(chapters, svg_by_name))
        output.remove_stale(*REPORT_PATTERNS)
    return page_path


def _iter_relative_paths(attachments: list[Attachment]) -> Iterator[str]:
    for attachment in attachments:
        if isinstance(attachment, ReportTable):
            yield f"tables/{attachment.name}.csv"
            yield f"tables/{attachment.name}.tex"
        else:
            yield f"figures/{attachment.name}.svg"
            yield f"figures/{attachment.name}.pdf"


def _save_attachments(attachments: list[Attachment], directory: Path) -> dict[str, bytes]:
    """Save every chart and table, and return the SVG of each chart by name."""
    svg_by_name = {}
    for attachment in attachments:
        if isinstance(attachment, ReportTable):
            attachment.save(directory / "tables")
        else:
            svg = attachment.render("svg")
            _write_bytes(directory / "figures" / f"{attachment.name}.svg", svg)
            _write_bytes(directory / "figures" / f"{attachment.name}.pdf", attachment.render("pdf"))
            svg_by_name[attachment.name] = svg
    return svg_by_name


def _render_page(chapters: list[Chapter], svg_by_name: dict[str, bytes]) -> bytes:
    environment = Environment(
        loader=PackageLoader("elmtorch.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    environment.tests["chart"] = lambda block: isinstance(block, Chart)
    environment.tests["table"] = lambda block: isinstance(block, ReportTable)
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    template = environment.get_template("report.html")
    page = template.render(chapters=chapters, svg_by_name=svg_by_name, appendix_titles=APPENDIX_TITLES)
    return page.strip().encode(errors="backslashreplace")


def _write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
