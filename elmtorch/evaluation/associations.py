"""The association of each table column with the outcome, from an unpenalized fit of the linear baseline.

A penalized coefficient is biased toward zero by an unknown amount, so no standard error gives it a valid
interval. These fits have no penalty, and are used for no prediction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from elmtorch.data.samples import Samples
from elmtorch.evaluation.feature_views import select_table_columns
from elmtorch.evaluation.records import StudyRecord
from elmtorch.evaluation.statistics.coefficients import (
    fit_linear_coefficients,
    fit_log_hazard_ratios,
    fit_log_odds_ratios,
)
from elmtorch.metrics.base import format_number
from elmtorch.metrics.survival import EVENT
from elmtorch.outcomes import Ordinal, Regression, Survival
from elmtorch.rows import Rows
from elmtorch.schema import Column
from elmtorch.training.rare_categories import merge_pooled_codes, pool_rare_categories

# With fewer, Wald intervals lose their coverage: Vittinghoff and McCulloch (2007), Am. J. Epidemiol. 165.
MIN_CASES_PER_PARAMETER = 5
MIN_COMPLETE_FRACTION = 0.5  # a column is excluded from the joint model before more samples than this are
MAX_PARAMETER_COUNT = 100  # a longer table is not read, and would slow the report
RARE_CATEGORY_LABEL = "(rare)"

type CoefficientFitter = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class EncodedColumn(NamedTuple):
    """A table column as the terms of a linear model.

    Attributes:
        name: The column's name.
        contrasts: What each term compares, such as "per 10" or "male vs female".
        values: ``[samples, terms]``, NaN where the column is missing.
    """

    name: str
    contrasts: list[str]
    values: np.ndarray


@dataclass(kw_only=True)
class Associations:
    """Coefficients with their 95% limits, on the log scale for a ratio, and NaN where not estimable.

    Attributes:
        columns: The columns, whose terms are the rows of the arrays.
        unadjusted: ``[terms, 3]``, from a model of each column alone, on the samples that have it.
        adjusted: ``[terms, 3]``, from one model of all but ``excluded_names``, on the complete samples.
        excluded_names: The columns that are missing too often for that model.
        complete_count: The number of complete samples.
        case_count: The number of independent cases among them, which limits the number of parameters.
        parameter_count: The number of terms in that model.
    """

    columns: list[EncodedColumn]
    unadjusted: np.ndarray
    adjusted: np.ndarray
    excluded_names: list[str]
    complete_count: int
    case_count: int
    parameter_count: int


def select_candidate_columns(study: StudyRecord) -> Samples:
    """Return the samples of ``study`` with only the table columns that a model other than a score uses."""
    sources = study.samples.schema.sources
    settings = [model.settings for model in study.models.values() if "score" not in model.settings]
    names = {name for model_settings in settings for name in model_settings.get("features", sources)}
    return select_table_columns(study.samples, names)


def count_parameters(samples: Samples) -> int:
    """Return the number of coefficients in a linear model of the table columns of ``samples``."""
    values = samples.features[:, : len(samples.schema.columns)].numpy()
    is_varying = np.fmax.reduce(values) > np.fmin.reduce(values)
    return sum(
        len(np.unique(values[~np.isnan(values[:, index]), index])) - 1 if column.categories else 1
        for index, column in enumerate(samples.schema.columns)
        if is_varying[index]
    )


def estimate_associations(samples: Samples) -> Associations | None:
    """Fit the unadjusted and the adjusted models.

    Args:
        samples: The data set.

    Returns:
        None if the outcome has no single linear predictor, or if there are no terms or too many.
    """
    fit_coefficients, labels = _select_model(samples)
    if fit_coefficients is None or not 0 < count_parameters(samples) <= MAX_PARAMETER_COUNT:
        return None
    columns = _encode_columns(samples)
    if not columns:
        return None

    def fit_complete_rows(design: np.ndarray) -> tuple[np.ndarray, int]:
        is_complete = ~np.isnan(design).any(axis=1)
        groups = samples.groups[is_complete]
        case_count = _count_cases(samples, is_complete)
        if case_count < MIN_CASES_PER_PARAMETER * max(design.shape[1], 1):
            return np.full((design.shape[1], 3), np.nan), case_count
        return fit_coefficients(design[is_complete], labels[is_complete], groups), case_count

    is_included, is_complete = _select_joint_columns(columns)
    is_included_term = is_included.repeat([len(column.contrasts) for column in columns])
    adjusted = np.full((len(is_included_term), 3), np.nan)
    design = np.hstack([column.values for column in columns])
    adjusted[is_included_term], case_count = fit_complete_rows(design[:, is_included_term])
    return Associations(
        columns=columns,
        unadjusted=np.vstack([fit_complete_rows(column.values)[0] for column in columns]),
        adjusted=adjusted,
        excluded_names=[columns[index].name for index in np.flatnonzero(~is_included)],
        complete_count=int(is_complete.sum()),
        case_count=case_count,
        parameter_count=int(is_included_term.sum()),
    )


def _select_model(samples: Samples) -> tuple[CoefficientFitter | None, np.ndarray]:
    """Return the outcome's fitting function, and the labels that it takes."""
    labels = samples.labels
    if isinstance(samples.outcome, Survival):  # a competing event censors the cause-specific hazard
        return fit_log_hazard_ratios, np.c_[labels[:, 0], labels[:, 1] == EVENT]
    if isinstance(samples.outcome, Regression):
        return fit_linear_coefficients, labels.astype(float)
    if isinstance(samples.outcome, Ordinal):
        return fit_log_odds_ratios, labels
    if samples.schema.positive is not None:
        return fit_log_odds_ratios, labels == samples.schema.positive
    return None, labels


