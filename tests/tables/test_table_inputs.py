"""Loading of new rows with the schema of the training set."""

import numpy as np
import pandas as pd
import pytest
import torch

from elmtorch import ELMClassifier, InputError
from elmtorch.data import as_samples, load_inputs
from elmtorch.schema import Column


def test_columns_are_matched_by_name(load_table, write_file, clinic):
    samples = load_table(clinic)
    shuffled = clinic.iloc[:, ::-1].drop(columns="diagnosis").assign(extra=1).rename(columns=str.upper)
    for data in shuffled, write_file(shuffled), shuffled.to_dict("records"), shuffled.to_dict("list"):
        inputs = load_inputs(data, samples.schema)
        np.testing.assert_array_equal(inputs.features, samples.features)
        assert inputs.ids == samples.ids
        assert not any(inputs.flags)
    with pytest.raises(InputError, match=r"missing column.*'bmi'"):
        load_inputs(clinic.drop(columns="bmi"), samples.schema)
    with pytest.raises(InputError, match="no header"):
        load_inputs(write_file(clinic.to_csv(index=False, header=False)), samples.schema)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(("separator", "decimal", "thousands"), [(",", ".", ","), (";", ",", ".")])
def test_single_row_is_parsed_as_in_a_batch(
    load_table, write_file, clinic, separator, decimal, thousands, header
):
    clinic["platelets"] = clinic.platelets.map("{:,}".format).str.replace(",", thousands)
    options = {"index": False, "sep": separator, "decimal": decimal, "header": header}
    samples = load_table(clinic.to_csv(**options))
    for row in 0, 3, 9, 17:  # rows 3 and 9 have no bmi, so nothing in them shows the decimal mark
        inputs = load_inputs(write_file(clinic.iloc[[row], :-1].to_csv(**options)), samples.schema)
        np.testing.assert_array_equal(inputs.features, samples.features[[row]])
        assert inputs.ids == [samples.ids[row]]


def test_different_decimal_mark_is_detected_or_raises_if_ambiguous(load_table, write_file, clinic):
    samples = load_table(clinic)
    european_format = {"index": False, "sep": ";", "decimal": ","}
    np.testing.assert_array_equal(
        load_inputs(write_file(clinic.to_csv(**european_format)), samples.schema).features, samples.features
    )
    with pytest.raises(InputError, match="decimals or thousands"):
        load_inputs(write_file(clinic.assign(platelets="250.000").to_csv(**european_format)), samples.schema)
    with pytest.raises(InputError, match="decimals or thousands"):
        load_inputs({**clinic.iloc[3], "crp": "1,234"}, samples.schema)


def test_unseen_categories_and_empty_rows_are_flagged(load_table, write_file, clinic):
    schema = load_table(clinic).schema
    text = "patient_id,age,bmi,platelets,crp,site,smoker\nA,50,22,1000,1,Bern,yes\n\nB,,,,,,\n,,,,,,\nC\n"
    with pytest.raises(InputError, match="Line 6"):
        load_inputs(write_file(text), schema)
    inputs = load_inputs(write_file(text.removesuffix("C\n")), schema)
    assert inputs.ids == ["A", "B", "row 3"]
    assert inputs.flags == ["unseen category 'Bern' in 'site'", *["every value is missing"] * 2]
    np.testing.assert_array_equal(inputs.features[0], [50, 22, 1000, 1, np.nan, 1])


def test_declared_missing_codes_apply_in_prediction(load_table, clinic):
    clinic.loc[0, "age"] = 999
    schema = load_table(clinic, missing=[999]).schema
    assert load_inputs(clinic.iloc[0], schema).features[0, 0].isnan()
    schema = load_table(clinic.assign(crp=["<0.3", *clinic.crp[1:]]), missing=[999, "<0.3"]).schema
    assert load_inputs(dict(clinic.iloc[1], crp="<0,3"), schema).features[0, 3].isnan()


def test_array_columns_are_matched_by_position():
    rows = np.random.default_rng(0).normal(size=(10, 3))
    schema = as_samples(rows, [0, 1] * 5).schema
    for data in rows[0], rows[:1], rows[0].tolist(), torch.utils.data.TensorDataset(torch.tensor(rows[:1])):
        np.testing.assert_array_equal(load_inputs(data, schema).features, rows[:1])
    for groups in None, np.arange(10) // 2:
        np.testing.assert_array_equal(as_samples(rows, [0, 1] * 5, groups, like=schema).features, rows)
    for width in 2, 4:
        with pytest.raises(InputError, match="takes 3"):
            load_inputs(np.ones((1, width)), schema)


def test_external_set_uses_the_training_category_codes(load_table, clinic):
    samples = load_table(clinic)
    is_selected = (clinic.site == "Zürich") & (clinic.diagnosis == "malignant")
    external = load_table(clinic[is_selected].iloc[:, ::-1], like=samples.schema)
    np.testing.assert_array_equal(external.features, samples.features[is_selected.to_numpy(copy=True)])
    assert external.schema == samples.schema
    assert set(external.labels) == {1}
    with pytest.raises(InputError, match="'cyst' is not one of"):
        load_table(clinic.assign(diagnosis="cyst"), like=samples.schema)


def test_estimator_encodes_every_dtype():
    frame = pd.DataFrame(
        {"dose": ["1,5", "n/a", "2"], "sex": ["m", " M", "f"], "a": 1, "A": 2}
        | {"stay": pd.to_timedelta(["1 day", None, "10 days"]), "grade": pd.Categorical([10, 2, None])}
    )
    frame = pd.concat([frame] * 6, ignore_index=True).assign(weight=np.linspace(50.5, 90, 18))
    estimator = ELMClassifier(hidden=4).fit(frame, [0, 1] * 9, groups=np.arange(18))
    assert [column for column in estimator.model_.schema.columns if column.categories] == [
        Column("sex", ["f", "M"]),
        Column("grade", ["2", "10"]),
    ]
    expected = [[1.5, 1, 1, 2, 1, 1], [np.nan, 1, 1, 2, np.nan, 0], [2, 0, 1, 2, 10, np.nan]]
    np.testing.assert_array_equal(estimator._encoder.encode(estimator, frame[:3])[:, :-1], expected)
    with pytest.warns(UserWarning, match="unreadable value 'inf' in 'a'"):
        estimator.predict(frame[:3].assign(a=[1, np.inf, 1]))
