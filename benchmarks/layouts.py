"""Generated data sets with a random label per patient, in many layouts.

In most layouts a patient has several samples. In the negative controls, whose names start with "no patients",
only a batch, a code or an imputed value repeats. IDs and file names are drawn from a grammar, so each seed
gives a different naming scheme. A layout's name is part of its seed.
"""

import io
import string
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageOps
from scipy.ndimage import gaussian_filter
from sklearn.neighbors import NearestNeighbors
from torchvision.datasets import ImageFolder

from elmtorch.data import Samples, Source, as_samples, load_samples
from elmtorch.data.diagnostics import AmbiguousDataError
from elmtorch.data.images.synthetic import generate_phantom

TABLE_PATIENT_COUNT = 80
IMAGE_PATIENT_COUNT = 50
COLUMN_COUNT = 12
CLASS_NAMES = np.array(["ill", "well"])
MAX_SPLIT_RATIO = 1.02  # distinct pairs of a patient and a group, per patient; more means split patients
MIN_GROUP_RATIO = 0.85  # groups per patient; fewer means merged patients
LAYOUTS = {}


@dataclass
class Case:
    """One generated data set.

    Attributes:
        data: A path, a DataFrame or a Dataset.
        patients: Each sample's true patient, by row position or by file path.
        settings: Fields of ``Source``.
        feature_count: The number of true features of a table.
    """

    data: Any
    patients: np.ndarray | dict[str, int]
    settings: dict[str, Any] = field(default_factory=dict)
    feature_count: int = COLUMN_COUNT


class Trial(NamedTuple):
    """A loaded case. If loading raised a question, the samples follow from its correct resolution."""

    samples: Samples
    patients: np.ndarray
    has_question: bool
    errors: list[str]


def register_layout(name, **options):
    """Register a function that makes a ``Case`` from a generator, an empty directory and ``options``."""

    def register(generate):
        LAYOUTS[name] = partial(generate, **options)
        return generate

    return register


def run_trial(name, seed, image_settings):
    """Generate and load the layout ``name``, and list the errors in its groups and features."""
    with tempfile.TemporaryDirectory() as directory:
        case = LAYOUTS[name](np.random.default_rng([seed, crc32(name.encode())]), Path(directory))
        try:
            samples = load_case(case, {}, image_settings)
            has_question = False
        except AmbiguousDataError as error:
            resolution_index = -1 if name.startswith("no patients") else 0
            resolution = error.questions[0].resolutions[resolution_index]
            samples = load_case(case, resolution.settings, image_settings)
            has_question = True
    patients = get_true_patients(case, samples)
    return Trial(samples, patients, has_question, list_errors(name, case, samples, patients))


def load_case(case, extra_settings, image_settings):
    settings = case.settings | extra_settings
    if isinstance(case.data, Path):
        return load_samples(Source(path=str(case.data), images=image_settings, **settings))
    target = settings.pop("target", None)
    group = settings.pop("group", None)
    return as_samples(case.data, target, group, settings=image_settings, **settings)


def get_true_patients(case, samples):
    """Return the true patient of each loaded sample."""
    if isinstance(case.patients, dict):
        return np.array([case.patients[path] for path, _ in samples.files])
    if len(samples) < len(case.patients):  # the IDs are the numbers of the remaining rows
        return case.patients[np.array(samples.ids, dtype=int) - 1]
    return case.patients


def list_errors(name, case, samples, patients):
    patient_count = len(set(patients))
    errors = []
    if len(set(zip(patients, samples.groups, strict=True))) > MAX_SPLIT_RATIO * patient_count:
        errors.append("patients are split")
    if len(set(samples.groups)) < MIN_GROUP_RATIO * patient_count and "group" not in case.settings:
        errors.append("patients are merged")
    if not samples.schema.images and samples.features.shape[1] != case.feature_count:
        errors.append("wrong features")
    if len(samples) < len(case.patients) and "SMOTE" not in name:
        errors.append("rows are lost")
    return errors


# The grammar of IDs.


def draw_word(generator, min_length=1, max_length=5):
    length = generator.integers(min_length, max_length + 1)
    letters = "".join(generator.choice(list(string.ascii_lowercase), length))
    return [letters, letters.upper(), letters.title()][generator.integers(3)]


