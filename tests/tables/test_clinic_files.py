"""Encodings, statistics packages, compression, and rows or cells that are not data."""

import bz2
import gzip
import lzma
import zipfile
from datetime import datetime
from io import BytesIO

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import xlwt

from elmtorch import InputError
from elmtorch.data import Source, as_samples, load_inputs, load_samples


def assert_samples_equal(samples, expected):
    np.testing.assert_array_equal(samples.features, expected.features)
    np.testing.assert_array_equal(samples.labels, expected.labels)


def assert_inputs_match_samples(path, samples):
    np.testing.assert_array_equal(load_inputs(path, samples.schema).features, samples.features)


@pytest.mark.parametrize(
    ("encoding", "header", "classes"),
    [
        ("cp1251", "возраст,маркер,диагноз", ["болен", "здоров"]),
        ("cp1253", "ηλικία,δείκτης,διάγνωση", ["κακοήθης", "καλοήθης"]),
        ("gb18030", "年龄,血糖,诊断", ["恶性", "良性"]),
    ],
)
def test_code_page_is_detected_reported_and_stored(load_table, write_file, clinic, encoding, header, classes):
    table = clinic[["age", "crp"]].assign(label=classes * 20).set_axis(header.split(","), axis=1)
    samples = load_table(table.to_csv(index=False).encode(encoding))
    assert samples.schema.classes == classes and f"Encoding: {encoding}." in samples.summary
    one_row = write_file(table.iloc[:1, :2].to_csv(index=False).encode(encoding))
    assert load_inputs(one_row, samples.schema).features.equal(samples.features[:1])


def test_detected_encoding_warns_and_stated_encoding_does_not(load_table, clinic):
    raw = clinic[["age"]].assign(label=["łagodny", "złośliwy"] * 20).to_csv(index=False).encode("cp1250")
    assert "encoding" in load_table(raw).warnings[0]
    named = load_table(raw, encoding="cp1250")
    assert set(named.schema.classes) == {"łagodny", "złośliwy"} and not named.warnings
    for wrong in "utf-8", "nonsense":
        with pytest.raises(InputError, match=f"not text in {wrong}"):
            load_table(raw, encoding=wrong)


def test_only_case_and_latin_accents_merge_labels(clinic):
    def classes(*names):
        return len(as_samples(clinic[["age"]], (list(names) * 20)[:40]).schema.classes)

    assert classes("бой", "бои") == classes("πότε", "ποτέ") == classes("1.", "1") == classes("ハ", "バ") == 2
    assert classes("À", "Á", "stage Â", "stage Ã") == 4  # Cyrillic letters, read as cp1252
    assert classes("KADIN", "Kad\u0131n", "Erkek") == classes("GROSS", "groß", "klein") == 2
    assert "'Y' as 'Yes'" in " ".join(as_samples(clinic[["age"]], ["Yes", "Yes", "Y", "No"] * 10).summary)


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_value_labels_and_declared_missing_values(tmp_path, clinic, suffix):
    table = pd.DataFrame(
        {"age": clinic.age, "sex": [1, 2] * 20, "pain": np.arange(40) % 10, "outcome": [1, 1, 2, 2] * 10}
    )
    table, path = table.astype(float), tmp_path / f"a.{suffix}"
    labels = {
        "sex": {1: "female", 2: "male"},
        "pain": {0: "none", 9: "worst"},
        "outcome": {1: "dead", 2: "alive"},
    }

    def write(frame):
        if suffix == "sav":
            pyreadstat.write_sav(
                frame.fillna(999), path, variable_value_labels=labels, missing_ranges={"age": [999]}
            )
        else:
            coded = frame.astype({"age": object}).fillna("a")
            pyreadstat.write_dta(
                coded, path, variable_value_labels=labels, missing_user_values={"age": ["a"]}
            )

    table.loc[1, "age"] = np.nan
    write(table)
    samples = load_samples(Source(path=str(path)))
    assert [column.categories for column in samples.schema.columns] == [None, ["female", "male"], None]
    assert samples.schema.classes[samples.schema.positive] == "dead"
    np.testing.assert_array_equal(samples.features, table.iloc[:, :3] - [0, 1, 0])
    write(table[:1])
    assert load_inputs(path, samples.schema).features.equal(samples.features[:1])


def test_xpt_xls_and_ods_files_match_csv(tmp_path, load_table, clinic):
    table = clinic[["age", "bmi", "crp", "diagnosis"]].rename(columns={"diagnosis": "label"})
    pyreadstat.write_xport(table, tmp_path / "a.xpt")
    table.to_excel(tmp_path / "a.ods", index=False, startrow=1)
    book = xlwt.Workbook()
    sheet = book.add_sheet("data")
    for (row, column), value in np.ndenumerate(np.vstack([table.columns, table.astype(object).fillna("")])):
        sheet.write(row, column, value)
    book.save(tmp_path / "a.xls")
    for suffix in "xpt", "ods", "xls":
        samples = load_samples(Source(path=str(tmp_path / f"a.{suffix}")))
        assert_samples_equal(samples, load_table(table))
        assert_inputs_match_samples(tmp_path / f"a.{suffix}", samples)
    with pytest.raises(InputError, match="cannot be read"):
        load_table(b"not SAS at all", "a.sas7bdat")


