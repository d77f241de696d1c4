"""The inputs and outcome of a model, in a form that a model file can store."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from elmtorch.dictionary import ColumnEntry, DataDictionary
from elmtorch.outcomes import OUTCOMES, Outcome
from elmtorch.utils.errors import InputError

POOLED_CATEGORY = ""  # in a model, replaces the name of each category that too few patients had
# The image settings that model format 5 added, with the values that reproduce how earlier formats read scans.
LEGACY_READER_SETTINGS = {"scaling": "minmax", "reorient": False, "for_processing": True}


@dataclass
class Column:
    """One input column of a model.

    Attributes:
        name: The column's name.
        categories: The category names, each of which is encoded as its index. None for a numeric column.
        pair: If the column is one number of a pair such as 120/80, the table column that holds the pair.
    """

    name: str
    categories: list[str] | None = None
    pair: str | None = None

    @property
    def source(self) -> str:
        """The name of the table column from which it is read."""
        return self.pair or self.name

    @property
    def pooled_codes(self) -> list[int]:
        """The codes of the pooled categories. An unseen category is encoded as the first of them."""
        return [code for code, name in enumerate(self.categories or []) if name == POOLED_CATEGORY]

    def is_compatible_with(self, data_column: Column) -> bool:
        """Return whether this model column accepts the codes of a data set's column without recoding.

        Args:
            data_column: The data set's column.
        """
        model_categories = self.categories or []
        data_categories = data_column.categories or []
        if self.name != data_column.name or len(model_categories) != len(data_categories):
            return False
        return all(
            model_category in (data_category, POOLED_CATEGORY)
            for model_category, data_category in zip(model_categories, data_categories, strict=True)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the column as builtin types."""
        stored: dict[str, Any] = {"name": self.name, "categories": self.categories}
        if self.pair:
            stored["pair"] = self.pair
        return stored


@dataclass(kw_only=True)
class Schema:
    """The inputs and outcome of a data set, and of every model fitted on it.

    Attributes:
        outcome: What is predicted.
        columns: The table's feature columns, in order. They precede any image features.
        images: The fields of the ``ImageSettings`` that turn an image file into features. None for a table.
        dictionary: How files are read. Its categorical features always have the levels of ``columns``, so
            neither holds the name of a pooled category.
    """

    outcome: Outcome
    columns: list[Column] = field(default_factory=list)
    images: dict[str, Any] | None = None
    dictionary: DataDictionary = field(default_factory=DataDictionary)

    def __post_init__(self) -> None:
        if self.dictionary.columns:
            self.dictionary = _copy_levels(self.columns, self.dictionary)
        else:
            self.dictionary = replace(self.dictionary, columns=_build_entries(self.columns))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled schema. One that was pickled before format 4 has no dictionary."""
        self.outcome = state["outcome"]
        self.columns = state["columns"]
        self.images = state["images"] and LEGACY_READER_SETTINGS | state["images"]
        self.dictionary = state.get("dictionary", DataDictionary())
        self.__post_init__()

    @property
    def sources(self) -> list[str]:
        """The names of the columns that an input table must have."""
        return list(dict.fromkeys(column.source for column in self.columns))

    @property
    def is_fused(self) -> bool:
        """Whether the inputs include both images and table columns."""
        return self.images is not None and bool(self.columns)

    @property
    def classes(self) -> list[str]:
        """The class or label names, in the order of the probability columns. Empty for other outcomes."""
        return self.outcome.probability_names

    @property
    def positive(self) -> int | None:
        """The index of the positive class, if there is one."""
        return getattr(self.outcome, "positive", None)

    def is_compatible_with(self, data_schema: Schema) -> bool:
        """Return whether a model of this schema accepts a data set's features and labels without recoding.

        Args:
            data_schema: The data set's schema.
        """
        if self.outcome.name != data_schema.outcome.name or self.classes != data_schema.classes:
            return False
        return len(self.columns) == len(data_schema.columns) and all(
            column.is_compatible_with(data_column)
            for column, data_column in zip(self.columns, data_schema.columns, strict=True)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the schema as builtin types, with the outcome's fields at the top level."""
        return {
            "columns": [column.to_dict() for column in self.columns],
            "images": self.images,
            "dictionary": self.dictionary.to_dict(),
            **self.outcome.to_dict(),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Rebuild a schema.

        Args:
            stored: The result of ``to_dict``.
        """
        outcome_type = OUTCOMES.get(stored["outcome"])
        if outcome_type is None:
            raise InputError(f"This model predicts {stored['outcome']!r}. Import that outcome's class first.")
        outcome_arguments = {
            spec.name: stored[spec.name] for spec in fields(outcome_type) if spec.name in stored
        }
        return cls(
            outcome=outcome_type(**outcome_arguments),
            columns=[Column(**column) for column in stored["columns"]],
            images=stored["images"],
            dictionary=DataDictionary.from_dict(stored["dictionary"]),
        )


def build_feature_columns(entries: Sequence[ColumnEntry]) -> list[Column]:
    """Return the input columns for dictionary entries: two for a pair, and one for any other type.

    Args:
        entries: The entries of the feature columns.
    """
    columns = []
    for entry in entries:
        if entry.type == "pair":
            columns += [Column(f"{entry.name} ({number} of 2)", pair=entry.name) for number in (1, 2)]
        else:
            columns.append(Column(entry.name, entry.levels))
    return columns


def _build_entries(columns: Sequence[Column]) -> list[ColumnEntry]:
    """Return the dictionary entries of ``columns``: the inverse of ``build_feature_columns``."""
    entries = {}
    for column in columns:
        if column.pair:
            entry = ColumnEntry(name=column.pair, type="pair", levels=column.categories)
        elif column.categories is None:
            entry = ColumnEntry(name=column.name, type="numeric")
        else:
            entry = ColumnEntry(name=column.name, type="categorical", levels=column.categories)
        entries[entry.name] = entry
    return list(entries.values())


def _copy_levels(columns: Sequence[Column], dictionary: DataDictionary) -> DataDictionary:
    """Return ``dictionary`` with the categories of ``columns`` as its levels."""
    levels_by_name = {column.name: column.categories for column in columns if column.categories is not None}
    changes = {}
    for entry in dictionary.columns:
        levels = levels_by_name.get(entry.name)
        if levels is not None and levels != entry.levels:
            value_labels = {code: label for code, label in entry.value_labels.items() if label in levels}
            changes[entry.name] = {"levels": levels, "value_labels": value_labels}
    return dictionary.update_entries(changes) if changes else dictionary
