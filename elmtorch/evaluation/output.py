"""The output directory of a study: its layout, its lock, and the file names that it reserves."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from elmtorch.evaluation.fold_cache import FOLDS_DIRECTORY, FoldCache
from elmtorch.evaluation.training_record import FINGERPRINT_PATTERN
from elmtorch.io.model_file import STUDY_MODELS_DIRECTORY
from elmtorch.utils.errors import InputError
from elmtorch.utils.outputs import Output, open_output_directory

RESULTS_FILE = "results.json"
PREDICTIONS_FILE = "predictions.csv"
EXTERNAL_PREDICTIONS_FILE = "external_predictions.csv"
REPORT_FILE = "report.html"
REPORT_PATTERNS = (REPORT_FILE, "figures/*", "tables/*")
RESULT_PATTERNS = (
    RESULTS_FILE,
    PREDICTIONS_FILE,
    EXTERNAL_PREDICTIONS_FILE,
    f"*/{RESULTS_FILE}",
    f"*/{PREDICTIONS_FILE}",
)
MODEL_PATTERNS = (f"{STUDY_MODELS_DIRECTORY}/*.pt", f"{STUDY_MODELS_DIRECTORY}/{FINGERPRINT_PATTERN}")
MAX_DIRECTORY_NAME_LENGTH = 60  # at four bytes a character, it stays below the usual limit of 255 bytes

# Which of these a report contains depends on the results, but conflicts must be found before the first fold.
# A name that is missing here is still protected: its conflict is raised when the report is written.
_FIGURE_NAMES = (
    "calibration|confusion|convergence|decision|intervals|kaplan_meier|learning|mistakes|observed|ranks|"
    r"residuals|roc|roc_models|roc_networks|selection|sites|stages|sub_bands|subgroups|sweep\d+|time|"
    "time_per_image|variance|auc_components|cumulative_incidence|horizon_calibration|horizon_decision"
)
_TABLE_NAMES = (
    "associations|at_risk|characteristics|classes|comparison|confusion|data_sets|decision|dictionary|"
    "differences|dimensions|external|fitness|flow|folds|follow_up|gain|label|learning|measures|mistakes|"
    "operating_points|provenance|reference|results|results_by_image|sample_size|search|selection|settings|"
    r"sites|subgroups|sweep\d+|time|time_per_image|tripod|horizon|labels"
)
_NAME_PREFIX = r"(set\d+_)?(external_)?"
REPORT_ATTACHMENT_PATTERN = re.compile(
    rf"figures/{_NAME_PREFIX}({_FIGURE_NAMES})\.(svg|pdf)|tables/{_NAME_PREFIX}({_TABLE_NAMES})\.(csv|tex)"
)


@contextmanager
def open_study_output(
    directory: str | Path,
    overwrite: bool = False,
    inputs: Iterable[str | Path] = (),
    patterns: Sequence[str] = (*RESULT_PATTERNS, *REPORT_PATTERNS),
) -> Iterator[Output]:
    """Lock a study's directory. An unfinished study may replace its own files, so that it can resume.

    Args:
        directory: The output directory.
        overwrite: Allow replacing a finished study.
        inputs: The files and directories that the study reads.
        patterns: Glob patterns of the files that the caller writes.
    """
    with open_output_directory(
        directory, "study", patterns=patterns, overwrite=overwrite, inputs=inputs
    ) as output:
        if is_unfinished_study(output.directory):
            output.overwrite = True
        yield output


def is_unfinished_study(directory: Path) -> bool:
    """Return whether a study in ``directory`` has started its folds but has not written its results."""
    return (directory / FOLDS_DIRECTORY).is_dir() and not (directory / RESULTS_FILE).exists()


def reserve_study_files(output: Output, dataset_count: int, has_external: bool) -> None:
    """Raise ``InputError`` for any conflict that can be found before the data is read.

    Args:
        output: The study's output.
        dataset_count: The number of data sets.
        has_external: Whether the study has an external test set.
    """
    names = [RESULTS_FILE, REPORT_FILE]
    if dataset_count == 1:  # several data sets get subdirectories, whose names are not known yet
        names.append(PREDICTIONS_FILE)
    if has_external:
        names.append(EXTERNAL_PREDICTIONS_FILE)
    names += filter(REPORT_ATTACHMENT_PATTERN.fullmatch, output.list_files(*REPORT_PATTERNS))
    output.reserve(*names)


def reserve_result_files(output: Output, dataset_names: Sequence[str], has_external: bool) -> None:
    """Raise ``InputError`` unless every file of ``save_results`` can be written.

    Args:
        output: The study's output.
        dataset_names: The name of each data set.
        has_external: Whether the study has an external test set.
    """
    names = [RESULTS_FILE]
    for directory in list_result_directories(dataset_names):
        names += [(directory / RESULTS_FILE).as_posix(), (directory / PREDICTIONS_FILE).as_posix()]
    if has_external:
        names.append(EXTERNAL_PREDICTIONS_FILE)
    output.reserve(*names)


def start_study(output: Output, dataset_names: Sequence[str], has_external: bool) -> FoldCache:
    """Mark the study as unfinished, so that running it again resumes it, and return its fold cache.

    Args:
        output: The study's output.
        dataset_names: The name of each data set.
        has_external: Whether the study has an external test set.
    """
    reserve_result_files(output, dataset_names, has_external)
    cache = FoldCache(output.directory)
    try:
        cache.directory.mkdir(exist_ok=True)
        if (output.directory / RESULTS_FILE).exists():
            cache.clear()
            output.remove_stale(RESULTS_FILE)
    except OSError as error:
        raise InputError(f"Could not write {error.filename}: {error.strerror}.") from error
    return cache


def list_result_directories(dataset_names: Sequence[str]) -> list[Path]:
    """Return the directory of each data set's files, relative to the output directory.

    Args:
        dataset_names: The name of each data set. Only several data sets get subdirectories.
    """
    if len(dataset_names) == 1:
        return [Path()]
    reserved_names = [FOLDS_DIRECTORY, "figures", "tables"]
    return [Path(name) for name in make_distinct_file_names(dataset_names, reserved_names)]


def make_distinct_file_names(names: Sequence[str], reserved_names: Sequence[str] = ()) -> list[str]:
    """Return a portable file name for each name, which differs from all the others.

    Args:
        names: The names of data sets or models.
        reserved_names: File names that must not be returned, in lower case.
    """
    file_names = []
    used_names = set(reserved_names)
    for name in names:
        file_name = re.sub(r"[^\w-]+", "_", name)[:MAX_DIRECTORY_NAME_LENGTH] or "_"
        while file_name.casefold() in used_names:  # some file systems ignore case
            file_name += "_"
        used_names.add(file_name.casefold())
        file_names.append(file_name)
    return file_names
