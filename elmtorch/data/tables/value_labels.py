"""Interpretation of the value labels of SPSS, Stata and SAS columns."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import Diagnostic, Resolution
from elmtorch.data.text import TEXT_DTYPE, normalize_text

MIN_LABELLED_FRACTION = 0.8  # of a categorical column; a scale is labelled only at its anchors
MIN_RECODED_VALUES = 10  # with fewer, a numbering such as 1 = "10 mg", 2 = "50 mg" denotes categories
_NUMBER_PATTERN = re.compile(r"(?:(?<!\w)-)?[0-9]+(?:[.,][0-9]+)?")
_NONRESPONSE_PATTERN = re.compile(
    r"(?i)\b(refus|declin|missing|unknown|skipped|inapplicable|invalid|blank\b|n/?a\b|dk\b"
    r"|no (answer|response|data)|(do not|don.?t|does not|doesn.?t) (know|apply|remember)|prefer not"
    r"|not (applicable|answered|asked|ascertained|available|done|known|measured|recorded|reported|stated"
    r"|sure))"
)
_SENTINEL_PATTERN = re.compile(r"9*[6-9]|9+[0-9]\.[0-9]|9+\.9+|99+[0-9]|66+|77+|88+")


class LabelInference(NamedTuple):
    """How to read a column that has value labels.

    Attributes:
        type: "numeric" if the codes are the values, "categorical" if the labels are.
        missing_codes: The codes that stand for a missing value, including those that no cell has.
        question: Set if a labelled code could be either a real value or a missing one.
    """

    type: Literal["numeric", "categorical"]
    missing_codes: list[str]
    question: Diagnostic | None = None


def infer_labelled_column(cells: pd.Series, labels: Mapping[str, str]) -> LabelInference:
    """Decide whether a labelled column is numeric or categorical, and which of its codes mean missing.

    Args:
        cells: The raw codes.
        labels: The label of each code, as in ``Table.value_labels``. A label may be empty.
    """
    code_numbers = pd.to_numeric(pd.Series(list(labels), dtype=object), errors="coerce")
    numbers = pd.to_numeric(cells, errors="coerce")
    if code_numbers.isna().any() or (numbers.isna() & (normalize_text(cells) != "").to_numpy()).any():
        return LabelInference("categorical", [])
    codes = dict(zip(code_numbers.astype(float), labels, strict=True))
    label_by_value = {value: labels[code] for value, code in codes.items()}
    nonresponses = {value for value, label in label_by_value.items() if _is_nonresponse(value, label)}
    responses = {value: label for value, label in label_by_value.items() if value not in nonresponses}
    value_counts = numbers[~numbers.isin(nonresponses)].value_counts().sort_index()
    if not _are_quantities(responses) and _are_categories(value_counts, responses):
        # Within the sequence of codes, "Refused" may be an outcome, as it is for a treatment.
        missing = [
            value for value in nonresponses if value < 0 or not _continues_sequence(value, responses, codes)
        ]
        return LabelInference("categorical", [codes[value] for value in sorted(missing)])
    sentinels, outliers = _classify_labelled_values(value_counts.index.to_numpy(float), responses)
    missing_codes = [codes[value] for value in sorted(nonresponses.union(sentinels))]
    question = (
        _make_question(cells, numbers, {value: codes[value] for value in outliers}, labels)
        if outliers
        else None
    )
    return LabelInference("numeric", missing_codes, question)


def apply_value_labels(cells: pd.Series, labels: Mapping[str, str]) -> pd.Series:
    """Return a column as text, with each code replaced by its label unless that is absent or empty.

    Args:
        cells: The raw codes.
        labels: The label of each code.
    """
    indices, distinct = pd.factorize(cells, use_na_sentinel=False)
    texts = pd.array([labels.get(code) or code for code in normalize_text(pd.Series(distinct))], TEXT_DTYPE)
    return pd.Series(texts.take(indices), cells.index, name=cells.name)


def _is_nonresponse(value: float, label: str) -> bool:
    """As the lowest grade of a clinical scale, "No response" or "Declined" is a finding."""
    is_anchor = value in (0, 1) and re.search("(?i)no response|declin", label)
    return not is_anchor and _NONRESPONSE_PATTERN.search(label) is not None


def _find_numbers(label: str) -> list[float]:
    return [float(text.replace(",", ".")) for text in _NUMBER_PATTERN.findall(label)]


def _are_quantities(labels: Mapping[float, str]) -> bool:
    """Detect labels that mostly state one number with the same unit, such as "45 years"."""
    templates = {value: _NUMBER_PATTERN.sub("#", label).lower() for value, label in labels.items()}
    template, count = Counter(templates.values()).most_common(1)[0] if labels else ("", 0)
    if template.count("#") != 1 or count <= len(labels) / 2 or count < 2:
        return False
    values = sorted(value for value in labels if templates[value] == template)
    stated = np.array([_find_numbers(labels[value])[0] for value in values])
    if not template.startswith("#"):  # "Age 45" is a quantity, but "Site 1" starts a numbering
        return (
            count >= MIN_RECODED_VALUES
            and (values[0] != 1 or "age" in template.split())
            and stated.tolist() == values
        )
    slopes = np.diff(stated) / np.diff(values)
    is_linear_recoding = (
        count >= MIN_RECODED_VALUES and np.median(slopes) > 0 and np.allclose(slopes, slopes[0])
    )
    return bool((stated == values).all() or is_linear_recoding)


def _are_categories(value_counts: pd.Series, labels: Mapping[float, str]) -> bool:
    # Most values have a label, or most rows do and the other values are a few codes outside the labels.
    is_labelled = value_counts.index.isin(list(labels))
    if len(labels) < 2 or not is_labelled.any():
        return bool(labels) and len(value_counts) <= 2 and is_labelled.any()
    unlabelled = value_counts.index[~is_labelled]
    is_between_labels = (unlabelled > min(labels)) & (unlabelled < max(labels))
    has_stray_codes = (
        len(unlabelled) <= len(labels)
        and not is_between_labels.any()
        and value_counts[is_labelled].sum() >= MIN_LABELLED_FRACTION * value_counts.sum()
    )
    # Five values with an unlabelled one between the anchors are a scale, so the comparison is strict.
    return bool(is_labelled.mean() > MIN_LABELLED_FRACTION or has_stray_codes)


def _continues_sequence(value: float, responses: Mapping[float, str], codes: Mapping[float, str]) -> bool:
    """Return whether consecutive labelled codes connect ``value`` to a response code."""
    for step in (-1, 1):
        neighbor = value + step
        while neighbor in codes and neighbor not in responses:
            neighbor += step
        if neighbor in responses:
            return True
    return False


def _classify_labelled_values(
    values: np.ndarray, labels: Mapping[float, str]
) -> tuple[list[float], list[float]]:
    """Return the labelled values of a numeric column that are sentinels, and those that are undecided.

    The others are real: scale anchors, and top-coded values whose label states the number.
    """
    candidates = [
        value for value, label in labels.items() if label and value and not _states_value(label, value)
    ]
    measurements = np.setdiff1d(values, candidates)
    if len(measurements) == 0:
        return [], []
    low = measurements.min()
    high = measurements.max()
    # The scale extends over the labelled values that adjoin it.
    while high + 1 in labels:
        high += 1
    while low - 1 in labels and (low > 0 or 1 - low in labels):
        low -= 1
    sentinels = []
    outliers = []
    for value in candidates:
        gap = max(low - value, value - high)
        is_sentinel_like = _SENTINEL_PATTERN.fullmatch(f"{value:.12g}") is not None
        if (value < 0 <= low and -value not in labels) or (is_sentinel_like and gap > 0):
            sentinels.append(value)
        elif value in values and gap > high - low > 0:
            outliers.append(value)
    return sentinels, outliers


def _states_value(label: str, value: float) -> bool:
    # A top code may differ from its label by one, as 90 does from "Over 89".
    return any(abs(number - value) <= 1 for number in _find_numbers(label))


def _make_question(
    cells: pd.Series, numbers: pd.Series, codes: Mapping[float, str], labels: Mapping[str, str]
) -> Diagnostic:
    column = str(cells.name)
    listed = ", ".join(f"{code} ({labels[code]!r})" for code in codes.values())
    return Diagnostic(
        "labelled_outlier",
        f"Column {column!r} has the labelled value {listed}, far from its other values.",
        column,
        cells.index[numbers.isin(list(codes))].tolist(),
        [
            Resolution("it means missing", {"missing": [f"{column}={code}" for code in codes.values()]}),
            Resolution("it is a real value", {"keep": [column]}),
        ],
    )
