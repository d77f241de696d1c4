"""Assembly of DICOM volumes by geometry, the objects that are not scans, and intensity scaling."""

import pickle
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

import elmtorch
from elmtorch.data.images import folder_samples, load_pixels, read_images
from elmtorch.data.images.readers.intensity import measure_intensities
from elmtorch.data.images.viewing import recompute_features
from elmtorch.io import save_model
from elmtorch.training import Recipe, fit
from elmtorch.transforms import ImageSettings
from elmtorch.utils.errors import InputError

SETTINGS = ImageSettings(size=16, level=1, clahe=0)
AXIAL = [1, 0, 0, 0, 1, 0]
PRONE = [-1, 0, 0, 0, -1, 0]
SAGITTAL = [0, 1, 0, 0, 0, -1]
FORMAT_3_MODEL = Path(__file__).parents[1] / "formats" / "3" / "defaults" / "wavelet.pt"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_volume(seed, shape=(4, 12, 16)):
    """Return ``[slices, rows, columns]`` values whose range differs between slices."""
    gains = np.linspace(0.5, 1, shape[0])[:, None, None]
    return (np.random.default_rng(seed).integers(0, 2000, shape) * gains).astype(np.int16)


def make_item(**tags):
    item = pydicom.Dataset()
    item.update(tags)
    return [item]


def write_dicom(path, pixels, **tags):
    """Write an MR image. A tag of None is omitted."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.MRImageStorage
    dataset.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 16)
    dataset.update({"PatientID": "A", "SeriesInstanceUID": "1.2"} | tags)
    for keyword in [keyword for keyword, value in tags.items() if value is None]:
        delattr(dataset, keyword)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def write_series(prefix, volume, cosines=AXIAL, start=0, first_number=1, number_step=1, **tags):
    """Write slices that are 3 mm apart."""
    normal = np.cross(cosines[:3], cosines[3:])
    for index, pixels in enumerate(volume):
        number = first_number + number_step * index
        geometry = {
            "ImageOrientationPatient": cosines,
            "ImagePositionPatient": ((start + 3 * index) * normal).tolist(),
            "PixelSpacing": [1, 1],
            "InstanceNumber": number,
        }
        write_dicom(f"{prefix}{number}.dcm", pixels, **geometry | tags)


def write_enhanced(path, frames, positions, cosines=AXIAL, pixel_spacing=(1, 1), b_values=None, **tags):
    groups = []
    for index, position in enumerate(positions):
        groups += make_item(PlanePositionSequence=make_item(ImagePositionPatient=list(position)))
        if b_values:
            groups[-1].MRDiffusionSequence = make_item(DiffusionBValue=b_values[index])
    shared_group = make_item(
        PlaneOrientationSequence=make_item(ImageOrientationPatient=cosines),
        PixelMeasuresSequence=make_item(PixelSpacing=list(pixel_spacing)),
    )
    tags = {"SOPClassUID": uid.EnhancedMRImageStorage} | tags
    write_dicom(
        path,
        frames,
        PerFrameFunctionalGroupsSequence=groups,
        SharedFunctionalGroupsSequence=shared_group,
        **tags,
    )


def write_nifti(path, volume):
    """Write the volume that ``write_series`` writes by default."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(volume.T, np.diag([-1, -1, 3, 1])).to_filename(path)
    return path


