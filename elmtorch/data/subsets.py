"""A published split: the assignment of samples to the training, validation and test subsets."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np

from elmtorch.data.samples import Samples
from elmtorch.data.text import format_truncated_list
from elmtorch.utils.errors import format_setting

# The values of the ``split`` setting that do not name a column.
NO_SPLIT = "none"
DIRECTORY_SPLIT = "folder"
SUBSET_COLUMN = "published split"  # is added to a table whose subsets are given by separate files

# The names of a directory and of its parents, from the outermost.
DirectoryPath = tuple[str, ...]

_SUBSET_WORD = r"(train|test|val|hold[_ -]?out)(?:ing|id|idate|idation)?"
_SUBSET_NAME = rf"{_SUBSET_WORD}(?:[_ &+-]?val(?:id|idation)?)?(?:[_ -]?(?:set|data|images))?"
_BARE_NAME = re.compile(_SUBSET_NAME, re.I)
_PREFIXED_NAME = re.compile(rf"(?:.*?[_ -])??{_SUBSET_NAME}", re.I)
_WORD_IN_FILE_NAME = re.compile(rf"(?<![a-z]){_SUBSET_WORD}(?:set|data|val)?(?![a-z])", re.I)


class Subset(IntEnum):
    """A part of a published split. A higher value is held out for longer."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


def parse_subset(name: str, allows_prefix: bool = True) -> Subset | None:
    """Return the subset that a directory name or a cell denotes, or None. "train_val" is for training.

    Args:
        name: The text, such as "Training" or "val_set".
        allows_prefix: Whether other words may precede the subset, as in "seg_train".
    """
    return _convert_match((_PREFIXED_NAME if allows_prefix else _BARE_NAME).fullmatch(name))


def parse_file_subset(file_name: str) -> Subset | None:
    """Return the subset that a word of a file name denotes, as in "valid_labels.csv", or None.

    Args:
        file_name: The name of a table file.
    """
    return _convert_match(_WORD_IN_FILE_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", file_name)))


def find_subset_directories(directories: Iterable[DirectoryPath]) -> dict[DirectoryPath, Subset]:
    """Return the subset of each directory that denotes one, or nothing if none is for training.

    Beside a single training directory, a name need only contain a subset's word, as "test_external" does.
    There, any other directory that repeats its subdirectories, such as "dev", is for validation.

    Args:
        directories: The directories that contain the files.
    """
    children: dict[DirectoryPath, set[str]] = defaultdict(set)
    for names in set(directories):
        for depth, name in enumerate(names):
            children[names[:depth]].add(name)
    subset_by_directory: dict[DirectoryPath, Subset] = {}
    for parent, sibling_names in children.items():
        subsets = {name: parse_subset(name) for name in sibling_names}
        word_subsets = {
            name: parse_file_subset(name) if subset is None else subset for name, subset in subsets.items()
        }
        training_names = [name for name, subset in word_subsets.items() if subset is Subset.TRAIN]
        # Several training directories, such as train_001 and train_002, are patients.
        if len(training_names) == 1 and (
            subsets[training_names[0]] is not None or any(word_subsets.values())
        ):
            class_names = children.get((*parent, training_names[0]), set())
            subsets = word_subsets
            for name in sibling_names:
                if subsets[name] is None and class_names & children.get((*parent, name), set()):
                    subsets[name] = Subset.VALIDATION
        subset_by_directory |= {
            (*parent, name): subset for name, subset in subsets.items() if subset is not None
        }
    return subset_by_directory if Subset.TRAIN in subset_by_directory.values() else {}


def is_split_keyword(setting: object, keyword: str) -> bool:
    """Return whether the ``split`` setting is ``keyword``, in any letter case.

    Args:
        setting: The value of the setting.
        keyword: ``NO_SPLIT`` or ``DIRECTORY_SPLIT``.
    """
    return isinstance(setting, str) and setting.lower() == keyword


def assign_subsets(samples: Samples, subsets: Sequence[int] | np.ndarray, is_fixed: bool) -> Samples:
    """Return the samples with the masks of a published split.

    The test subset stays whole, and the other samples of its groups are not trained on. Without a test
    subset, the validation subset is tested. A validation sample whose group is trained on joins that group.

    Args:
        samples: The data set.
        subsets: ``[samples]`` values of ``Subset``.
        is_fixed: Whether the split also replaces the folds of a study.
    """
    published = np.asarray(subsets, dtype=np.int64)
    if published.min() != Subset.TRAIN:  # a test set alone, which is scored whole
        return samples
    warnings = list(samples.warnings)
    if published.max() == Subset.TRAIN:
        if is_fixed:
            warnings.append("The published split holds out no labelled sample, so random folds replace it.")
        return replace(samples, warnings=warnings)
    ids = np.array(samples.ids)
    is_test = published == published.max()
    is_used = is_test | ~np.isin(samples.groups, samples.groups[is_test])
    if not is_used.all():
        warnings.append(
            f"The published split leaks: {np.count_nonzero(~is_used):,} sample(s) outside its test subset "
            f"have "
            "a near-duplicate or the same patient in it, so they are excluded when it is tested: "
            f"{format_truncated_list(ids[~is_used])}."
        )
    is_trained = is_used & np.isin(samples.groups, samples.groups[published == Subset.TRAIN]) & ~is_test
    if (is_moved := is_trained & (published != Subset.TRAIN)).any():
        warnings.append(
            f"{is_moved.sum():,} validation sample(s) have a near-duplicate or the same patient in the "
            f"training subset, so they are moved to it: {format_truncated_list(ids[is_moved])}."
        )
    is_validation = is_used & ~is_trained & ~is_test
    assigned = np.where(is_trained, Subset.TRAIN, published)[is_used]
    return replace(
        samples,
        test_folder=is_test,
        validation_mask=is_validation if is_validation.any() else None,
        has_fixed_split=is_fixed,
        summary=[*samples.summary, _describe_subsets(assigned, is_fixed)],
        warnings=warnings,
    )


def _convert_match(match: re.Match | None) -> Subset | None:
    if match is None:
        return None
    return {"train": Subset.TRAIN, "val": Subset.VALIDATION}.get(match[1].lower(), Subset.TEST)


def _describe_subsets(subsets: np.ndarray, is_fixed: bool) -> str:
    counts = [
        f"{count:,} {Subset(index).name.lower()}" for index, count in enumerate(np.bincount(subsets)) if count
    ]
    usage = (
        f"It replaces the folds; to pool the samples, use {format_setting('split', NO_SPLIT)}"
        if is_fixed
        else "A fit holds out the test samples, but a study pools them into its folds unless you use "
        f"{format_setting('split', DIRECTORY_SPLIT)}"
    )
    return f"Published split: {', '.join(counts)}. {usage}."
