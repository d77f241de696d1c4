"""Parsing a wide table's columns in blocks, against parsing each column alone."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from elmtorch.data.tables.numbers import parse_columns, parse_numbers
from elmtorch.data.text import TEXT_DTYPE

SPECIAL_CELLS = ["", "NA", None, "1,5", "1.234", "1,234", "2.5", "inf", "<0.3", "high", "1,234.5"]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 2), st.sampled_from(SPECIAL_CELLS)), max_size=8))
def test_parse_columns_matches_parsing_each_column(special_cells):
    frame = pd.DataFrame(np.arange(60).reshape(3, 20)).astype(TEXT_DTYPE)
    for column_index, row_index, text in special_cells:
        frame.iloc[row_index, column_index] = text
    for name, numbers in parse_columns(dict(frame.items())).items():
        np.testing.assert_equal(vars(numbers), vars(parse_numbers(frame[name])))