def draw_numbers(generator, count):
    """Draw distinct numbers as text: consecutive or scattered, padded or not."""
    start = generator.choice([0, 1, 101, 2001])
    width = generator.choice([0, 0, 3, 5])
    values = np.arange(count) if generator.random() < 0.5 else generator.choice(10**5, count, replace=False)
    return [f"{start + value:0{width}d}" for value in generator.permutation(values)]


def draw_patient_ids(generator, count, style=""):
    if style == "hash":
        return np.array([generator.bytes(4).hex() for _ in range(count)])
    if style == "words":
        return np.array([draw_word(generator, 6, 9).title() for _ in range(count)])
    prefix = draw_word(generator) + generator.choice(["", "", "-", "_"]) if generator.random() < 0.8 else ""
    return np.array([prefix + number for number in draw_numbers(generator, count)])


def draw_visit_names(generator, count, style):
    if style == "words":
        return np.array([draw_word(generator, 3, 6) + "x" * visit for visit in range(count)])
    if style == "letters":
        return np.array(list(string.ascii_lowercase[:count]))
    prefix = draw_word(generator, 1, 3) if style == "joined" or generator.random() < 0.6 else ""
    width = 1 if style else generator.choice([1, 2])
    names = [f"{prefix}{visit + 1:0{width}d}" for visit in range(count)]
    return np.array(["", *names[:-1]] if style == "optional" else names)


def draw_sample_ids(generator, patients, visits, parts="patient visit", patient_style="", visit_style=""):
    """Draw one ID per sample by joining the ``parts``."""
    days = pd.to_timedelta(generator.integers(900, size=len(patients)), "D")
    values = {
        "patient": draw_patient_ids(generator, patients.max() + 1, patient_style)[patients],
        "visit": draw_visit_names(generator, visits.max() + 1, visit_style)[visits],
        "constant": [draw_word(generator) + str(generator.integers(20))] * len(patients),
        "site": np.array([draw_word(generator, 2, 3) for _ in range(3)])[patients % 3],
        "counter": draw_numbers(generator, len(patients)),
        "date": (pd.Timestamp("2020") + days).strftime("%Y%m%d"),
        "optional": np.where(generator.random(len(patients)) < 0.3, draw_word(generator, 4, 6), ""),
    }
    is_joined = visit_style in ("joined", "letters")
    separator = "" if is_joined else generator.choice(["_", "-", ".", " ", "__"])
    rows = zip(*(values[part] for part in parts.split()), strict=True)
    return [separator.join(filter(None, row)) for row in rows]


def draw_cohort(generator, patient_count, max_visits, min_visits=2):
    """Draw each sample's patient and visit, and each patient's random label."""
    patients = np.arange(patient_count).repeat(generator.integers(min_visits, max_visits + 1, patient_count))
    visits = pd.Series(patients).groupby(patients).cumcount().to_numpy()
    return patients, visits, generator.permutation(patient_count) % 2


# Tables.


def draw_measurements(generator, patients, noise=0.6):
    """Draw rows whose visits differ too much to be near-duplicates."""
    values = generator.normal(size=(patients.max() + 1, COLUMN_COUNT))[patients]
    values += noise * generator.normal(size=values.shape)
    values = values * generator.uniform(1, 20, COLUMN_COUNT) + 150
    return pd.DataFrame(values.round(generator.choice([2, 6]))).add_prefix("f")


def write_table(frame, patients, directory, generator, may_shuffle=True, extra_feature_count=0, **settings):
    is_shuffled = may_shuffle and generator.random() < 0.5
    order = generator.permutation(len(frame)) if is_shuffled else np.arange(len(frame))
    path = directory / "table.csv"
    frame.iloc[order].to_csv(path, index=False)
    return Case(path, patients[order], {"target": "outcome", **settings}, COLUMN_COUNT + extra_feature_count)