def write_all_formats(directory, image, seed, is_ct=False):
    """Write a NIfTI image, and its voxels as a shuffled series and as a shuffled enhanced file."""
    Path(directory).mkdir()
    image.to_filename(f"{directory}/volume.nii")
    frames = np.asarray(image.dataobj).T
    lps_affine = np.diag([-1, -1, 1, 1]) @ image.affine
    spacing = np.linalg.norm(lps_affine[:3, :3], axis=0).round(6)
    cosines = (lps_affine[:3, :2] / spacing[:2]).T.ravel().round(6).tolist()
    pixel_spacing = [spacing[1], spacing[0]]
    order = np.random.default_rng(seed).permutation(len(frames))
    positions = [(lps_affine @ [0, 0, index, 1])[:3].round(4).tolist() for index in order]
    tags = {"SOPClassUID": uid.CTImageStorage} if is_ct else {}
    for number, (index, position) in enumerate(zip(order, positions, strict=True)):
        write_dicom(
            f"{directory}/series/{number}.dcm",
            frames[index],
            ImagePositionPatient=position,
            ImageOrientationPatient=cosines,
            PixelSpacing=pixel_spacing,
            InstanceNumber=number,
            WindowCenter=500 + 10 * number,
            WindowWidth=900,
            **tags,
        )
    tags = {"SOPClassUID": uid.EnhancedCTImageStorage} if is_ct else {}
    write_enhanced(f"{directory}/enhanced.dcm", frames[order], positions, cosines, pixel_spacing, **tags)
    return [f"{directory}/{name}" for name in ("volume.nii", "series", "enhanced.dcm")]


def read_features(path, **changes):
    return read_images(path, replace(SETTINGS, **changes)).features


def assert_scans_equal(path, volumes, **changes):
    """Compare the scans at ``path`` with NIfTI files of the expected volumes."""
    paths = [write_nifti(f"expected/{index}.nii", volume) for index, volume in enumerate(volumes)]
    torch.testing.assert_close(read_features(path, **changes), read_features(paths))


# Geometry

ORIENTATIONS = [
    np.column_stack([axes, signs]) for axes in permutations(range(3)) for signs in product([1, -1], repeat=3)
]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    orientation=st.sampled_from(ORIENTATIONS),
    spacing=st.sampled_from([(1, 1, 1), (1, 1, 4), (4, 1, 1), (1, 4, 1.2)]),
    angle=st.sampled_from([0, 0.3]),
    plane=st.sampled_from(["acquired", "axial"]),
)
def test_volume_has_equal_features_in_every_format_and_storage_order(
    tmp_path_factory, orientation, spacing, angle, plane
):
    affine = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(x=angle) * spacing, [5, -9, 20])
    image = nibabel.Nifti1Image(make_volume(0, (6, 7, 8)), affine)
    directory = tmp_path_factory.mktemp("volume")
    image.to_filename(directory / "canonical.nii")
    paths = write_all_formats(directory / "stored", image.as_reoriented(orientation), seed=1)
    expected = read_features(directory / "canonical.nii", plane=plane)
    for path in paths:
        torch.testing.assert_close(read_features(path, plane=plane), expected)


@pytest.mark.parametrize("is_ct", [False, True], ids=["mr", "ct"])
def test_saved_model_gives_one_prediction_in_every_format(is_ct):
    offset = -1000 if is_ct else 0
    for index in range(8):
        volume = make_volume(index) // (1 + index % 2) + offset
        write_nifti(f"training/{'ab'[index % 2]}/{index}.nii", volume)
    samples = folder_samples("training", SETTINGS)
    classifier = fit(Recipe(hidden=5), samples.training_rows(np.arange(8)), samples.schema, samples.extractor)
    model = elmtorch.load(save_model(classifier, "model.pt"))
    image = nibabel.Nifti1Image(make_volume(9, (20, 12, 16)).T + offset, np.diag([1, 1, 3, 1]))
    expected, *others = map(model.predict_proba, write_all_formats("new", image, seed=0, is_ct=is_ct))
    for probabilities in others:
        np.testing.assert_allclose(probabilities, expected, atol=1e-6)


def test_ct_volume_has_equal_features_in_every_format_without_a_ct_window():
    image = nibabel.Nifti1Image(make_volume(9, (20, 12, 16)).T - 1000, np.diag([1, 1, 3, 1]))
    expected, *others = map(read_features, write_all_formats("new", image, seed=0, is_ct=True))
    for features in others:
        torch.testing.assert_close(features, expected)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (4, 1, 1)], ids=["resliced", "acquired"])
