"""The HTML calculator. One headless Chromium fills in every page, and ``predict`` is the oracle."""

import json
import os
import re
import shutil
import subprocess
import warnings
from base64 import b64decode
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from torch import nn

from elmtorch import InputError
from elmtorch.cli import main
from elmtorch.data import Source, load_samples
from elmtorch.io import save_model
from elmtorch.io.calculator.graph import list_supported_operators
from elmtorch.io.calculator.results import describe_results
from elmtorch.outcomes import Classes
from elmtorch.predictor import Predictor
from elmtorch.training import Recipe, fit

ROW_COUNT = 120
MARKUP_COLUMN = """</script><img src=x onerror="alert(1)"> {{ 7*7 }} it's é"""
MARKUP_CATEGORY = "<b>west</b> & <!--"
MARKUP_TARGET = "</title><i>relapse"
RARE_CATEGORY = "Erdheim-Chester"
UNLISTED = "(not listed)"
FEATURES = ["age", "crp", MARKUP_COLUMN, "grade", "ward", "sex", "pressure"]
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--allow-file-access-from-files",
    "--dump-dom",
]

DATA_SETTINGS = {
    "binary": {"target": MARKUP_TARGET, "positive": "<u>yes"},
    "classes": {"target": "subtype"},
    "regression": {"target": "volume", "outcome": "regression"},
    "survival": {"target": "died", "time": "days"},
    "competing": {"target": "cause", "time": "days", "positive": "1", "competing": "2"},
    "ordinal": {"target": "stage", "outcome": "ordinal"},
    "multilabel": {"target": "findings", "outcome": "multilabel"},
}
SINGLE_LAYER = {"hidden": 8, "scale": 0.5, "ridge": 1.0}
# By model name, its key in DATA_SETTINGS and its recipe.
MODELS = {
    "default": ("binary", {}),
    "threshold": ("binary", SINGLE_LAYER | {"sensitivity": 0.9, "activation": "tribas"}),
    "unregularized": ("binary", {"hidden": 20, "ridge": 0.0, "pca": 0.9, "activation": "sine"}),
    "selected": ("binary", {"select_features": True, "swarm": "pso", "population": 4, "iterations": 2}),
    "rvfl": ("multilabel", SINGLE_LAYER | {"network": "rvfl", "activation": "hardlim"}),
    "deep_elm": ("competing", SINGLE_LAYER | {"network": "deep_elm", "activation": "radbas"}),
    "flann": ("binary", {"network": "flann", "epochs": 3, "expansion": "legendre"}),
    "rbfn": ("classes", {"network": "rbfn", "epochs": 3}),
    "bpnn": ("ordinal", {"network": "bpnn", "epochs": 3}),
    "regression": ("regression", SINGLE_LAYER | {"activation": "relu"}),
    "operators": ("regression", SINGLE_LAYER),
    "survival": ("survival", SINGLE_LAYER | {"activation": "tanh"}),
}


class OperatorMix(nn.Module):
    """A user's preprocessing step, with the operators and arguments that no built-in model needs."""

    def forward(self, x):
        cube = x[:, :8].tanh().reshape(-1, 2, 4)[..., None] * x[:, None, None, 1:7:2].cos()
        matrices = cube.permute(0, 3, 1, 2).flip(1, -1).transpose(-1, 2)[:, -2]
        is_positive = matrices > 0
        terms = [
            cube.cumsum(2).amax(dim=(1, 3)),
            cube.cumprod(-1).amin(dim=1, keepdim=True),
            cube.softmax(1)[:, 0].mean(dim=-1),
            cube.sum(dim=(1, 2, 3)).float().expm1().clamp_max(2).double(),
            torch.bmm(matrices, matrices.mT),
            matrices.gather(1, matrices.argmax(dim=1, keepdim=True)),
            matrices.masked_fill(is_positive, -0.5).maximum(matrices.neg()).minimum(matrices.abs().log1p()),
            torch.add(matrices, matrices.clamp_min(0.1).reciprocal() / 7, alpha=-0.25),
            nn.functional.pad(matrices.sigmoid(), (1, 0, -1, 2), value=0.3),
            (is_positive.any(dim=2) != is_positive.all(dim=2)) | (matrices[..., 0] <= -0.1),
            torch.stack([torch.ones_like(x), x.sin(), torch.zeros_like(x), torch.full_like(x, 2)], dim=2),
            x.tanh() @ torch.linspace(0, 1, x.shape[1]).double(),
            x[...].detach().tanh()[:, :1].squeeze(1),
            torch.cat([x, -x]).t().tanh().unflatten(1, (2, -1))[:, 1].t(),
        ]
        flat_terms = torch.cat([term.double().reshape(len(x), -1) for term in terms], dim=1)
        positions = torch.arange(flat_terms.shape[1])  # distinct weights reveal a transposed result
        return x + (flat_terms * positions.sin()).sum(dim=1, keepdim=True) / 10


