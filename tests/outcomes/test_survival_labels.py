"""Parsing and validation of survival labels in structured arrays, DataFrames and two-column arrays."""

import numpy as np
import pandas as pd
import pytest

from elmtorch import ELMSurvival, InputError
from elmtorch.data import as_samples

RNG = np.random.default_rng(0)
FEATURES = pd.DataFrame(RNG.normal(size=(60, 2)), columns=["age", "crp"])
DAYS = RNG.integers(1, 900, 60)
EVENTS = RNG.random(60) < 0.6
DURATIONS = pd.to_timedelta(DAYS, unit="D")
EXPECTED_LABELS = np.c_[DAYS, EVENTS]


def make_records(**fields):
    return np.rec.fromarrays(list(fields.values()), names=list(fields))


@pytest.mark.parametrize(
    "labels",
    [
        make_records(event=EVENTS, time=DURATIONS.to_numpy("timedelta64[ns]")),
        make_records(time=DAYS.astype("timedelta64[D]"), status=EVENTS.astype(int)),
        make_records(cens=EVENTS, time=DAYS),
        pd.DataFrame({"time": DURATIONS, "died": EVENTS}),
        pd.DataFrame({"status": np.where(EVENTS, "dead", "alive"), "time": DAYS}),
        pd.DataFrame({"time": DURATIONS, "died": EVENTS}).to_numpy(),
        list(zip(EVENTS, DAYS, strict=True)),
    ],
)
def test_each_label_format_is_parsed_to_days_and_events(labels):
    np.testing.assert_array_equal(as_samples(FEATURES, labels).labels, EXPECTED_LABELS)
    np.testing.assert_array_equal(ELMSurvival()._encode_targets(labels), EXPECTED_LABELS)


def test_timedelta_times_are_converted_to_days():
    for time in DURATIONS.to_numpy("timedelta64[ns]"), pd.Series(DURATIONS), list(DURATIONS):
        np.testing.assert_array_equal(as_samples(FEATURES, EVENTS, time=time).labels, EXPECTED_LABELS)
    table = FEATURES.assign(stay=DURATIONS, died=EVENTS)
    np.testing.assert_array_equal(as_samples(table, "died", time="stay").labels, EXPECTED_LABELS)


@pytest.mark.parametrize(
    ("labels", "message", "event_value"),
    [
        (make_records(is_censored=~EVENTS, time=DAYS), "is_censored", False),
        (pd.DataFrame({"alive": (~EVENTS).astype(int), "time": DAYS}), "alive", 0),
        (make_records(status=EVENTS + 1, time=DAYS), "== 2|positive=", 2),
        (np.c_[DAYS, EVENTS + 1], "== 2|positive=", 2),
    ],
)
def test_ambiguous_event_value_requires_positive(labels, message, event_value):
    with pytest.raises(InputError, match=message):
        ELMSurvival().fit(FEATURES, labels)
    with pytest.raises(InputError, match=message):
        as_samples(FEATURES, labels)
    np.testing.assert_array_equal(as_samples(FEATURES, labels, positive=event_value).labels, EXPECTED_LABELS)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (make_records(event=EVENTS, time=DAYS.astype("datetime64[D]")), "got dates"),
        (make_records(event=EVENTS, start=np.zeros_like(DAYS), stop=DAYS), "an event field and a time field"),
        (np.c_[DAYS, np.where(DAYS > 800, np.nan, EVENTS)], "event in y is missing"),
    ],
)
def test_invalid_labels_raise(labels, message):
    with pytest.raises(InputError, match=message):
        ELMSurvival().fit(FEATURES, labels)