def test_slice_locations_reload_the_pixels_of_their_features(spacing):
    image = nibabel.Nifti1Image(make_volume(0, (6, 7, 8)), np.diag([*spacing, 1]))
    sagittal_image = image.as_reoriented(np.array([[2, 1], [0, -1], [1, -1]]))
    inputs = read_images(write_all_formats("scan", sagittal_image, seed=0), SETTINGS)
    slices = pickle.loads(pickle.dumps(inputs.slices))
    torch.testing.assert_close(recompute_features(slices, SETTINGS)[:, 0], inputs.features)
    for locations in slices[1:]:
        torch.testing.assert_close(load_pixels(locations[1]), load_pixels(slices[0][1]))


def test_prone_and_transposed_slices_are_shown_as_supine():
    pixels = make_volume(0)[:1]
    write_series("supine", pixels)
    write_series("prone", pixels[:, ::-1, ::-1], PRONE)
    write_series("transposed", pixels.swapaxes(1, 2), [0, 1, 0, 1, 0, 0])
    expected = (pixels - pixels.min()) / np.ptp(pixels)
    for name in "supine", "prone", "transposed":
        np.testing.assert_allclose(load_pixels(f"{name}1.dcm"), expected, atol=1e-6)


def test_radiograph_is_not_reoriented():
    pixels = make_volume(0)[:1]
    write_series("scan", pixels, PRONE, SOPClassUID=uid.DigitalXRayImageStorageForPresentation)
    np.testing.assert_allclose(load_pixels("scan1.dcm"), (pixels - pixels.min()) / np.ptp(pixels), atol=1e-6)


def test_thin_isotropic_slab_is_sliced_in_its_own_plane():
    write_series("slab/", make_volume(0), SAGITTAL, PixelSpacing=[3, 3])
    write_series("thin/", make_volume(0)[:3], SAGITTAL, PixelSpacing=[3, 3])
    assert len(read_images("slab", SETTINGS).slices[0]) == 12
    assert len(read_images("thin", SETTINGS).slices[0]) == 3


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("DiffusionBValue", [0, 1000]),
        ("ImageType", [["ORIGINAL", "PRIMARY", "M"], ["ORIGINAL", "PRIMARY", "P"]]),
        ("TemporalPositionIdentifier", [1, 2]),
        ("ImageComments", ["no attribute", "tells them apart"]),
    ],
)
def test_volumes_at_the_same_positions_are_separate_scans(keyword, values, is_interleaved):
    volumes = [make_volume(0), make_volume(1)]
    for index, (volume, value) in enumerate(zip(volumes, values, strict=True)):
        numbering = (
            {"first_number": 1 + index, "number_step": 2}
            if is_interleaved
            else {"first_number": 1 + 4 * index}
        )
        write_series("scan/", volume, **numbering, **{keyword: value})
    assert_scans_equal("scan", volumes)


def test_enhanced_file_is_split_by_b_value_and_series_selects_one_volume():
    volumes = [make_volume(0), make_volume(1)]
    positions = [(0, 0, 3 * index) for index in range(4)] * 2
    write_enhanced("scan/dwi.dcm", np.concatenate(volumes[::-1]), positions, b_values=[800] * 4 + [50] * 4)
    assert_scans_equal("scan", volumes)
    assert [Path(name).name for name in read_images("scan", SETTINGS).ids] == [
        "dwi.dcm (b=50)",
        "dwi.dcm (b=800)",
    ]
    assert_scans_equal("scan", volumes[1:], series="b=800")


@pytest.mark.parametrize("prefix", ["scans/case{}/", "scans/case{}_"])
@pytest.mark.parametrize("start_step", [0, 1.25, 12])
def test_scans_that_share_a_series_uid_are_separate(prefix, start_step):
    volumes = [make_volume(index) for index in range(3)]
    for index, volume in enumerate(volumes):
        write_series(prefix.format(index), volume, start=start_step * index)
    assert_scans_equal("scans", volumes)


