"""The columns of sites, dates and subgroups, by which a study splits and scores its samples."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from elmtorch.data.context import Context
from elmtorch.data.diagnostics import Diagnostic
from elmtorch.data.tables.dates import parse_dates
from elmtorch.data.tables.design import TableDesign
from elmtorch.data.tables.encoder import encode_features
from elmtorch.data.tables.table import format_rows
from elmtorch.data.text import factorize_categories
from elmtorch.dictionary import ColumnEntry
from elmtorch.metrics.base import format_number
from elmtorch.utils.errors import InputError, format_setting

MAX_SITES = 200  # each site is a fold
MAX_SUBGROUPS = 50
MAX_NUMERIC_SUBGROUPS = 8  # a column with more distinct numbers is a measurement, and is cut into tertiles


def read_context(design: TableDesign) -> Context:
    """Read the site, the date and the subgroups of the design's current rows.

    Args:
        design: The table with its column roles.
    """
    reader = design.reader
    entry_by_name = {entry.name: entry for entry in design.dictionary.columns}
    subgroups = {
        name: _read_subgroups(design, entry_by_name[name]) for name in _find_subgroup_columns(design)
    }
    sites = None
    dates = None
    if site := design.dictionary.get_entry("site"):
        cells = reader.get_labelled_cells(site)
        _raise_if_missing(cells, factorize_categories(cells)[0] < 0, "site")
        sites = _read_levels(cells, MAX_SITES)
    if date := design.dictionary.get_entry("date"):
        assert date.date_format is not None
        cells = reader.get_cells(date)
        dates = parse_dates(cells, date.date_format)
        _raise_if_missing(cells, np.isnan(dates), "date")
    return Context(sites=sites, dates=dates, subgroups=subgroups)


def _find_subgroup_columns(design: TableDesign) -> list[str]:
    """Return the subgroup columns. A test set may lack one that the training set has."""
    requested = design.source.subgroups
    if design.is_for_model:
        absent = [name for name in requested if isinstance(name, str) and not design.table.match_column(name)]
        for name in absent:
            message = f"{design.table.name} has no column {name!r}, so its subgroups are not scored."
            design.warnings.append(Diagnostic("absent_subgroup", message))
        requested = [name for name in requested if name not in absent]
    return design.table.find_columns(requested, "subgroups")


def _raise_if_missing(cells: pd.Series, is_missing: np.ndarray, role: str) -> None:
    if is_missing.any():
        raise InputError(
            f"Column {cells.name!r} defines the splits, but has no {role} in "
            f"{format_rows(cells.index[is_missing])}, which holds "
            f"{str(cells[is_missing].fillna('').iloc[0])!r}. "
            f"Correct those rows, or exclude them with {format_setting('filter')}."
        )


def _read_levels(cells: pd.Series, max_levels: int, min_levels: int = 2) -> np.ndarray:
    codes, levels = factorize_categories(cells)
    if not min_levels <= len(levels) <= max_levels:
        raise InputError(
            f"Column {cells.name!r} has {len(levels):,} value(s), where {min_levels} to {max_levels} are "
            f"needed."
        )
    return np.array([*levels, "missing"])[codes]


def _read_subgroups(design: TableDesign, entry: ColumnEntry) -> np.ndarray:
    reader = design.reader
    entry = replace(entry, missing=[*entry.missing, *design.declarations.shared_missing])
    numbers = reader.get_numbers(entry)
    is_measurement = entry.type == "numeric" and not numbers.is_unparseable.any()
    if not is_measurement or len(np.unique(numbers.present)) <= MAX_NUMERIC_SUBGROUPS:
        min_levels = 0 if design.is_for_model else 2  # a test set may be all of one sex
        return _read_levels(reader.get_labelled_cells(entry), MAX_SUBGROUPS, min_levels)
    values = encode_features(reader, [entry], design.source.decimal).values[:, 0]
    cut_points = np.unique(np.nanquantile(values, [1 / 3, 2 / 3], method="lower"))
    bounds = list(map(format_number, cut_points))
    names = [
        f"up to {bounds[0]}",
        *(f"over {low}, up to {high}" for low, high in pairwise(bounds)),
        f"over {bounds[-1]}",
    ]
    return np.where(np.isnan(values), "missing", np.array(names)[cut_points.searchsorted(values)])