@register_layout("id: patient, visit")
@register_layout("id: visit, patient", parts="visit patient")
@register_layout("id: patient and visit joined", visit_style="joined")
@register_layout("id: visit and patient joined", parts="visit patient", visit_style="joined")
@register_layout("id: patient and a letter", visit_style="letters")
@register_layout("id: constants before patient and visit", parts="constant constant patient visit")
@register_layout("id: site, patient, visit", parts="site patient visit")
@register_layout("id: patient, date", parts="patient date")
@register_layout("id: counter, patient", parts="counter patient")
@register_layout("id: a hash and a visit", patient_style="hash")
@register_layout("id: a surname and a word", patient_style="words", visit_style="words")
@register_layout("id: an optional word, patient, visit", parts="optional patient visit")
@register_layout("id: an optional visit", visit_style="optional")
@register_layout("id: an optional visit in patient_id", visit_style="optional", column="patient_id")
@register_layout("id: visits in patient_id", column="patient_id")
@register_layout("id: the patient alone, under any name", parts="patient")
@register_layout("id: the patient alone, named clinic_no", parts="patient", column="clinic_no")
@register_layout("id: in a DataFrame", is_in_memory=True)
@register_layout("id: visits that are not alike", noise=50)
@register_layout("id: optional visits that are not alike", noise=50, visit_style="optional")
def generate_id_table(generator, directory, column=None, is_in_memory=False, noise=0.6, **scheme):
    patients, visits, labels = draw_cohort(generator, TABLE_PATIENT_COUNT, 5)
    frame = draw_measurements(generator, patients, noise)
    ids = draw_sample_ids(generator, patients, visits, **scheme)
    # A joined visit number must be followed by a letter, or the start of the patient number is ambiguous.
    is_visit_first_and_joined = scheme == {"parts": "visit patient", "visit_style": "joined"}
    while is_visit_first_and_joined and ids[0].lstrip(string.ascii_letters).isdigit():
        ids = draw_sample_ids(generator, patients, visits, **scheme)
    frame.insert(generator.choice([0, COLUMN_COUNT]), column or draw_word(generator, 4, 8), ids)
    frame["outcome"] = labels[patients]
    if is_in_memory:
        return Case(frame, patients, {"target": "outcome"})
    return write_table(frame, patients, directory, generator)


@register_layout("id: a number", visit_digits=0)
@register_layout("id: a number with two digits of visit", visit_digits=2)
def generate_number_table(generator, directory, visit_digits):
    patients, visits, labels = draw_cohort(generator, TABLE_PATIENT_COUNT, 5)
    frame = draw_measurements(generator, patients).assign(outcome=labels[patients])
    numbers = 1001 + patients
    if visit_digits:
        numbers = numbers * 10**visit_digits + visits + 1
    frame.insert(0, draw_word(generator, 4, 8), numbers)
    return write_table(frame, patients, directory, generator)


@register_layout("id: on each first row only", noise=0.6)
@register_layout("id: on each first row only, visits not alike", noise=50, column="ID")
def generate_first_row_table(generator, directory, noise, column=None):
    patients, visits, labels = draw_cohort(generator, TABLE_PATIENT_COUNT, 5, min_visits=1)
    frame = draw_measurements(generator, patients, noise).assign(outcome=labels[patients])
    ids = draw_patient_ids(generator, TABLE_PATIENT_COUNT)[patients]
    frame.insert(0, column or draw_word(generator, 4, 8), np.where(visits == 0, ids, ""))
    return write_table(frame, patients, directory, generator, may_shuffle=False)


@register_layout("id: fewer than ten patients", patient_count=8)
@register_layout("id: fewer than ten patients, with visits", patient_count=8, parts="patient visit")
@register_layout("id: a dropped column of slightly alike rows", patient_count=30, noise=2, is_dropped=True)
def generate_long_series_table(
    generator, directory, patient_count, noise=0.8, parts="patient", is_dropped=False
):
    patients, visits, labels = draw_cohort(generator, patient_count, 40, min_visits=20)
    frame = draw_measurements(generator, patients, noise).assign(outcome=labels[patients])
    style = generator.choice(["", "words"])
    column = draw_word(generator, 4, 8)
    frame.insert(0, column, draw_sample_ids(generator, patients, visits, parts, style))
    return write_table(frame, patients, directory, generator, drop=[column] if is_dropped else [])


