import numpy as np
import pandas as pd
import pytest

from elmtorch.data import Source, load_samples


@pytest.fixture
def clinic():
    """Return a small table with ID, integer, float, categorical, boolean and label columns."""
    generator = np.random.default_rng(0)
    row_count = 40
    frame = pd.DataFrame(
        {
            "patient_id": [f"P{number:03d}" for number in range(row_count)],
            "age": generator.integers(20, 90, row_count),
            "bmi": generator.normal(27, 4, row_count).round(1),
            "platelets": generator.integers(900, 400_000, row_count),
            "crp": generator.lognormal(0, 1, row_count).round(3),
            "site": generator.choice(["Zürich", "Genève", "St Gallen"], row_count),
            "smoker": generator.choice([True, False], row_count),
            "diagnosis": generator.choice(["benign", "malignant"], row_count),
        }
    )
    frame.loc[[3, 9], "bmi"] = np.nan
    return frame


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text, bytes or a DataFrame to a temporary file and returns its path."""

    def write_content(content, name="table.csv"):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def load_table(write_file):
    """Return a function that writes a table as ``write_file`` does and loads it as ``Samples``."""

    def load_content(content, name="table.csv", like=None, **options):
        return load_samples(Source(path=str(write_file(content, name)), **options), like)

    return load_content
