"""Candidate patients of a survival table without IDs, from visit counters, equal times and fixed traits."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from elmtorch.data.tables.post_baseline import MIN_EVIDENCE_ROWS, MIN_Z_SCORE
from elmtorch.data.tables.visit_table import MIN_AGREEMENT, PatientIndex, SurvivalTable, is_usually_true

MAX_SAMPLED_ROWS = 5_000
MIN_REPEATED_FRACTION = 0.25  # of the rows with an event; paired organs seldom fail on the same day
MAX_TRAIT_CORRELATION = 0.5  # with the time; a second endpoint exceeds it


def find_patient_runs(table: SurvivalTable) -> Iterator[np.ndarray]:
    """Yield ``[rows]`` patient codes that divide ``table`` into runs of consecutive rows.

    Args:
        table: The times, events and covariates of the rows.
    """
    head = table.select_rows(np.arange(MAX_SAMPLED_ROWS)) if len(table.times) > MAX_SAMPLED_ROWS else table
    for index, column in enumerate(head.columns):
        if _is_visit_counter(column.values):
            yield _number_runs(np.diff(table.columns[index].values) <= 0)
    if _is_visit_counter(head.times):
        yield _number_runs(np.diff(table.times) <= 0)
    rows = np.arange(len(head.times) - 1)
    # The control rows are near enough to share a site, if the table is sorted by one.
    control_rows = (rows + len(rows) // MIN_EVIDENCE_ROWS) % len(head.times)
    if traits := _find_fixed_traits(head, (rows, rows + 1), (rows, control_rows)):
        yield _number_runs(
            np.diff(_number_combinations([table.columns[index].values for index in traits])) != 0
        )


def find_trait_groups(table: SurvivalTable) -> np.ndarray | None:
    """Return ``[rows]`` codes of the rows of ``table`` with equal times, events and fixed traits, if any.

    Args:
        table: The times, events and covariates of the rows.
    """
    # Censoring times are also equal between patients, so only events are evidence.
    rows = np.random.default_rng(0).permutation(np.flatnonzero(table.events))
    rows = rows[np.argsort(table.times[rows], kind="stable")]
    # Each time contributes a limited number of rows, so that a frequent one does not decide alone.
    times = table.times[rows]
    rows = rows[np.arange(len(rows)) - times.searchsorted(times) < MIN_EVIDENCE_ROWS][:MAX_SAMPLED_ROWS]
    times = table.times[rows]
    tied = np.flatnonzero(np.diff(times) == 0)
    if len(tied) < MIN_EVIDENCE_ROWS:
        return None
    # Rows with the next time are the control: they share a prognosis, but not a patient.
    tie_counts = times.searchsorted(times[tied], "right") - times.searchsorted(times[tied])
    controls = (tied + tie_counts) % len(times)
    if len(table.times) > MAX_SAMPLED_ROWS:
        traits = _find_fixed_traits(table.select_rows(rows), (tied, tied + 1), (tied, controls))
    else:
        traits = _find_fixed_traits(table, (rows[tied], rows[tied + 1]), (rows[tied], rows[controls]))
    return group_by_outcome(table, [table.columns[index].values for index in traits]) if traits else None


def group_by_outcome(table: SurvivalTable, keys: list[np.ndarray]) -> np.ndarray | None:
    """Return ``[rows]`` codes of the visits that share a time, an event and all ``keys``, if many do.

    Args:
        table: The table.
        keys: ``[rows]`` arrays that are constant for one patient.
    """
    codes = _number_combinations([table.times, table.events, *keys])
    event_codes = codes[table.events]
    if len(np.unique(event_codes)) >= (1 - MIN_REPEATED_FRACTION) * len(event_codes):
        return None
    patients = PatientIndex(codes)
    is_repeated = patients.row_counts > 1
    has_variation = np.any([patients.get_ranges(column.values) > 0 for column in table.columns], axis=0)
    if not table.columns or has_variation[is_repeated].mean() < 0.5:  # mostly exact duplicates
        return None
    # Patients who share all keys, as those censored on one day may, each have a first visit of their own.
    for _, values, _ in table.columns:
        if patients.has_common_minimum(values) and is_usually_true(
            patients.get_ranges(values)[is_repeated] > 0
        ):
            occurrences = pd.Series(codes).groupby([codes, values], dropna=False).cumcount().to_numpy()
            return _number_combinations([codes, occurrences])
    return codes


def _is_visit_counter(values: np.ndarray) -> bool:
    """Test whether each value either exceeds the previous row's, or restarts at the minimum."""
    is_restart = values[1:] == values.min()
    is_increase = values[1:] > values[:-1]
    has_evidence = min(is_restart.sum(), is_increase.sum()) >= MIN_EVIDENCE_ROWS
    return bool(has_evidence and (is_restart | is_increase).all())


def _number_runs(is_boundary: np.ndarray) -> np.ndarray:
    return np.r_[0, np.cumsum(is_boundary)]


def _number_combinations(keys: list[np.ndarray]) -> np.ndarray:
    return pd.Series(keys[0]).groupby(keys, dropna=False, sort=False).ngroup().to_numpy()


def _find_fixed_traits(
    table: SurvivalTable, pairs: tuple[np.ndarray, np.ndarray], control_pairs: tuple[np.ndarray, np.ndarray]
) -> list[int]:
    """Return the columns that identify patients, from row pairs of which some are one patient's."""
    if not table.columns:
        return []
    cells = np.nan_to_num(np.column_stack([column.values for column in table.columns]), nan=np.inf)
    is_equal = cells[pairs[0]] == cells[pairs[1]]
    is_control_equal = cells[control_pairs[0]] == cells[control_pairs[1]]
    # Exact duplicates, as in a bootstrap sample, are not visits.
    is_equal = is_equal[~is_equal.all(axis=1)]
    pair_count = len(is_equal)
    if pair_count < MIN_EVIDENCE_ROWS:
        return []
    excess = is_equal.mean(axis=0) - is_control_equal.mean(axis=0)
    errors = np.sqrt(np.r_[is_equal, is_control_equal].var(axis=0) * 2 / pair_count)
    candidates = np.flatnonzero(excess > MIN_Z_SCORE * errors)
    if len(candidates):
        # A column derived from the time is also equal wherever the time is.
        correlations = pd.DataFrame(np.c_[table.times, cells[:, candidates]]).rank().corr().to_numpy()[0, 1:]
        candidates = candidates[np.abs(correlations) < MAX_TRAIT_CORRELATION]
    if not len(candidates):
        return []
    # For every fixed trait, Cohen's kappa estimates the same fraction: that of pairs from one patient.
    disagreement = 1 - is_control_equal[:, candidates].mean(axis=0)
    kappas = excess[candidates] / disagreement
    agreement = (is_equal[:, candidates].sum(axis=0) + 2) / (pair_count + 4)  # Agresti-Coull
    margins = 2 * np.sqrt(agreement * (1 - agreement) / pair_count) / disagreement
    # The column with the most levels estimates it best.
    traits = candidates[kappas + margins >= (kappas - margins)[excess[candidates].argmax()]]
    match_fraction = is_equal[:, traits].all(axis=1).mean()
    chance_fraction = is_control_equal[:, traits].all(axis=1).mean()
    false_match_fraction = (1 - match_fraction) * chance_fraction / (1 - chance_fraction)
    return traits.tolist() if false_match_fraction <= (1 - MIN_AGREEMENT) * match_fraction else []
