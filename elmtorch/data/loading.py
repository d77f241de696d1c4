"""The entry points for every kind of data, which dispatch to the loader of tables or of images."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.utils.data import Dataset

from elmtorch.data import images
from elmtorch.data.catalog import load_catalog, load_catalog_table, match_catalog_file
from elmtorch.data.dictionary_file import apply_dictionary_file, read_patient_rules
from elmtorch.data.grades import get_categorical_order
from elmtorch.data.images.archives import extract_if_archive
from elmtorch.data.images.file_matching import FileMatcher
from elmtorch.data.images.manifest import detect_manifest
from elmtorch.data.images.manifest_loading import load_manifest_inputs, load_manifest_samples
from elmtorch.data.images.manifest_search import apply_subset_lists, find_manifest, list_table_paths
from elmtorch.data.multilabel import join_label_collections, split_label_matrix
from elmtorch.data.samples import Inputs, Samples
from elmtorch.data.source import Source
from elmtorch.data.subsets import DIRECTORY_SPLIT, NO_SPLIT, is_split_keyword, parse_file_subset
from elmtorch.data.survival_labels import convert_durations, split_survival_labels
from elmtorch.data.tables.loading import load_table_inputs, load_table_samples
from elmtorch.data.tables.readers import is_table_path, read_array, read_dataframe, read_table
from elmtorch.data.tables.reshape import apply_table_options
from elmtorch.data.tables.subset_column import combine_subset_tables
from elmtorch.data.tables.table import Table
from elmtorch.data.tables.target_column import TARGET_NAMES
from elmtorch.data.text import format_truncated_list, validate_index_alignment
from elmtorch.data.torch_datasets import load_dataset_inputs, load_dataset_samples
from elmtorch.dictionary import FileFormat
from elmtorch.schema import Schema
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError, format_setting, validate_choice

PHANTOMS = "phantoms"
_COLUMN_SETTINGS = ("target", "group", "time", "site", "date", "split")  # in Python, also their values
_TABLE_SETTINGS = ("site", "date", "split", "subgroups", "features", "filter", "join", "transpose")
_FILE_SETTINGS = ("encoding", "sheet", "header")


def load_samples(source: Source, like: Schema | None = None, extractor: nn.Module | None = None) -> Samples:
    """Read a labelled data set.

    Args:
        source: Where it is and how to read it.
        like: Read it with this schema's columns, categories, classes and image settings.
        extractor: For images, a module to use in place of the one that the settings describe.
    """
    start_time = perf_counter()
    source = apply_dictionary_file(source)
    path = _resolve_path(source)
    if path is None and source.path == PHANTOMS:
        _raise_for_table_settings(vars(source), "the phantoms have no table")
        _validate_input_kind(like, PHANTOMS, has_images=True)
        return images.load_phantom_samples(source, like, extractor)
    if path is not None and path.is_dir():
        return _load_directory_samples(path, source, like, extractor)
    table, source = _open_table(path, source, like, needs_labels=True)
    may_list_images = like is None or like.images is not None
    if path and may_list_images:
        listing_source = _add_model_drops(source, like)
        if manifest := detect_manifest(table, FileMatcher(path.parent), listing_source, like is not None):
            manifest = apply_subset_lists(manifest, list_table_paths(path.parent))
            return load_manifest_samples(manifest, source, like, extractor)
    _validate_input_kind(like, table.name, has_images=False)
    samples = load_table_samples(table, source, like)
    return replace(samples, seconds=samples.seconds | {"read": perf_counter() - start_time})


def load_inputs(data: Any, schema: Schema, extractor: nn.Module | None = None) -> Inputs:
    """Read unlabelled data as a model's training data was read.

    Args:
        data: A path or ``Source`` (table, image or directory), a list of image paths, a DataFrame, one row
            as a dict or Series, a list of such rows, a dict of columns, an array or a tensor.
        schema: The model's schema.
        extractor: The model's extractor, for images.
    """
    if isinstance(data, Inputs):
        return data
    if isinstance(data, str | PathLike):
        data = Source(path=str(data))
    if isinstance(data, Source):
        data = apply_dictionary_file(data)
    if schema.images is not None:
        return _load_image_inputs(data, schema, extractor)
    if isinstance(data, Dataset):
        data = load_dataset_inputs(data, None).features
    if not isinstance(data, Source):
        return load_table_inputs(_convert_to_table(data), schema, Source())
    path = _resolve_path(data)
    if data.path == PHANTOMS or (path is not None and (path.is_dir() or images.is_image(path))):
        _validate_input_kind(schema, data.path, has_images=True)
    return load_table_inputs(_open_table(path, data, schema)[0], schema, data)


def as_samples(
    data: Any,
    labels: Any = None,
    groups: Any = None,
    *,
    like: Schema | None = None,
    settings: ImageSettings | None = None,
    extractor: nn.Module | None = None,
    **options: Any,
) -> Samples:
    """Read labelled samples from a path or from data in memory.

    Args:
        data: ``Samples``, a ``Source``, a path or a set's name, a DataFrame, an array or tensor of rows or
            of images, or a torch ``Dataset``.
        labels: Each sample's class, target value or event or, for a table, the label column's name. For
            survival, also scikit-survival's structured array, or the event and the time as two columns. For
            a multilabel outcome, also a matrix of indicators, their column names, or each sample's set.
        groups: Each sample's patient or, for a table, the patient column's name.
        like: Read with this schema's columns, categories, classes and image settings.
        settings: How images become features.
        extractor: A module to use in place of the one that the settings describe.
        options: Fields of ``Source``, such as ``positive``, ``features`` or ``drop``. For data in memory,
            ``time``, ``site``, ``date`` and ``split`` may also hold each sample's value.
    """
    for name in options:
        validate_choice("setting", name, [spec.name for spec in fields(Source) if spec.name != "path"])
    arguments = {"target": labels, "group": groups, "images": settings}
    options = {name: value for name, value in (*options.items(), *arguments.items()) if value is not None}
    for name, value in options.items():
        if isinstance(getattr(Source(), name), list):
            options[name] = [value] if np.ndim(value) == 0 else list(value)
    validate_index_alignment(
        data=data,
        labels=options.get("target"),
        groups=options.get("group"),
        **{name: options.get(name) for name in ("time", "site", "date", "split")},
    )
    if isinstance(data, Samples):
        if any(np.size(value) for value in options.values()):
            raise InputError(
                "These samples have been read already, with their own labels, groups and settings."
            )
        return data
    if "target" in options:
        if options.get("outcome") == "ordinal" and "order" not in options:
            options["order"] = get_categorical_order(options["target"])
        options["target"] = join_label_collections(options["target"])
    options = _split_survival_options(options)
    if isinstance(data, Source | str | PathLike):
        if not all(_names_columns(options.get(name), name) for name in _COLUMN_SETTINGS):
            raise InputError("With a path, give the label, time, patient, site and date as names of columns.")
        source = data if isinstance(data, Source) else Source(path=str(data))
        return load_samples(replace(source, **options), like, extractor)
    for name in _FILE_SETTINGS:
        if name in options:
            raise InputError(
                f"{name} is a setting for files; got {name}={options[name]!r} with data in memory."
            )
    if isinstance(data, Dataset) or getattr(data, "ndim", 2) > 2:
        return _load_dataset_samples(data, options, like, extractor)
    return _load_memory_table_samples(_convert_to_table(data), options, like)


def derive_external_source(source: Source, path: str | PathLike) -> Source:
    """Return the settings of an external test set at ``path``, from those of the development data.

    The filter is not inherited, since a condition such as "cohort=A" describes only the development data.

    Args:
        source: The settings of the development data.
        path: The file or directory of the external test set.
    """
    source = apply_dictionary_file(source)
    if source.filter:
        warnings.warn(f"{format_setting('filter')} is not applied to the external set {path}.", stacklevel=2)
    return replace(source, path=str(path), filter=[], transpose=None, split=NO_SPLIT)


def _split_survival_options(options: dict[str, Any]) -> dict[str, Any]:
    """Separate labels that hold both the event and the time, and convert durations to days."""
    may_hold_times = "time" not in options and options.get("outcome") in (None, "survival")
    if may_hold_times and (columns := split_survival_labels(options.get("target"), "positive" in options)):
        options = options | dict(zip(("target", "time"), columns, strict=True))
    time = options.get("time")
    if isinstance(time, list | tuple) and list(map(type, time)) == [str, str]:  # the columns of two dates
        return options | {"time": ",".join(time)}
    return options | {"time": convert_durations(options["time"])} if "time" in options else options


def _load_dataset_samples(
    data: Any, options: dict[str, Any], like: Schema | None, extractor: nn.Module | None
) -> Samples:
    _raise_for_table_settings(options, "these samples have no table")
    labels, groups, time, settings = (
        options.pop(name, None) for name in ("target", "group", "time", "images")
    )
    has_no_groups = isinstance(groups, str) and groups.lower() == "none"
    source = apply_dictionary_file(Source(**options, group="none" if has_no_groups else None))
    return load_dataset_samples(
        data,
        labels,
        None if has_no_groups else groups,
        settings=settings,
        extractor=extractor,
        reference_schema=like,
        source=source,
        time=time,
    )


def _load_memory_table_samples(table: Table, options: dict[str, Any], like: Schema | None) -> Samples:
    _validate_input_kind(like, table.name, has_images=False)
    table = apply_table_options(table, Source(transpose=options.get("transpose")))  # labels are per sample
    if "target" not in options and not table.has_header:
        raise InputError("An array of rows needs labels: pass one for each row.")
    # The name of an event column tells what its 1 means.
    event_name = getattr(options.get("target"), "name", None) if "time" in options else None
    column_names = {"target": event_name if isinstance(event_name, str) else "label", "group": "patient"}
    feature_names = like.sources if like else ()
    for role in _COLUMN_SETTINGS:
        if role == "target" and (indicators := split_label_matrix(options.get(role))) is not None:
            options[role] = [
                table.add_column(name, cells, feature_names) for name, cells in indicators.items()
            ]
        elif not _names_columns(options.get(role), role, table):
            options[role] = table.add_column(column_names.get(role, role), options[role], feature_names)
    source = apply_dictionary_file(Source(**options))
    return load_table_samples(apply_table_options(table, source), source, like)


def _names_columns(value: Any, role: str, table: Table | None = None) -> bool:
    """Return whether a setting refers to columns, and does not hold each sample's value."""
    if role == "target" and isinstance(value, list) and all(isinstance(name, str) for name in value):
        is_distinct = len(set(value)) == len(value)
        return is_distinct and (table is None or any(map(table.match_column, value)))
    return isinstance(value, str | int | None)