@register_layout("id: the index of a bootstrap sample", is_bootstrap=True)
@register_layout("id: an index of two levels", is_bootstrap=False)
def generate_indexed_table(generator, directory, is_bootstrap):
    patients, visits, labels = draw_cohort(generator, TABLE_PATIENT_COUNT, 5)
    frame = draw_measurements(generator, patients).assign(outcome=labels[patients])
    if is_bootstrap:
        frame = frame[visits == 0].reset_index(drop=True).sample(250, replace=True, random_state=generator)
        return Case(frame, frame.index.to_numpy(), {"target": "outcome"})
    frame.index = pd.MultiIndex.from_arrays([patients, visits])
    return Case(frame, patients, {"target": "outcome"})


@register_layout("id: patients with interpolated visits")
def generate_interpolated_table(generator, directory):
    patients, visits, labels = draw_cohort(generator, 40, 25, min_visits=10)
    frame = draw_measurements(generator, patients)
    frame[visits % 4 != 0] = np.nan
    frame = frame.interpolate().assign(patient_id=patients, outcome=labels[patients])
    return write_table(frame, patients, directory, generator, may_shuffle=False)


@register_layout("rows: hourly rows, interpolated", fill=pd.DataFrame.interpolate)
@register_layout(
    "rows: hourly rows, interpolated and shuffled", fill=pd.DataFrame.interpolate, may_shuffle=True
)
@register_layout("rows: hourly rows, carried forward", fill=pd.DataFrame.ffill, filled_count=COLUMN_COUNT - 3)
def generate_filled_table(generator, directory, fill, may_shuffle=False, filled_count=COLUMN_COUNT):
    patients, hours = np.divmod(np.arange(TABLE_PATIENT_COUNT * 9), 9)
    frame = draw_measurements(generator, patients, noise=0.2)
    frame.iloc[hours % 4 != 0, :filled_count] = np.nan
    frame = fill(frame).assign(outcome=generator.permutation(TABLE_PATIENT_COUNT)[patients] % 2)
    return write_table(frame, patients, directory, generator, may_shuffle)