def test_scans_with_one_uid_and_unrelated_file_names_are_separated_by_field_of_view():
    volumes = [make_volume(0), make_volume(1)]
    for scan_index, slice_index in product(range(2), range(4)):
        write_series(
            f"scans/{'abcd'[slice_index]}{'xy'[scan_index]}",
            [volumes[scan_index][slice_index]],
            first_number=slice_index + 1,
            ImagePositionPatient=[7 * scan_index, 0, 3 * slice_index + scan_index],
        )
    assert_scans_equal("scans", volumes)


def test_series_that_continues_in_another_directory_is_one_scan():
    volume = make_volume(0, (6, 12, 16))
    write_series("scan/0/", volume[:3])
    write_series("scan/1/", volume[3:], start=9, first_number=4)
    assert_scans_equal("scan", [volume])


def test_slices_without_a_series_uid_are_joined_only_if_evenly_spaced():
    write_series("even/", make_volume(0), SeriesInstanceUID=None)
    assert_scans_equal("even", [make_volume(0)])
    write_series("even/", make_volume(1)[:1], start=40, first_number=9, SeriesInstanceUID=None)
    assert len(read_features("even")) == 5


def test_stray_orientation_and_copied_file_are_excluded_and_counted():
    write_series("scan/", make_volume(0))
    write_series("scan/", make_volume(1)[:1], SAGITTAL, first_number=0)
    Path("scan/2.dcm").copy("scan/2 (copy).dcm")
    assert_scans_equal("scan", [make_volume(0)])
    assert "Excluded 2 DICOM frame(s)" in read_images("scan", SETTINGS).warnings[0]


def test_cine_of_one_slice_is_one_scan():
    for index, pixels in enumerate(make_volume(0)):
        write_series("cine/", [pixels], first_number=index + 1, TriggerTime=40 * index)
    assert_scans_equal("cine", [make_volume(0)])


@pytest.mark.parametrize("cosines", [[0] * 6, [1, 0, 0], ""])
def test_series_with_invalid_orientation_is_ordered_by_instance_number(cosines):
    write_series("scan/", make_volume(0), first_number=8, ImageOrientationPatient=cosines)
    assert_scans_equal("scan", [make_volume(0)])
    assert Path(read_images("scan", SETTINGS).slices[0][0][0]).name == "8.dcm"


def test_malformed_optional_attribute_does_not_stop_the_read():
    write_series("scan/", make_volume(0))
    dataset = pydicom.dcmread("scan/1.dcm")
    tag = pydicom.tag.Tag("DiffusionBValue")
    dataset[tag] = pydicom.dataelem.RawDataElement(tag, "FD", 4, b"1000", 0, False, True)
    dataset.save_as("scan/1.dcm")
    assert_scans_equal("scan", [make_volume(0)])


def test_error_names_each_truncated_file_of_a_series():
    write_series("scan/", make_volume(0))
    for path in Path("scan/1.dcm"), Path("scan/4.dcm"):
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"(?s)2 image.*1\.dcm.*4\.dcm"):
        read_features("scan")


def test_raster_mask_is_reoriented_with_its_prone_slices():
    mask = np.zeros((12, 16), np.uint8)
    mask[1:4, 2:6] = 255
    for name, cosines, step in ("supine", AXIAL, 1), ("prone", PRONE, -1):
        write_series(f"{name}/scan/", make_volume(0)[:, ::step, ::step], cosines)
        for number in range(1, 5):
            Image.fromarray(mask[::step, ::step]).save(f"{name}/scan/{number}_mask.png")
    torch.testing.assert_close(read_features("prone", crop=True), read_features("supine", crop=True))
    assert load_pixels("prone/scan/1.dcm", ImageSettings(crop=True)).shape == (1, 5, 6)


# What is a scan