def _resolve_path(source: Source) -> Path | None:
    """Return the file or directory, extracted if it is an archive, or None for a data set in the catalog."""
    path = Path(source.path).expanduser()
    if str(source.path) and path.exists():
        return extract_if_archive(path)
    if source.path in load_catalog():
        return None
    siblings = [str(path.with_name(sibling.name)) for sibling in path.parent.glob("*")] if path.name else []
    nearest = get_close_matches(str(source.path), [*load_catalog(), *siblings], n=1, cutoff=0.8)
    hint = (
        f"Did you mean {nearest[0]!r}?"
        if nearest
        else f"The built-in data sets are: {', '.join(load_catalog())}."
    )
    raise InputError(f"There is no file, directory or built-in data set {str(source.path)!r}. {hint}")


def _open_table(
    path: Path | None, source: Source, like: Schema | None, needs_labels: bool = False
) -> tuple[Table, Source]:
    """Return the table after any join or filter, and the settings with those of the catalog added."""
    table, source = _read_table(path, source, like)
    if like is not None and source.join is not None and not source.filter:
        # The training set's second table would pair other patients who happen to have the same numbers.
        entries = like.dictionary.get_entries("feature")
        entries += like.dictionary.get_entries("target", "time") if needs_labels else []
        if all(table.match_column(entry.name) for entry in entries):
            source = replace(source, join=None, join_key=[])
    return apply_table_options(table, source), source