@register_layout("group: a site beside the patient")
def generate_site_table(generator, directory):
    patients, _, labels = draw_cohort(generator, TABLE_PATIENT_COUNT, 5)
    other_sites = generator.integers(TABLE_PATIENT_COUNT // 2, size=len(patients))
    sites = np.where(generator.random(len(patients)) < 0.97, patients // 2, other_sites)
    frame = draw_measurements(generator, patients)
    frame = frame.assign(patient_id=patients, site=sites, outcome=labels[patients])
    return write_table(frame, patients, directory, generator, group="site")


def add_jitter(values, generator, fraction):
    """Add Gaussian noise with ``fraction`` of each column's standard deviation."""
    return generator.normal(values, fraction * values.std(0))


@register_layout("rows: rounded copies", alter=lambda values, _: values.round(0))
@register_layout("rows: float32 copies", alter=lambda values, _: values.astype("f4").astype("f8"))
@register_layout("rows: jittered by 2%", alter=partial(add_jitter, fraction=0.02))
@register_layout("rows: jittered by 20%", alter=partial(add_jitter, fraction=0.2))
def generate_copied_table(generator, directory, alter):
    patient_count = 2 * TABLE_PATIENT_COUNT
    values = draw_measurements(generator, np.arange(patient_count)).to_numpy()
    labels = generator.permutation(patient_count) % 2
    patients = np.tile(np.arange(patient_count), 3)
    frame = pd.DataFrame(np.concatenate([values, alter(values, generator), alter(values, generator)]))
    return write_table(frame.add_prefix("f").assign(outcome=labels[patients]), patients, directory, generator)


@register_layout("rows: the rare class jittered", is_jittered=True)
@register_layout("synthetic: SMOTE")
@register_layout("synthetic: SMOTE, saved with two decimals", decimals=2)
@register_layout("synthetic: SMOTE, with truncated integers", integer_count=COLUMN_COUNT - 3)
def generate_oversampled_table(generator, directory, is_jittered=False, decimals=15, integer_count=0):
    rare_count = 80
    values = draw_measurements(generator, np.arange(400)).to_numpy().round(2)
    values[:, :integer_count] = values[:, :integer_count].round()
    starts = generator.integers(rare_count, size=240)
    neighbors = NearestNeighbors(n_neighbors=5).fit(values[:rare_count]).kneighbors()[1]
    ends = values[neighbors[starts, generator.integers(5, size=len(starts))]]
    synthetic = values[starts] + generator.random((len(starts), 1)) * (ends - values[starts])
    if is_jittered:
        synthetic = generator.normal(values[starts], 0.05 * values.std(0))
    synthetic[:, :integer_count] = np.trunc(synthetic[:, :integer_count])
    patients = np.concatenate([np.arange(400), starts])
    frame = pd.DataFrame(np.concatenate([values, synthetic.round(decimals)])).add_prefix("f")
    frame["outcome"] = (patients < rare_count).astype(int)
    return write_table(frame, patients, directory, generator)


@register_layout("no patients: a running number in the first column", position=0)
@register_layout("no patients: a running number in a later column", position=5)
def generate_class_sorted_table(generator, directory, position):
    patients = np.arange(300)
    frame = draw_measurements(generator, patients).assign(outcome=patients * 2 // len(patients))
    steps = generator.integers(1, generator.choice([2, 5, 60]), len(patients))
    start = generator.choice([1, 5000, 2_019_000])
    frame.insert(position, draw_word(generator, 4, 8), start + steps.cumsum())
    return write_table(frame, patients, directory, generator, may_shuffle=False)


def draw_independent_rows(generator, row_count):
    patients = np.arange(row_count)
    frame = draw_measurements(generator, patients)
    frame["outcome"] = generator.permutation(patients) % 2
    return frame, patients


@register_layout("no patients: a measurement that sorts the file")
def generate_measurement_sorted_table(generator, directory):
    frame, patients = draw_independent_rows(generator, 300)
    mean = generator.choice([800, 3300, 250_000])
    measurements = np.sort(generator.gamma(25, mean / 25, len(frame)).astype(int))
    frame.insert(generator.choice([0, 5]), draw_word(generator, 4, 8), measurements)
    return write_table(frame, patients, directory, generator, may_shuffle=False, extra_feature_count=1)


@register_layout("no patients: a code that determines a column", code_count=90, skew=0)
@register_layout("no patients: a skewed code that determines a column", code_count=90, skew=1)
@register_layout("no patients: a code that nearly determines a column", code_count=90, skew=0, noise=0.1)
@register_layout(
    "no patients: a dropped code that determines a column", code_count=400, skew=1, is_dropped=True
)
def generate_coded_table(generator, directory, code_count, skew, noise=0, is_dropped=False):
    frame, patients = draw_independent_rows(generator, 800)
    weights = 1 / np.arange(1, code_count + 1) ** skew
    codes = generator.choice(code_count, len(frame), p=weights / weights.sum())
    names = np.array([f"{chr(65 + code % 20)}{code + 10}" for code in generator.permutation(code_count)])
    column = draw_word(generator, 4, 8)
    frame.insert(3, column, names[codes])
    frame["price"] = generator.normal(generator.gamma(2, 1, code_count)[codes] + 1, noise).round(3)
    if is_dropped:
        return write_table(frame, patients, directory, generator, extra_feature_count=1, drop=[column])
    return write_table(frame, patients, directory, generator, extra_feature_count=2, drop=[])


@register_layout("no patients: a column of batches", is_in_id=False)
@register_layout("no patients: a site and a counter in the ID", is_in_id=True)
def generate_batched_table(generator, directory, is_in_id):
    frame, patients = draw_independent_rows(generator, 400)
    batch_count = generator.integers(3, 16)
    batches = np.sort(generator.choice(batch_count, len(frame), p=generator.dirichlet([4] * batch_count)))
    offsets = 0.3 * generator.normal(size=(batch_count, COLUMN_COUNT)) * frame.iloc[:, :-1].std().to_numpy()
    frame.iloc[:, :-1] += offsets[batches].round(2)
    names = pd.Series(batches + 1).map("B{}".format)
    if is_in_id:
        names += (names.groupby(batches).cumcount() + 1).map("-{:03}".format)
    frame.insert(0, draw_word(generator, 4, 8), names)
    return write_table(frame, patients, directory, generator, extra_feature_count=0 if is_in_id else 1)


@register_layout("no patients: rows imputed with the mean", is_regressed=False)
@register_layout("no patients: a column imputed from the others", is_regressed=True)
def generate_imputed_table(generator, directory, is_regressed):
    frame, patients = draw_independent_rows(generator, 400)
    is_missing = generator.random(len(frame)) < 0.3
    if is_regressed:
        frame.loc[is_missing, "f0"] = frame.loc[is_missing, "f1":"f4"].mean(axis=1)
    else:
        frame.loc[is_missing, "f3":"f11"] = frame.loc[:, "f3":"f11"].mean().to_numpy()
    return write_table(frame, patients, directory, generator)


# Images.


def draw_scans(generator, patients, patient_contrast=25):
    """Draw each patient's coarse anatomy, under fine detail that no two images share."""

    def draw_textures(count, sigma):
        values = gaussian_filter(generator.normal(size=(count, 64, 64)), (0, sigma, sigma))
        return values / values.std()

    anatomy = patient_contrast * draw_textures(patients.max() + 1, 5)[patients]
    return convert_to_images(128 + anatomy + 25 * draw_textures(len(patients), 1.5))


def convert_to_images(pixels):
    return [Image.fromarray(image.clip(0, 255).astype("uint8")) for image in pixels]


def write_images(images, paths, patients, directory):
    for image, path in zip(images, paths, strict=True):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / path)
    patient_by_path = {str(directory / path): patient for path, patient in zip(paths, patients, strict=True)}
    return Case(directory, patient_by_path)


@register_layout("files: patient, slice")
@register_layout("files: slice, patient", parts="visit patient")
@register_layout("files: patient and a word", visit_style="words")
@register_layout("files: patient and an optional visit", visit_style="optional")
@register_layout("files: patient and a second counter", parts="patient visit counter")
@register_layout("files: counter, constant, hash", parts="counter constant patient", patient_style="hash")
@register_layout("files: fewer than ten patients", patient_count=8, visit_range=(20, 15))
@register_layout("folders: one for each visit", template="{label}/{id}/scan")
@register_layout("folders: visit, then patient", template="{label}/{id}/scan", parts="visit patient")
@register_layout("folders: site, then patient", template="{label}/{site}/{id}/{visit}", parts="patient")
@register_layout("folders: visits above patients", template="{label}/{visit}/{id}", parts="patient")
@register_layout(
    "ImageFolder: patient folders", template="{label}/{id}/{visit}", parts="patient", input_format="dataset"
)
@register_layout("ImageFolder: file names", input_format="dataset")
@register_layout("listing: patients in the file names", template="scans/{id}", input_format="listing")
@register_layout("listing: visit IDs in a column", template="scans/{number}", input_format="listing with IDs")
def generate_named_images(
    generator,
    directory,
    template="{label}/{id}",
    input_format="directories",
    patient_count=IMAGE_PATIENT_COUNT,
    visit_range=(4, 2),
    **scheme,
):
    patients, visits, labels = draw_cohort(generator, patient_count, *visit_range)
    samples = pd.DataFrame(
        {
            "id": draw_sample_ids(generator, patients, visits, **scheme),
            "label": CLASS_NAMES[labels[patients]],
            "visit": [f"t{visit}" for visit in visits],
            "site": [f"site{patient % 3}" for patient in patients],
            "number": generator.permutation(len(patients)),
        }
    )
    paths = [template.format(**fields) + ".png" for fields in samples.to_dict("records")]
    case = write_images(draw_scans(generator, patients), paths, patients, directory)
    if input_format.startswith("listing"):
        id_column = {draw_word(generator, 4, 8): samples["id"]} if input_format == "listing with IDs" else {}
        listing = pd.DataFrame({"file": paths, **id_column, "label": samples["label"]})
        listing.to_csv(directory / "list.csv", index=False)
    if input_format == "dataset":
        dataset = ImageFolder(directory)
        return Case(dataset, np.array([case.patients[file] for file, _ in dataset.samples]))
    return case


@register_layout("no patients: files with batch prefixes in one class", batch_count=6, unbatched_count=120)
@register_layout("no patients: files with batch prefixes", batch_count=8, unbatched_count=0)
@register_layout("no patients: files with a prefix per class", batch_count=0, unbatched_count=150)
def generate_batched_images(generator, directory, batch_count, unbatched_count):
    batches = np.arange(batch_count).repeat(generator.integers(12, 30, batch_count))
    prefix = draw_word(generator, 1, 3)
    template = generator.choice(["{}/{} ({}).png", "{}/{}_{:04}.png"])
    batch_labels = np.zeros_like(batches) if unbatched_count else batches % 2
    paths = []
    for index, (batch, label) in enumerate(zip(batches, batch_labels, strict=True)):
        index_in_batch = index - batches.searchsorted(batch)
        paths.append(template.format(CLASS_NAMES[label], f"{prefix}{batch + 1}", index_in_batch))
    # If the batches are all of the first class, the other images are all of the second.
    labels = CLASS_NAMES[np.ones(unbatched_count, int) if batch_count else np.arange(unbatched_count) % 2]
    paths += [template.format(label, label[:2], index) for index, label in enumerate(labels)]
    # Each batch has a scanner's appearance, which has less contrast than a patient's anatomy.
    scanners = np.append(batches, [batch_count] * unbatched_count).astype(int)
    return write_images(draw_scans(generator, scanners, 8), paths, range(len(paths)), directory)


def crop_image(image, generator):
    left, top, right, bottom = generator.uniform(0, 0.06, 4) * image.width
    return image.crop((left, top, image.width - right, image.height - bottom))


def recompress_image(image, generator):
    file = io.BytesIO()
    image.resize((90, 90)).save(file, "JPEG", quality=int(generator.integers(20, 60)))
    return Image.open(file)


def rotate_image(image, generator):
    return image.rotate(generator.uniform(-20, 20), Image.BILINEAR)


def transpose_image(image, generator):
    return image.transpose(generator.integers(7))


def reduce_contrast(image, generator):
    return ImageEnhance.Contrast(image).enhance(generator.uniform(0.1, 0.5))


def augment_image(image, generator):
    image = crop_image(rotate_image(image, generator), generator)
    return reduce_contrast(ImageOps.mirror(image) if generator.random() < 0.5 else image, generator)


@register_layout("images: mirrored", alter=transpose_image)
@register_layout("images: rotated", alter=rotate_image)
@register_layout("images: cropped", alter=crop_image)
@register_layout("images: recompressed", alter=recompress_image)
@register_layout("images: low contrast", alter=reduce_contrast)
@register_layout("images: rotated, cropped, mirrored and low contrast", alter=augment_image)
def generate_altered_images(generator, directory, alter):
    patients, visits, labels = draw_cohort(generator, IMAGE_PATIENT_COUNT, 4)
    seed = int(generator.integers(10**6))
    phantoms = [Image.fromarray(generate_phantom(patient, seed)) for patient in range(IMAGE_PATIENT_COUNT)]
    images = [
        alter(phantoms[patient], generator) if visit else phantoms[patient]
        for patient, visit in zip(patients, visits, strict=True)
    ]
    return write_numbered_images(images, patients, labels, directory, generator)


@register_layout("images: adjacent slices")
def generate_slices(generator, directory):
    patients, slices, labels = draw_cohort(generator, IMAGE_PATIENT_COUNT, 8)
    volumes = gaussian_filter(generator.normal(size=(IMAGE_PATIENT_COUNT, 8, 64, 64)), (0, 1, 2, 2))
    images = convert_to_images(128 + 40 * volumes[patients, slices] / volumes.std())
    return write_numbered_images(images, patients, labels, directory, generator)


@register_layout("images: unrelated patients under three scanners' overlays")
def generate_overlaid_images(generator, directory):
    patients = np.arange(150)
    textures = gaussian_filter(generator.normal(size=(len(patients) + 3, 64, 64)), (0, 1.5, 1.5))
    scans, overlays = np.split(textures / textures.std(), [len(patients)])
    scans[:75] += 2 * overlays.repeat(25, axis=0)
    labels = generator.permutation(patients) % 2
    return write_numbered_images(convert_to_images(128 + 18 * scans), patients, labels, directory, generator)


def write_numbered_images(images, patients, labels, directory, generator):
    class_names = CLASS_NAMES[labels[patients]]
    numbers = generator.permutation(len(patients))
    paths = [f"{name}/{number}.png" for name, number in zip(class_names, numbers, strict=True)]
    return write_images(images, paths, patients, directory)
