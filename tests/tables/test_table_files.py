"""A table gives the same samples however it was saved, or a message that names the cause."""

from io import BytesIO

import numpy as np
import pandas as pd
import pytest

from elmtorch import InputError
from elmtorch.data import Source, as_samples, load_inputs, load_samples
from elmtorch.data.tables import table


def to_csv(frame, **options):
    return frame.to_csv(**{"index": False} | options)


def make_workbook(**sheets):
    with pd.ExcelWriter(buffer := BytesIO()) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=2, startcol=1)
    return buffer.getvalue()


def to_arff(frame):
    attribute_types = {
        "patient_id": "string",
        "site": "{Genève,'St Gallen',Zürich}",
        "smoker": "{True,False}",
    }
    attribute_types["diagnosis"] = "{benign,malignant}"
    header = "".join(f"@ATTRIBUTE '{name}' {attribute_types.get(name, 'numeric')}\n" for name in frame)
    body = to_csv(frame, header=False, na_rep="?").replace("St Gallen", "'St Gallen'")
    return f"% a note\n@relation clinic\n{header}\n@data\n% another\n{body}"


def assert_is_clinic(samples, clinic):
    expected = clinic.iloc[:, 1:-1].replace({"site": {"Genève": 0, "St Gallen": 1, "Zürich": 2}})
    np.testing.assert_array_equal(samples.features, expected.to_numpy(float))
    assert [samples.schema.classes[label].lower() for label in samples.labels] == clinic.diagnosis.tolist()
    assert samples.ids == clinic.patient_id.tolist()


TEXT_VARIANTS = {
    "plain": to_csv,
    "tabs": lambda frame: to_csv(frame, sep="\t"),
    "pipes": lambda frame: to_csv(frame, sep="|"),
    "spaces": lambda frame: to_csv(frame, sep=" ", na_rep="NA").replace(" ", "  "),
    "decimal commas": lambda frame: to_csv(frame, sep=";", decimal=","),
    "quoted decimal commas": lambda frame: to_csv(frame, decimal=","),
    "thousands commas": lambda frame: to_csv(frame.assign(platelets=frame.platelets.map("{:,}".format))),
    "thousands points": lambda frame: to_csv(
        frame.assign(platelets=frame.platelets.map("{:,}".format).str.replace(",", ".")), sep=";", decimal=","
    ),
    "utf-8 with a BOM": lambda frame: to_csv(frame).encode("utf-8-sig"),
    "utf-16": lambda frame: to_csv(frame, sep="\t").encode("utf-16"),
    "windows": lambda frame: to_csv(frame, lineterminator="\r\n").encode("cp1252"),
    "doubled line ends": lambda frame: to_csv(frame, lineterminator="\r\r\n"),
    "padded and quoted": lambda frame: to_csv(frame, quoting=1).replace(",", ", "),
    "capitals": lambda frame: to_csv(frame).upper(),
    "titles": lambda frame: "Clinic export, second site\nDate:,2024\n\n" + to_csv(frame),
    "comment": lambda frame: "# a, b, c, d, e, f, g, h\n" + to_csv(frame),
    "padded title": lambda frame: "Clinic export,,,,,,,\n,,,,,,,\n" + to_csv(frame),
    "blank rows": lambda frame: to_csv(frame).replace("P005", "\n,,,,,,,\nP005") + ",,,,,,,\n",
    "totals": lambda frame: (
        to_csv(frame) + "Total,2200,1000,9,50,,,40\nMean,55,27,1,1,,,\nSource: a clinic\n"
    ),
    "units": lambda frame: to_csv(frame).replace("\n", "\n,years,kg/m2,per µl,mg/l,,,\n", 1),
    "index": lambda frame: to_csv(frame, index=True),
    "R's row names": lambda frame: to_csv(frame.set_axis(range(1, 41)), index=True, index_label=False),
    "trailing separators": lambda frame: to_csv(frame).replace("\n", ",\n").replace(",\n", "\n", 1),
    "no header": lambda frame: to_csv(frame, header=False),
    **{
        token: lambda frame, token=token: to_csv(frame, na_rep=token)
        for token in ("?", " n/a", "#DIV/0!", "-", ".", "None")
    },
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variants_give_the_same_samples(load_table, clinic, variant):
    assert_is_clinic(load_table(TEXT_VARIANTS[variant](clinic)), clinic)


def test_binary_formats_and_dataframes_give_the_same_samples(load_table, clinic):
    assert_is_clinic(load_table(make_workbook(data=clinic), "clinic.XLSX"), clinic)
    assert_is_clinic(load_table(clinic.set_index("patient_id").to_parquet(), "clinic.parquet"), clinic)
    assert_is_clinic(load_table(to_arff(clinic), "clinic.arff"), clinic)
    assert_is_clinic(load_table(clinic, "clinic [1]*.csv"), clinic)
    assert_is_clinic(as_samples(clinic.convert_dtypes()), clinic)
    assert_is_clinic(as_samples(clinic[::-1]), clinic[::-1])


def test_sheet_is_inferred_or_must_be_stated(load_table, clinic):
    notes = pd.DataFrame({"Read me": ["Made in May"]})
    assert_is_clinic(load_table(make_workbook(notes=notes, data=clinic), "a.xlsx"), clinic)
    content = make_workbook(first=clinic[:20], second=clinic)
    with pytest.raises(InputError, match=r"first, second.*sheet"):
        load_table(content, "a.xlsx")
    for sheet in "Second ", 2:
        assert_is_clinic(load_table(content, "a.xlsx", sheet=sheet), clinic)


def test_decimal_comma_in_one_workbook_cell_does_not_affect_numeric_cells(load_table, clinic):
    edited = clinic.astype({"crp": object})
    edited.loc[0, "crp"], clinic.loc[0, "crp"] = "2,5", 2.5
    assert_is_clinic(load_table(make_workbook(data=edited), "a.xlsx"), clinic)


def test_ambiguous_number_text_in_a_workbook_raises(load_table, clinic):
    edited = clinic.assign(platelets=(clinic.platelets + 1000).map("{:,}".format).str.replace(",", "."))
    with pytest.raises(InputError, match=r"decimal="):
        load_table(make_workbook(data=edited), "a.xlsx")


def test_merged_cell_fills_each_of_its_rows(load_table, clinic):
    clinic["patient_id"] = clinic.patient_id[::2].repeat(2).tolist()
    clinic.set_index(["patient_id", "age"]).to_excel(buffer := BytesIO(), merge_cells=True, startrow=1)
    assert load_table(buffer.getvalue(), "a.xlsx").patients == clinic.patient_id.tolist()


def test_numeric_header_is_detected(load_table):
    values = np.random.default_rng(0).normal(size=(20, 9))
    for names in range(9), range(400, 445, 5):
        frame = pd.DataFrame(values, columns=names).assign(kind=["a", "b"] * 10)
        assert load_table(frame).features.shape == (20, 9)
    assert len(load_table(to_csv(frame, header=False))) == 20


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_single_non_ascii_character_is_decoded(load_table, encoding):
    assert load_table("°C,label\n1,0\n2,1\n".encode(encoding)).schema.columns[0].name == "°C"


def test_header_is_detected_without_numeric_columns(load_table):
    body = "red,small,yes\nblue,large,no\nred,large,yes\nblue,small,no\n" * 3
    assert len(load_table(body, target="last")) == len(load_table("colour,size,ill\n" + body)) == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda text: text.replace("P004,", "P004,about "),
            r"(?s)'age' has 'about \d+' in line 6.*missing=",
        ),
        (lambda text: text.replace("P004,", "P004,,"), "Line 6 .* 9 cell"),
        (lambda text: text[:-25], "Line 41 "),
        (lambda text: text.replace(",benign", ',"benign', 1), "quote opens in line"),
        (lambda text: text.replace("bmi", " AGE"), "share a name: age, AGE"),
        (lambda text: text.partition("\n")[0], "no rows"),
        (lambda text: "\n\n", "empty"),
        (lambda text: bytes(range(256)), "not text"),
        (lambda text: b"PK\3\4 cut short", "workbook"),
    ],
)
def test_malformed_file_raises_with_the_cause(load_table, clinic, change, message):
    with pytest.raises(InputError, match=message):
        load_table(change(to_csv(clinic)))


