"""Features that reveal the label are reported; strong baseline predictors are not."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from survival_leaks import BASELINE_ONLY, POST_BASELINE, is_correct, make_case, read_table

import elmtorch
from elmtorch import ELMClassifier, InputError
from elmtorch.cli import main
from elmtorch.data import as_samples
from elmtorch.data.tables.leakage import _bound_errors, _count_errors, find_target_leakage, is_follow_up_name
from elmtorch.outcomes import Classes, Regression, Survival
from elmtorch.schema import Column, Schema

CLASSES = Classes(classes=["0", "1"])
SURVIVAL = Survival(times=[1.0])
RNG = np.random.default_rng(0)
DIED = RNG.permutation(300) % 3 == 0
FEATURES = pd.DataFrame({"age": RNG.integers(30, 90, 300), "crp": RNG.lognormal(size=300)})
DAYS = np.where(DIED, RNG.exponential(150, 300), RNG.uniform(100, 900, 300)).round()
NOISE = RNG.normal(size=300)


def find_leakage(features, labels, outcome=CLASSES, target_name="label", groups=None):
    """Return the findings by column."""
    schema = Schema(outcome=outcome, columns=list(map(Column, features)))
    groups = np.arange(len(features)) if groups is None else groups
    findings = find_target_leakage(
        features.to_numpy(float), schema, np.asarray(labels, float), groups, target_name
    )
    return {finding.column: finding for finding in findings}


def find_survival_leakage(table):
    return find_leakage(table.drop(columns=["time", "event"]), table[["time", "event"]], SURVIVAL)


@pytest.mark.parametrize("name", POST_BASELINE | BASELINE_ONLY)
def test_exactly_the_post_baseline_columns_are_found(name):
    case = make_case(name, seed=1)
    assert is_correct(read_table(case), case.expected)


def test_dropping_an_endpoint_also_drops_its_event():
    findings = find_survival_leakage(make_case("earlier endpoint", seed=1).table)
    assert [finding.reason for finding in findings.values()] == ["second_endpoint", "endpoint_event"]
    assert all(finding.is_certain and finding.is_post_baseline for finding in findings.values())
    settings = [resolution.settings for resolution in findings["a"].diagnostic.resolutions]
    assert settings == [{"drop": ["a", "b"]}, {"keep": ["a"]}]


def test_name_identifies_the_event_of_a_later_endpoint_that_also_occurs_alone():
    table = make_case("earlier endpoint", seed=1).table
    names = {"time": "last_seen", "event": "death", "a": "time", "b": "event"}
    assert set(find_survival_leakage(table.rename(columns=names))) == {"last_seen", "death"}


def test_adjacent_column_is_the_event_of_an_endpoint_that_is_often_censored_early():
    table = make_case("earlier endpoint", seed=1).table
    table["b"] *= np.arange(len(table)) % 3 > 0
    assert set(find_survival_leakage(table)) == {"a", "b"}


def test_endpoints_that_precede_each_other_in_turn_are_found_by_equal_times():
    table = make_case("earlier endpoint", seed=1).table.drop(columns="b")
    table["a"] = table.a.where(np.arange(len(table)) % 3 > 0, table.time.to_numpy()[::-1])
    assert find_survival_leakage(table)["a"].reason == "second_endpoint"


def test_time_determined_by_three_columns_is_found():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"born": rng.uniform(1930, 1980, 300), "entered": rng.uniform(2000, 2020, 300)})
    table = table.assign(final_age=table.entered - table.born + DAYS / 365, time=DAYS, event=DIED)
    assert "final_age" in find_survival_leakage(table)


def test_lifelines_data_sets_have_only_their_second_endpoints():
    datasets = pytest.importorskip("lifelines.datasets")
    nodes = datasets.load_lymph_node().select_dtypes("number")
    for table, time, event, expected in [
        (nodes, "survtime", "censdead", {"rectime", "censrec"}),
        (nodes, "rectime", "censrec", {"survtime", "censdead"}),
        (datasets.load_rossi(), "week", "arrest", set()),
        (datasets.load_regression_dataset(), "T", "E", set()),
    ]:
        assert set(find_survival_leakage(table.rename(columns={time: "time", event: "event"}))) == expected


def test_real_survival_tables_have_no_leakage(real_data):
    paths = sorted(real_data.glob("tables/survival/*"))
    assert paths
    for path in paths:
        assert not find_survival_leakage(pd.read_csv(path).select_dtypes("number")), path


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (DIED * 3, "predicts_label"),
        (DIED ^ (np.arange(300) < 3), "predicts_label"),
        (np.where(DIED, NOISE, np.nan), "predicts_label"),
        (DAYS, "follow_up_time"),
        (np.where(DIED | (NOISE > 1), np.minimum(DAYS, 364), 365), "follow_up_time"),
    ],
)
def test_leakage_of_a_class_is_found_without_a_name(cells, reason):
    findings = find_leakage(FEATURES.assign(x=cells), DIED)
    assert list(findings) == ["x"]
    assert findings["x"].reason == reason and findings["x"].is_certain


def test_site_groups_do_not_hide_leakage():
    assert list(find_leakage(FEATURES.assign(x=DIED), DIED, groups=np.arange(300) % 4)) == ["x"]


def test_column_that_only_memorizes_patients_is_not_leakage():
    patients = np.arange(12).repeat(25)
    assert not find_leakage(FEATURES.assign(height=NOISE[patients]), patients % 2, groups=patients)


def test_name_turns_a_weak_association_into_a_question():
    features = FEATURES.assign(x=np.exp(NOISE - DIED / 2))
    assert not find_leakage(features, DIED, target_name="died")
    finding = find_leakage(features.rename(columns={"x": "time"}), DIED, target_name="died")["time"]
    assert finding.is_post_baseline
    assert finding.diagnostic.resolutions[-1].settings == {"time": "time", "outcome": "survival"}


def test_follow_up_names():
    assert all(
        map(is_follow_up_name, ["time", "Follow-up (days)", "fu_yrs", "OS_months", "futime", "lenfol"])
    )
    assert not any(map(is_follow_up_name, ["prothrombin time", "protime", "year", "months since relapse"]))


def test_strong_markers_of_a_class_are_not_reported():
    for seed in range(10):
        marker = np.random.default_rng(seed).normal(3.3 * DIED)  # an AUC of 0.99
        features = FEATURES.assign(troponin=marker, prothrombin_time=marker / 3 + 12, egfr=np.exp(-marker))
        assert not any(
            finding.is_certain for finding in find_leakage(features, DIED, target_name="died").values()
        )
    for load in load_iris, load_wine, load_breast_cancer:
        findings = find_leakage(*load(return_X_y=True, as_frame=True))
        assert not any(finding.is_certain for finding in findings.values())


def test_regression_target_that_is_a_follow_up_time_proposes_survival():
    findings = find_leakage(FEATURES.assign(status=DIED, hours=DAYS * 24), DAYS, Regression(), "days")
    assert findings["hours"].reason == "copies_label"
    expected = {"target": "status", "time": "days", "outcome": "survival"}
    assert findings["status"].diagnostic.resolutions[-1].settings == expected


@given(st.integers(0, 2**32), st.integers(1, 60), st.integers(1, 40), st.sampled_from([0, 0.5, 1]))
def test_small_tied_and_blank_tables_raise_no_error_or_warning(seed, row_count, level_count, blank_fraction):
    rng = np.random.default_rng(seed)
    features = pd.DataFrame(rng.integers(0, level_count, (row_count, 3))).add_prefix("x")
    features = features.mask(rng.random(features.shape) < blank_fraction)
    labels = np.c_[rng.integers(0, level_count, row_count), rng.integers(0, 2, row_count)]
    with warnings.catch_warnings(action="error"):
        findings = find_leakage(features, labels, SURVIVAL) | find_leakage(features, labels[:, 1])
    assert not any(finding.is_post_baseline for finding in findings.values())


def test_study_stops_and_estimator_warns():
    table = FEATURES.assign(cause=np.where(DIED, "cardiac", "none"), died=DIED)
    with pytest.raises(InputError, match=r"(?s)'cause'.*drop.*keep"):
        elmtorch.cross_validate(table, "died")
    assert as_samples(table, "died", drop=["cause"]).features.shape[1] == 2
    with pytest.warns(UserWarning, match="cause"):
        ELMClassifier().fit(table.drop(columns="died"), table.died)


def test_fit_command_stops_until_the_column_is_declared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["elmtorch"])
    FEATURES.assign(time=DAYS, died=DIED).to_csv("a.csv", index=False)
    command = ["fit", "--data.path", "a.csv", "--data.target", "died", "--out", "run"]
    with pytest.raises(SystemExit):
        main(command)
    assert "follow-up" in capsys.readouterr().err and not (tmp_path / "run").exists()
    main([*command, "--data.keep+", "time"])
    assert (tmp_path / "run" / "model.pt").exists()


@pytest.mark.parametrize(
    "numbers",
    [
        np.arange(300) + 7001,
        RNG.integers(1, 90, 300).cumsum(),
        np.arange(300, 0, -1) * 10,
        np.arange(300) // 3,
    ],
)
def test_row_number_of_a_table_sorted_by_label_is_not_a_feature(numbers):
    table = FEATURES.assign(died=DIED).sort_values("died").reset_index(drop=True)
    table.insert(0, "Lfd", numbers)
    assert [column.name for column in as_samples(table, "died").schema.columns] == ["age", "crp"]
    with warnings.catch_warnings(action="ignore"):
        assert ELMClassifier().fit(table.drop(columns="died"), table.died).support_.tolist() == [0, 1, 1]


@given(st.integers(0, 2**32), st.integers(2, 4), st.integers(1, 60), st.booleans())
def test_error_bound_never_excludes_a_column_wrongly(seed, class_count, level_count, is_ordered):
    rng = np.random.default_rng(seed)
    classes = rng.integers(0, class_count, 40)
    cells = np.where(
        rng.random(40) < 0.1, np.nan, rng.integers(0, level_count, 40) + classes * level_count // 2
    )
    bound = _bound_errors(cells[:, None], classes, class_count)[0]
    assert bound <= _count_errors(cells, classes, class_count, is_ordered)


def test_standardized_count_of_visits_is_found_by_predicting_censoring():
    counts = np.random.default_rng(0).poisson(DAYS / 30)
    table = FEATURES.assign(x=(counts - counts.mean()) / counts.std(), time=DAYS, event=DIED)
    assert find_survival_leakage(table)["x"].reason == "accumulates"
