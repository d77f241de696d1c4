"""Tests of the ownership, locking and cleanup of output files."""

import json
import shutil
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elmtorch import InputError
from elmtorch.data import Source
from elmtorch.utils.filesystem import atomic_write, intercept_writes
from elmtorch.utils.outputs import find_input_paths, open_output_directory, open_output_file
from elmtorch.utils.outputs.manifest import MANIFEST_NAME
from elmtorch.utils.outputs.signatures import identify_command

FIXTURE_DIRECTORY = Path(__file__).parent / "formats/3/defaults"
FILE_NAMES = ["a.txt", "b.txt", "sub/c.txt"]


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Change to a temporary directory, and return the path of an output directory within it."""
    monkeypatch.chdir(tmp_path)
    return Path("out")


def write_text(path, text):
    with atomic_write(path) as file:
        file.write(text.encode())


def run_command(directory, names, text="output", command="demo", **options):
    with open_output_directory(directory, command, patterns=["*.txt", "sub/*.txt"], **options) as output:
        output.reserve(*names)
        for name in names:
            write_text(directory / name, text)
        output.remove_stale()


def read_tree(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("*.txt")}


actors = st.sampled_from(["user", "first_command", "second_command"])
file_name_sets = st.sets(st.sampled_from(FILE_NAMES))


@given(st.lists(st.tuples(actors, file_name_sets, st.booleans()), max_size=8))
def test_sequence_of_runs_and_edits_matches_ownership_model(steps):
    owners = {}
    expected = {}
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for index, (actor, names, overwrite) in enumerate(steps):
            text = f"step {index}"
            previous_output_names = {name for name, owner in owners.items() if owner == actor}
            conflicting_names = (names & owners.keys()) - previous_output_names
            if actor == "user":
                for name in names:
                    write_text(directory / name, text)
            elif conflicting_names or (previous_output_names and not overwrite):
                with pytest.raises(InputError):
                    run_command(directory, names, text, actor, overwrite=overwrite)
                names = set()
            else:
                run_command(directory, names, text, actor, overwrite=overwrite)
                for name in previous_output_names:
                    del owners[name]
                    del expected[name]
            owners |= dict.fromkeys(names, actor)
            expected |= dict.fromkeys(names, text)
            assert read_tree(directory) == expected


def test_moved_directory_keeps_its_manifest(directory):
    run_command(directory, FILE_NAMES)
    run_command(directory.rename("moved"), ["a.txt"], "new", overwrite=True)
    assert {path.name for path in Path("moved").iterdir()} == {MANIFEST_NAME, "a.txt"}


def test_user_file_created_during_run_is_not_replaced(directory):
    with open_output_directory(directory, "demo", overwrite=True) as output:
        output.reserve("a.txt")
        (directory / "a.txt").write_text("user")
        with pytest.raises(InputError, match="not recorded"):
            write_text(directory / "a.txt", "output")
    assert read_tree(directory) == {"a.txt": "user"}


@pytest.mark.parametrize("is_renamed", [False, True])
def test_run_killed_before_or_after_rename_leaves_replaceable_file(directory, is_renamed):
    def snapshot_directory(path, temporary_path):
        shutil.copytree(directory, "killed")
        if is_renamed:
            shutil.copy(temporary_path, "killed/a.txt")

    run_command(directory, ["a.txt"], "first")
    with (
        open_output_directory(directory, "demo", overwrite=True) as output,
        intercept_writes(snapshot_directory),
    ):
        output.reserve("a.txt")
        write_text(directory / "a.txt", "second")
    with Path("killed", MANIFEST_NAME).open("a") as manifest:
        manifest.write('{"name": "b.t')  # a truncated entry
    for text in "third", "fourth":
        run_command(Path("killed"), ["a.txt"], text, overwrite=True)
        assert read_tree(Path("killed")) == {"a.txt": text}


@pytest.mark.parametrize("alias", ["out/../out/a.txt", "symlink", "hardlink", "linked_directory/a.txt"])
def test_aliased_input_is_not_replaced_or_removed(directory, alias):
    run_command(directory, ["a.txt"], "input")
    Path("symlink").symlink_to("out/a.txt")
    Path("hardlink").hardlink_to("out/a.txt")
    Path("linked_directory").symlink_to("out")
    with pytest.raises(InputError, match="would replace the input"):
        run_command(directory, ["a.txt"], overwrite=True, inputs=[alias])
    run_command(directory, ["b.txt"], overwrite=True, inputs=[alias])
    assert read_tree(directory) == {"a.txt": "input", "b.txt": "output"}


def test_input_directory_is_protected(directory):
    write_text("scans/labels.csv", "input")
    Path("link").symlink_to("scans")
    with pytest.raises(InputError, match="also an input"):
        run_command(Path("link"), [], inputs=["scans"])
    with (
        pytest.raises(InputError, match="input directory scans"),
        open_output_file("link/labels.csv", "demo", overwrite=True, inputs=["scans"]),
    ):
        pass
    for _ in range(2):  # as with --data.path .
        run_command(directory, ["a.txt"], overwrite=True, inputs=["."])


def test_manifest_cannot_remove_files_outside_the_directory(directory):
    write_text("private/c.txt", "user")
    directory.mkdir()
    (directory / "sub").symlink_to("../private")
    names = ["../private/c.txt", str(Path("private/c.txt").resolve()), "sub/c.txt", "\0", 7]
    entries = [{"name": name, "command": "demo", "sha256": sha256(b"user").hexdigest()} for name in names]
    (directory / MANIFEST_NAME).write_text("\n".join(map(json.dumps, [*entries, [], None])))
    run_command(directory, ["a.txt"], overwrite=True)
    assert Path("private/c.txt").read_text() == "user"


def test_file_lock_applies_to_one_file_and_is_cleaned_up(directory):
    with open_output_file("a.txt", "demo"), open_output_file("b.txt", "demo"):
        write_text("a.txt", "output")
        with pytest.raises(InputError, match="Another run"), open_output_file("b.txt", "demo"):
            pass
    with suppress(KeyboardInterrupt), open_output_directory("new/out", "demo"):
        raise KeyboardInterrupt
    assert list(Path().iterdir()) == [Path("a.txt")]


def test_find_input_paths_returns_all_files_but_only_data_directories(directory):
    for name in "scans/0.png", "outcome/0.png", "weights.pt", "extra.csv":
        write_text(name, "")
    settings = {
        "data": Source(path="scans", target="outcome"),
        "new": [{"a": "extra.csv"}, "~x", "y" * 999, 3],
    }
    settings["data"].images.weights = "weights.pt"
    assert set(map(str, find_input_paths(settings))) == {"scans", "weights.pt", "extra.csv"}


def test_outputs_without_manifest_are_identified_by_content(directory):
    shutil.copytree(FIXTURE_DIRECTORY / "study", directory)
    shutil.copytree(FIXTURE_DIRECTORY / "fit", directory, dirs_exist_ok=True)
    paths = [path for path in directory.rglob("*.*") if not {"folds", "logs"} & set(path.parts)]
    assert len(paths) > 40
    for path in paths:
        name = path.relative_to(directory).as_posix()
        expected_command = "fit" if (FIXTURE_DIRECTORY / "fit" / name).exists() else "study"
        assert identify_command(directory, name) == expected_command
        content = path.read_bytes()
        path.write_text("user")
        assert identify_command(directory, name) is None
        path.write_bytes(content)
