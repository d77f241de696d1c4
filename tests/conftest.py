import gc
import math
import os
from pathlib import Path

import pytest
from hypothesis import settings

from elmtorch.transforms import extractor

gc.set_threshold(50_000)  # with torch imported, the default spends a tenth of the run time in collection
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
settings.register_profile("fast", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("fast")

# These draw the figures that tests/report does not: those of each outcome, of a horizon and of sites.
SVG_RENDERING_MODULES = {"test_every_outcome.py", "test_horizon.py", "test_clinical.py"}


@pytest.fixture(scope="session", autouse=True)
def disable_default_backbone():
    """Use wavelet features unless a test names a backbone, which would dominate the run time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extractor, "DEFAULT_BACKBONE", None)
        yield


@pytest.fixture(scope="module", autouse=True)
def disable_automatic_workers(request):
    """Keep ``jobs=None`` serial on a loaded machine, where slow folds start workers that import torch."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name != "test_parallel.py":
            patch.setattr("elmtorch.evaluation.executor.MAX_SERIAL_REMAINING_SECONDS", math.inf)
        yield


@pytest.fixture(scope="module", autouse=True)
def disable_report_figure_rendering(request):
    """Skip the report's figure files outside tests/report, because they take most of the time of a study."""
    from elmtorch.report.figures.base import Chart

    original_render = Chart.render
    skipped_formats = {"pdf"} if request.path.name in SVG_RENDERING_MODULES else {"pdf", "svg"}

    def render_unless_skipped(chart, file_format):
        return b"" if file_format in skipped_formats else original_render(chart, file_format)

    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "report":
            patch.setattr(Chart, "render", render_unless_skipped)
        yield


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of real medical data sets, which are not part of the repository."""
    default_directory = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("ELMTORCH_TEST_DATA", default_directory))
    if not directory.is_dir():
        pytest.skip(f"{directory} does not exist; set ELMTORCH_TEST_DATA")
    return directory
