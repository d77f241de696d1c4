import shlex
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from elmtorch.cli import main
from elmtorch.report.figures.base import Chart

ROW_COUNT = 90


class CommandResult(NamedTuple):
    stdout: str
    stderr: str


@pytest.fixture(autouse=True)
def create_working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that contains only patients.csv, with two rows per patient."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rng = np.random.default_rng(0)
    age = rng.normal(60, 10, ROW_COUNT)
    columns = {
        "patient_id": [f"P{row // 2}" for row in range(ROW_COUNT)],
        "age": age,
        "crp": rng.lognormal(size=ROW_COUNT),
        "outcome": np.where(age + rng.normal(0, 4, ROW_COUNT) > 60, "yes", "no"),
    }
    pd.DataFrame(columns).to_csv("patients.csv", index=False)


@pytest.fixture
def skip_figure_rendering(monkeypatch):
    """Write a placeholder for each figure, because rendering takes most of the time of a small study."""
    monkeypatch.setattr(Chart, "render", lambda chart, file_format: chart.name.encode())


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a command line in this process and checks its exit status."""

    def run_command(command_line, expected_status=0):
        arguments = shlex.split(command_line) if isinstance(command_line, str) else command_line
        status = 0
        try:
            main(arguments)
        except SystemExit as error:
            status = error.code
        result = CommandResult(*capsys.readouterr())
        assert status == expected_status, result.stderr
        return result

    return run_command


@pytest.fixture
def get_cli_error(run_cli):
    """Return a function that runs an invalid command line and returns its standard error."""
    return lambda command_line: run_cli(command_line, expected_status=2).stderr
