"""Assembly of the frames of a DICOM series into stacks, from their positions and orientations."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from elmtorch.data.images.readers.dicom_header import Frame
from elmtorch.data.images.readers.orientation import compute_frame_orientation, select_slice_axis
from elmtorch.transforms import ImageSettings

POSITION_TOLERANCE = 0.01  # in millimetres; decimal strings round positions by less
MIN_PARALLEL_COSINE = np.cos(np.radians(1))
MAX_SPACING_VARIATION = 0.1  # as a fraction of the mean distance between slices
MIN_STACK_LENGTH = 3  # fewer frames have no spacing to compare, and beside a longer stack they are strays
# Frames with different values of these dimensions are different images, even if few positions repeat.
_CONTRAST_DIMENSIONS = ("part", "type", "echo", "TE", "b")
_TEMPORAL_DIMENSIONS = ("time", "trigger", "acquisition")
_LAST_NUMBER = re.compile(r"[0-9]+(?=[^0-9]*$)")

type Frames = list[Frame]
type LabelledFrames = tuple[list[str], Frames]


@dataclass(frozen=True, eq=False)
class Stack:
    """The frames of one scan: a volume, a sequence in time, or a single image.

    Attributes:
        frames: The frames, sorted by position if they form a volume, and else by instance number.
        label: What distinguishes it from other stacks at the same positions, such as "b=1000", or "".
        is_volume: Whether the frames are parallel slices at distinct positions.
        reslice_axes: If it is sliced in another plane than that of its frames, the canonical axes of their
            normal and of the slices' normal.
        slice_count: The number of slices in the plane in which it is sliced.
    """

    frames: Frames
    label: str
    is_volume: bool
    reslice_axes: tuple[int, int] | None
    slice_count: int

    @property
    def paths(self) -> list[Path]:
        """The files of its frames, without repetition."""
        return list(dict.fromkeys(frame.path for frame in self.frames))


class StackSlice(tuple[str, int | None]):
    """The ``SliceLocation`` of a slice whose intensity range or pixels depend on the rest of its stack."""

    stack: Stack
    slice_index: int


def locate_slice(stack: Stack, slice_index: int | None) -> StackSlice:
    """Return the location of a slice: its own file if it has one, and else the middle file and its index.

    Args:
        stack: The stack.
        slice_index: The index of the slice, or None if the stack is a single image.
    """
    if stack.reslice_axes is None and len(stack.paths) == len(stack.frames):
        location = StackSlice((str(stack.frames[slice_index or 0].path), None))
    else:
        location = StackSlice((str(stack.frames[len(stack.frames) // 2].path), slice_index))
    location.stack = stack
    location.slice_index = slice_index or 0
    return location


def assemble_stacks(frames: Sequence[Frame], settings: ImageSettings) -> tuple[list[Stack], Frames]:
    """Split frames into stacks, in an order that does not depend on that of the frames.

    Args:
        frames: Frames of one shape, from one series or one file.
        settings: Its ``plane``, ``crop`` and ``reorient`` apply.

    Returns:
        The stacks, and the stray frames that belong to none, such as a reference image in another plane.
    """
    frames = sorted(frames, key=lambda frame: (frame.instance_number or 0, frame.path, frame.index))
    is_one_file = all(frame.path == frames[0].path for frame in frames)
    if len(frames) == 1 or (is_one_file and not settings.reorient):
        return [_create_stack(frames, [], settings, is_volume=False)], []
    stacks = []
    stray_frames = []
    for scan_frames in _split_scans(frames):
        planes = group_by_plane(scan_frames)
        if len(planes) == len(scan_frames):  # a radial acquisition, or projections of a rotating volume
            stacks.append(_create_stack(scan_frames, [], settings, is_volume=False))
            continue
        parts = []
        for number, plane_frames in enumerate(planes, start=1):
            parts += _split_repetitions([f"plane={number}"] if len(planes) > 1 else [], plane_frames)
        max_length = max(len(part) for _, part in parts)
        complete_parts = [
            (labels, part)
            for labels, part in parts
            if len(part) >= MIN_STACK_LENGTH or 2 * len(part) >= max_length
        ]
        for labels, part in complete_parts:
            is_volume = bool(_index_positions(part).any())
            stacks.append(_create_stack(part, labels if len(complete_parts) > 1 else [], settings, is_volume))
        used_frames = {frame for _, part in complete_parts for frame in part}
        stray_frames += [frame for frame in scan_frames if frame not in used_frames]
    return stacks, stray_frames


def is_regular_stack(frames: Sequence[Frame]) -> bool:
    """Return whether the frames are parallel, and evenly spaced along one line.

    Args:
        frames: Frames in any order. Fewer than ``MIN_STACK_LENGTH`` are never regular.
    """
    if len(frames) < MIN_STACK_LENGTH or frames[0].position is None or len(group_by_plane(frames)) > 1:
        return False
    positions = np.array([frame.position for frame in frames])
    steps = np.diff(positions[_compute_offsets(frames).argsort()], axis=0)
    mean_step = steps.mean(axis=0)
    max_deviation = np.linalg.norm(steps - mean_step, axis=1).max()
    return bool(max_deviation < MAX_SPACING_VARIATION * np.linalg.norm(mean_step))


def group_by_plane(frames: Sequence[Frame]) -> list[Frames]:
    """Return the groups of parallel frames. The frames without a position are one group.

    Args:
        frames: The frames, whose order is kept.
    """
    normals: list[np.ndarray] = []
    plane_by_cosines = {}
    for cosines in dict.fromkeys(frame.direction_cosines for frame in frames):
        if cosines is not None:
            normal = _compute_normal(cosines)
            normals.append(normal)
            plane_by_cosines[cosines] = np.argmax(np.abs(normals @ normal) >= MIN_PARALLEL_COSINE)
    groups = _group_frames(
        frames, lambda frame: frame.position and plane_by_cosines[frame.direction_cosines or ()]
    )
    return list(groups.values())


def _split_scans(frames: Frames) -> list[Frames]:
    """Separate the scans to which an anonymizer gave one series UID."""
    scans = []
    for group in _split_unless_continuous(frames, lambda frame: (frame.path.parent, frame.study_id)):
        name_groups = _split_unless_continuous(group, _get_name_pattern)
        # A name that is a hash or a UID, or that of a copied file, does not identify a scan.
        stack_count = sum(len(name_group) >= MIN_STACK_LENGTH for name_group in name_groups)
        scans += name_groups if 2 * stack_count > len(name_groups) else [group]
    return [part for scan in scans for part in _split_by_field_of_view(scan)]


def _split_by_field_of_view(frames: Frames) -> list[Frames]:
    """Separate scans whose numbering restarts, if their slices lie along different lines."""
    number_counts = Counter({frame.path: frame.instance_number for frame in frames}.values())
    if len(number_counts) == 1 or max(number_counts.values()) == 1:
        return [frames]
    groups = list(_group_frames(frames, _compute_in_plane_origin).values())
    # With a tilted gantry, the origin moves between the slices of one scan.
    return groups if len(groups) <= max(number_counts.values()) else [frames]


def _split_unless_continuous(frames: Frames, get_key: Callable[[Frame], Hashable]) -> list[Frames]:
    """Group frames by a key, unless their numbers or positions show that they are pieces of one scan."""
    groups = list(_group_frames(frames, get_key).values())
    if len(groups) == 1:
        return groups
    numbers = {frame.path: frame.instance_number for frame in frames}.values()
    if len(set(numbers)) == len(numbers):
        is_continuous = is_regular_stack(frames) or not all(map(is_regular_stack, groups))
    else:  # a numbering that restarts indicates several scans, and a constant one is a placeholder
        is_continuous = len(set(numbers)) == 1 and is_regular_stack(frames)
    return [frames] if is_continuous else groups


def _split_repetitions(labels: list[str], frames: Frames) -> list[LabelledFrames]:
    """Split parallel frames until no position repeats, except in a sequence of one slice over time."""
    position_indices = _index_positions(frames)
    counts = np.bincount(position_indices)
    if counts.max() == 1:
        return [(labels, frames)]
    position_by_frame = dict(zip(frames, position_indices.tolist(), strict=True))
    is_one_position = len(counts) == 1
    has_few_repeats = np.median(counts) == 1  # as with a copied file, or acquisitions that overlap

    names: tuple[str, ...] = _CONTRAST_DIMENSIONS
    if not has_few_repeats and frames[0].position is not None:
        names += ("directory",) if is_one_position else ("directory", *_TEMPORAL_DIMENSIONS)
    for name in names:
        groups = _group_frames(frames, partial(_get_dimension, name=name))
        max_repeats = max(
            max(Counter(map(position_by_frame.get, group)).values()) for group in groups.values()
        )
        # An attribute with more values than there are repetitions varies between the slices of one volume.
        if max_repeats < counts.max() and len(groups) <= counts.max():
            return [
                part
                for value, group in sorted(groups.items(), key=lambda item: (len(item[0]), item[0]))
                for part in _split_repetitions([*labels, f"{name}={value}"], group)
            ]
    is_numbered = len({(frame.instance_number, frame.index) for frame in frames}) == len(frames)
    if is_one_position and (is_numbered or frames[0].position is None):
        return [(labels, frames)]

    # The k-th frame at each position belongs to the k-th volume, whether volumes are interleaved or not.
    volumes: list[Frames] = [[] for _ in range(counts.max())]
    seen_counts: Counter[int] = Counter()
    for frame, position_index in position_by_frame.items():
        volumes[seen_counts[position_index]].append(frame)
        seen_counts[position_index] += 1
    if has_few_repeats:
        return [(labels, volumes[0])]
    return [([*labels, f"repeat={number}"], volume) for number, volume in enumerate(volumes, start=1)]


def _create_stack(frames: Frames, labels: list[str], settings: ImageSettings, is_volume: bool) -> Stack:
    """Sort the frames of a volume, and select the plane in which it is sliced."""
    stack = Stack(frames, ", ".join(labels), is_volume, reslice_axes=None, slice_count=len(frames))
    first_frame = frames[0]
    if not is_volume or first_frame.direction_cosines is None:
        return stack
    offsets = _compute_offsets(frames)
    if not (settings.reorient and first_frame.is_tomographic):
        return replace(stack, frames=[frames[index] for index in offsets.argsort()])
    axes, signs = compute_frame_orientation(first_frame.direction_cosines).T
    stack = replace(stack, frames=[frames[index] for index in (signs[2] * offsets).argsort()])
    has_mask_per_file = settings.crop and len(stack.paths) > 1
    if has_mask_per_file or (first_frame.pixel_spacing is None and settings.plane == "acquired"):
        return stack
    slice_spacing = np.median(np.diff(np.sort(offsets)))
    spacing = np.array([*(first_frame.pixel_spacing or (1, 1)), slice_spacing])[axes.argsort()]
    shape = np.array([*first_frame.shape, len(frames)])[axes.argsort()].tolist()
    slice_axis = select_slice_axis(shape, spacing, settings)
    if slice_axis == axes[2]:
        return stack
    return replace(stack, reslice_axes=(int(axes[2]), slice_axis), slice_count=shape[slice_axis])


def _group_frames[Key: Hashable](
    frames: Sequence[Frame], get_key: Callable[[Frame], Key]
) -> dict[Key, Frames]:
    groups = defaultdict(list)
    for frame in frames:
        groups[get_key(frame)].append(frame)
    return groups


def _get_dimension(frame: Frame, name: str) -> str:
    return frame.path.parent.name if name == "directory" else frame.dimensions.get(name, "")


def _get_name_pattern(frame: Frame) -> str:
    """Return the file name without its last number, which counts the slices."""
    return _LAST_NUMBER.sub("", frame.path.name)


def _compute_in_plane_origin(frame: Frame) -> tuple[float, ...]:
    """Return the offsets of the first pixel along the rows and columns, in whole millimetres."""
    if frame.position is None or frame.direction_cosines is None:
        return ()
    return tuple((np.reshape(frame.direction_cosines, (2, 3)) @ frame.position).round())


def _compute_normal(cosines: tuple[float, ...]) -> np.ndarray:
    normal = np.cross(cosines[:3], cosines[3:])
    return normal / np.linalg.norm(normal)


def _compute_offsets(frames: Sequence[Frame]) -> np.ndarray:
    """Project the positions of parallel frames onto the normal of the first."""
    assert frames[0].direction_cosines is not None
    return np.array([frame.position for frame in frames]) @ _compute_normal(frames[0].direction_cosines)


def _index_positions(frames: Sequence[Frame]) -> np.ndarray:
    """Return the index of each parallel frame's position among their distinct positions."""
    indices = np.zeros(len(frames), int)
    if frames[0].position is not None:
        offsets = _compute_offsets(frames)
        order = offsets.argsort()
        indices[order[1:]] = np.cumsum(np.diff(offsets[order]) > POSITION_TOLERANCE)
    return indices
