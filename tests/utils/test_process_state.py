import json
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib
import pytest
import torch

from elmtorch import InputError
from elmtorch.report.figures.base import use_report_style
from elmtorch.utils.process_state import catch_warnings, preserve_random_state
from elmtorch.utils.references import resolve_reference


@pytest.mark.slow
def test_fits_restore_the_state_of_a_new_process():
    script = Path(__file__).with_name("process_state_script.py")
    thread_limits = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "2")
    process = subprocess.run(
        [sys.executable, script], env=os.environ | thread_limits, capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    changes = json.loads(process.stdout)
    assert len(changes) == 5
    assert not any(changes.values()), changes


def run_overlapping(make_context, modify_state):
    """Exit two threads' contexts in their order of entry. A context that takes a lock serializes them."""
    has_second_entered = threading.Event()
    has_first_exited = threading.Event()

    def run_second():
        with make_context():
            has_second_entered.set()
            assert has_first_exited.wait(30)

    with ThreadPoolExecutor(1) as executor:
        with make_context():
            modify_state()
            future = executor.submit(run_second)
            has_second_entered.wait(0.1)
        has_first_exited.set()
        future.result()


def test_overlapping_catch_warnings_restores_the_filters():
    expected = list(warnings.filters)
    run_overlapping(catch_warnings, lambda: warnings.filterwarnings("ignore", "temporary filter"))
    assert warnings.filters == expected


def test_overlapping_preserve_random_state_restores_the_generator():
    expected = torch.get_rng_state()
    run_overlapping(preserve_random_state, lambda: torch.rand(3))
    assert torch.equal(torch.get_rng_state(), expected)


def test_overlapping_reports_restore_rc_params():
    expected = matplotlib.rcParams["pdf.fonttype"]
    run_overlapping(use_report_style, lambda: None)
    assert matplotlib.rcParams["pdf.fonttype"] == expected


def test_resolve_restores_the_import_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("local_fitness.py").write_text("def compute_loss():\n    return 7\n")
    expected = list(sys.path)
    assert resolve_reference("local_fitness.compute_loss")() == 7
    with pytest.raises(InputError):
        resolve_reference("absent_module.compute_loss")
    assert sys.path == expected
