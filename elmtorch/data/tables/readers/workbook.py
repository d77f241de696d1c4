"""Reader of one sheet of an Excel or OpenDocument workbook."""

import re
import zipfile
from io import BytesIO
from posixpath import basename
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from elmtorch.data.tables.layout import Grid, find_blank_rows
from elmtorch.data.tables.table import UNEVALUATED_FORMULA, validate_file_size
from elmtorch.data.text import format_truncated_list, normalize_names
from elmtorch.utils.errors import InputError, format_setting

# Some libraries store 0 as the result of every formula. This many zeros and no other result indicate that.
MIN_PLACEHOLDER_RESULTS = 5
_WORKBOOK_MEMBER = "xl/workbook.xml"


def read_sheet(
    content: bytes, name: str, requested_sheet: str | int | None, stored_sheet: str | int | None
) -> tuple[Grid, str, list[str]]:
    """Return a sheet's cells, its name, and warnings about hidden rows and columns.

    Args:
        content: The workbook's bytes.
        name: The file's name, for messages.
        requested_sheet: The sheet's name, or its position from 1. None selects the only one with a table.
        stored_sheet: The sheet of a model's training file, which is selected if several contain a table.
    """
    has_merge_support = b"opendocument" not in content[:100]
    try:
        archive = zipfile.ZipFile(BytesIO(content)) if content.startswith(b"PK") else None
        validate_file_size(sum(member.file_size for member in archive.infolist()) if archive else 0, name)
        workbook = CalamineWorkbook.from_filelike(BytesIO(content))
        if requested_sheet is None:
            sheet_name = _find_table_sheet(workbook, name, stored_sheet)
        else:
            sheet_name = _find_requested_sheet(workbook, name, requested_sheet)
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=has_merge_support)
        cells = pd.DataFrame(sheet.to_python(), dtype=object)
        sheet_xml = _parse_sheet_xml(archive, sheet_name) if archive else None
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise InputError(f"{name} cannot be read as a workbook: {error}. Save it again.") from None
    row_offset, column_offset = sheet.start or (0, 0)
    row_count, column_count = cells.shape
    cells.index = pd.RangeIndex(row_offset + 1, row_offset + 1 + row_count, name="row")
    if sheet_xml is not None:
        for row_number, sheet_column in _find_unevaluated_formulas(sheet_xml):
            if row_number in cells.index and 0 <= sheet_column - column_offset < column_count:
                cells.loc[row_number, sheet_column - column_offset] = UNEVALUATED_FORMULA
    merged_ranges = sheet.merged_cell_ranges if has_merge_support else None
    for (first_row, sheet_column), (last_row, _) in merged_ranges or []:
        row = first_row - row_offset
        column = sheet_column - column_offset
        if 0 <= row < row_count and 0 <= column < column_count:
            cells.iloc[row : last_row - row_offset + 1, column] = cells.iloc[row, column]
    cells = cells[~find_blank_rows(cells)]
    warnings = [] if sheet_xml is None else _describe_hidden_cells(sheet_xml, cells, column_offset)
    return Grid(cells), sheet_name, warnings


def _parse_sheet_xml(archive: zipfile.ZipFile, sheet_name: str) -> ElementTree.Element | None:
    """Parse an .xlsx sheet if it has formulas or hidden cells, neither of which calamine reports."""
    if _WORKBOOK_MEMBER not in archive.namelist():
        return None
    sheets = ElementTree.fromstring(archive.read(_WORKBOOK_MEMBER)).iterfind(".//{*}sheet")
    sheet = next(element for element in sheets if element.get("name") == sheet_name)
    relationship_id = next(value for attribute, value in sheet.items() if attribute.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(
        element.get("Target", "") for element in relationships if element.get("Id") == relationship_id
    )
    xml = archive.read(next(member for member in archive.namelist() if basename(member) == basename(target)))
    return ElementTree.fromstring(xml) if re.search(rb'[<:]f[ >]|hidden="[1t]', xml) else None


def _find_unevaluated_formulas(sheet_xml: ElementTree.Element) -> list[tuple[int, int]]:
    """Return the row number (from 1) and column index (from 0) of each formula without a stored result."""
    formulas = [cell for cell in sheet_xml.iterfind(".//{*}c") if cell.find("{*}f") is not None]
    results = [
        cell.findtext("{*}v") or ("text" if cell.get("t") in ("str", "inlineStr") else "")
        for cell in formulas
    ]
    are_placeholders = len(results) >= MIN_PLACEHOLDER_RESULTS and set(results) == {"0"}
    references = (
        re.fullmatch(r"([A-Z]+)([0-9]+)", cell.get("r", ""))
        for cell, result in zip(formulas, results, strict=True)
        if are_placeholders or not result
    )
    return [(int(reference[2]), _get_column_index(reference[1])) for reference in references if reference]


def _get_column_index(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1])) - 1


def _describe_hidden_cells(
    sheet_xml: ElementTree.Element, cells: pd.DataFrame, column_offset: int
) -> list[str]:
    def find_hidden(tag: str) -> list[ElementTree.Element]:
        elements = sheet_xml.iterfind(f".//{{*}}{tag}")
        return [element for element in elements if element.get("hidden") in ("1", "true")]

    spans = [
        range(int(element.get("min", 0)), int(element.get("max", 0)) + 1) for element in find_hidden("col")
    ]
    column_numbers = range(column_offset + 1, column_offset + 1 + cells.shape[1])
    hidden_numbers = {
        "row": cells.index.intersection(
            [int(element.get("r", 0)) for element in find_hidden("row")]
        ).tolist(),
        "column": [number for number in column_numbers if any(number in span for span in spans)],
    }
    return [
        f"{len(numbers):,} hidden {axis}(s) were read as data: {axis} {format_truncated_list(numbers)}. "
        "Delete any that are not data."
        for axis, numbers in hidden_numbers.items()
        if numbers
    ]


def _find_requested_sheet(workbook: CalamineWorkbook, name: str, requested_sheet: str | int) -> str:
    sheet_names = workbook.sheet_names
    names_by_key = {str(position): sheet_name for position, sheet_name in enumerate(sheet_names, 1)}
    names_by_key |= dict(zip(normalize_names(sheet_names), sheet_names, strict=True))
    (key,) = normalize_names([requested_sheet])
    if key not in names_by_key:
        raise InputError(
            f"{name} has no sheet {requested_sheet!r}. Its sheets are: "
            f"{format_truncated_list(sheet_names, 20)}."
        )
    return names_by_key[key]


def _find_table_sheet(workbook: CalamineWorkbook, name: str, stored_sheet: str | int | None) -> str:
    """Return the only visible sheet with several rows and columns, ignoring sheets of notes."""
    sheets = [
        workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
        for metadata in workbook.sheets_metadata
        if metadata.typ == SheetTypeEnum.WorkSheet and metadata.visible == SheetVisibleEnum.Visible
    ]
    candidates = [sheet.name for sheet in sheets if min(sheet.height, sheet.width) > 1]
    candidates = candidates or [sheet.name for sheet in sheets if sheet.height]
    if not candidates:
        raise InputError(f"{name} is empty.")
    if stored_sheet in candidates:
        return str(stored_sheet)
    if len(candidates) > 1:
        raise InputError(
            f"Several sheets of {name} contain a table: {format_truncated_list(candidates, 20)}. "
            f"Choose one with {format_setting('sheet')}."
        )
    return candidates[0]
