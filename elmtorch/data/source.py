"""The settings for loading a data set, as serializable values."""

from dataclasses import dataclass, field
from typing import Any, Literal

from elmtorch.transforms import ImageSettings


@dataclass(kw_only=True)
class Source:
    """The location of a data set and the settings for reading it.

    A column is specified by its name, or by its position counted from 1 (-1 is the last).

    Args:
        path: A table, a directory of class directories, a table that lists images (or a directory that
            contains one), or the name of a data set in the catalog.
        target: The label column. By default a column that is named like a label, or else the last one.
            For a multilabel outcome, it may be several indicator columns, as a list or separated by commas.
        outcome: The type of the label: "classes", "ordinal", "multilabel", "regression" or "survival".
            Inferred if unambiguous.
        order: The grades of an ordinal outcome, the lowest first, such as [mild, moderate, severe]. Required
            unless they are numbered.
        time: The column of follow-up times, for survival. The target is then the event indicator. Two
            columns of dates, as START,END, give the time in days.
        group: The patient ID column, or another column whose groups must not be split, such as the family.
            Patients are also inferred from the data, unless this is "none".
        site: The column of hospitals or other sites. Leave-one-site-out validation then replaces the folds.
        date: The column of dates. Temporal validation then replaces the folds: models are tested on the
            latest quarter of the patients, or on the fraction that holdout specifies.
        date_format: The format of date or time: "YMD", "DMY", "MDY", "YM", "MY", "excel", "sas", "unix",
            "number" or a strptime pattern. Inferred by default.
        split: The column of a published split, with values such as train, val and test. It then replaces the
            folds. Inferred by default. "none" pools the samples; "folder" uses train and test directories.
        subgroups: Columns by whose values the scores are also reported, such as sex, age or scanner.
        relatives: Whether to group near-duplicates and adjacent slices, and exclude interpolated rows.
        positive: The class that sensitivity refers to, or the value that marks the event. Required for a
            decision threshold and for survival, unless the class names are unambiguous. An event may have
            several values, as a list or separated by commas.
        competing: For survival, the value or values that mark a competing event, or "none" to count all but
            the event as censored. Required if the target has more than two values.
        drop: Columns to exclude.
        keep: Columns to use as features even if they resemble IDs or free text, leak the target, or contain
            a valid value such as 999 that resembles a missing-value code.
        categorical: Numeric columns to read as categories.
        missing: Additional missing-value codes, for all columns or for one: [999, "Insulin=0"].
        encoding: The encoding of a text file, such as "cp1250". Inferred by default.
        sheet: The sheet of a workbook, by name or position. Required if several sheets contain a table.
        header: Whether the table has a row of column names. Inferred by default.
        decimal: The decimal mark, for a table in which 1,234 is ambiguous.
        folder: The download directory of catalog data sets. By default $ELMTORCH_DATA, or else "data".
        dictionary: A data dictionary file as elmtorch inspect writes it, or its contents as a mapping.
            Other settings override it.
        features: Use only these columns as features.
        filter: Use only the rows that meet all these conditions, such as ["cohort=A", "age>=18"].
        join: A second table, whose columns are added to the rows with the same ID.
        join_key: The ID columns for join, each as NAME or NAME=NAME_IN_SECOND_TABLE. Inferred by default.
        transpose: Whether each column of the file is a sample, as in an expression matrix.
        patient_pattern: A regular expression whose first group extracts the patient ID from the group
            column or, for images, from the path.
        not_patient: Columns that do not identify patients; for images also "file name" or "folder".
        skip_absent: Whether to exclude and count the rows of a table whose image files do not exist, instead
            of raising an error.
        images: The settings for decoding images and extracting their features.
    """

    path: str = "breast_cancer"
    target: str | int | list[str] | None = None
    outcome: str | None = None
    order: list[str | int | float] = field(default_factory=list)
    time: str | int | None = None
    group: str | int | None = None
    site: str | int | None = None
    date: str | int | None = None
    date_format: str | None = None
    split: str | int | None = None
    subgroups: list[str | int] = field(default_factory=list)
    relatives: bool = True
    positive: str | int | list[str | int] | None = None
    competing: str | int | list[str | int] | None = None
    drop: list[str | int] = field(default_factory=list)
    keep: list[str | int] = field(default_factory=list)
    categorical: list[str | int] = field(default_factory=list)
    missing: list[str | int | float] = field(default_factory=list)
    encoding: str | None = None
    sheet: str | int | None = None
    header: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    folder: str | None = None
    dictionary: str | dict[str, Any] | None = None
    features: list[str | int] = field(default_factory=list)
    filter: list[str] = field(default_factory=list)
    join: str | None = None
    join_key: list[str] = field(default_factory=list)
    transpose: bool | None = None
    patient_pattern: str | None = None
    not_patient: list[str | int] = field(default_factory=list)
    skip_absent: bool = False
    images: ImageSettings = field(default_factory=ImageSettings)

    @property
    def has_no_patients(self) -> bool:
        """Whether ``group`` is "none", which declares that no two samples share a patient."""
        return isinstance(self.group, str) and self.group.lower() == "none"
