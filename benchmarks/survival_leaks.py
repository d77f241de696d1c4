"""Test the detection of post-baseline columns and visit rows on generated survival tables.

Some tables have such data leakage, and others only resemble them. Column names are uninformative. Each seed
draws the cohort size, the time unit and the type of censoring.

Usage: python benchmarks/survival_leaks.py [SEED_COUNT]
"""

import sys
from functools import partial
from typing import NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd
from timing import format_decimals, print_header, print_row

from elmtorch.data.tables.leakage import find_target_leakage
from elmtorch.data.tables.visit_rows import find_visit_rows
from elmtorch.evaluation.cox import CoxRegression
from elmtorch.metrics.survival import compute_concordance_influence
from elmtorch.outcomes import Survival
from elmtorch.schema import Column, Schema

OUTCOME = Survival(times=[1.0])


class Case(NamedTuple):
    """A generated table, and the correct reading: one row per unit, with only baseline columns."""

    table: pd.DataFrame
    expected: pd.DataFrame
    patient_ids: np.ndarray | None = None


def make_cohort(generator, log_hazard_ratios=None):
    """Return one row per patient, with a time in days. By default the features are noise."""
    patient_count = (
        int(generator.choice([150, 400, 1000])) if log_hazard_ratios is None else len(log_hazard_ratios)
    )
    hazard_ratios = 1 if log_hazard_ratios is None else np.exp(log_hazard_ratios)
    shape = generator.choice([0.8, 1, 2])
    event_times = 1200 * (generator.exponential(size=patient_count) / hazard_ratios) ** (1 / shape)
    censoring_times = [
        generator.uniform(200, 3000, patient_count),
        generator.exponential(2000, patient_count),
        np.minimum(generator.exponential(20_000, patient_count), 1826),
    ][generator.integers(3)]
    cohort = pd.DataFrame(generator.normal(size=(patient_count, 3)).round(2)).add_prefix("lab_")
    return cohort.assign(
        age=generator.integers(30, 85, patient_count),
        sex=generator.integers(0, 2, patient_count),
        time=np.ceil(np.minimum(event_times, censoring_times)),
        event=(event_times <= censoring_times).astype(int),
    )


def make_earlier_endpoint(generator, convert_days=lambda days: days, fill_value=None):
    """The label is death. Columns ``a`` and ``b`` are the time and the indicator of an earlier endpoint."""
    cohort = make_cohort(generator)
    days = np.ceil(generator.exponential(1500, len(cohort)))
    has_event = days < cohort.time
    times_without_event = convert_days(cohort.time) if fill_value is None else fill_value
    times = np.where(has_event, convert_days(days), times_without_event)
    return Case(cohort.assign(a=times, b=has_event.astype(int)), cohort)


def make_later_endpoint(generator, convert_days=lambda days: days):
    """The label is progression or death. Columns ``a`` and ``b`` are the time and the indicator of death."""
    deaths = make_cohort(generator)
    days = np.ceil(generator.exponential(2500, len(deaths)))
    cohort = deaths.assign(time=np.minimum(days, deaths.time), event=deaths.event | (days < deaths.time))
    cohort["event"] = cohort.event.astype(int)
    return Case(cohort.assign(a=convert_days(deaths.time), b=deaths.event), cohort)


def make_extra_column_case(generator, generate_column):
    """Add the post-baseline column ``a``, which ``generate_column`` computes from the cohort."""
    cohort = make_cohort(generator)
    return Case(cohort.assign(a=generate_column(generator, cohort)), cohort)


def draw_visit_count(generator, cohort):
    return 1 + generator.poisson(cohort.time / 120)


def draw_admission_count(generator, cohort):
    return generator.poisson(cohort.time / 500)


def draw_cumulative_dose(generator, cohort):
    return (cohort.time * generator.lognormal(1, 0.7, len(cohort))).round()


