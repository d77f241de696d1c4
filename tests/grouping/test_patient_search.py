"""Borderline groupings. Each case depends on one rule of the search that the leak benchmark does not need."""

import numpy as np
import pandas as pd
import pytest

from elmtorch.data.grouping.grouping import GroupingOptions
from elmtorch.data.tables.identifiers import detect_identifier
from elmtorch.data.tables.patient_columns import find_table_groups
from elmtorch.schema import Column


def search(group_count, group_size, noise, name="x", role="feature", design=(), **columns):
    """Return "accepted", "question" or "rejected" for a column that groups the rows.

    Args:
        group_count, group_size: The shape of the groups.
        noise: The standard deviation within groups, where that between groups is 1.
        name: The column's name.
        role: "feature", "excluded" or "identifier".
        design: Any of "sorted", "labels" (per group), "effect" (of the label), "visit" (a column), "price"
            (a column that the group nearly determines), and "trait" (a constant column) one or more times.
        columns: Further identifier columns, as functions of each row's group and visit.
    """
    generator = np.random.default_rng(0)
    order = np.arange(group_count * group_size)
    groups, visits = np.divmod(order if "sorted" in design else generator.permutation(order), group_size)
    values = generator.normal(size=(group_count, 10))[groups] + generator.normal(0, noise, (len(groups), 10))
    frame = pd.DataFrame(values + 12 * ("effect" in design) * (groups[:, None] % 2)).add_prefix("f")
    for index, component in enumerate(design):
        if component in ("trait", "price"):
            constant = generator.normal(size=group_count)[groups]
            frame[f"{component}{index}"] = generator.normal(constant, 0.05 * (component == "price"))
    if "visit" in design:
        frame["week"] = visits
    if "price" in design:
        frame = frame.iloc[:, 7:]
    feature_columns = list(map(Column, frame))
    values = frame.to_numpy(float)
    levels = [f"g{group}x" for group in range(group_count)]
    frame[name] = np.array(levels)[groups]
    if role == "feature":
        feature_columns.append(Column(name, levels))
        values = np.column_stack([values, groups])
    grouping = find_table_groups(
        frame.assign(**{key: make(groups, visits) for key, make in columns.items()}),
        values,
        feature_columns,
        identifiers=[*columns, *[name] * (role == "identifier")],
        declared_features=[],
        options=GroupingOptions(near_duplicates=False),
        labels=groups % 2 if "labels" in design else generator.integers(2, size=len(groups)),
    )
    if name not in grouping.patient_columns:
        return "rejected"
    return "question" if grouping.questions else "accepted"


CASES = {
    "a few patients with a few visits": ("question", (8, 6, 0.5, "x", "excluded")),
    "a dozen long series with a visit column": ("accepted", (12, 30, 0.6, "x", "feature", ["visit"])),
    "a dozen long series with a trait": ("accepted", (12, 30, 0.6, "x", "feature", ["trait"])),
    "a few slightly alike series with one label each": ("question", (8, 60, 2.2, "x", "feature", ["labels"])),
    "a few slightly alike batches": ("rejected", (8, 60, 2.5, "x", "feature", ["sorted"])),
    "a few series that only have traits": (
        "question",
        (8, 40, 50, "x", "feature", ["trait", "trait", "sorted"]),
    ),
    "subtypes that differ only by class": ("rejected", (8, 40, 8, "x", "feature", ["labels", "effect"])),
    "many slightly alike series": ("question", (20, 40, 2.2, "x", "excluded")),
    "slightly alike visits in blocks": ("question", (80, 4, 1.5, "x", "feature", ["sorted"])),
    "slightly alike visits with a visit column": ("accepted", (80, 4, 1.5, "x", "feature", ["visit"])),
    "a slightly alike category": ("rejected", (80, 4, 1.5)),
    "slightly alike sites": ("rejected", (30, 10, 1.8, "site", "excluded")),
    "a slightly alike diagnosis": ("question", (100, 4, 1.5, "icd10", "excluded")),
    "a diagnosis with a price": ("rejected", (100, 4, 50, "icd10", "excluded", ["trait"])),
    "an unnamed code with a price": ("question", (100, 4, 50, "x", "excluded", ["trait"])),
    "a diagnosis with a variable price": ("rejected", (100, 4, 50, "icd10", "excluded", ["price"])),
    "alike groups named as batches": ("rejected", (8, 40, 0.6, "batch")),
    "alike groups named as clinic numbers": ("question", (8, 40, 0.6, "clinic_no")),
    "an ID column of long, unalike series": ("accepted", (20, 30, 50, "id", "identifier", ["sorted"])),
}


@pytest.mark.parametrize(("expected", "arguments"), CASES.values(), ids=CASES)
def test_decision(expected, arguments):
    assert search(*arguments) == expected


@pytest.mark.parametrize(("noise", "role"), [(50, "identifier"), (2.5, "excluded")])
def test_weak_grouping_does_not_merge_named_patients(noise, role):
    def make_patient_ids(groups, visits):
        return 10 * groups + visits // 2

    assert search(40, 8, noise, "referral", role, patient_id=make_patient_ids) == "rejected"


def test_few_ids_with_a_suffix_raise_no_question():
    ids = [f"K{index}" for index in range(98)] + ["K1_2", "K7_2"]
    values = np.random.default_rng(0).normal(size=(100, 1))
    frame = pd.DataFrame({"id": ids, "f": values[:, 0]})
    grouping = find_table_groups(
        frame, values, [Column("f")], identifiers=["id"], declared_features=[], options=GroupingOptions()
    )
    assert not grouping.questions


def test_sorted_measurement_and_its_rounded_copy_identify_nobody():
    generator = np.random.default_rng(0)
    pulse = np.sort(generator.integers(50, 130, 300))
    frame = pd.DataFrame({"f": generator.normal(size=300), "pulse": pulse, "interval": 60_000 / pulse})
    grouping = find_table_groups(
        frame,
        frame.to_numpy(float),
        list(map(Column, frame)),
        identifiers=[],
        declared_features=[],
        options=GroupingOptions(near_duplicates=False),
    )
    assert not grouping.rules


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (np.sort(np.random.default_rng(0).gamma(25, 10_000, 200).astype(int)), None),
        (np.random.default_rng(0).choice(10**6, 200, replace=False), None),
        (np.random.default_rng(0).choice(400, 200, replace=False), "running_number"),
        (np.random.default_rng(0).permutation(10) + 1, "running_number"),
        (np.arange(40, 70), None),
        (np.arange(120, 150, 3), None),
    ],
    ids=[
        "sorted cost",
        "shuffled cost",
        "dense without ties",
        "1 to 10",
        "sorted ages",
        "a few sorted values",
    ],
)
def test_running_number_is_told_from_a_measurement(values, reason):
    assert detect_identifier(pd.Series(values, name="x"), is_first=True) == reason
