"""Parsing of missing-value codes, detection limits and malformed cells, and the errors for ambiguous ones."""

import shlex
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import elmtorch
from elmtorch import ELMClassifier, InputError
from elmtorch.cli import main
from elmtorch.data import as_samples, load_inputs
from elmtorch.data.tables.missing_values import find_sentinels


def replace_cells(frame, **changes):
    frame = frame.astype(dict.fromkeys(changes, object))
    for name, cells in changes.items():
        frame.loc[list(cells), name] = list(cells.values())
    return frame


def get_missing_indices(samples):
    return samples.features.isnan().nonzero().tolist()


def test_textual_missing_code_does_not_match_numbers(load_table, clinic):
    table = replace_cells(clinic.drop(columns="bmi"), crp={0: "1.99.", 1: 1.99, 2: 1.99})
    assert get_missing_indices(load_table(table, missing=["1.99."])) == [[0, 2]]


def test_missing_code_can_target_one_column_and_preserves_a_binary_label(load_table, clinic):
    table = clinic[["age", "crp"]].assign(births=[0, 1, 2, 3] * 10, label=[0, 1] * 20)
    table.loc[5, "crp"] = 0
    samples = load_table(table, missing=["CRP=0"])
    assert get_missing_indices(samples) == [[5, 1]]
    assert load_inputs(table, samples.schema).features.isnan().sum() == 1
    unscoped_samples = load_table(table, missing=[0])
    assert len(unscoped_samples) == len(load_table(table, missing=[0], like=unscoped_samples.schema)) == 40
    assert len(get_missing_indices(unscoped_samples)) == 11
    table.loc[7, "label"] = 9
    assert len(load_table(table, missing=[9])) == len(load_table(table, missing=["label=9"])) == 39


@pytest.mark.parametrize("setting", ["777", "agee=20", "age=1234"])
def test_missing_code_that_matches_no_cell_raises(load_table, clinic, setting):
    with pytest.raises(InputError, match=f"no cell .* matches '{setting}'"):
        load_table(clinic, missing=[setting])


def test_one_error_lists_all_ambiguous_cells_and_its_flags_resolve_them(
    write_file, clinic, capsys, tmp_path, monkeypatch
):
    monkeypatch.setattr("sys.argv", ["elmtorch"])
    table = replace_cells(
        clinic.assign(stage=["1", "2", "3", "3+"] * 10),
        age={0: 999, 1: 888, 2: -1},
        bmi={4: "n: 3, approx", 5: "$ee note"},
        crp={6: "1.99."},
    )
    command = [
        "fit",
        "--data.path",
        str(write_file(table)),
        "--data.fold",
        "all",
        "--out",
        str(tmp_path / "run"),
    ]
    with pytest.raises(SystemExit):
        main(command)
    message = capsys.readouterr().err
    assert message.count("Column ") == 4
    assert "--data.categorical+ stage" in message
    combined_flags = message.splitlines()[-1].partition("mean missing: ")[2]
    main([*command, "--data.categorical+", "stage", *shlex.split(combined_flags)])
    model = elmtorch.load(tmp_path / "run")
    expected = [[0, 0], [1, 0], [2, 0], [3, 1], [4, 1], [5, 1], [6, 3], [9, 1]]
    assert get_missing_indices(model.read(write_file(table))) == expected


@given(
    codes=st.sets(
        st.sampled_from([-9999, -88, -9, -7, 777, 888, 997, 998, 999, 9999, 5000]), min_size=1, max_size=3
    ),
    seed=st.integers(0, 1000),
)
def test_find_sentinels_detects_any_combination_of_codes(codes, seed):
    ages = np.random.default_rng(seed).integers(18, 90, 200).astype(float)
    assert find_sentinels(ages[:, None], [0]) == ([], [])
    ages_with_codes = np.append(ages, np.repeat(list(codes), 3))
    assert {code.value for code in find_sentinels(ages_with_codes[:, None], [0])[0]} == codes


def test_zeros_far_below_the_other_values_warn(load_table, clinic):
    clinic.loc[:4, "bmi"] = 0
    assert "missing=['bmi=0']" in load_table(clinic).warnings[0]