def draw_final_age(generator, cohort):
    return np.floor(cohort.age + generator.random(len(cohort)) + cohort.time / 365.25)


def draw_one_year_measurement(generator, cohort):
    return np.where(cohort.time > 365, generator.normal(size=len(cohort)), np.nan)


def make_final_date(generator):
    """Column ``a`` is the serial date of the last contact."""
    cohort = make_cohort(generator)
    cohort["start"] = generator.integers(36_000, 43_000, len(cohort))
    return Case(cohort.assign(a=cohort.start + cohort.time), cohort)


def make_strong_predictor(generator, transform, missing_fraction=0.0, has_endpoint=False):
    """Add a protective predictor with a concordance of about 0.72 to 0.9."""
    patient_count = int(generator.choice([150, 400, 1000]))
    scores = generator.normal(size=patient_count)
    cohort = make_cohort(generator, -scores * generator.choice([1, 2, 3]))
    cohort["marker"] = np.where(generator.random(patient_count) < missing_fraction, np.nan, transform(scores))
    cohort["time"] = np.ceil(cohort.time / generator.choice([1, 7, 30.4]))
    if not has_endpoint:
        return Case(cohort, cohort)
    days = np.ceil(generator.exponential(cohort.time.mean() * np.exp(scores)))
    return Case(cohort.assign(a=np.minimum(days, cohort.time), b=(days < cohort.time).astype(int)), cohort)


def make_entry_year(generator):
    """Censoring at the end of the study follows from the year of entry, which is known at baseline."""
    cohort = make_cohort(generator)
    years = generator.uniform(2005, 2015, len(cohort))
    limits = np.ceil((2016 - years) * 365.25)
    cohort = cohort.assign(year=np.floor(years), event=cohort.event.where(cohort.time <= limits, 0))
    cohort["time"] = np.minimum(cohort.time, limits)
    return Case(cohort, cohort)


def make_visits(generator, layout, has_ids=True, is_shuffled=True, time_step=1):
    """Expand a cohort to one row per visit. ``layout`` selects how visits and the outcome are recorded."""
    cohort = make_cohort(generator)
    cohort["time"] = np.ceil(cohort.time / time_step) * time_step
    cohort["weight"] = generator.normal(75, 12, len(cohort)).round(1)
    visit_counts = np.ceil(cohort.time / 250).astype(int)
    patients = np.arange(len(cohort)).repeat(visit_counts)
    table = cohort.iloc[patients].reset_index(drop=True)
    visits = table.groupby(patients).cumcount()
    is_last = visits == visit_counts[patients].to_numpy() - 1
    starts = visits * 250 - np.where(visits > 0, generator.integers(0, 60, len(table)), 0)
    stops = starts.shift(-1).where(~is_last, table.time)
    # Later measurements drift as the event approaches.
    drift = table.event * 3 * np.exp((starts - table.time) / 500)
    changes = drift + generator.normal(0, 0.5, len(table))
    table["lab_0"] += changes.where(visits > 0, 0).round(2)
    events = table.event.where(is_last, 0)
    if layout == "recurrent":
        events = (generator.random(len(table)) < 0.2).astype(int)
        first_times = stops.where(events > 0).groupby(patients).min()
        cohort = cohort.assign(time=first_times.fillna(cohort.time), event=first_times.notna().astype(int))
    dates = pd.Timestamp("2010-01-01") + pd.to_timedelta(patients * 3 + starts, unit="D")
    columns_by_layout = {
        "day": {"a": starts},
        "date": {"a": dates.dt.strftime("%d/%m/%Y")},
        "label": {"a": np.where(visits == 0, "screening", "M" + (visits * 8).astype(str))},
        "last row": {"a": visits + 1, "event": events},
        "remaining": {"a": starts, "time": table.time - starts},
        "remaining only": {"time": table.time - starts},
        "period": {"time": stops, "event": events},
        "start-stop": {"a": starts, "time": stops, "event": events},
        "recurrent": {"a": starts, "time": stops, "event": events},
        "length": {"a": starts, "time": stops - starts, "event": events},
    }
    table = table.assign(**columns_by_layout[layout])
    order = generator.permutation(len(table)) if is_shuffled else np.arange(len(table))
    return Case(table.iloc[order], cohort, patients[order] if has_ids else None)


