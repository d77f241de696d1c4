"""Follow-up times that are given as a start date and an end date."""

import numpy as np
import pandas as pd
import pytest

from elmtorch import InputError
from elmtorch.data import Source, as_samples
from elmtorch.data.dictionary_file import format_dictionary_file

ROW_COUNT = 60
RNG = np.random.default_rng(0)
DAYS = np.r_[999, RNG.integers(1, 700, ROW_COUNT - 1)]
STARTS = pd.Series(pd.Timestamp("2015-01-01") + pd.to_timedelta(RNG.integers(0, 900, ROW_COUNT), "D"))
TABLE = pd.DataFrame(
    {
        "marker": RNG.normal(size=ROW_COUNT),
        "entry": STARTS,
        "exit": STARTS + pd.to_timedelta(DAYS, "D"),
        "died": RNG.integers(0, 2, ROW_COUNT),
    }
)


def format_dates(table, start_format, end_format):
    return table.assign(
        entry=table["entry"].dt.strftime(start_format), exit=table["exit"].dt.strftime(end_format)
    )


def load_table(table, time="entry,exit", **settings):
    return as_samples(table, "died", time=time, **settings)


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        format_dates(TABLE, "%Y-%m-%d", "%d/%m/%Y"),
        TABLE.assign(entry=(STARTS - pd.Timestamp("1899-12-30")).dt.days),
        TABLE.assign(entry=50.0, exit=50.0 + DAYS),
    ],
    ids=["typed", "text", "spreadsheet serial", "numbers"],
)
def test_time_is_the_difference_and_neither_date_is_a_feature(table):
    samples = load_table(table)
    np.testing.assert_array_equal(samples.labels[:, 0], DAYS)
    assert samples.schema.sources == ["marker"]


def test_ambiguous_field_order_follows_the_other_column_or_the_setting():
    starts = STARTS - pd.to_timedelta(STARTS.dt.day - 3, "D")  # a day of 3 could be the month
    table = format_dates(
        TABLE.assign(entry=starts, exit=starts + pd.to_timedelta(DAYS, "D")), *["%m/%d/%Y"] * 2
    )
    np.testing.assert_array_equal(load_table(table).labels[:, 0], DAYS)
    table = format_dates(TABLE.assign(entry=starts, exit=starts + pd.Timedelta(days=5)), *["%m/%d/%Y"] * 2)
    with pytest.raises(InputError, match="date_format='MDY'"):
        load_table(table)
    assert set(load_table(table, date_format="MDY").labels[:, 0]) == {5}


def test_start_date_may_also_define_a_temporal_split():
    samples = load_table(TABLE, ["entry", "exit"], date="entry")
    np.testing.assert_array_equal(samples.context.dates, STARTS)
    np.testing.assert_array_equal(samples.labels[:, 0], DAYS)


def test_model_and_dictionary_file_remember_the_start(tmp_path):
    schema = load_table(TABLE).schema
    new_table = format_dates(TABLE, "%d.%m.%Y", "%d.%m.%Y")
    np.testing.assert_array_equal(as_samples(new_table, like=schema).labels[:, 0], DAYS)
    durations = TABLE.drop(columns="entry").assign(exit=DAYS + 0.5)
    np.testing.assert_array_equal(load_table(durations, "exit", like=schema).labels[:, 0], DAYS + 0.5)
    path = tmp_path / "data.yaml"
    path.write_text(format_dictionary_file(schema.dictionary, Source()))
    np.testing.assert_array_equal(as_samples(TABLE, dictionary=str(path)).labels[:, 0], DAYS)


def test_stated_format_applies_to_new_data():
    table = TABLE.assign(entry=1.5e9, exit=1.5e9 + 86_400 * DAYS)
    schema = load_table(table, date_format="unix").schema
    np.testing.assert_array_equal(as_samples(table, like=schema).labels[:, 0], DAYS)


def test_spreadsheet_serials_may_start_before_the_recognized_range():
    table = TABLE.assign(entry=33_000 - DAYS, exit=33_000)
    np.testing.assert_array_equal(load_table(table).labels[:, 0], DAYS)


def test_row_without_a_date_is_excluded():
    samples = load_table(TABLE.assign(entry=STARTS.mask(STARTS.index == 0)))
    np.testing.assert_array_equal(samples.labels[:, 0], DAYS[1:])
    assert samples.excluded_row_counts["No label or time"] == 1


@pytest.mark.parametrize(
    ("time", "message"),
    [
        ("exit,entry", "'entry' is before 'exit'"),
        ("exit", "time='START,exit'"),
        ("marker,exit", "one holds dates and the other numbers"),
        ("entri,exit", "no column 'entri'"),
    ],
)
def test_invalid_time_setting_raises(time, message):
    with pytest.raises(InputError, match=message):
        load_table(TABLE, time)
