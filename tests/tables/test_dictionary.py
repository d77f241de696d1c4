"""The data dictionary: declarations, questions, the YAML file, and reading new data through it."""

import shlex

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import elmtorch
from elmtorch import ELMClassifier, ELMSurvival, InputError
from elmtorch.cli import main
from elmtorch.data import Source, as_samples, load_inputs, load_samples
from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.data.dictionary_file import apply_dictionary_file, format_dictionary_file
from elmtorch.data.inspection import inspect_data
from elmtorch.dictionary import ColumnEntry, DataDictionary


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["elmtorch"])


def make_cohort(row_count=120, seed=0):
    generator = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "patient_id": [f"P{index // 2:03}" for index in range(row_count)],
            "age": generator.integers(30, 85, row_count),
            "glucose": generator.normal(115, 22, row_count).round(1),
            "smoker": generator.choice(["no", "yes", "former"], row_count),
            "seen": pd.date_range("2021-01-01", periods=row_count, freq="3D").strftime("%d/%m/%Y"),
            "outcome": generator.choice(["benign", "malignant"], row_count),
        }
    )


def make_survival_table(row_count=300):
    """Return a table whose ``rtime`` is a second endpoint, censored by the follow-up time."""
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(row_count, 3)).round(2)).add_prefix("lab_")
    death, censoring, relapse = generator.exponential(900, (3, row_count)).round() + 1
    days = np.minimum(death, censoring)
    return table.assign(rtime=np.minimum(relapse, days), days=days, died=(death <= censoring).astype(int))


def get_roles(samples):
    return {entry.name: entry.role for entry in samples.schema.dictionary.columns}


def assert_equal_samples(actual, expected):
    np.testing.assert_array_equal(actual.features, expected.features)
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_array_equal(actual.groups, expected.groups)
    assert actual.schema.columns == expected.schema.columns


def test_every_column_has_a_role_type_and_reason():
    dictionary = as_samples(make_cohort()).schema.dictionary
    assert [(entry.role, entry.type, entry.status) for entry in dictionary.columns] == [
        ("patient", "text", "inferred"),
        ("feature", "numeric", "inferred"),
        ("feature", "numeric", "inferred"),
        ("feature", "categorical", "inferred"),
        ("excluded", "date", "inferred"),
        ("target", "categorical", "inferred"),
    ]
    assert dictionary.columns[3].levels == ["no", "former", "yes"]
    assert DataDictionary.from_dict(dictionary.to_dict()) == dictionary


def test_features_setting_selects_columns_and_retains_patient_groups():
    samples = as_samples(make_cohort(), features=["glucose", "AGE"])
    assert samples.schema.sources == ["age", "glucose"]
    assert (samples.groups[::2] == samples.groups[1::2]).all()
    assert len(set(samples.patients)) == 60
    with pytest.raises(InputError, match="Did you mean 'glucose'"):
        as_samples(make_cohort(), features=["glukose"])


def test_date_declared_as_a_feature_counts_days():
    samples = as_samples(make_cohort(), features=["seen"])
    assert samples.features[:2, 0].tolist() == [18628, 18631]  # 1 January 2021 is day 18,628 since 1970


def test_inspect_prints_every_column_of_a_wide_table(capsys):
    genes = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 80)).round(2)).add_prefix("gene_")
    genes.assign(label=[0, 1] * 15).to_csv("genes.csv", index=False)
    main(["inspect", "--data.path", "genes.csv"])
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert all([name, "feature", "numeric"] in rows for name in genes)


def test_unedited_dictionary_file_gives_the_same_samples(tmp_path):
    table = make_cohort().rename(columns={"age": "no", "glucose": 'glucose: "fasting" #1'})
    table.loc[3, "no"] = 999
    table.to_csv("cohort.csv", index=False)
    main(["inspect", "--data.path", "cohort.csv", "--data.missing+", "no=999", "--out", "data.yaml"])
    declared = load_samples(Source(path="cohort.csv", dictionary="data.yaml"))
    assert_equal_samples(declared, load_samples(Source(path="cohort.csv", missing=["no=999"])))
    assert {entry.status for entry in declared.schema.dictionary.columns} == {"declared"}
    contents = (tmp_path / "data.yaml").read_text()
    with pytest.raises(SystemExit):
        main(["inspect", "--data.path", "cohort.csv", "--out", "data.yaml"])
    assert (tmp_path / "data.yaml").read_text() == contents


