"""Reader of Weka's ARFF format. SciPy's reader supports neither string attributes nor non-ASCII text."""

import re
from collections.abc import Iterator

import pandas as pd

from elmtorch.data.tables.table import Table
from elmtorch.data.text import TEXT_DTYPE
from elmtorch.utils.errors import InputError

# Commas and white space separate tokens. A comment runs from an unquoted % to the end of the line.
_TOKEN_PATTERN = re.compile(r"""%.*|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[{}]|[^\s,{}%]+""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def read_arff(text: str, name: str) -> Table:
    """Parse dense, unweighted ARFF. Nominal attributes get the category dtype.

    Args:
        text: The file's content.
        name: The file's name, for messages.
    """
    lines = ((line_number, _tokenize_line(line)) for line_number, line in enumerate(text.split("\n"), 1))
    column_names, nominal_indices = _read_attributes(lines, name)
    rows = {}
    weights = set()
    for line_number, tokens in lines:
        if not tokens:
            continue
        if tokens[0] == "{":
            raise InputError(f"{name} is sparse ARFF, which is not supported. Save it as dense ARFF or CSV.")
        has_weight = tokens[-3:-2] == ["{"]
        weights.add(tokens[-2] if has_weight else "1")
        values = [_unquote_token(token) for token in (tokens[:-3] if has_weight else tokens)]
        if len(values) != len(column_names):
            raise InputError(
                f"Line {line_number} of {name} has {len(values)} value(s) for {len(column_names)} "
                "attributes. Quote values that contain a space or a comma, and write missing values as ?."
            )
        rows[line_number] = values
    if len(weights) > 1:
        raise InputError(f"The rows of {name} have weights, such as {{{max(weights)}}}. Remove them.")
    index = pd.Index(list(rows), name="line")
    frame = pd.DataFrame(list(rows.values()), index, range(len(column_names)), TEXT_DTYPE)
    frame = frame.astype(dict.fromkeys(nominal_indices, "category"))
    return Table(frame.set_axis(column_names, axis=1), name)


def _read_attributes(lines: Iterator[tuple[int, list[str]]], name: str) -> tuple[list[str], list[int]]:
    """Consume the lines through @data. Return the attribute names and the indices of the nominal ones."""
    column_names: list[str] = []
    nominal_indices = []
    for _, tokens in lines:
        keyword = tokens[0].lower() if tokens else ""
        if keyword == "@attribute" and len(tokens) > 2:
            if tokens[2] == "{":
                nominal_indices.append(len(column_names))
            column_names.append(_unquote_token(tokens[1]))
        elif keyword == "@data" and column_names:
            return column_names, nominal_indices
    raise InputError(f"{name} is not ARFF: expected @attribute lines followed by @data.")


def _tokenize_line(line: str) -> list[str]:
    return [token for token in _TOKEN_PATTERN.findall(line) if token[0] != "%"]


def _unquote_token(token: str) -> str:
    if len(token) < 2 or token[0] not in "'\"" or token[-1] != token[0]:
        return token
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1])