def test_find_sentinels_ignores_valid_values():
    generator = np.random.default_rng(0)
    columns = [
        np.append(generator.integers(12, 4000, 99), -9),
        np.append(generator.integers(60, 99, 90), [99] * 10),
        generator.integers(-1, 4, 100),
        generator.choice([0, 5, 10, 100], 100),
        np.append(generator.lognormal(size=99), 412.3),
    ]
    assert find_sentinels(np.stack(columns, axis=1).astype(float), range(5)) == ([], [])


def test_single_sentinel_in_a_wide_table_warns_but_a_widespread_one_raises():
    genes = pd.DataFrame(np.random.default_rng(0).poisson(20, (40, 1500))).add_prefix("g")
    genes.loc[3, "g7"] = 99
    assert "'g7' has '99'" in as_samples(genes, [0, 1] * 20).warnings[0]
    genes.iloc[5, :300] = -999
    with pytest.raises(InputError, match=r"missing=\['-999'\]$"):
        as_samples(genes, [0, 1] * 20)


def test_estimator_warns_about_sentinels(clinic):
    rows = clinic[["age", "crp"]].copy()
    rows.loc[2, "age"] = 999
    for data in rows, rows.to_numpy():
        with pytest.warns(UserWarning, match="has '999' in row 2"):
            ELMClassifier().fit(data, clinic.diagnosis)


def test_detection_limit_is_parsed_as_a_value_at_or_just_beyond_it(load_table, clinic):
    table = replace_cells(clinic, crp={0: "<0.3", 1: "> 20", 2: "≤0.3", 3: ">=20", 4: "<0.25"})
    samples = load_table(table)
    expected = [0.25, 20.5, 0.3, 20, 0.245]
    np.testing.assert_allclose(samples.features[:5, 3], expected)
    assert any("limit: 5 (crp 5)" in line for line in samples.summary)
    for row in range(5):
        row_inputs = load_inputs(table.iloc[[row]], samples.schema)
        assert row_inputs.features[0, 3] == pytest.approx(expected[row])
        assert "limit: 1" in row_inputs.summary[0]


def test_ranges_with_inequality_signs_are_categories(load_table, clinic):
    age_ranges = ["<30", ">=60", ">=60", "30-59"] * 10
    for column in age_ranges, ["<50", ">=50"] * 20:
        assert set(load_table(clinic.assign(age=column)).schema.columns[0].categories) == set(column)


def test_blood_pressure_is_split_into_two_features(load_table, clinic, tmp_path):
    generator = np.random.default_rng(1)  # with the seed of the ages, the pressure would determine the age
    pressures = np.column_stack([generator.integers(100, 180, 40), generator.integers(60, 99, 40)]).astype(
        float
    )
    table = clinic[["age", "diagnosis"]].assign(
        BP=[f"{systolic:g}/{diastolic:g}" for systolic, diastolic in pressures]
    )
    table.loc[[0, 1, 2], "BP"] = ["", "120 / 80", "130"]
    pressures[:3] = [[np.nan, np.nan], [120, 80], [130, np.nan]]
    samples = load_table(table)
    np.testing.assert_array_equal(samples.features[:, 1:], pressures)
    estimator = ELMClassifier().fit(table[["age", "BP"]], table.diagnosis)
    model = elmtorch.load(estimator.save(tmp_path / "model.pt"))
    assert model.columns == ["age", "BP"]
    assert estimator.support_.tolist() == [True, True]
    np.testing.assert_array_equal(model.read(table.iloc[1].to_dict()).features, samples.features[[1]])
    np.testing.assert_allclose(model.predict_proba(table), estimator.predict_proba(table[["age", "BP"]]))
    assert load_table(table.assign(BP=["0/0", "0/1", "1/1", "0/1"] * 10)).schema.columns[1].categories


def test_unparseable_cell_flags_only_its_row_in_prediction_and_raises_in_fit(load_table, write_file, clinic):
    samples = load_table(clinic)
    inputs = load_inputs(write_file(replace_cells(clinic, age={1: "about 30"})), samples.schema)
    assert [row for row, flag in enumerate(inputs.flags) if flag] == [1]
    assert "about 30" in inputs.flags[1]
    np.testing.assert_array_equal(inputs.features[2:], samples.features[2:])
    rows = replace_cells(clinic[["age", "crp"]], age={1: "about 30"})
    with pytest.raises(InputError, match="about 30"), warnings.catch_warnings(action="ignore"):
        ELMClassifier().fit(rows, clinic.diagnosis)