def make_table(row_count=ROW_COUNT, seed=0):
    rng = np.random.default_rng(seed)
    age = rng.normal(60, 10, row_count)
    crp = rng.lognormal(1, 0.7, row_count)
    severity = (age > 62) + 1.0 * (crp > 3) + rng.normal(0, 0.3, row_count)
    columns = {
        "age": age,
        "crp": np.where(rng.random(row_count) < 0.15, np.nan, crp),
        MARKUP_COLUMN: rng.normal(size=row_count),
        "grade": rng.integers(1, 5, row_count),
        "ward": [RARE_CATEGORY, *rng.choice(["east", "north", MARKUP_CATEGORY], row_count - 1)],
        "sex": rng.choice(["f", "m"], row_count),
        "pressure": [f"{high}/{low}" for high, low in rng.integers([100, 60], [180, 95], (row_count, 2))],
        MARKUP_TARGET: np.where(severity > 1, "<u>yes", "no"),
        "subtype": pd.qcut(severity, 3, labels=["a", "b", "c"]).astype(str),
        "stage": pd.qcut(severity, 4, labels=False) + 1,
        "volume": np.exp(severity),
        "days": rng.exponential(400 * np.exp(-severity)) + 1,
        "died": (rng.random(row_count) < 0.7).astype(int),
        "cause": rng.integers(3, size=row_count),
        "findings": np.array(["none", "mass", "edema", "edema|mass"])[(age > 62) + 2 * (crp > 3)],
    }
    return pd.DataFrame(columns)


def make_new_rows():
    """Return ordinary rows, and rows with missing values, unlisted categories and outliers."""
    table = make_table(60, seed=1)[FEATURES].astype(object).replace(RARE_CATEGORY, UNLISTED)
    rng = np.random.default_rng(2)
    numeric_columns = FEATURES[:4]
    factors = rng.choice([1, 1, 1, 0, -1, 1e-6, 0.01, 1.4, 3, 1e3, 1e7], (35, 4))
    table.loc[25:, numeric_columns] *= factors
    table.loc[10:] = table.loc[10:].mask(rng.random((50, len(FEATURES))) < 0.15)
    table.loc[[1, 30, 31], "sex"] = UNLISTED
    table.loc[[2, 31, 32], "ward"] = UNLISTED
    table.loc[3, FEATURES] = [np.nan, 3.5, *[np.nan] * 5]
    table.loc[4, FEATURES] = [np.nan, 3.5, np.nan, np.nan, UNLISTED, UNLISTED, np.nan]
    table.loc[5, "pressure"] = "1200/"
    return table


def convert_to_cells(row):
    """Return the text to enter in each field, by its label."""
    cells = {name: str(value) for name, value in row.dropna().items()}
    halves = cells.pop("pressure", "/").split("/")
    return cells | {"pressure (1 of 2)": halves[0], "pressure (2 of 2)": halves[1]}


@cache
def load_cached_samples(path, settings_json):
    return load_samples(Source(path=str(path), **json.loads(settings_json)))


def fit_predictor(path, data_settings, recipe_settings):
    samples = load_cached_samples(path, json.dumps(data_settings))
    rows = samples.training_rows(np.arange(len(samples)))
    return Predictor(fit(Recipe(**recipe_settings), rows, samples.schema))


def fit_named_model(directory, name):
    data_name, recipe_settings = MODELS[name]
    return fit_predictor(directory / f"{data_name}.csv", DATA_SETTINGS[data_name], recipe_settings)