def test_edited_dictionary_file_applies_and_settings_override_it(tmp_path):
    make_cohort().to_csv("cohort.csv", index=False)
    main(["inspect", "--data.path", "cohort.csv", "--out", "data.yaml"])
    text = (tmp_path / "data.yaml").read_text()
    text = text.replace("age: {role: feature", "age: {role: excluded").replace(
        "[no, former, yes]", "[former, no, yes]"
    )
    (tmp_path / "data.yaml").write_text(text)
    samples = load_samples(Source(path="cohort.csv", dictionary="data.yaml"))
    assert samples.schema.sources == ["glucose", "smoker"]
    assert samples.schema.columns[1].categories == ["former", "no", "yes"]
    overridden = load_samples(Source(path="cohort.csv", dictionary="data.yaml", target="smoker"))
    assert get_roles(overridden)["outcome"] == "excluded"
    assert overridden.schema.sources == ["glucose"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("columns: {agee: feature}", "Did you mean 'age'"),
        ("columns: {age: {role: predictor}}", "role .* 'predictor'"),
        ("columns: {age: {rol: feature}}", "Did you mean 'role'"),
        ("columns: {age: target, glucose: target}", "Only one column"),
        ("columns: {age: feature, age: excluded}", "given twice"),
        ("columns: [age]", "must be a mapping"),
        ("columns: {smoker: {levels: [no, yes]}}", "'former' in line"),
        ("columns: {age: [", "line 2 is not valid YAML"),
    ],
)
def test_invalid_dictionary_file_names_the_cause(tmp_path, contents, message):
    make_cohort().to_csv("cohort.csv", index=False)
    (tmp_path / "data.yaml").write_text(contents)
    with pytest.raises(InputError, match=message):
        load_samples(Source(path="cohort.csv", dictionary="data.yaml"))


@given(st.lists(st.text(min_size=1), min_size=1, max_size=4, unique=True))
def test_any_names_and_levels_survive_the_yaml_file(texts):
    entries = [ColumnEntry(name=text, type="categorical", levels=texts) for text in texts]
    contents = format_dictionary_file(DataDictionary(columns=entries), Source(path=texts[0]))
    columns = apply_dictionary_file(Source(dictionary=yaml.load(contents, yaml.BaseLoader))).dictionary[
        "columns"
    ]
    assert {name: entry["levels"] for name, entry in columns.items()} == dict.fromkeys(texts, texts)


def write_table_with_three_questions():
    table = make_survival_table().astype({"lab_0": object})
    table.loc[4, "lab_0"] = "see note"
    table["died"] += 1
    table.to_csv("cohort.csv", index=False)
    return ["--data.path", "cohort.csv", "--data.target", "died", "--data.time", "days"]


def test_one_message_lists_every_question_and_its_flags_resolve_them(capsys):
    arguments = write_table_with_three_questions()
    with pytest.raises(SystemExit):
        main(["cross-validate", *arguments])
    lines = capsys.readouterr().err.splitlines()
    first_answers = [lines[index + 1] for index, line in enumerate(lines) if line[0].isdigit()]
    assert len(first_answers) == 3
    flags = [flag for line in first_answers for flag in shlex.split(line[line.index("--data.") :])]
    main(["inspect", *arguments, *flags])
    assert "No open questions" in capsys.readouterr().out


def test_unedited_dictionary_file_answers_no_question():
    arguments = write_table_with_three_questions()
    main(["inspect", *arguments, "--out", "data.yaml"])
    questions = inspect_data(Source(path="cohort.csv", dictionary="data.yaml")).questions
    assert {question.column for question in questions} == {"died", "lab_0", "rtime"}


def test_features_in_a_dictionary_file_are_checked_against_an_edited_target():
    columns = {"rtime": "feature", "days": "time", "died": "target"}
    assert [
        q.column for q in as_samples(make_survival_table(), dictionary={"columns": columns}).questions
    ] == ["rtime"]
    samples = as_samples(make_survival_table(), dictionary={"columns": columns | {"rtime": {"keep": True}}})
    assert not samples.questions and "rtime" in samples.schema.sources


def test_python_messages_spell_settings_as_keywords():
    table = make_cohort().assign(age=lambda table: table.age.mask(table.index == 2, -2147483648))
    with pytest.raises(AmbiguousDataError, match=r"missing=\['age=-2147483648'\]") as error:
        elmtorch.cross_validate(table)
    assert "--data" not in str(error.value)
    assert as_samples(table, **error.value.questions[0].resolutions[0].settings).features[2, 0].isnan()


def test_sparse_column_is_never_the_default_target():
    table = make_cohort().rename(columns={"outcome": "finding"})
    notes = ["see note", "rechecked"] * 3 + [""] * 114
    table.assign(**{"": notes}).to_csv("cohort.csv", index=False)
    assert get_roles(load_samples(Source(path="cohort.csv")))["finding"] == "target"
    with pytest.raises(AmbiguousDataError, match="target='finding'"):
        as_samples(table.assign(remark=notes))


