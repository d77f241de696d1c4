"""Multithreaded decoding and feature extraction for a list of files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, groupby
from math import ceil
from operator import attrgetter
from pathlib import Path

import torch

from elmtorch.data.images.discovery import MAX_LISTED_FILES
from elmtorch.data.images.encoder import BATCH_SIZE, EncodedImage, ImageEncoder, NamedImage, pool_slices
from elmtorch.data.images.masks import crop_to_masks, locate_masks
from elmtorch.data.images.readers import decode_file, format_decoding_error
from elmtorch.data.images.readers.base import select_slices
from elmtorch.data.images.readers.dicom import read_stack
from elmtorch.data.images.series import Scan, ScanSelection
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError, MissingDependencyError
from elmtorch.utils.parallel import map_in_threads

MAX_THREADS = 16  # each thread holds a full-size image in memory


def encode_scans(
    files: Sequence[Path],
    names: Sequence[str],
    selection: ScanSelection,
    settings: ImageSettings,
    encoder: ImageEncoder,
) -> list[EncodedImage]:
    """Return one record per selected scan, or per slice if ``settings.pool`` is false.

    Args:
        files: The input files.
        names: The display name of each file.
        selection: The result of ``select_scans`` for these files.
        settings: The settings for decoding, cropping and pooling.
        encoder: The feature extractor.

    Raises:
        InputError: If any file cannot be decoded. The message lists all such files.
    """
    scans = selection.scans
    records = []
    encoded_slices = _encode_slices(files, scans, settings, encoder)
    for scan_index, group in groupby(encoded_slices, key=attrgetter("file_index")):
        scan = scans[scan_index]
        slices = [replace(record, file_index=scan.file_index, stack=scan.stack) for record in group]
        records += [pool_slices(slices)] if settings.pool else slices
    return records


def _encode_slices(
    files: Sequence[Path], scans: list[Scan], settings: ImageSettings, encoder: ImageEncoder
) -> list[EncodedImage]:
    """Return one record per selected slice, with the index of its scan as ``file_index``."""
    errors_by_file: dict[str, str] = {}
    masks_by_file = {}
    if settings.crop:
        masks_by_file = locate_masks(
            [file for scan in scans for file in _list_slice_files(files, scan, settings)]
        )

    def iterate_images(scan_indices: Sequence[int]) -> Iterator[NamedImage]:
        for scan_index in scan_indices:
            scan = scans[scan_index]
            file = files[scan.file_index]
            try:
                if scan.stack is None:
                    images = decode_file(file, settings, prefer_grey=encoder.converts_to_grey)
                else:
                    images = read_stack(scan.stack, settings)
                if settings.crop:
                    slice_files = _list_slice_files(files, scan, settings)
                    images = crop_to_masks(images, [masks_by_file[path] for path in slice_files], settings)
                for image in images:
                    if not errors_by_file:  # after an error, files are decoded only to find further errors
                        yield scan_index, scan.name, image
            except MissingDependencyError:
                raise
            except Exception as error:  # each decoder has its own exception types for a corrupt file
                errors_by_file.update(_find_corrupt_files(scan) or {str(file): format_decoding_error(error)})

    thread_count = min(torch.get_num_threads(), MAX_THREADS, len(scans))
    has_series = any(scan.stack and len(scan.stack.frames) > 1 for scan in scans)
    chunk_size = 1 if has_series else min(BATCH_SIZE, ceil(len(scans) / thread_count))
    chunks = [iterate_images(indices) for indices in batched(range(len(scans)), chunk_size, strict=False)]
    if thread_count == 1:  # without a pool, a single scan can use torch's intra-op threads
        encoded_chunks = list(map(encoder.encode_images, chunks))
    else:
        encoded_chunks = map_in_threads(encoder.encode_images, chunks, max_threads=thread_count)
    if errors_by_file:
        raise InputError(_format_file_errors(errors_by_file))
    return [record for records in encoded_chunks for record in records]


def _list_slice_files(files: Sequence[Path], scan: Scan, settings: ImageSettings) -> list[Path]:
    """Return the file of each selected slice of a series, or the one file of another scan."""
    if scan.stack is None or len(scan.stack.paths) == 1:
        return [files[scan.file_index]]
    frames = scan.stack.frames
    return [frames[index or 0].path for index in select_slices(len(frames), settings.slices)]


def _find_corrupt_files(scan: Scan) -> dict[str, str]:
    """Decode each file of a series that failed, and return the errors by file."""
    errors_by_file = {}
    for path in scan.stack.paths if scan.stack and len(scan.stack.paths) > 1 else []:
        try:
            list(decode_file(path, ImageSettings()))
        except Exception as error:
            errors_by_file[str(path)] = format_decoding_error(error)
    return errors_by_file


def _format_file_errors(errors_by_file: dict[str, str]) -> str:
    lines = [f"{len(errors_by_file)} image(s) cannot be read. Replace or remove them:"]
    lines += [f"  {file}: {message}" for file, message in sorted(errors_by_file.items())[:MAX_LISTED_FILES]]
    if len(errors_by_file) > MAX_LISTED_FILES:
        lines.append(f"  and {len(errors_by_file) - MAX_LISTED_FILES} more")
    return "\n".join(lines)
