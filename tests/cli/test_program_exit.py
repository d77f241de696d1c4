import subprocess
import sys
import zipfile
from importlib import import_module

import pytest

from elmtorch.cli import run_program
from elmtorch.utils import process_lifetime

main_module = import_module("elmtorch.cli.main")


@pytest.fixture
def run_until_exit(monkeypatch):
    """Return a function that runs the program around a stand-in ``main``, and returns its exit status."""
    handlers = []
    statuses = []
    monkeypatch.setattr("atexit.register", handlers.append)
    monkeypatch.setattr("os._exit", statuses.append)
    monkeypatch.setattr(process_lifetime, "_has_user_module", lambda: False)  # this file is one

    def run(main, expected_error=()):
        monkeypatch.setattr(main_module, "main", main)
        if expected_error:
            with pytest.raises(expected_error):
                run_program()
        else:
            run_program()
        handlers[0]()
        return statuses[0]

    return run


@pytest.mark.parametrize(("code", "expected"), [(None, 0), (2, 2), ("message", 1)])
def test_exit_status_is_that_of_the_interpreter(run_until_exit, code, expected):
    assert run_until_exit(lambda: sys.exit(code), SystemExit) == expected


def test_uncaught_exception_exits_with_status_1(run_until_exit):
    assert run_until_exit(lambda: 1 / 0, ZeroDivisionError) == 1


def test_unclosed_file_is_flushed(run_until_exit, tmp_path):
    path = tmp_path / "log.txt"
    with path.open("w") as file:
        assert run_until_exit(lambda: file.write("epoch 1")) == 0
        assert path.read_text() == "epoch 1"


@pytest.mark.parametrize("has_user_module", [False, True])
def test_teardown_runs_only_for_a_user_module(tmp_path, has_user_module):
    source = "import zipfile; log = zipfile.ZipFile('log.zip', 'w'); log.writestr('log', 'epoch 1')"
    (tmp_path / "user_logger.py").write_text(source)
    statements = [
        "import atexit; atexit.register(print, 'teardown')",
        "import user_logger" if has_user_module else "",
        "from elmtorch.cli import run_program; run_program()",
    ]
    command = [sys.executable, "-c", "\n".join(statements), "--version"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert ("teardown" in output) == has_user_module
    if has_user_module:
        assert zipfile.Path(tmp_path / "log.zip", "log").read_bytes() == b"epoch 1"