def make_organs(generator, has_ids=True, max_organ_count=2):
    """Generate organs or lesions with their own event times, and a shared frailty and censoring time."""
    patient_count = int(generator.choice([60, 200, 500]))
    organ_counts = 2 if max_organ_count == 2 else generator.integers(1, max_organ_count + 1, patient_count)
    patients = np.arange(patient_count).repeat(organ_counts)
    event_times = generator.exponential(1500 * generator.lognormal(size=patient_count)[patients])
    censoring_times = generator.uniform(200, 3000, patient_count)[patients]
    table = pd.DataFrame({"age": generator.integers(30, 85, patient_count)[patients]})
    table = table.assign(
        side=table.groupby(patients).cumcount(),
        size=generator.lognormal(size=len(patients)).round(1),
        time=np.ceil(np.minimum(event_times, censoring_times) / generator.choice([1, 30.4])),
        event=(event_times <= censoring_times).astype(int),
    )
    return Case(table, table, patients if has_ids else None)


def make_organ_visits(generator):
    organs = make_organs(generator)
    visit_counts = generator.integers(1, 6, len(organs.table))
    table = organs.table.loc[organs.table.index.repeat(visit_counts)]
    table = table.assign(a=table.groupby(level=0).cumcount())
    return Case(table, organs.table, organs.patient_ids[table.index])


