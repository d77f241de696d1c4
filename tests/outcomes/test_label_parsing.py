"""Inference of the outcome from a label column, and parsing of regression and survival labels."""

import numpy as np
import pandas as pd
import pytest

from elmtorch import ELMSurvival, InputError
from elmtorch.data import Source, as_samples, load_samples

ROW_COUNT = 120
RNG = np.random.default_rng(0)
FEATURES = pd.DataFrame(
    {"age": RNG.normal(60, 9, ROW_COUNT).round(1), "marker": RNG.normal(5, 1, ROW_COUNT).round(2)}
)
DAYS = RNG.integers(1, 2000, ROW_COUNT)
HAS_EVENT = np.arange(ROW_COUNT) % 3 == 0
EVENT_CODES = HAS_EVENT.astype(int)
CONTINUOUS_LABELS = RNG.normal(9, 2, ROW_COUNT).round(3)


@pytest.fixture
def load_table(tmp_path):
    def write_and_load(extra_columns, csv_options=None, **settings):
        path = tmp_path / "table.csv"
        FEATURES.assign(**extra_columns).to_csv(path, index=False, **(csv_options or {}))
        return load_samples(Source(path=str(path), **settings))

    return write_and_load


def get_questions(samples):
    return {question.column: str(question) for question in samples.questions}


def repeat_values(values):
    return np.resize(list(values), ROW_COUNT)


@pytest.mark.parametrize(
    ("column_name", "labels", "expected_outcome", "expected_note"),
    [
        ("target", repeat_values([1, 2]), "classes", None),
        ("target", repeat_values("abcdefgh"), "classes", None),
        ("target", repeat_values([0, 0.5, 1, 2]), "classes", "taken as classes"),
        ("tumour class", repeat_values(range(1, 23)), "classes", "taken as classes"),
        ("target", CONTINUOUS_LABELS, "regression", None),
        ("target", repeat_values(np.arange(8) / 2), "regression", None),
        ("y", CONTINUOUS_LABELS, "regression", None),
        ("target", repeat_values(range(20, 60)), "regression", "taken as a regression target"),
    ],
)
def test_outcome_is_inferred_with_note_if_uncertain(
    load_table, column_name, labels, expected_outcome, expected_note
):
    samples = load_table({column_name: labels}, target=None if column_name == "y" else column_name)
    assert samples.outcome.name == expected_outcome
    notes = [line for line in [*samples.summary, *samples.warnings] if "taken as" in line]
    if expected_note is None:
        assert not notes
    else:
        assert expected_note in notes[0]


def test_few_distinct_integers_require_explicit_outcome(load_table):
    stay = repeat_values(range(6, 16))
    both_options = r"(?s)outcome='regression'.*outcome='classes'"
    with pytest.raises(InputError, match=both_options):
        load_table({"stay": stay})
    with pytest.raises(InputError, match=both_options):
        as_samples(FEATURES, stay)
    assert load_table({"stay": stay}, outcome="regression").labels.tolist() == stay.tolist()
    assert len(load_table({"stay": stay}, outcome="classes").schema.classes) == 10


def test_integers_from_zero_or_as_strings_are_classes():
    class_indices = repeat_values(range(10))
    assert "taken as classes" in as_samples(FEATURES, class_indices).warnings[0]
    assert len(as_samples(FEATURES, (class_indices + 6).astype(str)).schema.classes) == 10


def test_regression_labels_with_decimal_comma_are_parsed(load_table):
    samples = load_table({"target": CONTINUOUS_LABELS}, csv_options={"sep": ";", "decimal": ","})
    np.testing.assert_array_equal(samples.labels, CONTINUOUS_LABELS)


@pytest.mark.parametrize(
    ("invalid_cell", "message"),
    [("see note", "'see note' in line 7"), (999, "'999' in line 7"), ("inf", "line 7")],
)
def test_invalid_regression_label_raises_unless_declared_missing(load_table, invalid_cell, message):
    cells = CONTINUOUS_LABELS.astype(object)
    cells[[3, 4]] = ["NA", ""]
    assert len(load_table({"target": cells})) == ROW_COUNT - 2
    cells[5] = invalid_cell
    with pytest.raises(InputError, match=message):
        load_table({"target": cells})
    assert len(load_table({"target": cells}, missing=[f"target={invalid_cell}"])) == ROW_COUNT - 3


@pytest.mark.parametrize(
    ("column_name", "event_value", "censored_value"),
    [
        ("event", 1, 0),
        ("status", "Dead", "Alive"),
        ("died", True, False),
        ("end", "relapse", "Censored"),
        ("status", "1:DECEASED", "0:LIVING"),
    ],
)
def test_unambiguous_event_value_is_inferred(load_table, column_name, event_value, censored_value):
    columns = {"days": DAYS, column_name: np.where(HAS_EVENT, event_value, censored_value)}
    samples = load_table(columns, time="days", target=column_name)
    np.testing.assert_array_equal(samples.labels, np.c_[DAYS, HAS_EVENT])
    assert samples.schema.sources == ["age", "marker"]