def _count_cases(samples: Samples, is_selected: np.ndarray) -> int:
    """Count the groups that have an event, a label other than the most frequent, or any continuous label."""
    strata = samples.strata[is_selected]
    groups = samples.groups[is_selected]
    if isinstance(samples.outcome, Survival):
        groups = groups[strata == 1]
    elif not isinstance(samples.outcome, Regression):
        groups = groups[strata != np.bincount(strata, minlength=1).argmax()]
    return len(np.unique(groups))


def _select_joint_columns(columns: list[EncodedColumn]) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the joint model's columns and rows. The least complete column is excluded first."""
    is_missing = np.column_stack([np.isnan(column.values[:, 0]) for column in columns])
    order = np.argsort(is_missing.sum(axis=0), kind="stable")
    is_complete: np.ndarray = ~np.logical_or.accumulate(is_missing[:, order], axis=1)
    included_count = max(int((is_complete.mean(axis=0) >= MIN_COMPLETE_FRACTION).sum()), 1)
    return np.isin(np.arange(len(columns)), order[:included_count]), is_complete[:, included_count - 1]


def _encode_columns(samples: Samples) -> list[EncodedColumn]:
    """Encode the columns that vary. Rare categories are pooled, as their names could identify a patient."""
    rows = Rows(samples.features, torch.tensor(samples.labels), torch.tensor(samples.groups))
    schema = pool_rare_categories(samples.schema, rows)
    features = merge_pooled_codes(samples.features, schema)
    columns = [
        _encode_column(column, features[:, index].double().numpy())
        for index, column in enumerate(schema.columns)
    ]
    return [column for column in columns if column is not None]


def _encode_column(column: Column, values: np.ndarray) -> EncodedColumn | None:
    levels, level_counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(levels) < 2:
        return None
    if column.categories is None and len(levels) > 2:
        # A ratio for one unit would print as 1.00 for a platelet count, and overflow for a small fraction.
        exponent = int(np.floor(np.log10(np.nanstd(values))))
        is_integer = (levels == levels.round()).all()
        increment = 10.0 ** (max(exponent, 0) if is_integer else exponent)
        return EncodedColumn(column.name, [f"per {increment:,.12g}"], values[:, None] / increment)
    if column.categories is None:
        names = list(map(format_number, levels))
    else:
        names = [column.categories[int(level)] or RARE_CATEGORY_LABEL for level in levels]
    reference = level_counts.argmax() if len(levels) > 2 else 0
    contrasts = [f"{name} vs {names[reference]}" for index, name in enumerate(names) if index != reference]
    indicators = values[:, None] == np.delete(levels, reference)
    return EncodedColumn(column.name, contrasts, np.where(np.isnan(values)[:, None], np.nan, indicators))
