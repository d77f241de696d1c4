"""Generated tables come back exactly, and damaged ones raise nothing but InputError."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from elmtorch import InputError
from elmtorch.data import load_inputs

# Shrinking a failure, a file at a time, takes minutes.
fuzz = settings(phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
numbers = st.integers(-(10**7), 10**7).flatmap(lambda n: st.sampled_from([n / 1, n / 10, n / 1000, np.nan]))
words = st.sampled_from(["crème", "a, b", "a; b", 'say "no" twice', "two\nlines", "None", "=1+1", "x|y"])
FRAGMENTS = [
    "",
    ",",
    ";",
    "\t",
    " ",
    '"',
    "\n",
    "\r",
    "\0",
    "\\",
    "é",
    "1,5",
    "1.234",
    "1e999",
    "²",
    "NA",
    "Total",
    "id",
]


@pytest.mark.slow
@fuzz
@given(
    rows=st.lists(st.tuples(numbers, numbers, words), min_size=2, max_size=7),
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([0, 1]),
    title=st.sampled_from(["", "An export\n\n"]),
)
def test_csv_written_by_pandas_round_trips(
    load_table, write_file, rows, separator, decimal, encoding, quoting, title
):
    frame = pd.DataFrame([*rows, (0.5, 0.25, "last")], columns=["a", "b", "word"])
    frame["label"] = np.arange(len(frame)) % 2

    def encode_csv(rows):
        return (title + rows.to_csv(index=False, sep=separator, decimal=decimal, quoting=quoting)).encode(
            encoding
        )

    try:
        samples = load_table(encode_csv(frame))
    except InputError as error:
        assert "holds the totals" in str(error)
        return
    np.testing.assert_allclose(samples.features[:, :2], frame[["a", "b"]], rtol=1e-15)
    categories = samples.schema.columns[2].categories
    assert [categories[int(code)] for code in samples.features[:, 2]] == frame.word.str.replace(
        "\n", " "
    ).tolist()
    assert samples.labels.tolist() == frame.label.tolist()
    np.testing.assert_array_equal(
        load_inputs(write_file(encode_csv(frame[:1])), samples.schema).features, samples.features[:1]
    )


@pytest.fixture
def intact_table(load_table, clinic):
    """Return the text and the schema of a table, loaded once for all generated examples."""
    text = clinic[:8].to_csv(index=False)
    return text, load_table(text).schema


@fuzz
@given(
    edits=st.lists(
        st.tuples(st.integers(0, 400), st.integers(0, 30), st.sampled_from(FRAGMENTS)), max_size=4
    ),
    length=st.integers(0, 600),
)
def test_corrupted_file_raises_only_input_errors(load_table, write_file, intact_table, edits, length):
    text, schema = intact_table
    for start, deleted_count, fragment in edits:
        text = text[:start] + fragment + text[start + deleted_count :]
    with suppress(InputError):
        samples = load_table(text[:length])
        assert len(samples.features) == len(samples.labels) == len(samples.groups) == len(set(samples.ids))
    with suppress(InputError):
        inputs = load_inputs(write_file(text[:length]), schema)
        assert inputs.features.shape == (len(inputs.flags), len(schema.columns))


@fuzz
@given(
    st.lists(st.lists(st.sampled_from([*FRAGMENTS, "1", "2", "yes"]), max_size=8).map("".join), max_size=6)
)
def test_random_text_raises_only_input_errors(load_table, lines):
    for name, start in (
        ("noise.csv", ""),
        ("noise.arff", "@attribute a real\n@attribute class {1,2}\n@data\n"),
    ):
        with suppress(InputError):
            assert len(load_table(start + "\n".join(lines), name).schema.classes) >= 2
