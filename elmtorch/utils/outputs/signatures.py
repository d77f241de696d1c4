"""Identify by their contents the outputs that no manifest lists.

These are the files of releases that kept no manifest, and single files in a directory that has none. A name
alone never counts: the file must have the format that the command writes, beside the files that accompany it.
"""

import json
import re
import struct
import zipfile
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

MAX_HEADER_BYTES = 2**16  # enough for the header of a wide CSV file
HEAT_MAP_SIZE = (1185, 600)  # in pixels
REPORT_FOOTER = b"<footer>elmtorch is a research tool, not a medical device.</footer>"


def identify_command(directory: Path, name: str) -> str | None:
    """Return the command that wrote a file, or None if its contents do not show one.

    Args:
        directory: The output directory.
        name: The file's path in ``directory``, with forward slashes.
    """
    for pattern, command, has_signature in _SIGNATURES:
        with suppress(OSError, ValueError, zipfile.BadZipFile, struct.error):
            if match_name(name, pattern) and has_signature(directory / name):
                return command
    return None


def match_name(name: str, pattern: str) -> bool:
    """Return whether a whole path matches a pattern.

    Args:
        name: A relative path, with forward slashes.
        pattern: A glob pattern, relative to the same directory.
    """
    return PurePosixPath("/", name).match(f"/{pattern}")


def _match_header(pattern: bytes, path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(pattern, file.read(MAX_HEADER_BYTES)) is not None


def _is_results(path: Path) -> bool:
    return path.is_file() and _match_header(rb'\{\s+"format_version": \d+,\s+"datasets?":', path)


def _is_fold_predictions(path: Path) -> bool:
    is_study = _is_results(path.with_name("results.json")) or any(path.parent.glob("folds/*.npz"))
    return is_study and _match_header(rb"model,(repeat,fold,)?sample,.*\r\n", path)


def _is_dataset_output(path: Path) -> bool:
    """Exclude an independent study in a subdirectory, and a copy of the results under another name."""
    results_path = path.with_name("results.json")
    study_path = path.parent.with_name("results.json")
    if path.with_name("folds").exists() or not _is_results(results_path):
        return False
    if study_path.exists():
        is_member = _match_header(rb'\{\s+"format_version": \d+,\s+"datasets":', study_path)
    else:
        is_member = any(study_path.parent.glob("folds/*.npz"))
    dataset_name = json.loads(results_path.read_bytes()).get("dataset", "")
    expected_name = re.sub(r"[^\w-]+", "_", dataset_name)[:60]
    is_member = is_member and path.parent.name.rstrip("_") == expected_name.rstrip("_")
    return is_member and (path == results_path or _is_fold_predictions(path))


def _is_report(path: Path) -> bool:
    return REPORT_FOOTER in path.read_bytes()


def _is_report_attachment(path: Path) -> bool:
    page = path.parent.with_name("report.html").read_bytes()
    if REPORT_FOOTER not in page or f'<a href="{path.parent.name}/{path.name}">'.encode() not in page:
        return False
    content = path.read_bytes()
    match path.suffix:
        case ".svg":
            return b"base64," + b64encode(content) + b'"' in page
        case ".pdf":  # the report omits the date that matplotlib writes by default
            return b"/Creator (Matplotlib" in content and b"/CreationDate" not in content
        case ".tex":
            table_pattern = rb"(?s)% Needs \\usepackage\{booktabs\}.*\\end\{tabular\}\n"
            return re.fullmatch(table_pattern, content) is not None
    return content.endswith(b"\r\n")


def _is_fit_archive(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        return any(b"elmtorch model" in archive.read(name) for name in pickles)


def _is_fit_model(path: Path) -> bool:
    is_fit = any(path.parent.glob("logs/version_*")) or any(path.parent.glob("checkpoints/*.ckpt"))
    return is_fit and _is_fit_archive(path)


def _is_training_record(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return "train_hashes.npy" in archive.namelist()


def _is_torch_export(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("extra/elmtorch") for name in archive.namelist())


def _is_onnx_export(path: Path) -> bool:
    return b'"elmtorch_version": ' in path.read_bytes()


def _is_calculator(path: Path) -> bool:
    return _match_header(rb'(?s)<!doctype html>.*<meta name="generator" content="elmtorch calculator ', path)


def _is_contributions(path: Path) -> bool:
    return _match_header(rb"sample,typical patient,", path)


def _is_effects(path: Path) -> bool:
    return _match_header(rb"column,value,(probability_|answer)", path)


def _is_effects_figure(path: Path) -> bool:
    return _match_header(rb"(?s)\x89PNG.*Matplotlib", path) and _is_effects(path.with_suffix(".csv"))


def _is_heat_map(path: Path) -> bool:
    size = re.escape(struct.pack(">II", *HEAT_MAP_SIZE))
    return _match_header(rb"(?s)\x89PNG.{8}IHDR" + size + rb".*Matplotlib", path)


# Each entry is (file name pattern, command, test of the content). The first match wins.
_SIGNATURES: list[tuple[str, str, Callable[[Path], bool]]] = [
    ("results.json", "study", _is_results),
    ("*predictions.csv", "study", _is_fold_predictions),
    ("*/results.json", "study", _is_dataset_output),
    ("*/predictions.csv", "study", _is_dataset_output),
    ("report.html", "study", _is_report),
    ("figures/*", "study", _is_report_attachment),
    ("tables/*", "study", _is_report_attachment),
    ("model.pt", "fit", _is_fit_model),
    ("checkpoints/last.ckpt", "fit", _is_fit_archive),
    (f"checkpoints/seen-{'[0-9a-f]' * 12}.npz", "fit", _is_training_record),
    ("*.pt2", "export", _is_torch_export),
    ("*.onnx", "export", _is_onnx_export),
    ("*.html", "export", _is_calculator),
    ("*.csv", "predict", partial(_match_header, rb"(sample|patient),.*,flag(,patient)?\r\n")),
    ("importance.csv", "explain", partial(_match_header, rb"column,importance,spread\r\n")),
    ("slices.csv", "explain", partial(_match_header, rb"sample,file,slice,evidence\r\n")),
    ("contributions.csv", "explain", _is_contributions),
    ("effects.csv", "explain", _is_effects),
    ("effects.png", "explain", _is_effects_figure),
    ("formula.txt", "explain", partial(_match_header, rb"from math import asinh, exp, sin, tanh\nz1 = ")),
    ("[1-9]*_*.png", "explain", _is_heat_map),
]
