"""Date formats are inferred from values, and measurements are not mistaken for dates."""

from datetime import date, datetime, time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elmtorch import InputError
from elmtorch.data.tables.dates import infer_date_format, parse_dates

RNG = np.random.default_rng(0)
DAYS = pd.Series(pd.Timestamp("2018-01-01") + pd.to_timedelta(RNG.integers(0, 1500, 200), unit="D"), name="x")
TIMESTAMPS = DAYS + pd.to_timedelta(RNG.integers(0, 1440, 200), unit="min")
SERIALS = (DAYS - pd.Timestamp("1899-12-30")).dt.days


def parse_declared(cells, date_format=None):
    inference = infer_date_format(pd.Series(cells, name="x"), is_declared=True, date_format=date_format)
    assert inference.question is None
    return parse_dates(pd.Series(cells), inference.format)


def assert_detected_and_parsed(cells, expected):
    inference = infer_date_format(cells)
    assert inference is not None and inference.question is None
    np.testing.assert_array_equal(parse_declared(cells), expected.to_numpy())


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y", "%d.%m.%Y", "%m/%d/%Y"),
        *("%d.%m.%y", "%m-%d-%y", "%y/%m/%d", "%d%b%Y", "%d%b%y", "%d-%b-%y", "%B %d, %Y", "%a, %d %B %Y"),
        "%Y年%m月%d日",
    ],
)
def test_dates_round_trip_through_strftime(pattern):
    cells = DAYS.dt.strftime(pattern).str.upper()
    assert_detected_and_parsed(cells, DAYS)
    if cells.str.isdecimal().all():  # a spreadsheet drops the leading zero
        assert_detected_and_parsed(cells.astype(float), DAYS)


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%m/%d/%y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d%b%Y:%H:%M:%S.000"),
        *("%Y%m%d%H%M%S", "%Y%m%dT%H%M", "%a %b %d %H:%M:%S UTC %Y", "%d/%m/%Y %Hh%M"),
    ],
)
def test_timestamps_round_trip_through_strftime(pattern):
    assert_detected_and_parsed(TIMESTAMPS.dt.strftime(pattern), TIMESTAMPS)


def test_zones_are_converted_to_utc():
    zoned = TIMESTAMPS.dt.tz_localize("UTC").dt.tz_convert("America/St_Johns")
    for cells in zoned, zoned.astype(object), zoned.dt.strftime("%d/%m/%Y %H:%M %z"):
        assert_detected_and_parsed(cells, TIMESTAMPS)


def test_date_objects_mix_with_text():
    cells = DAYS.dt.date.astype(object)
    cells[::7] = DAYS.dt.strftime("%d/%m/%Y")[::7]
    cells[1] = DAYS[1].to_pydatetime()
    assert_detected_and_parsed(cells, DAYS)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["3 févr. 2020", "1. März 2021", "2 de diciembre de 2019"],
            ["2020-02-03", "2021-03-01", "2019-12-02"],
        ),
        (["03/2020", "11/2019"], ["2020-03-01", "2019-11-01"]),
        (["03.2020", "11.2019"], ["2020-03-01", "2019-11-01"]),
        (["2020Q3", "Q1 2021"], ["2020-07-01", "2021-01-01"]),
        (["25/03/48", "26/03/99", "27/03/05"], ["1948-03-25", "1999-03-26", "2005-03-27"]),
        ([43831, 40102.5], ["2020-01-01", "2009-10-16T12"]),
    ],
)
def test_declared_dates_have_expected_values(cells, expected):
    np.testing.assert_array_equal(parse_declared(cells), np.array(expected, "datetime64[us]"))


@pytest.mark.parametrize("numbers", [[2015, 2019, 2017], [-3, 0, 412], [2019.5, 2020.25], [21915, 22001]])
def test_declared_plain_numbers_keep_their_values(numbers):
    assert parse_declared(numbers).tolist() == numbers
    assert infer_date_format(pd.Series(numbers, name="x")) is None


@pytest.mark.parametrize(
    ("pattern", "sentinels"),
    [
        ("%Y-%m-%d", ["9999-12-31", "1900-01-00", "0000-00-00", "1753-01-01", "1900-01-01"]),
        ("%d/%m/%Y", ["31/12/9999", "00/01/1900", "99/99/9999"]),
        ("%Y%m%d", ["99991231", "99999999", "0"]),
    ],
)
def test_sentinels_are_listed_and_missing(pattern, sentinels):
    cells = pd.Series([*sentinels * 100, "NA", *DAYS.dt.strftime(pattern)], name="x")
    for is_declared in False, True:
        inference = infer_date_format(cells, is_declared)
        assert inference.sentinels == sentinels and inference.question is None
    dates = parse_dates(cells, inference.format)
    assert np.isnat(dates[:-200]).all()
    np.testing.assert_array_equal(dates[-200:], DAYS)


def test_sentinel_objects_are_missing():
    objects = [date(2020, 5, 1), datetime(9999, 12, 31), time(0, 0)]
    assert np.isnat(parse_declared(objects)).tolist() == [False, True, True]
    assert np.isnat(parse_declared(np.array(["2020", "9999"], "datetime64[s]"))).tolist() == [False, True]
    assert np.isnat(parse_declared([43831, 2958465, 0])).tolist() == [False, True, True]


def test_sparse_date_column_is_detected():
    cells = pd.Series([""] * 1000, name="x")
    cells[[1, 502]] = ["01NOV2021", "17JAN2019"]
    assert infer_date_format(cells) is not None


