"""The fast paths for long columns, against the general ones."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from elmtorch.data.tables.numbers import parse_numbers
from elmtorch.data.text import TEXT_DTYPE, factorize_categories, normalize_unique_cells

NUMBER_CELLS = ["7", "", "NA", None, "1,5", "1.234", "1,234", "2.5", "inf", "<0.3", "high", "1,234.5"]
ID_CELLS = ["P1", "p1", " P2", "P2.", "3", "3.0", "NA", None, "yes", "Y", "no", "Aa", "AA", "aa", "é", "e"]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(NUMBER_CELLS), min_size=1, max_size=4))
def test_repeated_cells_are_parsed_as_in_a_short_column(cells):
    repeat_count = 6000
    expected = parse_numbers(pd.Series(cells, dtype=TEXT_DTYPE))
    numbers = parse_numbers(pd.Series(cells * repeat_count, dtype=TEXT_DTYPE))
    np.testing.assert_array_equal(numbers.values, np.tile(expected.values, repeat_count))
    np.testing.assert_array_equal(numbers.is_unparseable, np.tile(expected.is_unparseable, repeat_count))
    expected_masks = {mark: np.tile(mask, repeat_count) for mark, mask in expected.is_ambiguous.items()}
    np.testing.assert_equal(numbers.is_ambiguous, expected_masks)
    assert numbers.proven_marks == expected.proven_marks
    assert numbers.limit_count == expected.limit_count * repeat_count


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(ID_CELLS), min_size=1, max_size=5, unique=True))
def test_cells_are_unique_if_each_is_its_own_category(cells):
    column = pd.Series(cells, dtype=TEXT_DTYPE)
    codes, levels = factorize_categories(column)
    expected = [levels[code] for code in codes] if len(levels) == len(cells) else None
    assert normalize_unique_cells(column) == expected


def test_split_column_is_found_if_the_first_rows_are_all_for_training(load_table):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(150, 2)), columns=["test 1", "test 2"])
    samples = load_table(table.assign(usage=["train"] * 120 + ["test"] * 30, outcome=["a", "b"] * 75))
    assert np.flatnonzero(samples.test_folder).tolist() == list(range(120, 150))
    assert list(samples.schema.sources) == ["test 1", "test 2"]
