"""Decoding of raster, DICOM and NIfTI files."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import cv2
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from PIL import Image
from pydicom.data import get_testdata_file

from elmtorch.data.images import folder_samples, load_pixels, read_images
from elmtorch.data.images.synthetic import generate_phantom
from elmtorch.transforms import ImageSettings, build_extractor
from elmtorch.utils.errors import InputError, MissingDependencyError


def make_slice(index):
    """Return a phantom that is not square, so that transposed axes are detected."""
    return generate_phantom(index)[:, 8:-8].copy()


PIXELS = make_slice(1)
PIXELS[0, 0] = 255  # the full range, so that formats that are scaled by their range agree
PIXELS_UINT16 = PIXELS.astype(np.uint16)
GREY_IMAGE = Image.fromarray(PIXELS)
SETTINGS = ImageSettings(size=32)
CT_TAGS = {"RescaleSlope": 0.5, "RescaleIntercept": -1000, "WindowCenter": [-872, 0], "WindowWidth": [256, 9]}
EXIF_ORIENTATION_TAG = 0x0112
TIFF_WHITE_IS_ZERO = {262: 0}


def write_dicom(path, values, photometric="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, photometric, 8 * values.itemsize)
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def write_nifti(path, slices, orientation=((0, 1), (1, 1), (2, 1))):
    path.parent.mkdir(parents=True, exist_ok=True)
    volume = np.stack(slices, axis=-1).swapaxes(0, 1)[::-1, ::-1]
    nibabel.Nifti1Image(volume, np.eye(4)).as_reoriented(np.array(orientation)).to_filename(path)


def write_exif_rotated_image(path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    GREY_IMAGE.rotate(90, expand=True).save(path, exif=exif)


def write_palette_image(path):
    image = Image.fromarray(255 - PIXELS)
    image.putpalette([255 - level for level in range(256) for _ in range(3)])
    image.save(path)


def write_transparent_image(path):
    grey = np.where(PIXELS, PIXELS, 200)
    alpha = (PIXELS > 0) * np.uint8(255)
    Image.fromarray(np.dstack([grey, grey, grey, alpha])).save(path)


def write_tiff_with_thumbnail(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(PIXELS)
        writer.write(PIXELS[::8, ::8], subfiletype=1)


def write_multipage_tiff(path):
    GREY_IMAGE.rotate(9).save(path, save_all=True, append_images=[GREY_IMAGE, GREY_IMAGE.rotate(5)])


def write_padded_dicom(path):
    values = PIXELS.astype(np.int16) * 5
    values[-1] = -2000  # the last row is background
    write_dicom(path, values)
    dataset = pydicom.dcmread(path)
    dataset.add_new("PixelPaddingValue", "SS", -2000)
    dataset.save_as(path)


def write_enhanced_dicom(path):
    window = pydicom.Dataset()
    window.WindowCenter = 128
    window.WindowWidth = 256
    functional_group = pydicom.Dataset()
    functional_group.FrameVOILUTSequence = [window]
    frame = np.where(PIXELS_UINT16 == 255, 3000, PIXELS_UINT16)
    blank_frame = np.zeros_like(frame)
    frames = np.stack([blank_frame, frame, blank_frame])
    write_dicom(path, frames, SharedFunctionalGroupsSequence=[functional_group])


INVERTED_CT = (255 - PIXELS_UINT16) * 2
WRITERS_BY_FILE_NAME = {
    "grey.bmp": GREY_IMAGE.save,
    "png-content.JPG": lambda path: GREY_IMAGE.save(path, "PNG"),
    "colour.png": GREY_IMAGE.convert("RGB").save,
    "cmyk.tif": GREY_IMAGE.convert("CMYK").save,
    "16-bit.png": Image.fromarray(PIXELS_UINT16 * 257).save,
    "12-in-16.png": Image.fromarray(PIXELS_UINT16 * 16).save,
    "big-endian.tif": Image.fromarray((PIXELS_UINT16 * 257).astype(">u2")).save,
    "float.tif": Image.fromarray(PIXELS.astype(np.float32) * 3 - 100).save,
    "inverted.tif": lambda path: GREY_IMAGE.save(path, tiffinfo=TIFF_WHITE_IS_ZERO),
    "inverted-16.tif": lambda path: Image.fromarray(65535 - PIXELS_UINT16 * 257).save(
        path, tiffinfo=TIFF_WHITE_IS_ZERO
    ),
    "float64.tif": lambda path: tifffile.imwrite(path, PIXELS * 3.0 - 100),
    "12-bit-colour.png": lambda path: cv2.imwrite(path, np.dstack([PIXELS_UINT16 * 16] * 3)),
    "12-bit-colour.tif": lambda path: cv2.imwrite(path, np.dstack([PIXELS_UINT16 * 16] * 3)),
    "thumbnail.tif": write_tiff_with_thumbnail,
    "pages.tif": write_multipage_tiff,
    "rotated.png": write_exif_rotated_image,
    "rotated.tif": write_exif_rotated_image,
    "palette.png": write_palette_image,
    "transparent.png": write_transparent_image,
    "IM0001": lambda path: write_dicom(path, PIXELS),
    "inverse.dcm": lambda path: write_dicom(path, INVERTED_CT, PresentationLUTShape="INVERSE", **CT_TAGS),
    "monochrome1.dcm": lambda path: write_dicom(path, INVERTED_CT, "MONOCHROME1", **CT_TAGS),
    "monochrome1-inverse.dcm": lambda path: write_dicom(
        path, INVERTED_CT, "MONOCHROME1", PresentationLUTShape="INVERSE", **CT_TAGS
    ),
    "padded.dcm": write_padded_dicom,
    "rescaled.dcm": lambda path: write_dicom(
        path, np.where(PIXELS == 255, 4000, PIXELS_UINT16 * 2), **CT_TAGS
    ),
    "signed.dcm": lambda path: write_dicom(path, PIXELS.astype(np.int16) * 5 - 700),
    "colour.dcm": lambda path: write_dicom(path, np.dstack([PIXELS] * 3), "RGB"),
    "enhanced.dcm": write_enhanced_dicom,
    "volume.nii": lambda path: write_nifti(path, [PIXELS * 0, PIXELS, PIXELS // 2]),
    "reoriented.nii.gz": lambda path: write_nifti(
        path, [PIXELS_UINT16, PIXELS_UINT16 * 3.0, PIXELS_UINT16], ((2, -1), (0, 1), (1, -1))
    ),
}


def get_pydicom_file(name):
    return get_testdata_file(name, download=False)


@pytest.mark.parametrize("file_name", WRITERS_BY_FILE_NAME)
def test_each_format_decodes_to_the_original_pixels(file_name, tmp_path):
    WRITERS_BY_FILE_NAME[file_name](tmp_path / file_name)
    pixels = load_pixels(tmp_path / file_name)
    np.testing.assert_allclose(pixels * 255, np.broadcast_to(PIXELS, pixels.shape), atol=1)
    inputs = read_images(tmp_path, replace(SETTINGS, slices="middle"))
    torch.testing.assert_close(inputs.features, build_extractor(SETTINGS)(pixels[None]))


@pytest.mark.parametrize("transfer_syntax", ["bigendian", "implicit", "RLE", "jp2klossless"])
def test_dicom_transfer_syntaxes_decode_to_equal_pixels(transfer_syntax):
    pixels = load_pixels(get_pydicom_file(f"MR_small_{transfer_syntax}.dcm"))
    assert torch.equal(pixels, load_pixels(get_pydicom_file("MR_small.dcm")))


@pytest.mark.parametrize(
    ("file_name", "reference_name"),
    [("MR_small_jpeg_ls_lossless.dcm", "MR_small.dcm"), ("SC_rgb_jpeg_gdcm.dcm", "SC_rgb_rle.dcm")],
    ids=["jpeg_ls", "lossless_jpeg"],
)
def test_dicom_gdcm_transfer_syntaxes_decode_to_equal_pixels(file_name, reference_name):
    pytest.importorskip("gdcm", exc_type=ImportError)  # it has no build for Python 3.15
    pixels = load_pixels(get_pydicom_file(file_name))
    assert torch.equal(pixels, load_pixels(get_pydicom_file(reference_name)))


@pytest.mark.parametrize("file_name", ["MR_small_jpeg_ls_lossless.dcm", "SC_rgb_jpeg_gdcm.dcm"])
def test_dicom_without_decoder_raises_an_error_that_names_gdcm(file_name, monkeypatch):
    # pydicom detects its plugins at import, so hiding gdcm alone would not disable the decoder.
    monkeypatch.setattr(pydicom.pixels, "get_decoder", lambda _: SimpleNamespace(is_available=False))
    monkeypatch.setitem(sys.modules, "gdcm", None)
    with pytest.raises(MissingDependencyError, match=r"optional dependency (python-)?gdcm"):
        read_images(get_pydicom_file(file_name), SETTINGS)


def test_window_setting_overrides_the_dicom_window(tmp_path):
    write_dicom(tmp_path / "ct.dcm", np.array([[1900, 2000], [2080, 2400]], np.uint16), **CT_TAGS)
    pixels = load_pixels(tmp_path / "ct.dcm", ImageSettings(window=[40, 80]))
    assert pixels.flatten().tolist() == [0, 0, 0.5, 1]


def test_one_error_lists_all_unreadable_files(tmp_path):
    GREY_IMAGE.save(tmp_path / "valid.png")
    for path in tmp_path / "truncated.jpg", tmp_path / "truncated.png":
        GREY_IMAGE.save(path)
        path.write_bytes(path.read_bytes()[:1500])
    for file_name in "text.dcm", "text.nii", "text.bmp":
        (tmp_path / file_name).write_text("not an image")
    (tmp_path / "empty.png").touch()
    with pytest.raises(InputError, match="7 image") as error:
        read_images([tmp_path, tmp_path / "missing.png"], SETTINGS)
    unlisted_names = [path.name for path in tmp_path.iterdir() if path.name not in str(error.value)]
    assert unlisted_names == ["valid.png"]


@pytest.mark.parametrize("file_name", ["grey.bmp", "signed.dcm", "volume.nii"])
def test_image_above_the_pixel_limit_raises(file_name, tmp_path, monkeypatch):
    WRITERS_BY_FILE_NAME[file_name](tmp_path / file_name)
    monkeypatch.setattr("elmtorch.data.images.readers.base.MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="limit of 1,000 pixels"):
        read_images(tmp_path, SETTINGS)


def test_unpooled_slices_are_grouped_by_volume_despite_equal_blank_slices(tmp_path):
    for index in range(4):
        slices = [np.zeros_like(PIXELS), make_slice(index), make_slice(index + 9)]
        write_nifti(tmp_path / "ab"[index // 2] / f"{index}.nii", slices)
    samples = folder_samples(tmp_path, ImageSettings(size=32, slices="all", pool=False))
    assert samples.groups.tolist() == np.arange(4).repeat(3).tolist()
    assert samples.ids[:2] == ["a/0.nii[0]", "a/0.nii[1]"]
    assert [bool(flag) for flag in samples.flags[:3]] == [True, False, False]
    np.testing.assert_allclose(load_pixels(samples.files[2])[0] * 255, make_slice(9), atol=1e-3)
    with pytest.raises(InputError, match="slices must be from 0 to 2; got 3"):
        folder_samples(tmp_path, ImageSettings(slices=[1, 3]))


@pytest.mark.parametrize("is_anonymized", [False, True])
def test_dicom_headers_identify_patients_across_directories(is_anonymized, tmp_path):
    for index in range(8):
        write_dicom(
            tmp_path / "ab"[index // 4] / f"series{index}" / "1.dcm",
            generate_phantom(index),
            PatientID="x" if is_anonymized else f"p{index // 2}",
            StudyInstanceUID=f"1.{index // 2}",
        )
    samples = folder_samples(tmp_path, SETTINGS)
    assert samples.groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert ("DICOM study" if is_anonymized else "DICOM PatientID") in samples.unit
