"""Write a balanced table of normal and demented subjects, with one slice for each subject.

Usage: python benchmarks/alzheimer_subset.py alzheimer-mri/subjects.csv runs/alzheimer/subset.csv

The input lists the path, label, subject and slice of each image. Pass the output to --data.path.
"""

import argparse
from pathlib import Path

import pandas as pd

from elmtorch.utils.csv import write_csv


def select_balanced_subset(slices: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Select the middle slice of equally many normal and demented subjects."""
    distances = (slices["slice"] - slices["slice"].median()).abs()
    subjects = slices.assign(distance=distances).sort_values(["distance", "slice"]).drop_duplicates("subject")
    subjects["label"] = (subjects["label"] == "NonDemented").map({True: "normal", False: "demented"})
    class_size = subjects["label"].value_counts().min()
    subset = subjects.sort_values("subject").groupby("label").sample(class_size, random_state=seed)
    return subset.sort_values("subject")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("subjects", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} already exists")
    subset = select_balanced_subset(pd.read_csv(arguments.subjects), arguments.seed)
    paths = [str(arguments.subjects.parent.resolve() / path) for path in subset["path"]]
    rows = zip(paths, subset["label"], subset["subject"], strict=True)
    write_csv(arguments.out, ["path", "label", "subject"], rows)
    print(f"Wrote {len(subset)} subjects to {arguments.out}")


if __name__ == "__main__":
    main()