def test_unparseable_cell_can_be_declared_missing_or_categorical(load_table, clinic):
    clinic["stage"] = ["1", "2", "3", "3+"] * 10
    with pytest.raises(InputError, match=r"'stage' has '3\+' in line 5"):
        load_table(clinic)
    assert load_table(clinic, missing=["3+"]).features[:, -1].isnan().sum() == 10
    assert load_table(clinic, categorical=["stage"]).schema.columns[-1].categories == ["1", "2", "3", "3+"]
    for column in [np.inf, *clinic.crp[1:]], [f"{number} mg" for number in range(40)]:
        with pytest.raises(InputError, match=r"'stage' has .* in line 2"):
            load_table(clinic.assign(stage=column))


@pytest.mark.parametrize(("separator", "cell"), [("\t", "1,234"), (";", "1.234")])
def test_ambiguous_decimal_mark_raises(load_table, separator, cell):
    text = "dose,label\n7,no\nX,yes\n".replace(",", separator).replace("X", cell)
    with pytest.raises(InputError, match=r"(?s)line 3.*decimal="):
        load_table(text)
    values = [load_table(text, decimal=mark).features[1, 0] for mark in ("comma", "point")]
    assert values == ([1.234, 1234] if "," in cell else [1234, 1.234])


def test_unlabelled_totals_row_raises(load_table, clinic):
    numbers = clinic[["age", "platelets"]].assign(label=[0, 1] * 20)
    with pytest.raises(InputError, match=r"line 42.*totals"):
        load_table(pd.concat([numbers, numbers.sum().to_frame().T]))


def test_singleton_class_warns(load_table, clinic):
    clinic.loc[7, "diagnosis"] = "bening"
    assert "'bening' (P007)" in load_table(clinic).warnings[0]


def test_category_named_total_is_not_a_footer(load_table, write_file, clinic):
    clinic.insert(0, "surgery", ["partial", "total"] * 20)
    schema = load_table(clinic).schema
    assert len(load_inputs(write_file(clinic[:2]), schema)) == 2


def test_patient_named_max_is_not_a_footer(load_table, clinic):
    clinic.loc[39, "patient_id"] = "Max"
    assert (
        len(load_table(clinic))
        == len(load_table(to_csv(clinic) + "Mean,1,1,1,1,,,x\nSD,1,1,1,1,,,y\n"))
        == 40
    )


def test_size_limits_raise(load_table, clinic, monkeypatch):
    with pytest.raises(InputError, match="100,001 columns; the limit"):
        load_table(("1," * table.MAX_COLUMNS + "1\n") * 2)
    with pytest.raises(InputError, match="201 different values"):
        as_samples(np.random.default_rng(0).normal(size=(603, 1)), np.arange(603) % 201)
    monkeypatch.setattr(table, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="the limit"):
        load_table(clinic)


def test_mistyped_path_suggests_the_closest_file(write_file, clinic):
    with pytest.raises(InputError, match=r"Did you mean .*table\.csv"):
        load_samples(Source(path=str(write_file(clinic).with_name("tabel.csv"))))