def _read_table(path: Path | None, source: Source, like: Schema | None) -> tuple[Table, Source]:
    if path is None:
        return load_catalog_table(source.path, source)
    if images.is_image(path):
        raise InputError(
            f"{path.name} is one image. Give a directory of class directories, or a table of images."
        )
    if catalog_match := match_catalog_file(path, source):
        return catalog_match
    expected_names = [str(name) for role in _COLUMN_SETTINGS if (name := getattr(source, role)) is not None]
    expected_names += [
        *(like.sources if like else []),
        *(name for name in TARGET_NAMES if len(name) > 1),
        "id",
    ]
    file_format = FileFormat(**{spec.name: getattr(source, spec.name) for spec in fields(FileFormat)})
    return read_table(
        path, file_format, like.dictionary.file_format if like else None, expected_names
    ), source


def _load_directory_samples(
    directory: Path, source: Source, like: Schema | None, extractor: nn.Module | None
) -> Samples:
    def read_file(path: Path) -> Table:
        return _read_table(path, source, like if like is None or like.images is None else None)[0]

    matcher = FileMatcher(directory)
    table_paths = list_table_paths(directory)
    if table_paths and not matcher.files:
        table = _read_subset_tables(directory, table_paths, read_file)
        _validate_input_kind(like, table.name, has_images=False)
        return replace(
            load_table_samples(apply_table_options(table, source), source, like),
            name=directory.resolve().name,
        )
    _validate_input_kind(like, directory.name, has_images=True)
    # A manifest in the directory takes precedence over class directories, since it knows the patients.
    if manifest := find_manifest(matcher, _add_model_drops(source, like), read_file):
        return load_manifest_samples(manifest, source, like, extractor)
    cause = f"no table in {directory} lists its images"
    if source.keep or (like is not None and like.is_fused):
        raise InputError(f"Columns are to join the images, but {cause}.")
    is_level = str(source.target).isdecimal()
    settings = vars(source) | {
        "target": None if is_level else source.target,
        "group": None if source.has_no_patients else source.group,
        "split": None if is_split_keyword(source.split, DIRECTORY_SPLIT) else source.split,
    }
    _raise_for_table_settings(settings, cause, (*_COLUMN_SETTINGS, *_TABLE_SETTINGS))
    samples = images.folder_samples(
        directory,
        source.images,
        positive=source.positive,
        outcome=source.outcome,
        order=source.order,
        like=like,
        extractor=extractor,
        find_patients=source.group is None,
        relatives=source.relatives,
        level=int(str(source.target)) if is_level else None,
        patient_pattern=source.patient_pattern,
        not_patient=source.not_patient,
        patient_rules=read_patient_rules(source),
        split=None if source.split is None else str(source.split),
    )
    if unused := [path.name for path in table_paths if path.suffix.lower() != ".txt"]:
        warning = (
            f"The classes are the directories: no column of {format_truncated_list(unused)} names the images."
        )
        return replace(samples, warnings=[*samples.warnings, warning])
    return samples


