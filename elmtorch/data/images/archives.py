"""Extract zip archives of images and MedMNIST files to directories in the cache."""

import os
import zipfile
from contextlib import suppress
from hashlib import file_digest, sha256
from itertools import count
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from elmtorch.data.images.cache import get_cache_directory
from elmtorch.data.images.discovery import IMAGE_SUFFIXES
from elmtorch.data.images.readers.dicom_header import has_dicom_signature
from elmtorch.utils.errors import InputError

MAX_BYTES = 50 * 10**9  # once extracted
MAX_FILES = 10**6
MAX_CHANNELS = 4  # a longer last axis is the width of a volume
MEDMNIST_SPLITS = ("train", "val", "test")
_END_RECORD_SIGNATURE = b"PK\x05\x06"
_MAX_END_RECORD_BYTES = 22 + 2**16  # with its comment


def extract_if_archive(path: Path) -> Path:
    """Return the cached directory of an archive of images, or ``path`` itself for any other input.

    The cache is verified on every call, and rebuilt if a file is missing, altered or added.

    Args:
        path: A file or directory.
    """
    if path.suffix.lower() not in (".zip", ".npz") or not path.is_file():
        return path
    try:
        with zipfile.ZipFile(path) as archive:
            entries = _list_entries(path, archive)
            if path.suffix.lower() == ".zip" and not any(_is_image(archive, entry) for entry in entries):
                return path
            directory = _update_cache(path, archive, entries)
    except InputError:
        raise
    except Exception as error:  # each decompressor has its own errors, and a corrupt header can raise others
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"Could not extract {path.name}: {error.strerror}: {error.filename}.") from None
        raise InputError(
            f"Could not read {path.name}: {str(error).rstrip('.') or type(error).__name__}. If it is corrupt "
            "or truncated, copy it again; otherwise extract it and give the directory."
        ) from None
    while True:
        children = [child for child in directory.iterdir() if not _is_metadata(child.name)]
        if len(children) != 1 or not children[0].is_dir():
            return directory
        directory = children[0]


def _is_metadata(name: str) -> bool:
    return name in ("__MACOSX", ".DS_Store") or name.startswith("._")


def _list_entries(path: Path, archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """Return the archive's files, with forward slashes in their names."""
    _validate_entry_count(path, len(archive.infolist()))
    entries = []
    for entry in archive.infolist():
        name = entry.filename.replace("\\", "/")  # Windows PowerShell 5 writes backslashes
        if name.endswith("/") and entry.file_size == 0:
            continue
        if entry.flag_bits & 1:
            raise InputError(f"{path.name} is encrypted. Extract it with its password, and give the result.")
        entry.filename = name.rstrip("/")
        entries.append(entry)
    byte_count = sum(entry.file_size for entry in entries)
    if byte_count > MAX_BYTES or len(entries) > MAX_FILES:
        raise InputError(
            f"{path.name} is over the limit of {MAX_BYTES // 10**9} GB or {MAX_FILES:,} files; "
            f"got {byte_count:,} bytes in {len(entries):,} files."
        )
    return entries


def _validate_entry_count(path: Path, entry_count: int) -> None:
    # zipfile ignores the declared count, so a corrupt length in the index would hide the later entries.
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MAX_END_RECORD_BYTES))
        end_record = file.read().rpartition(_END_RECORD_SIGNATURE)[2]
    declared_count = int.from_bytes(end_record[6:8], "little")
    if declared_count not in (entry_count % 2**16, 0xFFFF):  # 0xFFFF defers to the ZIP64 record
        raise zipfile.BadZipFile(f"its index declares {declared_count} entries but holds {entry_count}")