def test_value_labels_apply_to_new_data_in_any_coding():
    table = make_cohort().drop(columns="smoker").assign(sex=[1.0, 2.0, 2.0] * 40)
    pyreadstat.write_sav(table, "train.sav", variable_value_labels={"sex": {1: "woman", 2: "man"}})
    samples = load_samples(Source(path="train.sav", target="outcome"))
    recoded = table.assign(sex=3 - table.sex)
    pyreadstat.write_sav(recoded, "recoded.sav", variable_value_labels={"sex": {2: "woman", 1: "man"}})
    labelled = table.assign(sex=table.sex.map({1: "woman", 2: "man"}))
    for new_data in ("train.sav", "recoded.sav", table, labelled):
        np.testing.assert_array_equal(load_inputs(new_data, samples.schema).features, samples.features)


def test_stored_dictionary_omits_rare_levels_and_their_labels(tmp_path):
    table = make_cohort().drop(columns="smoker").assign(ward=[1.0, 2.0] * 59 + [3.0, 3.0])
    labels = {"ward": {1: "north", 2: "south", 3: "quarantine"}}
    pyreadstat.write_sav(table, "train.sav", variable_value_labels=labels)
    arguments = ["--data.path", "train.sav", "--data.target", "outcome", "--model.hidden", "8"]
    main(["fit", *arguments, "--data.fold", "all", "--out", "run"])
    contents = (tmp_path / "run" / "model.pt").read_bytes()
    assert b"north" in contents and b"quarantine" not in contents


def test_results_and_report_include_the_dictionary(tmp_path):
    table = make_cohort().rename(columns={"age": "<b>age</b>"})
    table.loc[0, "smoker"] = "pipe"
    elmtorch.cross_validate(table, model={"hidden": 8}, folds=2, repeats=1, out="study")
    results = (tmp_path / "study" / "results.json").read_text()
    stored = DataDictionary.from_dict(yaml.safe_load(results)["dictionary"])
    assert stored.get_entry("patient").name == "patient_id" and "pipe" not in results
    rows = pd.read_csv(tmp_path / "study" / "tables" / "dictionary.csv")
    assert rows["Role"].tolist() == ["patient", "feature", "feature", "feature", "excluded", "target"]
    assert "<b>age" not in (tmp_path / "study" / "report.html").read_text()


@pytest.mark.parametrize(
    "index",
    [np.arange(120) // 2, pd.MultiIndex.from_product([range(60), ["a", "b"]])],
    ids=["repeated", "levels"],
)
def test_estimator_and_study_agree_on_any_index(index):
    table = make_cohort().set_axis(index)
    with pytest.warns(UserWarning, match="Not features: patient_id"):
        estimator = ELMClassifier(hidden=8).fit(table.drop(columns="outcome"), table.outcome)
    assert estimator.model_.schema.columns == as_samples(table).schema.columns
    assert estimator.support_.tolist() == [False, True, True, True, False]


def test_estimator_excludes_a_second_endpoint_unless_it_is_kept():
    table = make_survival_table()
    features = table.drop(columns=["days", "died"])
    with pytest.warns(UserWarning, match="rtime"):
        estimator = ELMSurvival(hidden=8).fit(features, table[["died", "days"]])
    assert estimator.support_.tolist() == [True, True, True, False]
    estimator.set_params(dictionary={"columns": {"rtime": {"keep": True}}}).fit(
        features, table[["died", "days"]]
    )
    assert estimator.support_.all()


@pytest.mark.slow
def test_real_tables_raise_no_question_and_predict_as_in_training(real_data):
    catalog = pd.read_csv(real_data / "tables" / "catalogue.csv")
    for row in catalog.itertuples():
        path = real_data / "tables" / row.task / f"{row.name}.csv.gz"
        outcome = {"classification": "classes"}.get(row.task, row.task)
        samples = load_samples(Source(path=str(path), outcome=outcome))
        assert not samples.questions, row.name
        assert samples.features.shape == (row.rows, row.columns), row.name
        np.testing.assert_array_equal(load_inputs(path, samples.schema).features, samples.features)


def test_estimator_fits_an_array_of_visit_rows_as_one_row_per_patient():
    table = make_survival_table(100)
    features = table.filter(like="lab_").to_numpy()
    labels = table[["died", "days"]].to_numpy()
    patients = np.arange(100).repeat(3)
    with pytest.warns(UserWarning, match="one follow-up time"):
        from_visits = ELMSurvival(hidden=8).fit(features[patients], labels[patients], groups=patients)
    from_patients = ELMSurvival(hidden=8).fit(features, labels, groups=np.arange(100))
    np.testing.assert_allclose(from_visits.predict(features), from_patients.predict(features))
