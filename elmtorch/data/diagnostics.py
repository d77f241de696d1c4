"""Findings about a data set, and the settings that resolve them.

A diagnostic with resolutions is a question. Inference returns its questions instead of raising, so that one
error can list them all.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from elmtorch.dictionary import DataDictionary
from elmtorch.utils.errors import InputError, format_settings

MAX_LISTED_QUESTIONS = 25
MAX_MISSING_SETTINGS = 200  # more would exceed the length limit of a command line
_COLUMN_SETTINGS = {"target", "time", "group", "split", "drop", "keep", "categorical", "not_patient"}


@dataclass(frozen=True)
class Resolution:
    """One answer to a question.

    Attributes:
        condition: When the answer applies, completing "If ...", such as "it identifies patients".
        settings: The ``Source`` fields to set. A list is appended to the field's current value.
    """

    condition: str
    settings: Mapping[str, Any]

    def __str__(self) -> str:
        return f"If {self.condition}: {format_settings(self.settings)}"


@dataclass(frozen=True)
class Diagnostic:
    """A finding about a data set. Logic reads ``code``, never ``message``.

    Attributes:
        code: The kind of finding, in snake case, such as "sentinel_value".
        message: What was found, in sentences that name the column and the values.
        column: The column concerned, if any.
        rows: The line numbers or index labels concerned, if any.
        resolutions: The possible answers. Each is safe to apply, and closes the question.
    """

    code: str
    message: str
    column: str | None = None
    rows: Sequence[Any] = ()
    resolutions: Sequence[Resolution] = ()

    def __str__(self) -> str:
        return " ".join([self.message, *(f"{resolution}." for resolution in self.resolutions)])


class AmbiguousDataError(InputError):
    """The data can be read in several ways that would give different scores.

    Attributes:
        questions: Every open question.
        dictionary: The data dictionary, as far as it could be inferred.
        summary: Lines about what was read.
    """

    def __init__(
        self,
        questions: Sequence[Diagnostic],
        dictionary: DataDictionary | None = None,
        summary: Sequence[str] = (),
    ) -> None:
        super().__init__(format_questions(questions))
        self.questions = list(questions)
        self.dictionary = dictionary or DataDictionary()
        self.summary = list(summary)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.questions, self.dictionary, self.summary)


def raise_for_questions(
    questions: Iterable[Diagnostic], dictionary: DataDictionary | None = None, summary: Sequence[str] = ()
) -> None:
    """Raise one ``AmbiguousDataError``, with these attributes, if there are any questions.

    Args:
        questions: The diagnostics that a setting must resolve.
        dictionary: The data dictionary.
        summary: The lines that describe the data set as it was read.
    """
    if questions := list(questions):
        raise AmbiguousDataError(questions, dictionary, summary)


def mark_ambiguous(dictionary: DataDictionary, questions: Iterable[Diagnostic]) -> DataDictionary:
    """Return the dictionary with the status "ambiguous" for each inferred column that a question concerns.

    Args:
        dictionary: The data dictionary.
        questions: The diagnostics that a setting must resolve.
    """
    changes: dict[str, dict[str, Any]] = {}
    for question in questions:
        names = [question.column]
        for resolution in question.resolutions:
            for setting in _COLUMN_SETTINGS.intersection(resolution.settings):
                value = resolution.settings[setting]
                names += value if isinstance(value, list) else [value]
        changes |= {str(name): {"status": "ambiguous", "reason": question.code} for name in names if name}
    for entry in dictionary.columns:
        if entry.status == "declared" or entry.role in ("target", "time"):
            changes.pop(entry.name, None)
    return dictionary.update_entries(changes)


def format_questions(questions: Sequence[Diagnostic], max_listed: int | None = MAX_LISTED_QUESTIONS) -> str:
    """Format questions as a numbered list, with one line per resolution.

    Args:
        questions: The open questions.
        max_listed: How many to list in full. None lists all.
    """
    listed = questions[:max_listed]
    lines = [f"The data has {len(questions):,} open questions."] if len(questions) > 1 else []
    for number, question in enumerate(listed, 1):
        lines.append(f"{number}. {question.message}" if len(questions) > 1 else question.message)
        lines += [f"   {resolution}" for resolution in question.resolutions]
    if len(listed) < len(questions):
        lines.append(f"{len(questions) - len(listed):,} more are not shown; elmtorch inspect lists all.")
    missing_values = [
        question.resolutions[0].settings["missing"]
        for question in questions
        if question.resolutions and set(question.resolutions[0].settings) == {"missing"}
    ]
    if 1 < len(missing_values) <= MAX_MISSING_SETTINGS:
        combined = [value for values in missing_values for value in values]
        lines.append(str(Resolution("all those values mean missing", {"missing": combined})))
    return "\n".join(lines)
