"""Time whole commands against another version of elmtorch, which must run on the same libraries.

Usage: python benchmarks/commands.py OTHER_CHECKOUT DATA_FOLDER [NAME ...]

``git worktree add ../baseline e93ff31`` creates such a checkout. DATA_FOLDER holds ``head-ct``.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from timing import make_dataset, measure_seconds, print_header, print_row

CHECKOUT = Path(__file__).resolve().parents[1]


class Command(NamedTuple):
    title: str
    arguments: str
    setup_arguments: str = ""
    repeat_count: int = 3


COMMANDS = {
    "fit": Command("`fit`, 300 x 13", "fit --data.path small.csv"),
    "predict": Command(
        "`predict`, 300 x 13",
        "predict --ckpt_path run --data.path small.csv --out -",
        "fit --data.path small.csv --out run",
        repeat_count=7,
    ),
    "compare": Command("`compare`, 300 x 13", "compare --data.path small.csv"),
    "explain": Command(
        "`explain`, 30 rows x 1,000 columns",
        "explain --ckpt_path run",
        "fit --data.path wide.csv --out run",
        repeat_count=1,
    ),
    "study": Command(
        "`compare --config elm_ssa_study`, head CT",
        "compare --config {checkout}/configs/elm_ssa_study.yaml --data.path {data}/head-ct/labels.csv",
        repeat_count=1,
    ),
}
TABLE_SHAPES = {"small.csv": (300, 13), "wide.csv": (150, 1000)}  # a fifth of the rows is held out


def time_command(command, checkout, data_directory):
    with tempfile.TemporaryDirectory() as directory:
        for name, shape in TABLE_SHAPES.items():
            x, y = make_dataset(*shape)
            table = pd.DataFrame(x.round(3)).add_prefix("marker ").assign(outcome=y)
            table.to_csv(Path(directory, name), index=False)

        def run_command(arguments):
            words = [word.format(checkout=checkout, data=data_directory) for word in arguments.split()]
            subprocess.run(
                [sys.executable, "-m", "elmtorch", *words],
                cwd=directory,
                env=os.environ | {"PYTHONPATH": str(checkout)},
                check=True,
                capture_output=True,
            )

        if command.setup_arguments:
            run_command(command.setup_arguments)
        return measure_seconds(lambda: run_command(command.arguments), repeat_count=1)


def main(other_checkout, data_directory, *names):
    checkouts = CHECKOUT, Path(other_checkout).resolve()
    print_header("Command", "Ours, s", "Other version, s", "Ratio")
    for name in names or COMMANDS:
        command = COMMANDS[name]
        # The versions alternate, so that a change in the machine's speed affects both.
        durations = [
            [time_command(command, checkout, Path(data_directory).resolve()) for checkout in checkouts]
            for _ in range(command.repeat_count)
        ]
        seconds, other_seconds = map(statistics.median, zip(*durations, strict=True))
        print_row(command.title, seconds, other_seconds, f"{other_seconds / seconds:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
