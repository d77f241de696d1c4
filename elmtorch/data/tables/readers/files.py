"""Decompression of a table file, and dispatch to the reader of its format."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import IO, Any

import chardet
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from elmtorch.data.tables.layout import Grid, extract_matrix, extract_table
from elmtorch.data.tables.readers.arff import read_arff
from elmtorch.data.tables.readers.delimited import read_delimited
from elmtorch.data.tables.readers.memory import read_dataframe
from elmtorch.data.tables.readers.statistical import STATISTICAL_FORMATS, read_statistical
from elmtorch.data.tables.readers.workbook import read_sheet
from elmtorch.data.tables.table import Table, validate_column_count, validate_file_size
from elmtorch.data.tables.transposition import transpose_matrix, transpose_table
from elmtorch.data.text import ENCODINGS, normalize_names
from elmtorch.dictionary import FileFormat
from elmtorch.utils.errors import InputError, format_setting

MAX_PARQUET_CELLS = 1_000_000_000
TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat")
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".arff", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, *STATISTICAL_FORMATS)
DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # ZIP and OLE containers
_UNICODE_ENCODINGS = [encoding for encoding in ENCODINGS if encoding.startswith("utf")]
_BLOCK_BYTES = 2**24


def is_table_path(path: Path) -> bool:
    """Return whether ``path`` has a table's suffix, and is not a hidden file or a workbook's lock file.

    Args:
        path: The path to test. The file is not opened.
    """
    suffix = _strip_compression_suffix(path).suffix.lower()
    return suffix in TABLE_SUFFIXES and not path.name.startswith((".", "~$"))


def read_table(
    path: Path,
    file_format: FileFormat,
    stored_format: FileFormat | None = None,
    expected_names: Sequence[str] = (),
) -> Table:
    """Read a table file. The result's ``file_format`` is the one for a model to store.

    Args:
        path: The file, which may be compressed.
        file_format: The options that the user stated.
        stored_format: The format of a model's training file. It applies where this file is compatible.
        expected_names: Column names that identify the header row, if they occur.
    """
    content, path = _read_bytes(path)
    stored_format = stored_format or FileFormat()
    name = path.name
    suffix = path.suffix.lower()
    parsed: Grid | Table
    sheet = None
    encoding = file_format.encoding
    notes = []
    warnings: list[str] = []
    if content.startswith(_WORKBOOK_SIGNATURES):
        parsed, sheet, warnings = read_sheet(content, name, file_format.sheet, stored_format.sheet)
        notes.append(f"Sheet: {sheet}.")
    elif file_format.sheet is not None:
        raise InputError(
            f"{format_setting('sheet', file_format.sheet)} is set, but {name} is not a workbook."
        )
    elif suffix in PARQUET_SUFFIXES:
        parsed = _read_parquet(content, name)
    elif suffix in STATISTICAL_FORMATS:
        parsed = read_statistical(content, path, encoding)
    else:
        text, encoding = _decode_text(content, name, encoding, stored_format.encoding)
        parsed = read_arff(text, name) if suffix == ".arff" else read_delimited(text, name)
        if encoding.lower().startswith("utf") or content.isascii():
            encoding = None
        else:
            notes.append(f"Encoding: {encoding}.")
        if encoding not in (None, file_format.encoding, stored_format.encoding):
            warnings.append(
                f"{name} was decoded as {encoding}. If its text is garbled, set {format_setting('encoding')}."
            )
    table = _apply_layout(parsed, name, file_format, stored_format, normalize_names(expected_names))
    table.file_format = replace(table.file_format, encoding=encoding, sheet=sheet)
    table.notes[:0] = notes
    table.warnings[:0] = warnings
    return table


def _apply_layout(
    parsed: Grid | Table,
    name: str,
    file_format: FileFormat,
    stored_format: FileFormat,
    expected_keys: list[str],
) -> Table:
    """Locate the header, and transpose if the samples are in columns."""
    header = stored_format.header if file_format.header is None else file_format.header
    is_transposed = file_format.transpose
    if is_transposed is None and stored_format.transpose:
        # New samples may have either orientation: a matrix lists the model's features in its first column.
        cells = parsed.cells if isinstance(parsed, Grid) else parsed.frame
        row_keys = normalize_names(cells.iloc[:, 0])
        is_transposed = len(set(row_keys).intersection(expected_keys)) > 1
    if isinstance(parsed, Table):
        table = transpose_table(parsed) if is_transposed else parsed
    elif is_transposed:
        matrix, notes = extract_matrix(parsed, name, header)
        table = transpose_matrix(matrix, name, has_semicolons=parsed.delimiter == ";")
        table.notes[:0] = notes
    else:
        table = extract_table(parsed, name, header, expected_keys)
    table.file_format = FileFormat(header=header, transpose=is_transposed or None)
    return table


def _decode_text(content: bytes, name: str, encoding: str | None, stored: str | None) -> tuple[str, str]:
    """Return the text with universal newlines, and its encoding: the stated one, else chardet's."""
    candidates = [*_UNICODE_ENCODINGS, stored] if stored else ENCODINGS
    try:
        encoding = (
            encoding
            or chardet.detect(
                content, max_bytes=len(content), include_encodings=candidates, compat_names=False
            )["encoding"]
        )
        if encoding is None:
            raise InputError(f"{name} is not text. Save it as CSV (UTF-8).")
        return TextIOWrapper(BytesIO(content), encoding).read().removeprefix("\ufeff"), encoding
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{name} is not text in {encoding} ({error}). Set {format_setting('encoding')} to its encoding."
        ) from None