def test_times_of_day_are_detected_but_cannot_order_samples():
    for cells in TIMESTAMPS.dt.strftime("%H:%M"), TIMESTAMPS.dt.time:
        assert infer_date_format(cells).format == "time"
        with pytest.raises(InputError, match="has no dates"):
            infer_date_format(cells, is_declared=True)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("cost", RNG.integers(40_000, 46_000, 200)),
        ("x", RNG.uniform(40_000, 46_000, 200).round(2)),
        ("x", RNG.integers(400, 460, 200) * 100),
        ("x", np.arange(40_001, 40_201)),
        ("x", RNG.integers(150_000, 400_000, 200)),
        ("x", RNG.integers(1_000, 30_000, 200) * 1000),
        ("x", RNG.integers(19_000_000, 21_000_000, 200)),
        ("x", [100_000 + 100 * site + patient for site in (1, 2, 3) for patient in range(1, 29)]),
        ("days_since_index_date", RNG.integers(0, 3000, 200)),
        ("x", ["0-2", "5-Mar", "8-Jun", "Oct-14", datetime(2019, 3, 5)]),
        ("x", ["10-19", "20-29", "1990-1999"]),
        ("x", ["1:20", "1:40", "1:80", "1:10"]),
        ("x", ["1/2048", "1/1024", "1/512", "1/64"]),
        ("x", ["120/80", "110/70", "12/8"]),
        ("x", ["8/9/10", "9/10/10", "7/8/10"]),
        ("x", ["May", "June", "April"]),
        ("x", ["250.01", "401.9", "1.2020"]),
        ("date", ["", "NA"]),
    ],
)
def test_measurements_are_not_dates(name, values):
    cells = pd.Series(values, name=name)
    assert infer_date_format(cells) is None
    assert infer_date_format(cells.astype(str)) is None


def test_serials_are_settled_by_name_or_weekdays_or_question():
    assert_detected_and_parsed(SERIALS.rename("VisitDate"), DAYS)
    is_weekday = DAYS.dt.day_of_week < 5
    assert_detected_and_parsed(SERIALS[is_weekday], DAYS[is_weekday])
    for name in "x", "cost_to_date":
        question = infer_date_format(SERIALS.rename(name)).question
        assert [resolution.settings for resolution in question.resolutions] == [
            {"keep": [name]},
            {"drop": [name]},
        ]


def test_ambiguous_order_is_a_question_that_each_answer_closes():
    cells = pd.Series(["01/02/2020", "03/04/2020"], name="x")
    assert infer_date_format(cells).question is None
    resolutions = infer_date_format(cells, is_declared=True).question.resolutions
    first_dates = [parse_declared(cells, **resolution.settings)[0] for resolution in resolutions]
    assert first_dates == [np.datetime64("2020-02-01"), np.datetime64("2020-01-02")]


def test_two_digit_years_with_a_constant_day_are_a_question():
    cells = pd.Series([f"15/03/{year:02}" for year in range(1, 26)], name="x")
    assert infer_date_format(cells, is_declared=True).question.code == "ambiguous_date_order"


@pytest.mark.parametrize(
    ("date_format", "text"),
    [
        ("dd/mm/yyyy", "01/02/2020"),
        ("%Y-%j", "2020-032"),
        ("SAS", 21946),
        ("mmyyyy", 22020),
        ("unix", 1580515200),
    ],
)
def test_stated_format_is_applied(date_format, text):
    assert parse_declared([text], date_format)[0] == np.datetime64("2020-02-01")


def test_invalid_cell_is_a_question_that_offers_a_filter():
    cells = DAYS.dt.strftime("%d%m%Y")
    cells[4] = "31022020"
    question = infer_date_format(cells, is_declared=True).question
    assert question.rows == [4] and question.resolutions[0].settings == {"filter": ["x!=31022020"]}


@pytest.mark.parametrize(
    ("cells", "date_format", "message"),
    [
        (["25/01/2020", "26/01/2020", "01/27/2020"], None, "'01/27/2020' in row 2"),
        (["25/01/2020"], "MDY", "not a date in the format MDY"),
        (["soon", "later"], None, "'soon'"),
        (["25/01/2020"], "julian", "date_format= must be one of"),
        (["25/01/2020"], "%Q", "is invalid"),
        (
            [date(day.year, day.day, day.month) if day.day <= 12 else f"{day:%d/%m/%Y}" for day in DAYS],
            None,
            "swapped their day and month",
        ),
    ],
)
def test_inconsistent_column_raises(cells, date_format, message):
    with pytest.raises(InputError, match=message):
        infer_date_format(pd.Series(cells, name="x"), is_declared=True, date_format=date_format)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    days=st.lists(st.dates(date(1940, 1, 1), date(2026, 12, 31)), min_size=1, max_size=6),
    pattern=st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d%m%Y", "%m%d%Y", "%Y%m%d", "%d.%m.%y", "%y-%m-%d"]),
)
def test_declared_dates_are_right_or_a_question_offers_the_right_order(days, pattern):
    cells = pd.Series([day.strftime(pattern) for day in days], name="x")
    inference = infer_date_format(cells, is_declared=True)
    resolutions = inference.question.resolutions if inference.question else []
    formats = [resolution.settings["date_format"] for resolution in resolutions] or [inference.format]
    assert any((parse_dates(cells, order) == np.array(days, "datetime64[D]")).all() for order in formats)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from([*"019-/.:, T²٣", "2020", "12", "nov", "e9"])).map("".join), max_size=4)
)
def test_arbitrary_text_raises_only_input_errors(texts):
    cells = pd.Series(texts, name="date", dtype=object)
    for is_declared in False, True:
        try:
            inference = infer_date_format(cells, is_declared)
        except InputError:
            continue
        assert inference is None or len(parse_dates(cells, inference.format)) == len(cells)
