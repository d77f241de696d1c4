import io
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from elmtorch import InputError
from elmtorch.data import Source, load_samples
from elmtorch.data.images.archives import extract_if_archive

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 12), dtype=np.uint8)
LABELS = np.arange(8)[:, None] % 2


def encode_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


FILES = {f"{'ab'[index % 2]}/{index}.png": encode_png(pixels) for index, pixels in enumerate(PIXELS)}


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ELMTORCH_CACHE", str(tmp_path / "cache"))


def write_zip(files, name="scans.zip", compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(name, "w", compression) as archive:
        for entry_name, content in files.items():
            archive.writestr(entry_name, content)
    return Path(name)


def write_npz(**arrays):
    np.savez("scans.npz", **{"train_images": PIXELS, "train_labels": LABELS} | arrays)
    return Path("scans.npz")


def read_tree(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("write_archive", [lambda: write_zip(FILES), write_npz], ids=["zip", "npz"])
@pytest.mark.parametrize(
    "alter_cache",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[::-1]),
        lambda path: shutil.copy(path, path.with_stem("copy")),
        lambda path: path.rename(path.parents[1] / path.name),
        lambda path: shutil.rmtree(path.parent),
    ],
    ids=["deleted", "same_size", "added", "moved", "class_deleted"],
)
def test_altered_cache_is_rebuilt(write_archive, alter_cache):
    path = write_archive()
    directory = extract_if_archive(path)
    expected = read_tree(directory)
    assert len(expected) == 8
    alter_cache(directory / min(expected))
    assert read_tree(extract_if_archive(path)) == expected


def test_concurrent_calls_extract_once():
    path = write_zip(FILES)
    with ThreadPoolExecutor(4) as executor:
        inodes = set(executor.map(lambda _: (extract_if_archive(path) / "a/0.png").stat().st_ino, range(4)))
    assert inodes == {(extract_if_archive(path) / "a/0.png").stat().st_ino}


@pytest.mark.parametrize("prefix", ["", "scans\\", "..\\..\\", "/"])
def test_backslashes_separate_directories_inside_the_cache(prefix):
    files = {prefix + name.replace("/", "\\"): content for name, content in FILES.items()}
    directory = extract_if_archive(write_zip({f"{prefix}a\\": b""} | files))
    assert read_tree(directory) == FILES
    assert Path("cache/archives").resolve() in directory.resolve().parents


def test_colliding_names_are_rejected():
    with pytest.raises(InputError, match=r"two different files.*a/0\.png"):
        extract_if_archive(write_zip(FILES | {"a\\0.png": FILES["b/1.png"]}))


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    compression=st.sampled_from(
        [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
    ),
    offset=st.integers(1, 2000),
    mask=st.integers(1, 255),
    is_truncated=st.booleans(),
)
def test_corrupt_zip_is_rejected_or_read_completely(compression, offset, mask, is_truncated):
    path = write_zip(FILES, compression=compression)
    content = bytearray(path.read_bytes())
    content[-offset] ^= mask
    path.write_bytes(content[:-offset] if is_truncated else content)
    try:
        assert read_tree(extract_if_archive(path)) == FILES
    except InputError as error:
        assert "scans.zip" in str(error)


@pytest.mark.parametrize(
    ("field_offset", "message"),
    [(8, "encrypted"), (32, "declares 8 entries")],  # the flags, and the comment length
)
def test_index_field_is_reported(field_offset, message):
    path = write_zip(FILES)
    content = bytearray(path.read_bytes())
    last_record = content.rindex(b"PK\x01\x02")
    content[content.rindex(b"PK\x01\x02", 0, last_record) + field_offset] = 0x81
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        extract_if_archive(path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"test_images": PIXELS}, "lacks the array test_labels"),
        ({"train_images": PIXELS / 255}, "train_images.*float64"),
        ({"train_images": PIXELS.reshape(8, -1)}, r"train_images.*\[8, 144\]"),
        ({"train_labels": LABELS.repeat(3, 1)}, r"train_labels.*\[8, 3\]"),
        ({"train_labels": LABELS.astype(object)}, "Could not read scans.npz"),
        ({"train_images": PIXELS[:0], "train_labels": LABELS[:0]}, "empty"),
    ],
)
def test_invalid_medmnist_arrays_are_named(arrays, message):
    with pytest.raises(InputError, match=message):
        extract_if_archive(write_npz(**arrays))


def test_corrupt_medmnist_shape_is_rejected():
    path = write_npz(train_images=PIXELS.repeat(4, 1).repeat(4, 2))
    path.write_bytes(path.read_bytes().replace(b"(8, 48, 48)", b"(8, 48, 18)"))
    with pytest.raises(InputError, match="checksum"):
        extract_if_archive(path)


def test_single_channel_axis_is_not_a_volume():
    with Image.open(extract_if_archive(write_npz(train_images=PIXELS[..., None])) / "0/1.tif") as image:
        np.testing.assert_array_equal(image, PIXELS[0])


def test_zipped_table_is_read_without_the_cache():
    rows = "".join(f"{40 + index * 7 % 31},{'yes' if index % 2 else 'no'}\n" for index in range(20))
    path = write_zip({"export\\visits.csv": f"age,outcome\n{rows}", "__MACOSX/._logo.png": b"\0"})
    assert len(load_samples(Source(path=str(path)))) == 20
    assert not Path("cache").exists()