def _strip_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in (*DECOMPRESSORS, ".zip") else path


def _read_bytes(path: Path) -> tuple[bytes, Path]:
    """Return the decompressed content, and the path that the decompressed file would have."""
    inner_path = _strip_compression_suffix(path)
    suffix = path.suffix.lower()
    try:
        validate_file_size(path.stat().st_size, path.name)
        if suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                members = [member for member in archive.namelist() if is_table_path(Path(member))]
                if len(members) != 1:
                    raise InputError(f"{path.name} contains {len(members)} tables; expected 1. Extract it.")
                content = _read_within_limit(archive.open(members[0]), path.name)
            inner_path = path.with_name(Path(members[0]).name)
        elif inner_path.suffix and inner_path.suffix.lower() not in TABLE_SUFFIXES:
            raise InputError(
                f"{path.name} is not in a supported table format. Save it as one of: "
                f"{' '.join(TABLE_SUFFIXES)}."
            )
        elif suffix in DECOMPRESSORS:
            content = _read_within_limit(DECOMPRESSORS[suffix](path), path.name)
        else:
            content = path.read_bytes()
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"Could not read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not content:
        raise InputError(f"{path.name} is empty.")
    return content, inner_path


def _read_within_limit(stream: IO[bytes], name: str) -> bytes:
    """Read and close a stream, checking the size limit after each block."""
    blocks: list[bytes] = []
    with stream:
        while block := stream.read(_BLOCK_BYTES):
            validate_file_size(len(blocks) * _BLOCK_BYTES + len(block), name)
            blocks.append(block)
    return b"".join(blocks)


def _read_parquet(content: bytes, name: str) -> Table:
    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
        validate_column_count(file.metadata.num_columns, name)
        cell_count = file.metadata.num_rows * file.metadata.num_columns
        if cell_count > MAX_PARQUET_CELLS:
            raise InputError(f"{name} has {cell_count:,} cells; the limit is {MAX_PARQUET_CELLS:,}.")
        table = read_dataframe(file.read().to_pandas(), name)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} cannot be read as Parquet: {error}") from None
    table.frame.index = pd.RangeIndex(1, len(table.frame) + 1, name="row")
    return table