def _is_image(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bool:
    if any(map(_is_metadata, PurePosixPath(entry.filename).parts)):
        return False
    if entry.filename.lower().endswith(IMAGE_SUFFIXES):
        return True
    with archive.open(entry) as file:
        return has_dicom_signature(file)


def _update_cache(path: Path, archive: zipfile.ZipFile, entries: list[zipfile.ZipInfo]) -> Path:
    """Return the archive's directory in the cache, after extracting it unless it is intact."""
    from filelock import FileLock

    with path.open("rb") as file:
        root = get_cache_directory() / "archives" / file_digest(file, "sha256").hexdigest()[:32]
    directory = root / path.stem  # the data set takes this name
    digest_path = root / f".{directory.name}.sha256"
    if _is_intact(directory, digest_path):  # without the lock, so that a read-only cache works
        return directory
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"), TemporaryDirectory(prefix=".", dir=root) as temporary_directory:
        if _is_intact(directory, digest_path):  # another process extracted it meanwhile
            return directory
        new_directory = Path(temporary_directory, "new")
        if path.suffix.lower() == ".zip":
            _extract_entries(path, archive, entries, new_directory)
        elif corrupt_name := archive.testzip():  # NumPy may stop reading before the checksum
            raise zipfile.BadZipFile(f"{corrupt_name} has the wrong checksum")
        else:
            _write_medmnist_images(path, new_directory)
        digest_path.write_bytes(_compute_tree_digest(new_directory))
        with suppress(FileNotFoundError):
            directory.rename(Path(temporary_directory, "old"))
        new_directory.rename(directory)
    return directory


def _is_intact(directory: Path, digest_path: Path) -> bool:
    try:
        return digest_path.read_bytes() == _compute_tree_digest(directory)
    except OSError:
        return False


def _compute_tree_digest(directory: Path) -> bytes:
    """Hash the name and contents of every file below ``directory``."""
    digest = sha256()
    for parent, directory_names, file_names in directory.walk():
        directory_names.sort()
        digest.update(os.fsencode(parent.relative_to(directory)) + b"\0")
        for name in sorted(file_names):
            with (parent / name).open("rb") as file:
                digest.update(os.fsencode(name) + b"\0" + file_digest(file, "sha256").digest())
    return digest.hexdigest().encode()


def _extract_entries(
    path: Path, archive: zipfile.ZipFile, entries: list[zipfile.ZipInfo], directory: Path
) -> None:
    entry_by_inode: dict[int, zipfile.ZipInfo] = {}
    for entry in entries:
        # Names can collide: zipfile drops ".." and leading slashes, and some file systems ignore case.
        inode = Path(archive.extract(entry, directory)).stat().st_ino
        first_entry = entry_by_inode.setdefault(inode, entry)
        if inode and first_entry.CRC != entry.CRC:
            raise InputError(
                f"{path.name} holds two different files that extract to one path: "
                f"{first_entry.filename!r} and {entry.filename!r}. Rename one."
            )


def _write_medmnist_images(path: Path, directory: Path) -> None:
    """Write ``train_images`` and ``train_labels`` as ``train/LABEL/NUMBER.tif``, and so on."""
    numbers = count(1)
    with np.load(path) as arrays:
        for split in MEDMNIST_SPLITS:
            names = [f"{split}_images", f"{split}_labels"]
            missing_names = [name for name in names if name not in arrays]
            if missing_names == names:
                continue
            if missing_names:
                raise InputError(f"{path.name} lacks the array {missing_names[0]}; got {', '.join(arrays)}.")
            images, labels = (arrays[name] for name in names)
            _validate_medmnist_arrays(path, split, images, labels)
            for image, label in zip(images, labels.flat, strict=True):
                _write_tiff(image, directory / split / str(label) / f"{next(numbers)}.tif")
        if not directory.exists():
            raise InputError(
                f"{path.name} lacks MedMNIST's arrays, such as train_images and train_labels, or they are "
                f"empty; got {', '.join(arrays) or 'no array'}."
            )


def _validate_medmnist_arrays(path: Path, split: str, images: np.ndarray, labels: np.ndarray) -> None:
    if images.dtype != np.uint8 or images.ndim not in (3, 4) or 0 in images.shape[1:]:
        raise InputError(
            f"{split}_images in {path.name} must be uint8 with shape [N, H, W], [N, H, W, C] or "
            f"[N, D, H, W]; got {images.dtype} with shape {list(images.shape)}."
        )
    if labels.dtype.kind not in "iu" or labels.size != len(images):
        raise InputError(
            f"{split}_labels in {path.name} must hold one integer for each of {len(images)} images; "
            f"got {labels.dtype} with shape {list(labels.shape)}."
        )


def _write_tiff(image: np.ndarray, path: Path) -> None:
    if image.ndim == 3 and image.shape[-1] == 1:
        image = image[..., 0]
    is_volume = image.ndim == 3 and image.shape[-1] > MAX_CHANNELS
    first_page, *other_pages = map(Image.fromarray, image if is_volume else [image])
    path.parent.mkdir(parents=True, exist_ok=True)
    first_page.save(path, save_all=True, append_images=other_pages)
