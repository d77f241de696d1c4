"""Tests that the commands replace and remove only their own output files."""

import shutil
from pathlib import Path

import pytest

import elmtorch
from elmtorch.data import Source
from elmtorch.evaluation import executor
from elmtorch.utils.outputs.manifest import MANIFEST_NAME

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "formats/3/defaults"  # outputs of a release without manifests
DATA_FLAGS = "--data.path patients.csv"
TWO_FOLD_FLAGS = "--data.folds 2 --data.repeats 1 --jobs 1"
USER_CONTENT = "user"

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


def write_user_files(directory, *names):
    paths = [Path(directory, name) for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(USER_CONTENT)
    return paths


def list_names(directory):
    return {path.name for path in Path(directory).iterdir()}


@pytest.mark.parametrize("name", ["figures/roc.pdf", "tables/set2_sweep1.tex", "predictions.csv", "tables"])
def test_study_with_conflicting_user_file_fails_before_reading_data(get_cli_error, name):
    Path("paper/folds").mkdir(parents=True)
    (path,) = write_user_files("paper", name)
    assert str(path) in get_cli_error("cross-validate --data.path missing.csv --out paper --overwrite")
    assert path.read_text() == USER_CONTENT


def test_study_does_not_replace_any_input(get_cli_error):
    shutil.copy("patients.csv", "predictions.csv")
    Path("link.csv").symlink_to("predictions.csv")
    Path("results.json").write_text("{}")
    for flags in (
        "--config results.json",
        "--data.images.weights results.json",
        "--data.path results.json",
        "--datasets '{results.json: null, b: patients.csv}'",
    ):
        assert "replace the input" in get_cli_error(f"compare {flags} --out . --overwrite")

    Path("results.json").unlink()
    assert "replace the input" in get_cli_error(
        f"compare {DATA_FLAGS} --external link.csv --out . --overwrite"
    )
    for data in "link.csv", Source(path="link.csv"), {"name": Path("link.csv")}:
        with pytest.raises(elmtorch.InputError, match="replace the input"):
            elmtorch.compare(data, out=".", overwrite=True)


@pytest.mark.parametrize("is_finished", [True, False])
def test_study_without_manifest_is_replaced_and_user_files_are_preserved(run_cli, get_cli_error, is_finished):
    shutil.copytree(FIXTURE_DIRECTORY / "study", "study")
    user_paths = write_user_files(
        "study",
        "figures/custom.pdf",
        "figures/convergence.svg.bak",
        "external_predictions.csv",
        ".lock",
        f"folds/{'0' * 32}.npz",
    )
    shutil.copytree(FIXTURE_DIRECTORY / "study", "study/cohort")
    command_line = f"cross-validate {DATA_FLAGS} {TWO_FOLD_FLAGS} --out study"
    if is_finished:
        assert "--overwrite" in get_cli_error(command_line)
    else:
        Path("study/results.json").unlink()

    run_cli(f"{command_line} --overwrite {is_finished}")
    assert "patients" in Path("study/results.json").read_text()
    assert not Path("study/tables/search.tex").exists()
    assert len(list_names("study/folds")) == (3 if is_finished else 13)
    assert all(path.read_text() == USER_CONTENT for path in user_paths)
    assert Path("study/cohort/results.json").exists()


def test_study_removes_stale_dataset_directories(run_cli, get_cli_error, monkeypatch):
    monkeypatch.setattr("elmtorch.report.write_report", lambda _, directory: directory)
    command = f"compare --networks elm --baselines false {TWO_FOLD_FLAGS} --out . --overwrite"
    run_cli(f"{command} --datasets '{{a: patients.csv, b: patients.csv, c: patients.csv}}'")
    shutil.copytree("a", "backup")
    write_user_files(".", "b/predictions.csv")
    with monkeypatch.context() as patch:
        patch.setattr(executor, "run_fold_jobs", None)  # the error must precede the first fold
        assert "was modified" in get_cli_error(f"{command} --datasets '{{a: patients.csv, b: patients.csv}}'")

    run_cli(f"{command} --datasets patients.csv")
    expected = {"b", "backup", "folds", "patients.csv", "predictions.csv", "results.json", MANIFEST_NAME}
    assert list_names(".") - {"cache"} == expected
    assert list_names("b") == {"predictions.csv"}


def test_fit_in_directory_without_manifest_removes_only_stale_outputs(run_cli, get_cli_error):
    shutil.copytree(FIXTURE_DIRECTORY / "fit", "run")
    (old_fingerprint_path,) = Path("run/checkpoints").glob("seen-*")
    shutil.copy("run/checkpoints/last.ckpt", "run/checkpoints/backup.ckpt")
    run_cli("export --ckpt_path run --out run/model.pt2")
    shutil.copy("run/model.pt2", "run/version1.pt2")
    write_user_files("run", "model.onnx")
    assert "not recorded" in get_cli_error("export --ckpt_path run --overwrite")

    run_cli(f"fit {DATA_FLAGS} --out run --overwrite")
    expected = {MANIFEST_NAME, "checkpoints", "logs", "model.onnx", "model.pt", "version1.pt2"}
    assert list_names("run") == expected
    assert Path("run/checkpoints/backup.ckpt").exists()
    assert not old_fingerprint_path.exists()

    assert "replace the input" in get_cli_error("fit --data.path run/model.pt --out run --overwrite")
    shutil.copy(FIXTURE_DIRECTORY / "classifier.pt", "run/model.pt")
    assert "was modified" in get_cli_error(f"fit {DATA_FLAGS} --out run --overwrite")


def test_predict_in_working_directory_writes_only_prediction_files(run_cli, get_cli_error):
    shutil.copytree(FIXTURE_DIRECTORY / "scans", "scans")
    shutil.copy("scans/lesion/patient_01_view0.png", "single.png")
    command = f"predict --ckpt_path {FIXTURE_DIRECTORY.as_posix()}/wavelet.pt --overwrite"
    initial_names = list_names(".")
    run_cli(f"{command} --data.path scans")
    assert list_names(".") - initial_names == {"predictions.csv", "predictions_by_patient.csv"}
    run_cli(f"{command} --data.path single.png")
    assert list_names(".") - initial_names == {"predictions.csv"}

    sample_path, patient_path = write_user_files(".", "predictions.csv", "predictions_by_patient.csv")
    assert "not recorded" in get_cli_error(f"{command} --data.path single.png")
    assert patient_path.name in get_cli_error(f"{command} --data.path scans --out predictions.csv")
    assert sample_path.read_text() == USER_CONTENT
    run_cli(f"{command} --data.path single.png --out predictions.csv")
    assert sample_path.read_text().startswith("sample,")
    assert patient_path.read_text() == USER_CONTENT

    write_user_files("scans", "labels.csv")
    assert "input directory" in get_cli_error(f"{command} --data.path scans --out scans/labels.csv")


def test_explain_rejects_output_inside_image_directory(get_cli_error):
    shutil.copytree(FIXTURE_DIRECTORY / "scans", "scans")
    command = f"explain --ckpt_path {FIXTURE_DIRECTORY.as_posix()}/wavelet.pt --limit 1 --overwrite"
    for directory in "scans", "scans/maps":
        assert "input" in get_cli_error(f"{command} --data.path scans --out {directory}")
    assert list_names("scans") == {"lesion", "normal"}


@pytest.mark.parametrize("has_manifest", [True, False])
def test_explain_removes_stale_outputs(run_cli, has_manifest):
    shutil.copy(FIXTURE_DIRECTORY / "cohort.csv", "cohort.csv")
    header, first_row, *_ = Path("cohort.csv").read_text().splitlines(keepends=True)
    Path("single_row.csv").write_text(header + first_row)
    command = (
        f"explain --ckpt_path {FIXTURE_DIRECTORY.as_posix()}/classifier.pt --limit 2 --out out --overwrite"
    )
    run_cli(f"{command} --data.path cohort.csv")
    assert {"importance.csv", "effects.csv"} < list_names("out")
    if not has_manifest:
        Path("out", MANIFEST_NAME).unlink()
        Path("out/effects.png").unlink()  # without rendering, it has no PNG signature
    write_user_files("out", "1_photo.png")

    run_cli(f"{command} --data.path single_row.csv")
    assert list_names("out") == {MANIFEST_NAME, "contributions.csv", "1_photo.png"}