def test_compressed_tables(load_table, clinic):
    raw, buffer = clinic.to_csv(index=False).encode(), BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("export/table.csv", raw)
    compressed = {"csv.gz": gzip.compress(raw), "csv.bz2": bz2.compress(raw), "csv.xz": lzma.compress(raw)}
    for suffix, contents in (compressed | {"zip": buffer.getvalue()}).items():
        assert_samples_equal(load_table(contents, f"a.{suffix}"), load_table(raw))
        with pytest.raises(InputError, match="Could not read"):
            load_table(contents[:60], f"a.{suffix}")


def test_arff_quoting_comments_and_weights(load_table):
    head = "@relation r\n@attribute \"body mass\" numeric % kg\n@attribute s {'a b',\"c,d\",'it\\'s 5%'}\n"
    head += "@attribute class {p,n}\n@data\n"
    rows = "60\t'a b'\tp\n61, \"c,d\", n % checked\n? 'it\\'s 5%' p,{1}\n% a comment\n63,'a b',n\n"
    samples = load_table(head + rows, "a.arff")
    assert samples.schema.columns[1].categories == ["a b", "c,d", "it's 5%"]
    np.testing.assert_array_equal(samples.features, [[60, 0], [61, 1], [np.nan, 2], [63, 0]])
    with pytest.raises(InputError, match="weights"):
        load_table(head + rows.replace("{1}", "{2}"), "a.arff")


@pytest.mark.parametrize("units", ["", ",years,kg/m2,/µl,mg/l,,,\n", "-,years,kg/m2,-,mg/l,city,y/n,class\n"])
@pytest.mark.parametrize("title", ["", "Clinic export\n"])
def test_concatenated_exports_read_alike_in_training_and_prediction(
    load_table, write_file, clinic, units, title
):
    exports = (clinic[start : start + 15].to_csv(index=False) for start in (0, 15, 30))
    text = "".join(title + export.replace("\n", "\n" + units, 1) for export in exports)
    samples = load_table(text)
    assert_samples_equal(samples, load_table(clinic))
    assert any("repeated headings" in line for line in samples.summary)
    assert_inputs_match_samples(write_file(text), samples)


def test_repeated_header_is_not_a_class(load_table):
    random = np.random.default_rng(0)
    table = (
        pd.DataFrame(random.choice(["yes", "no"], (30, 8)))
        .add_prefix("sign")
        .assign(result=["well", "ill"] * 15)
    )
    assert load_table(table[:15].to_csv(index=False) + table[15:].to_csv(index=False)).schema.classes == [
        "ill",
        "well",
    ]


def make_workbook(clinic, edit):
    clinic.to_excel(buffer := BytesIO(), index=False)
    book = openpyxl.load_workbook(buffer)
    edit(book.active)
    book.save(buffer := BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("cell_reference", ["C5", "F5", "H5"])
def test_unevaluated_formula_is_reported(load_table, write_file, clinic, cell_reference):
    raw = make_workbook(clinic, lambda sheet: sheet.__setitem__(cell_reference, "=B5/2"))
    with pytest.raises(InputError, match="'formula with no stored result' in row 5"):
        load_table(raw, "a.xlsx")
    flags = load_inputs(write_file(raw, "a.xlsx"), load_table(clinic).schema).flags
    assert [row for row, flag in enumerate(flags) if "formula" in flag] == [3] * (cell_reference != "H5")


def test_hidden_rows_and_columns_warn(load_table, clinic):
    def hide(sheet):
        sheet.row_dimensions[4].hidden = sheet.column_dimensions["C"].hidden = True

    samples = load_table(make_workbook(clinic, hide), "a.xlsx")
    assert len(samples) == 40 and "row 4" in samples.warnings[0] and "column 3" in samples.warnings[1]


@pytest.mark.parametrize(
    "dates",
    [[datetime(2019, 3, 5), datetime(2019, 6, 8), datetime(2019, 9, 11)], ["5-Mar", "8-Jun", "Oct-14"]],
)
def test_ranges_converted_to_dates_stay_categories(load_table, clinic, dates):
    samples = load_table(
        make_workbook(clinic.assign(site=["0-2", *dates] * 10), lambda sheet: None), "a.xlsx"
    )
    assert len(samples.schema.columns[4].categories) == 4 and "among ranges, in row 3" in samples.warnings[0]


def test_stored_file_format_applies_in_prediction(tmp_path, load_table, write_file, clinic):
    with pd.ExcelWriter(tmp_path / "two.xlsx") as writer:
        clinic[:5].to_excel(writer, sheet_name="old", index=False)
        clinic.to_excel(writer, sheet_name="new", index=False)
    assert_inputs_match_samples(
        tmp_path / "two.xlsx", load_samples(Source(path=str(tmp_path / "two.xlsx"), sheet="new"))
    )
    numbered = clinic[["age", "crp"]].assign(label=[0, 1] * 20).set_axis([7, 3, 1], axis=1)
    assert_inputs_match_samples(write_file(numbered), load_table(numbered, header=True, target=-1))
    thousands = "dose;label\n" + "1.234;no\n7;yes\n" * 5
    assert_inputs_match_samples(write_file(thousands), load_table(thousands, decimal="comma"))