def run_browser(directory, rows_by_page):
    """Enter the rows in each page of ``directory``, and return a report for each page, by name."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("Chromium is not on PATH")
    jobs = [{"url": f"{name}.html", "rows": rows} for name, rows in rows_by_page.items()]
    template = Path(__file__).with_name("calculator_driver.html").read_text()
    driver_path = directory / "driver.html"
    driver_path.write_text(template.replace("JOBS", json.dumps(jobs).replace("<", r"\u003c")))
    command = [executable, *CHROMIUM_FLAGS, f"--user-data-dir={directory / 'profile'}", driver_path.as_uri()]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.insert(1, "--no-sandbox")
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    reports = json.loads(unquote(re.search(r"<body>(.*)</body>", page, re.DOTALL)[1]))
    return dict(zip(rows_by_page, reports, strict=True))


def read_page_model(path):
    return json.loads(re.search(r'id="model">(.*?)</script>', path.read_text(encoding="utf-8"))[1])


def list_float_constants(path):
    nodes = read_page_model(path)["graph"]["nodes"]
    contents = [
        b64decode(node["base64"]) for node in nodes if "base64" in node and node["dtype"] == "float64"
    ]
    return np.frombuffer(b"".join(contents), "<f8")


def assert_matches_predictions(states, predictions):
    assert len(states) == len(predictions)
    for state, (_, expected) in zip(states, predictions.iterrows(), strict=True):
        assert "; ".join(state["flags"]) == expected["flag"]
        expected = expected.drop("flag")
        assert list(state["values"]) == list(expected.index)
        for name, value in expected.items():
            if isinstance(value, str):
                assert state["texts"][name] == value.replace("|", ", ")
            else:
                assert state["values"][name] == pytest.approx(value, rel=1e-6, abs=1e-6)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calculator")
    for name, settings in DATA_SETTINGS.items():
        label_columns = [settings[key] for key in ("target", "time") if key in settings]
        make_table()[FEATURES + label_columns].to_csv(directory / f"{name}.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def predictors(directory):
    """Fit every model, and write its page to ``directory``."""
    predictors = {name: fit_named_model(directory, name) for name in MODELS}
    predictors["operators"].classifier.preprocessing.append(OperatorMix())

    wide_table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 40))).add_prefix("gene")
    wide_table.assign(label=wide_table["gene0"] > 0).to_csv(directory / "wide.csv", index=False)
    predictors["wide"] = fit_predictor(directory / "wide.csv", {"target": "label"}, SINGLE_LAYER)

    survey = make_table()[["age", "grade", "died"]].assign(smoker=np.arange(ROW_COUNT) % 2 + 1)
    survey.loc[::9, "age"] = 999
    survey["onset"] = pd.date_range("2015-01-01", periods=ROW_COUNT, freq="9D").strftime("%Y-%m-%d")
    value_labels = {"smoker": {1: "never", 2: "current"}}
    pyreadstat.write_sav(survey, directory / "survey.sav", variable_value_labels=value_labels)
    survey_settings = {"target": "died", "features": ["age", "smoker", "onset"], "missing": ["999"]}
    predictors["survey"] = fit_predictor(directory / "survey.sav", survey_settings, SINGLE_LAYER)

    with warnings.catch_warnings(action="ignore"):
        for name, predictor in predictors.items():
            assert predictor.export(directory / f"{name}.html") < 1e-9
    return predictors


@pytest.fixture(scope="module")
def wide_rows():
    rows = pd.DataFrame(np.random.default_rng(1).normal(size=(3, 40))).add_prefix("gene")
    return rows.mul([1, 1e3, 1], axis=0).mask(rows > 1.5)


@pytest.fixture(scope="module")
def reports(directory, predictors, wide_rows):
    new_rows = [convert_to_cells(row) for _, row in make_new_rows().iterrows()]
    rows_by_page = dict.fromkeys(MODELS, new_rows)
    rows_by_page["wide"] = [row.dropna().map(str).to_dict() for _, row in wide_rows.iterrows()]
    rows_by_page["survey"] = [
        {"age": "61,5", "smoker": "current (2)", "onset": "2016-02-29"},
        {"age": "999", "smoker": "never (1)", "onset": "1990-01-01"},
        {"age": "1,234"},
        {"age": "sixty", "smoker": "never (1)"},
        {"smoker": UNLISTED},
    ]
    page = (directory / "bpnn.html").read_text(encoding="utf-8")
    corrupt_page = page.replace('"operator":"sub"', '"operator":"add"')
    (directory / "corrupt.html").write_text(corrupt_page, encoding="utf-8")
    return run_browser(directory, rows_by_page | {"corrupt": new_rows[:1]})


@pytest.mark.parametrize("name", MODELS)
def test_page_matches_predictions_and_flags(name, predictors, reports):
    predictor = predictors[name]
    table = make_new_rows()
    predictions = predictor.predict(table, allow_shift=True)
    # The tests of whole columns do not apply to one patient.
    predictions["flag"] = predictions["flag"].str.replace(r"(; )?empty or shifted.*", "", regex=True)
    states = reports[name]["states"]
    if name == "selected":  # predict also flags the categories of the columns that this model does not use
        unused_columns = [column for column in ("ward", "sex") if column not in reports[name]["labels"]]
        assert len(reports[name]["labels"]) < len(predictor.classifier.support)
        is_compared = predictions["predicted"].notna().to_numpy() & (table[unused_columns] != UNLISTED).all(
            axis=1
        )
        states = [state for state, is_kept in zip(states, is_compared, strict=True) if is_kept]
        predictions = predictions[is_compared.to_numpy()]
    assert_matches_predictions(states, predictions)


def test_new_rows_cover_every_flag_and_the_default_model_has_trees(predictors, reports):
    flags = "; ".join(flag for state in reports["default"]["states"] for flag in state["flags"])
    for text in "; unseen category", "rare or unseen", "no value in", "e+08 in", "e-05 in", "more column(s)":
        assert text in flags
    assert any(not state["flags"] for state in reports["default"]["states"])
    assert "Forest" in str(predictors["default"].classifier.network)


def test_pages_cover_every_operator(directory, predictors):
    graphs = [read_page_model(directory / f"{name}.html")["graph"] for name in predictors]
    used_operators = {node.get("operator") for graph in graphs for node in graph["nodes"]}
    assert list_supported_operators() - used_operators == set()


@hypothesis_settings(max_examples=10)
@given(st.lists(st.text("a1_ {}<"), min_size=2, max_size=12, unique=True))
def test_results_link_any_class_names_to_their_outputs(class_names):
    outputs = {"probabilities": torch.zeros(1, len(class_names)), "predicted": torch.zeros(1).long()}
    predicted, *probabilities = describe_results(Classes(classes=class_names), outputs, "time")
    assert (predicted["element"], predicted["labels"]) == (len(class_names), class_names)
    assert [result["element"] for result in probabilities] == list(range(len(class_names)))


def test_page_of_wide_table_matches_predictions(predictors, reports, wide_rows):
    assert "Narrow" in str(predictors["wide"].classifier.preprocessing)
    assert_matches_predictions(reports["wide"]["states"], predictors["wide"].predict(wide_rows))


def test_form_reads_value_labels_dates_missing_codes_and_decimal_commas(predictors, reports):
    table = pd.DataFrame({"age": [61.5, 999], "smoker": [2, 1], "onset": ["2016-02-29", "1990-01-01"]})
    assert_matches_predictions(reports["survey"]["states"][:2], predictors["survey"].predict(table))
    age_hint, _, onset_hint = reports["survey"]["hints"]
    assert re.fullmatch(r"Training range: about [\d.]+ to [\d.]+\. Read as missing: 999\.", age_hint)
    assert re.fullmatch(r"Training range: about 201\d-\d\d-\d\d to 201\d-\d\d-\d\d\.", onset_hint)


def test_invalid_or_empty_form_shows_no_prediction(reports):
    report = reports["survey"]
    ambiguous, unreadable, unlisted = report["states"][2:]
    assert ambiguous["errors"] == ["1,234 is ambiguous. Enter 1234, or 1,2340 for a decimal."]
    assert unreadable["status"] == "Correct the value in 'age'."
    assert unlisted["flags"] == ["unseen category '(not listed)' in 'smoker'"]
    for state in ambiguous, unreadable, unlisted, report["initial"]:
        assert state["values"] == {}
    assert reports["default"]["cleared"] == reports["default"]["initial"]


def test_page_that_fails_its_self_test_shows_no_prediction(reports):
    (state,) = reports["corrupt"]["states"]
    assert "does not reproduce" in state["status"]
    assert state["values"] == {}


def test_markup_stays_text_and_nothing_is_requested(reports):
    report = reports["default"]
    assert report["heading"] == f"Calculator: {MARKUP_TARGET}"
    assert MARKUP_COLUMN in report["labels"]
    assert MARKUP_CATEGORY in report["options"]
    assert not {"img", "b", "i", "u"} & set(report["tags"])
    assert report["tags"].count("script") == 2
    assert report["requestCount"] == 0


def test_page_holds_no_rare_category_event_time_or_path(directory, predictors):
    path = directory / "survival.html"
    page = path.read_text(encoding="utf-8")
    assert RARE_CATEGORY not in page
    assert str(directory) not in page
    event_times = predictors["survival"].classifier.hazard_times[1:].numpy()
    assert np.isin(event_times.round(6), make_table()["days"].round(6)).all()
    assert not np.isin(event_times, list_float_constants(path)).any()


def test_default_page_implies_no_exact_extreme(directory, predictors):
    path = directory / "default.html"
    span = predictors["default"].classifier.span[:, 0].numpy()
    assert np.isin(span, list_float_constants(path)).all()
    margin = np.ptp(span) * 0.05 / 1.1
    field = read_page_model(path)["form"]["fields"][0]
    assert [span[0] + margin, span[1] - margin] == pytest.approx([field["minimum"], field["maximum"]])
    ages = make_table()["age"]
    assert field["minimum"] < ages.min() - 1e-3 and field["maximum"] > ages.max() + 1e-3
    assert "exact minimum" not in path.read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "disclosure"), [("flann", "exact minimum"), ("rbfn", "RBFN's center")])
def test_disclosure_gives_a_warning(name, disclosure, predictors, tmp_path):
    with pytest.warns(UserWarning, match=disclosure):
        predictors[name].export(tmp_path / "page.html")


@pytest.mark.parametrize("settings", [{"network": "kernel_elm"}, {"pca": 1.0, "hidden": 8}], ids=str)
def test_model_that_stores_its_rows_is_rejected(settings, directory, predictors, tmp_path):
    predictor = fit_predictor(directory / "wide.csv", {"target": "label"}, settings)
    with pytest.raises(InputError, match="must hold no patient data"):
        predictor.export(tmp_path / "page.html")
    assert not list(tmp_path.iterdir())


def test_unsupported_operator_and_image_model_are_rejected(directory, tmp_path):
    predictor = fit_named_model(directory, "threshold")
    predictor.classifier.preprocessing.append(nn.Hardswish())
    with pytest.raises(InputError, match=r"operator aten\.hardswish"):
        predictor.export(tmp_path / "page.html")
    predictor.classifier.extractor = nn.Flatten()
    with pytest.raises(InputError, match="takes images"):
        predictor.export(tmp_path / "page.html")
    assert not list(tmp_path.iterdir())


def test_example_rows_are_not_written(predictors, tmp_path):
    predictors["wide"].export(tmp_path / "page.html", example=torch.full((2, 40), 1.2345678))
    assert "1.234567" not in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_export_command_writes_a_page_and_replaces_only_its_own(predictors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(predictors["survival"].classifier, "model.pt")
    arguments = ["export", "--ckpt_path", "model.pt", "--out", "calculator.html", "--times"]
    main([*arguments, "[30]"])
    main([*arguments, "[30,90]", "--overwrite", "true"])
    names = [result["name"] for result in read_page_model(Path("calculator.html"))["results"]]
    assert names == ["risk", "survival_30", "survival_90"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["calculator.html", "model.pt"]
    Path("calculator.html").write_text("<!doctype html>")
    with pytest.raises(SystemExit):
        main([*arguments, "[30]"])
    assert Path("calculator.html").read_text() == "<!doctype html>"
