"""Tests that the commands report a distribution shift in new data."""

from pathlib import Path

import pandas as pd
import pytest


@pytest.mark.usefixtures("skip_figure_rendering")
def test_commands_report_column_with_changed_unit(run_cli, get_cli_error):
    table = pd.read_csv("patients.csv")
    table["patient_id"] = "N" + table["patient_id"]
    table["age"] *= 12  # months instead of years
    table["crp"] = table["crp"].to_numpy()[::-1]
    table.to_csv("new.csv", index=False)
    expected_message = "differ from the training data: 'age'"
    run_cli("fit --data.path patients.csv --model.hidden 4 --out model")

    predict_command = "predict --ckpt_path model --data.path new.csv --out predicted.csv"
    error = get_cli_error(predict_command)
    assert expected_message in error
    assert "--allow_shift true" in error
    assert not Path("predicted.csv").exists()
    assert expected_message in run_cli(f"{predict_command} --allow_shift true").stderr
    assert pd.read_csv("predicted.csv")["flag"].str.contains("'age'").all()

    assert expected_message in run_cli("test --ckpt_path model --data.path new.csv").stdout

    study_flags = "--data.path patients.csv --model.hidden 4 --data.folds 2 --data.repeats 1"
    run_cli(f"cross-validate {study_flags} --external new.csv --out study")
    assert expected_message in Path("study/results.json").read_text()