@pytest.mark.parametrize(
    ("tags", "is_scan"),
    [
        ({"SOPClassUID": uid.DigitalMammographyXRayImageStorageForProcessing}, False),
        (
            {"SOPClassUID": uid.BreastTomosynthesisImageStorage, "PresentationIntentType": "FOR PROCESSING"},
            False,
        ),
        ({"SOPClassUID": uid.MRSpectroscopyStorage, "PixelData": None}, False),
        ({"SOPClassUID": "1.3.46.670589.11.0.0.12.1", "PixelData": None}, False),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, False),
        ({"SeriesDescription": "SURVEY"}, False),
        ({"SeriesDescription": "AAHead_Scout"}, False),
        ({"SOPClassUID": uid.DigitalMammographyXRayImageStorageForPresentation}, True),
        ({"SOPClassUID": uid.EnhancedUSVolumeStorage}, True),
        ({"SOPClassUID": uid.ComputedRadiographyImageStorage, "SeriesDescription": "Survey, skull"}, True),
        ({"SeriesDescription": "Skeletal survey STIR"}, True),
        (
            {"SOPClassUID": uid.CTImageStorage, "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "LOW_DOSE"]},
            True,
        ),
    ],
)
def test_dicom_object_is_a_scan_only_if_it_is_a_diagnostic_image(tags, is_scan):
    write_dicom("scans/1.dcm", make_volume(0)[0])
    write_dicom("scans/2.dcm", make_volume(1)[0], SeriesInstanceUID="1.3", **tags)
    inputs = read_images("scans", SETTINGS)
    assert len(inputs) == 1 + is_scan
    assert bool(inputs.warnings) != is_scan


def test_survey_in_several_planes_is_a_localizer():
    write_series("scan/", make_volume(0), SeriesDescription="B-TFE survey")
    write_series("scan/", make_volume(1), SAGITTAL, first_number=5, SeriesDescription="B-TFE survey")
    with pytest.raises(InputError, match="8 localizer"):
        read_features("scan")


def test_images_for_processing_are_read_on_request():
    write_dicom("raw.dcm", make_volume(0)[0], SOPClassUID=uid.DigitalMammographyXRayImageStorageForProcessing)
    with pytest.raises(InputError, match="for_processing"):
        read_features("raw.dcm")
    assert len(read_features("raw.dcm", for_processing=True)) == 1


def test_bids_field_maps_references_and_label_maps_are_excluded():
    names = [
        "anat/sub-1_T1w",
        "anat/sub-1_dseg",
        "fmap/sub-1_dir-AP_epi",
        "func/sub-1_task-a_sbref",
        "sub-1_phasediff",
    ]
    for index, name in enumerate(names):
        write_nifti(f"bids/{name}.nii.gz", make_volume(index))
    atlas = nibabel.Nifti1Image(make_volume(0), np.eye(4))
    atlas.header.set_intent("label")
    atlas.to_filename("bids/atlas.nii")
    assert read_images("bids", SETTINGS).ids == ["bids/anat/sub-1_T1w.nii.gz"]


@pytest.mark.parametrize(
    ("options", "axes", "dtype"),
    [
        ({"ome": True}, "ZCYX", np.uint8),
        ({"ome": True}, "CZYX", np.uint16),
        ({"ome": True}, "CZYX", np.float64),
        ({"imagej": True}, "ZCYX", np.uint8),
    ],
)
def test_tiff_channels_are_colours_and_focal_planes_are_slices(options, axes, dtype):
    values = np.random.default_rng(0).integers(0, 256, (5, 3, 12, 16))
    stored_values = (values if axes == "ZCYX" else values.swapaxes(0, 1)).astype(dtype)
    tifffile.imwrite("cells.tif", stored_values, photometric="minisblack", metadata={"axes": axes}, **options)
    assert len(read_images("cells.tif", SETTINGS).slices[0]) == 5
    np.testing.assert_allclose(load_pixels(("cells.tif", 3)) * 255, values[3], atol=2)


