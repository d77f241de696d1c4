"""The section "Associations": odds ratios, hazard ratios or coefficients of the linear baseline."""

from typing import NamedTuple

import numpy as np

from elmtorch.evaluation.associations import (
    MIN_CASES_PER_PARAMETER,
    Associations,
    estimate_associations,
    select_candidate_columns,
)
from elmtorch.evaluation.results import Results
from elmtorch.evaluation.statistics import Interval
from elmtorch.evaluation.statistics.verdict import format_name_list
from elmtorch.metrics.base import format_number
from elmtorch.outcomes import Ordinal, Regression, Survival
from elmtorch.report.formatting import format_count
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import ReportColumn, ReportTable

_MAX_EXPANDED_ROWS = 25  # a longer table would push the later sections off the screen
_FIXED_POINT_RANGE = (0.1, 100)  # outside it, two decimals are too few or too many


class _Wording(NamedTuple):
    quantity: str
    model: str
    cases: str  # the patients who limit the number of parameters


def build_associations_section(results: Results) -> OptionalBlocks:
    """Build the section, which is empty without table columns or with more than two unordered classes.

    Args:
        results: The results on the development data.
    """
    associations = estimate_associations(select_candidate_columns(results))
    if associations is None or np.isnan(associations.unadjusted).all():
        return []
    wording = _get_wording(results)
    names = [column.name for column in associations.columns for _ in column.contrasts]
    contrasts = [contrast for column in associations.columns for contrast in column.contrasts]
    columns = [ReportColumn("Column", names), ReportColumn("Contrast", contrasts)]
    is_ratio = not isinstance(results.outcome, Regression)
    for title, limits in ("Unadjusted", associations.unadjusted), ("Adjusted", associations.adjusted):
        if not np.isnan(limits).all():
            with np.errstate(over="ignore"):
                intervals = [Interval(*row) for row in (np.exp(limits) if is_ratio else limits).tolist()]
            formatter = _format_ratio if is_ratio else format_number
            columns.append(ReportColumn(f"{title} {wording.quantity}", intervals, formatter))
    sentences = [
        f"From {wording.model} without a penalty, fitted once on the whole data set, with 95% Wald "
        f"intervals.",
        "The linear baseline that predicts in a comparison is penalized, which shrinks its coefficients so "
        "that they have no valid interval. These fits are separate from it, and make no prediction.",
        "Unadjusted: each column alone, on the samples that have it.",
        *_describe_joint_model(associations, wording, len(results.samples)),
    ]
    if not is_ratio or len(np.unique(results.samples.groups)) < len(results.samples):
        sentences.append("An interval uses the sandwich variance, summed by patient, where that is larger.")
    sentences.append(
        "A dash means too few cases, collinearity or separation. The intervals assume that the model is "
        "right, are not corrected for multiplicity, and describe associations, not causes."
    )
    title = f"{wording.quantity.capitalize()}s"
    is_collapsed = len(names) > _MAX_EXPANDED_ROWS
    return [ReportTable("associations", title, columns, " ".join(sentences), is_collapsed)]


def _get_wording(results: Results) -> _Wording:
    outcome = results.outcome
    if isinstance(outcome, Survival):
        quantity = "cause-specific hazard ratio" if outcome.competing else "hazard ratio"
        return _Wording(quantity, "Cox regression (Efron's ties)", "patients with the event")
    if isinstance(outcome, Regression):
        return _Wording("coefficient", "linear regression", "patients")
    if isinstance(outcome, Ordinal):
        model = "proportional odds regression of a higher grade"
        return _Wording("odds ratio", model, "patients outside the most frequent grade")
    return _Wording(
        "odds ratio", f"logistic regression of {results.positive!r}", "patients in the smaller class"
    )


def _describe_joint_model(associations: Associations, wording: _Wording, sample_count: int) -> list[str]:
    samples = f"the {associations.complete_count:,} samples that have no missing value"
    if associations.complete_count == sample_count:
        samples = f"all {sample_count:,} samples"
    size = f"{associations.case_count:,} {wording.cases}"
    parameters = format_count(associations.parameter_count, "parameter")
    if associations.case_count < MIN_CASES_PER_PARAMETER * associations.parameter_count:
        return [
            f"There is no adjusted model: {samples} include {size}, fewer than {MIN_CASES_PER_PARAMETER} for "
            f"each of {parameters}. Select fewer columns to get one."
        ]
    if np.isnan(associations.adjusted).all():
        return ["There is no adjusted model, as the columns are collinear or determine the outcome."]
    sentences = [f"Adjusted: the columns together, on {samples} ({size}, {parameters})."]
    if associations.excluded_names:
        sentences.append(f"It omits {format_name_list(associations.excluded_names)}, for missing values.")
    if associations.complete_count < sample_count:
        sentences.append("That can bias it if values are missing for a reason related to the outcome.")
    return sentences


def _format_ratio(ratio: float) -> str:
    if _FIXED_POINT_RANGE[0] <= ratio < _FIXED_POINT_RANGE[1]:
        return f"{ratio:.2f}"
    return f"{ratio:.3g}" if ratio > 1 else f"{ratio:.2g}"