@pytest.mark.parametrize(
    ("column_name", "event_value", "censored_values"),
    [
        ("status", 2, [1]),
        ("status", 2, [0, 1]),
        ("CNSR", 0, [1]),
        ("censor", 1, [0]),
        ("alive", "no", ["yes"]),
    ],
)
def test_ambiguous_event_value_requires_positive(load_table, column_name, event_value, censored_values):
    columns = {"days": DAYS, column_name: np.where(HAS_EVENT, event_value, repeat_values(censored_values))}
    with pytest.raises(InputError, match="positive="):
        load_table(columns, time="days", target=column_name)
    samples = load_table(columns, time="days", target=column_name, positive=event_value, competing="none")
    np.testing.assert_array_equal(samples.labels[:, 1], HAS_EVENT)


def test_time_column_is_found_by_name(load_table):
    samples = load_table({"time": DAYS, "event": EVENT_CODES}, outcome="survival")
    assert samples.schema.dictionary.get_entry("time").name == "time"


def test_rows_with_missing_time_are_excluded(load_table):
    times = np.where(np.arange(ROW_COUNT) < 5, np.nan, DAYS)
    assert len(load_table({"time": times, "event": EVENT_CODES}, time="time")) == ROW_COUNT - 5


def test_labels_without_censoring_are_accepted(load_table):
    assert load_table({"time": DAYS, "event": 1}, time="time", target="event").labels[:, 1].all()


@pytest.mark.parametrize(
    ("overridden_columns", "settings", "message"),
    [
        ({"time": DAYS - 100}, {"time": "time"}, "negative"),
        ({"time": "2020-01-05"}, {"time": "time"}, "holds dates"),
        ({}, {"time": "event", "target": "time"}, "Give the event as"),
        ({}, {"time": "time", "target": "time"}, "both the target and the time"),
        ({}, {"time": "time", "outcome": "regression"}, "goes with survival"),
        ({"days": DAYS}, {"outcome": "survival", "target": "event"}, "needs the follow-up time"),
        ({}, {"outcome": "survivl"}, "Did you mean 'survival'"),
    ],
)
def test_invalid_time_column_or_setting_raises(load_table, overridden_columns, settings, message):
    with pytest.raises(InputError, match=message):
        load_table({"time": DAYS, "event": EVENT_CODES} | overridden_columns, **settings)


def test_ambiguous_event_column_name_raises_for_in_memory_labels():
    alive = pd.Series(1 - EVENT_CODES, name="alive")
    with pytest.raises(InputError, match="positive"):
        as_samples(FEATURES, alive, time=DAYS)
    label_table = pd.DataFrame({"alive": alive, "days": DAYS})
    label_records = np.rec.fromarrays([~HAS_EVENT, DAYS], names="censored,days")
    for labels in (label_table, label_records):
        with pytest.raises(InputError, match="event"):
            ELMSurvival().fit(FEATURES, labels)


@pytest.mark.parametrize(
    ("events", "positive"), [(np.where(HAS_EVENT, "Dead", "Alive"), None), (1 - EVENT_CODES, 0)]
)
def test_external_set_accepts_other_event_values(events, positive):
    schema = as_samples(FEATURES, EVENT_CODES, time=DAYS).schema
    external = as_samples(FEATURES, events, time=DAYS, like=schema, positive=positive)
    np.testing.assert_array_equal(external.labels[:, 1], HAS_EVENT)
    assert not external.warnings


def test_external_set_with_other_time_unit_warns():
    schema = as_samples(FEATURES, EVENT_CODES, time=DAYS).schema
    assert "model's unit" in as_samples(FEATURES, EVENT_CODES, time=DAYS / 365, like=schema).warnings[0]


def test_blank_cells_for_censored_rows_raise(load_table):
    with pytest.raises(InputError, match="A censored patient needs"):
        load_table({"days": DAYS, "died": np.where(HAS_EVENT, "1", "")}, time="days", target="died")


def test_leakage_of_regression_label_is_detected(load_table):
    rescaled_copy = (CONTINUOUS_LABELS * 24).round()
    assert list(get_questions(load_table({"hours": rescaled_copy, "target": CONTINUOUS_LABELS}))) == ["hours"]
    strong_predictor = CONTINUOUS_LABELS + RNG.normal(0, 0.5, ROW_COUNT)
    assert not load_table({"before": strong_predictor, "target": CONTINUOUS_LABELS}).warnings


def test_leakage_of_survival_label_is_detected(load_table):
    labels = {"days": DAYS, "event": HAS_EVENT}
    leaking_columns = {"months": (DAYS / 30.4).round(1), "cause": np.where(HAS_EVENT, "heart", "none")}
    assert set(get_questions(load_table(leaking_columns | labels, time="days"))) == {"months", "cause"}
    final_age = {"last age": (FEATURES["age"] + DAYS / 365).round(1)}
    assert "together with 'age'" in get_questions(load_table(final_age | labels, time="days"))["last age"]
    assert "time='days'" in get_questions(load_table(labels, target="days"))["event"]