# Each value creates a Case from a random generator, whose seed depends on the key.
POST_BASELINE = {
    "earlier endpoint": make_earlier_endpoint,
    "earlier endpoint in months": partial(
        make_earlier_endpoint, convert_days=lambda days: (days / 30.4).round(1)
    ),
    "earlier endpoint in whole months": partial(make_earlier_endpoint, convert_days=lambda days: days // 30),
    "earlier endpoint, blank without its event": partial(make_earlier_endpoint, fill_value=np.nan),
    "earlier endpoint in years, blank": partial(
        make_earlier_endpoint, convert_days=lambda days: days / 365, fill_value=np.nan
    ),
    "earlier endpoint, 0 without its event": partial(make_earlier_endpoint, fill_value=0),
    "later endpoint": make_later_endpoint,
    "later endpoint in years": partial(
        make_later_endpoint, convert_days=lambda days: (days / 365.25).round(2)
    ),
    "count of visits": partial(make_extra_column_case, generate_column=draw_visit_count),
    "count of admissions": partial(make_extra_column_case, generate_column=draw_admission_count),
    "cumulative dose": partial(make_extra_column_case, generate_column=draw_cumulative_dose),
    "age at last contact": partial(make_extra_column_case, generate_column=draw_final_age),
    "date of last contact": make_final_date,
    "measurement after one year": partial(make_extra_column_case, generate_column=draw_one_year_measurement),
}
VISIT_ROWS = {
    "repeated outcome, visit day": partial(make_visits, layout="day"),
    "repeated outcome, visit date": partial(make_visits, layout="date"),
    "repeated outcome, visit label": partial(make_visits, layout="label"),
    "repeated time, event on the last row": partial(make_visits, layout="last row"),
    "remaining time": partial(make_visits, layout="remaining"),
    "remaining time, no visit day": partial(make_visits, layout="remaining only"),
    "person-period": partial(make_visits, layout="period"),
    "start-stop": partial(make_visits, layout="start-stop"),
    "start-stop, recurrent events": partial(make_visits, layout="recurrent"),
    "start and length": partial(make_visits, layout="length"),
    "visits of paired organs": make_organ_visits,
    "no ID, repeated outcome": partial(make_visits, layout="day", has_ids=False),
    "no ID, repeated outcome, visit date": partial(make_visits, layout="date", has_ids=False),
    "no ID, repeated outcome in whole months": partial(
        make_visits, layout="day", has_ids=False, time_step=30
    ),
    "no ID, person-period, sorted": partial(make_visits, layout="period", has_ids=False, is_shuffled=False),
    "no ID, start-stop, sorted": partial(make_visits, layout="start-stop", has_ids=False, is_shuffled=False),
    "no ID, remaining time, sorted": partial(
        make_visits, layout="remaining", has_ids=False, is_shuffled=False
    ),
}
BASELINE_ONLY = {
    "normal marker": partial(make_strong_predictor, transform=lambda scores: (50 + 10 * scores).round()),
    "log-normal marker": partial(make_strong_predictor, transform=lambda scores: np.exp(3 + scores).round(1)),
    "marker with blanks": partial(
        make_strong_predictor, transform=lambda scores: np.exp(1 + scores), missing_fraction=0.3
    ),
    "score from 0 to 10": partial(
        make_strong_predictor, transform=lambda scores: (4 + 2.5 * scores).round().clip(0, 10)
    ),
    "binary marker beside an endpoint": partial(
        make_strong_predictor, transform=lambda scores: scores < -0.3, has_endpoint=True
    ),
    "year of entry": make_entry_year,
    "paired organs": make_organs,
    "paired organs, no ID": partial(make_organs, has_ids=False),
    "lesions": partial(make_organs, max_organ_count=5),
}
CASES = POST_BASELINE | VISIT_ROWS | BASELINE_ONLY


def make_case(name, seed):
    return CASES[name](np.random.default_rng([seed, crc32(name.encode())]))


def read_table(case):
    """Return the table after reducing visit rows and excluding post-baseline columns."""
    features = case.table.drop(columns=["time", "event"])
    labels = case.table[["time", "event"]].to_numpy(float)
    if visits := find_visit_rows(features, labels, case.patient_ids):
        features = features.iloc[visits.rows].drop(columns=visits.excluded_columns)
        labels = visits.labels
    features = features.select_dtypes(["number", "bool"])
    schema = Schema(outcome=OUTCOME, columns=list(map(Column, features)))
    findings = find_target_leakage(features.to_numpy(float), schema, labels, np.arange(len(labels)), "event")
    features = features.drop(columns=[finding.column for finding in findings])
    return features.assign(time=labels[:, 0], event=labels[:, 1])


def is_correct(table, expected):
    """Return whether two tables have the same columns and, in any order, the same rows."""
    if set(table) != set(expected) or len(table) != len(expected):
        return False
    actual_values, expected_values = (
        frame.sort_values(list(expected))[list(expected)].to_numpy(float) for frame in (table, expected)
    )
    return np.allclose(actual_values, expected_values, equal_nan=True)


def compute_concordance(table):
    """Fit Cox regression on a random half of the rows, and score the other half."""
    features = table.drop(columns=["time", "event"]).select_dtypes(["number", "bool"]).astype(float)
    features = ((features - features.mean()) / features.std()).fillna(0).to_numpy()
    labels = table[["time", "event"]].to_numpy(float)
    is_training = np.random.default_rng(0).random(len(table)) < 0.5
    model = CoxRegression(cv=2).fit(features[is_training], OUTCOME.estimator_labels(labels[is_training]))
    return compute_concordance_influence(*labels[~is_training].T, model.predict(features[~is_training]))[0]


def main(seed_count):
    print_header("Table", "Read correctly", "Concordance: as given", "as read", "true")
    for name in CASES:
        scores = []
        for seed in range(seed_count):
            case = make_case(name, seed)
            table = read_table(case)
            concordances = map(compute_concordance, [case.table, table, case.expected])
            scores.append([is_correct(table, case.expected), *concordances])
        print_row(name, *format_decimals(np.mean(scores, axis=0), decimal_count=2))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
