"""Tests of the messages about a swarm search that starts at the minimum of its fitness."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

# 50 hidden nodes interpolate 30 rows, so the first generation has zero training error.
INTERPOLATING_SEARCH_FLAGS = (
    "--data.path noise.csv --data.target outcome --model.swarm ssa --model.ridge 0 --model.fitness error "
    "--model.validation train --model.population 6 --out run"
)


@pytest.fixture(autouse=True)
def write_noise_table(create_working_directory):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 8))).add_prefix("x")
    table["outcome"] = ["yes", "no"] * 15
    table.to_csv("noise.csv", index=False)


def test_fit_reports_early_stop(run_cli):
    output = run_cli(f"fit {INTERPOLATING_SEARCH_FLAGS}").stdout
    assert "stopped after its first generation, which left nothing to improve (6 evaluations)" in output


@pytest.mark.usefixtures("skip_figure_rendering")
def test_study_reports_evaluation_count(run_cli):
    output = run_cli(f"cross-validate {INTERPOLATING_SEARCH_FLAGS} --data.folds 2 --data.repeats 1").stdout
    expected = "which left nothing to improve, in 2 of 2 folds, with 6 evaluations on average"
    assert expected in output
    assert expected in Path("run/report.html").read_text()
    model_results = json.loads(Path("run/results.json").read_text())["models"]["ELM-SSA"]
    assert model_results["evaluations"] == [6, 6]
    assert model_results["search_status"] == ["minimum_at_start"] * 2
    assert pd.read_csv("run/tables/search.csv")["Evaluations"].tolist() == [6]
