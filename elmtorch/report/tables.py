"""A table of the report, and its conversion to formatted cells, CSV and LaTeX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple

from elmtorch.evaluation.statistics import Interval
from elmtorch.report.formatting import MISSING_VALUE, escape_latex
from elmtorch.utils.csv import write_csv
from elmtorch.utils.filesystem import atomic_write


class Link(NamedTuple):
    """The text of a link, and the ID of the element on the page that it leads to."""

    text: str
    anchor: str


class Cell(NamedTuple):
    """A formatted value, any confidence interval to print below it, and any links that replace it."""

    text: str
    interval: str = ""
    links: Sequence[Link] = ()


@dataclass
class ReportColumn:
    """One column of a ``ReportTable``.

    Attributes:
        title: The header. It is also the CSV column name, which users' scripts depend on.
        values: Strings, numbers or ``Interval`` objects. None and NaN are shown as a dash.
        formatter: The function that formats one number. None marks a text column.
        links: For each value, the links that the page shows in its place.
    """

    title: str
    values: Sequence[Any]
    formatter: Callable[[float], str] | None = None
    links: Sequence[Sequence[Link]] | None = None

    @property
    def is_numeric(self) -> bool:
        return self.formatter is not None

    def format_cells(self) -> list[Cell]:
        """Return one formatted cell for each value."""
        cells = [self._format_cell(value) for value in self.values]
        if self.links is None:
            return cells
        return [cell._replace(links=links) for cell, links in zip(cells, self.links, strict=True)]

    def to_csv_columns(self) -> list[tuple[str, Sequence[Any]]]:
        """Return ``(title, unrounded values)`` pairs: three for a column of intervals, else one."""
        if not isinstance(self.values[0], Interval):
            return [(self.title, self.values)]
        means, lows, highs = zip(*self.values, strict=True)
        return [(self.title, means), (f"{self.title} low", lows), (f"{self.title} high", highs)]

    def _format_cell(self, value: Any) -> Cell:
        if not isinstance(value, Interval):
            return Cell(self._format_value(value))
        mean, low, high = map(self._format_value, value)
        return Cell(mean) if isnan(value.low) else Cell(mean, f"{low} to {high}")

    def _format_value(self, value: Any) -> str:
        if value is None:
            return MISSING_VALUE
        if self.formatter is None:
            return str(value)
        return MISSING_VALUE if isnan(value) else self.formatter(value)


@dataclass
class ReportTable:
    """A table that is shown on the page and saved as CSV and LaTeX.

    Attributes:
        name: The stem of its file names.
        title: The heading on the page.
        columns: Columns of equal length.
        caption: The text below the table.
        is_collapsed: Whether the page hides the table until its title is clicked.
    """

    name: str
    title: str
    columns: list[ReportColumn]
    caption: str = ""
    is_collapsed: bool = False

    def format_rows(self) -> list[tuple[Cell, ...]]:
        """Return the formatted cells, row by row."""
        return list(zip(*(column.format_cells() for column in self.columns), strict=True))

    def save(self, directory: Path) -> None:
        """Write ``NAME.csv`` and ``NAME.tex``.

        Args:
            directory: The output directory.
        """
        csv_columns = [csv_column for column in self.columns for csv_column in column.to_csv_columns()]
        titles, column_values = zip(*csv_columns, strict=True)
        write_csv(directory / f"{self.name}.csv", titles, zip(*column_values, strict=True))
        with atomic_write(directory / f"{self.name}.tex") as file:
            file.write(self._format_latex().encode())

    def _format_latex(self) -> str:
        alignment = "".join("r" if column.is_numeric else "l" for column in self.columns)
        lines = [
            r"% Needs \usepackage{booktabs}, and XeLaTeX or LuaLaTeX for names in other scripts than Latin.",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            _format_latex_row([Cell(column.title) for column in self.columns]),
            r"\midrule",
            *map(_format_latex_row, self.format_rows()),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"


def _format_latex_row(cells: Sequence[Cell]) -> str:
    return " & ".join(map(_format_latex_cell, cells)) + r" \\"


def _format_latex_cell(cell: Cell) -> str:
    if not cell.interval:
        return escape_latex(cell.text)
    return rf"\shortstack[r]{{{escape_latex(cell.text)} \\ \scriptsize {escape_latex(cell.interval)}}}"