def _read_subset_tables(directory: Path, paths: Sequence[Path], read_file: Callable[[Path], Table]) -> Table:
    """Concatenate train.csv and test.csv, or the like, in a directory without images."""
    subset_paths = [path for path in paths if parse_file_subset(path.name) is not None]
    if len(subset_paths) > 1 and (table := combine_subset_tables(list(map(read_file, subset_paths)))):
        return table
    names = format_truncated_list(path.name for path in paths)
    raise InputError(f"{directory} holds no images. Give the path of one table: {names}.")


def _add_model_drops(source: Source, like: Schema | None) -> Source:
    """Add the columns that were dropped in training, so that their paths give no samples here either."""
    dropped = [entry.name for entry in like.dictionary.columns if entry.reason == "drop"] if like else []
    return replace(source, drop=[*source.drop, *dropped]) if dropped else source


def _load_image_inputs(data: Any, schema: Schema, extractor: nn.Module | None) -> Inputs:
    source = data if isinstance(data, Source) else Source()
    path = _resolve_path(data) if isinstance(data, Source) else None
    if isinstance(data, pd.DataFrame):
        return _load_listed_inputs(read_dataframe(data), Path(), schema, extractor, source)
    if path is not None and path.is_file() and is_table_path(path):
        table = _open_table(path, source, schema)[0]
        return _load_listed_inputs(table, path.parent, schema, extractor, source)
    if schema.is_fused:
        raise InputError(
            f"The model also takes {format_truncated_list(schema.sources, 30)}. Give a table that has those "
            "columns and lists the images."
        )
    settings = ImageSettings(**schema.images or {})
    rules = schema.dictionary.patient_rules
    if path is not None:
        _raise_for_table_settings(vars(source), f"{path} is not a table", ("filter", "join"))
        return images.read_images(path, settings, extractor, rules)
    if isinstance(data, Source):
        return load_samples(data, schema, extractor)
    if isinstance(data, list | tuple) and all(isinstance(item, str | PathLike) for item in data):
        return images.read_images([Path(item) for item in data], settings, extractor, rules)
    return load_dataset_inputs(data, settings, extractor)


def _load_listed_inputs(
    table: Table, directory: Path, schema: Schema, extractor: nn.Module | None, source: Source
) -> Inputs:
    manifest = detect_manifest(
        table, FileMatcher(directory), _add_model_drops(source, schema), expects_images=True
    )
    if manifest is None:
        raise InputError(f"The model takes images, but no column of {table.name} names image files.")
    return load_manifest_inputs(manifest, schema, extractor, source)


def _convert_to_table(data: Any) -> Table:
    if isinstance(data, pd.DataFrame):
        return read_dataframe(data)
    if isinstance(data, pd.Series):
        data = data.to_dict()
    if isinstance(data, Mapping) and not any(np.ndim(value) for value in data.values()):
        data = [data]
    if isinstance(data, Tensor):
        data = data.detach().cpu().double().numpy()
    is_records = isinstance(data, list | tuple) and data and isinstance(data[0], Mapping)
    try:
        if isinstance(data, Mapping) or is_records:
            return read_dataframe(pd.DataFrame(data))
        return read_array(
            np.atleast_2d(data if isinstance(data, np.ndarray) else np.array(data, dtype=object))
        )
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"This {type(data).__name__} cannot be read as rows: {error}") from None


def _raise_for_table_settings(
    settings: Mapping[str, Any], cause: str, names: Sequence[str] = _TABLE_SETTINGS
) -> None:
    for name in names:
        value = settings.get(name)
        if name == "split" and is_split_keyword(value, NO_SPLIT):
            continue
        if value is not None and value is not False and np.size(value):
            raise InputError(
                f"{format_setting(name)} applies to a table, but {cause}. List the images in a table."
            )


def _validate_input_kind(like: Schema | None, name: str, has_images: bool) -> None:
    if like is not None and (like.images is not None) != has_images:
        expected, received = ("rows of a table", "images") if has_images else ("images", "rows of a table")
        raise InputError(f"The model takes {expected}, but {name} holds {received}.")
