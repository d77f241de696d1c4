"""The questions about patients that the data cannot settle, and the settings that answer them."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from elmtorch.data.diagnostics import Diagnostic, Resolution
from elmtorch.data.grouping.id_candidates import FILE_EXTENSION, Candidate, IdSource, Prior, create_candidate
from elmtorch.data.grouping.id_spans import FILL_DOWN, WHOLE_BY_PATTERN, TokenSpan, build_span_pattern
from elmtorch.data.text import format_truncated_list

# Short patterns for the usual spans. S stands for a separator, and E for the rest of a path.
_VALUE_TEMPLATES = ["^([^S]+)", "^(.+)S", "([^S]+)$", r"^([^0-9]*[0-9]+)"]
_PATH_TEMPLATES = ["([^/]+)E", "([^/S]+)[^/]*E", "([^/]+)S[^/]*E", "([^/S]+)E"]


def create_patient_question(
    candidate: Candidate, sample_noun: str, accepted: Sequence[Candidate] = ()
) -> Diagnostic:
    """Ask whether a grouping identifies patients.

    Args:
        candidate: The grouping in question.
        sample_noun: What one sample is: "row" or "image".
        accepted: The groupings that are certain, and must survive either answer.
    """
    source = candidate.source
    examples = format_truncated_list(map(repr, pd.unique(candidate.ids[candidate.ids != ""])), 3)
    subject = source.description[0].upper() + source.description[1:]
    counts = f"{len(candidate.groups):,} {sample_noun}s in {candidate.group_count:,} groups ({examples})"
    if candidate.span == FILL_DOWN:
        code = "id_on_first_row"
        message = f"{subject} may give each ID on its first row only, which would put the {counts}."
    elif candidate.is_part:
        code = "possible_patient_in_id"
        message = (
            f"{subject} has a repeated part, as in {describe_example(candidate)}, which puts the {counts}."
        )
    else:
        code = "possible_patient"
        message = f"{subject} puts the {counts}."
    message += " The values do not show whether these are patients, who must stay on one side of every split."
    resolutions = []
    if settings := get_confirming_settings(candidate):
        resolutions.append(Resolution("each group is one patient, or must not be split", settings))
    if finer := next((other for other in accepted if other.source is source and other.is_part), None):
        condition = f"the patient is {describe_example(finer)}"
        resolutions.append(Resolution(condition, get_confirming_settings(finer)))
    elif (
        source.kind == "column"
        and (source.prior >= Prior.IDENTIFIER or source.is_declared)
        and code != "possible_patient"
    ):
        resolutions.append(_resolve_as_whole_value(source, "only equal IDs are the same patient"))
    else:
        resolutions.append(Resolution("they are different patients", {"not_patient": [source.setting_name]}))
    return Diagnostic(code, message, source.column, resolutions=resolutions)


def create_missing_id_question(source: IdSource) -> Diagnostic:
    """Ask about the empty cells of the patient column ``source``, whose rows could be any patient's.

    Args:
        source: The patient column.
    """
    rows = source.cells.index[source.is_blank].tolist()
    index_name = source.cells.index.name or "row"
    message = (
        f"The patient column {source.column!r} is empty in {index_name}{'s' * (len(rows) > 1)} "
        f"{format_truncated_list(rows)}. Fill in the missing IDs."
    )
    resolution = _resolve_as_whole_value(source, "each row without an ID is a patient with no other rows")
    return Diagnostic("missing_patient_id", message, source.column, rows, [resolution])


def describe_example(candidate: Candidate) -> str:
    """Return one patient ID of ``candidate``, with the value that it is a part of.

    Args:
        candidate: A grouping of the samples by one span of one ID source.
    """
    sizes = np.bincount(candidate.groups)[candidate.groups]
    index = int(((candidate.ids != "") & (sizes > 1)).argmax())
    value = candidate.source.distinct_ids[candidate.source.codes[index]].as_py()
    patient_id = candidate.ids[index]
    return repr(value) if patient_id == value else f"{patient_id!r} of {value!r}"


def get_confirming_settings(candidate: Candidate) -> dict[str, str]:
    """Return the settings that declare ``candidate`` as the patient; none if no setting can.

    Args:
        candidate: A grouping of the samples by one span of one ID source.
    """
    source = candidate.source
    if source.kind == "column":
        settings = {"group": str(source.column)}
        return settings | {"patient_pattern": _find_pattern(candidate)} if candidate.is_part else settings
    if source.kind == "file_name":
        return {"patient_pattern": _find_pattern(candidate, ".png", FILE_EXTENSION)}
    if source.level is None:
        return {}
    descendants = "/[^/]+" * source.level + "$"
    if source.kind == "folder_path":
        return {"patient_pattern": f"(.+){descendants}"}
    return {"patient_pattern": _find_pattern(candidate, "/name" * source.level, descendants)}


def _find_pattern(candidate: Candidate, example_ending: str = "", end_anchor: str = "$") -> str:
    """Return a pattern that gives the candidate's groups: a short one if it does, else the exact one."""
    cells = pd.Series(candidate.source.distinct_ids.to_pylist(), dtype=object) + example_ending
    source = IdSource("column", cells.iloc[candidate.source.codes], Prior.EXCLUDED)
    separators = dict.fromkeys(re.findall(r"[\W_]", "".join(cells.iloc[:20])))
    is_path = bool(example_ending)
    templates = _PATH_TEMPLATES if is_path else _VALUE_TEMPLATES
    patterns = [
        template.replace("S", re.escape(separator)).replace("E", end_anchor)
        for template in templates
        for separator in separators or "_"
    ]
    exact_pattern = build_span_pattern(candidate.span, "(?:^|/)" if is_path else "^", end_anchor)
    for pattern in [*dict.fromkeys(patterns), exact_pattern]:
        if all(map(re.compile(pattern).search, cells)):
            groups = create_candidate(source, TokenSpan("pattern", pattern=pattern)).groups
            if pattern == exact_pattern or np.array_equal(groups, candidate.groups):
                return pattern
    return f"{exact_pattern}|$"  # a value that lacks the span then matches, and is its own patient


def _resolve_as_whole_value(source: IdSource, condition: str) -> Resolution:
    return Resolution(condition, {"group": source.column, "patient_pattern": WHOLE_BY_PATTERN.pattern})