@pytest.mark.parametrize("channel_count", [2, 5])
def test_every_tiff_channel_is_visible(channel_count):
    values = np.eye(channel_count, dtype=np.uint8)[:, None].repeat(4, axis=1) * 255
    tifffile.imwrite("cells.ome.tif", values, photometric="minisblack", metadata={"axes": "CYX"})
    colours = load_pixels("cells.ome.tif")[:, 0].T
    assert len(colours.unique(dim=0)) == channel_count
    assert (colours.amax(dim=1) > 0.3).all()


@pytest.mark.parametrize("padding", [-3024, -32768])
def test_padded_ct_is_not_the_mask_of_a_scan_with_the_same_name(padding):
    volume = np.full((4, 32, 32), padding, np.int16)
    volume[:, 4:28, 4:28] = -1000
    volume[:, 8:24, 8:24] = 40
    write_nifti("scans/a/ct.nii", volume)
    write_nifti("scans/b/ct.nii", make_volume(0))
    assert len(read_features("scans")) == 2


# Intensity range


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 99),
    extremes=st.lists(
        st.sampled_from([-32768, -8192, -1000, 4095, 32767]), min_size=1, max_size=2, unique_by=np.sign
    ),
    count=st.sampled_from([1, 4]),
)
def test_extreme_values_do_not_change_the_range(seed, extremes, count):
    values = np.random.default_rng(seed).integers(0, 1500, 5000)
    polluted_values = np.concatenate([values, np.repeat(extremes, count)])
    assert measure_intensities(polluted_values, SETTINGS) == (values.min(), values.max(), False)


@pytest.mark.parametrize("extreme", [-32768, 32767])
def test_extreme_value_that_fills_most_of_an_image_does_not_change_the_range(extreme):
    values = np.concatenate([np.arange(1000), np.full(5000, extreme)])
    assert measure_intensities(values, SETTINGS) == (0, 999, False)


@pytest.mark.parametrize("padding", [-1024, -2000, -3024, -8192, -32768])
def test_ct_is_detected_and_starts_at_air_whatever_its_padding(padding):
    values = np.concatenate([np.arange(-1024, 3000), np.full(2000, padding), np.linspace(padding, -1024, 20)])
    low, high, is_ct = measure_intensities(values, SETTINGS)
    assert -1100 <= low <= -1024
    assert (high, is_ct) == (2999, True)


def test_small_label_and_zero_background_stay_in_the_range():
    assert measure_intensities(np.repeat([0, 1], [9999, 1]), SETTINGS)[:2] == (0, 1)
    assert measure_intensities(np.concatenate([np.zeros(500), np.arange(900, 1000)]), SETTINGS)[:2] == (
        0,
        999,
    )


@pytest.mark.parametrize("file_name", ["scan.png", "scan.tif", "scan1.dcm", "scan.nii"])
def test_saturated_pixel_does_not_darken_an_image(file_name):
    images = []
    for value in 2000, 32767:
        volume = make_volume(0, (2, 40, 40))[1:]
        volume[0, 0, :2] = 2000, value
        Image.fromarray(volume[0].astype(np.uint16)).save("scan.png")
        Image.fromarray(volume[0].astype(np.float32)).save("scan.tif")
        write_series("scan", volume)
        write_nifti("scan.nii", volume)
        images.append(load_pixels(file_name)[:, 1:])
    torch.testing.assert_close(*images)


def test_model_of_an_earlier_format_keeps_its_scaling_and_orientation():
    model = elmtorch.load(FORMAT_3_MODEL)
    volume = make_volume(0)
    write_series("prone/", volume, PRONE, WindowCenter=1000.5, WindowWidth=2001)
    location = model.read("prone").slices[0][0]
    np.testing.assert_allclose(model.pixels(location)[0], volume[0] / 2000, atol=1e-6)
    volume[0, 0, :2] = 0, 30000
    np.testing.assert_allclose(model.pixels(write_nifti("scan.nii", volume))[0], volume[2] / 30000, atol=1e-6)
