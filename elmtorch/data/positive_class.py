"""Selection of the positive class, from the names of the labels."""

import re

import numpy as np

from elmtorch.data.text import FALSE_TOKENS, TRUE_TOKENS, format_truncated_list, match_categories
from elmtorch.utils.errors import InputError

# A column whose name matches holds 1 for the patients who had no event, in most data sets.
CENSORING_NAME_PATTERN = re.compile(
    r"[cz]ens|cnsr|alive|living|lebend|vivant|remiss|survived|survivor|free|^survival$", re.I
)

# Whole names, or the one word in which two names differ, as (negative, positive).
_OPPOSITE_WORDS = [
    ({*FALSE_TOKENS, "-1"}, {*TRUE_TOKENS, "+1"}),
    ({"negative", "neg", "-"}, {"positive", "pos", "+"}),
    ({"absent", "absence"}, {"present", "presence"}),
    ({"benign"}, {"malignant"}),
    ({"well"}, {"sick", "ill"}),
    (
        {"alive", "live", "lived", "living", "survived", "survivor"},
        {"dead", "die", "died", "death", "deceased"},
    ),
]
_HEALTHY_NAMES = {
    "normal",
    "healthy",
    "control",
    "controls",
    "negative",
    "benign",
    "unaffected",
    "no finding",
}
_NEGATIONS = {"no", "non", "not", "without", "free"}
_HEALTHY_HINTS = (
    _HEALTHY_NAMES
    | _NEGATIONS
    | {"low", "good", "hc", "cn", "ctrl", "gesund", "sain", "sano", "bénin", "benin"}
)
_GOOD_OUTCOME_PATTERN = re.compile(
    r"surviv|alive|respon|recover|cure|remiss|improv|success|normal|health|control|viab|heal|stable"
)
_DISEASE_PATTERN = re.compile(
    r"(etic|emic|otic|oma|itis|osis|ensive)\b|cancer|tumo|malignan|disease|dement|infect"
)


def select_positive_class(classes: list[str], codes: np.ndarray, declared: object) -> tuple[int | None, bool]:
    """Select the class that sensitivity refers to.

    Args:
        classes: The class names.
        codes: Each sample's class index. If the names say nothing, the rarer class is the guess.
        declared: The class that the user named, or None.

    Returns:
        The class index, or None unless there are two classes; and whether it is a guess.
    """
    if declared is not None:
        index = _find_index(declared, classes)
        if index < 0:
            raise InputError(
                f"The positive class {declared!r} is not among the classes: "
                f"{format_truncated_list(classes, 20)}."
            )
        if len(classes) != 2:
            raise InputError(f"A positive class needs two classes, but there are {len(classes)}.")
        return index, False
    if len(classes) != 2:
        return None, False
    words = [_split_class_name(name) for name in classes]
    for index in (0, 1):
        if _is_evident_pair(negative=words[1 - index], positive=words[index]):
            return index, False
    if all(re.fullmatch(r"-?[0-9.]+", name) for name in classes):
        return int(float(classes[1]) > float(classes[0])), True
    is_healthy = [_suggests_health(name_words) for name_words in words]
    if is_healthy[0] != is_healthy[1]:
        return int(is_healthy[0]), True
    return int((codes == 1).sum() <= (codes == 0).sum()), True


def _find_index(value: object, names: list[str]) -> int:
    return int(match_categories([value], names)[0][0])


def _split_class_name(name: str) -> list[str]:
    # A sign at either end of a name is a word; a hyphen within it is not.
    name = re.sub(r"^(-?\d+)\.0$", r"\1", name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|^[Nn]on(?=[a-z]{4})", r"\g<0> ", name)
    return re.findall(r"^[+-]?\d+$|[^\W_]+|[+-]$", name.lower())


def _is_evident_pair(negative: list[str], positive: list[str]) -> bool:
    is_healthy_name = " ".join(negative) in _HEALTHY_NAMES
    if is_healthy_name and not _suggests_health(positive):
        return True
    negative_only = set(negative) - set(positive)
    positive_only = set(positive) - set(negative)
    if len(positive_only) == 1 and not negative_only and is_healthy_name:
        return positive_only <= _NEGATIONS
    if len(negative_only) == 1 and not positive_only:
        # "No X" denies a finding, but "not X" may also deny a good outcome, such as "healed".
        is_finding = negative_only <= {"no", "without", "free"} or _DISEASE_PATTERN.search(" ".join(positive))
        return bool(negative_only <= _NEGATIONS and is_finding and not _suggests_health(positive))
    # "Grade 0" and "grade 1", or "type N" and "type Y", are not a no and a yes.
    opposites = _OPPOSITE_WORDS if len(negative) == len(positive) == 1 else _OPPOSITE_WORDS[1:]
    return len(negative_only) == len(positive_only) == 1 and any(
        negative_only <= negative_words and positive_only <= positive_words
        for negative_words, positive_words in opposites
    )


def _suggests_health(words: list[str]) -> bool:
    if any(_GOOD_OUTCOME_PATTERN.match(word) for word in words):
        return _NEGATIONS.isdisjoint(words)
    # A longer name may merely contain such a word, as "non-small cell carcinoma" does.
    return words == ["b"] or (len(words) <= 2 and not _HEALTHY_HINTS.isdisjoint(words)) or words[:1] == ["no"]
