"""Console output that several commands share."""

import shutil
import sys
import textwrap

from elmtorch.data.samples import Samples
from elmtorch.outcomes import Outcome
from elmtorch.report.wording import get_wording


def print_note(message: object) -> None:
    """Print ``message`` to standard error, so that it stays out of piped output."""
    print(f"Note: {message}", file=sys.stderr)


def print_data_summary(samples: Samples) -> None:
    """Print the name, the summary and the warnings of ``samples``."""
    lines = [*samples.summary, *(f"Warning: {warning}" for warning in samples.warnings)]
    if sys.stdout.isatty():
        width = shutil.get_terminal_size().columns - 2
        lines = [textwrap.fill(line, width, subsequent_indent="    ") for line in lines]
    print(samples.name, *(f"  {line}" for line in lines), sep="\n", end="\n\n", flush=True)


def print_scores(title: str, scores: dict[str, float], outcome: Outcome) -> None:
    """Print a table of scores.

    Args:
        title: The line above the table.
        scores: The value of each metric of ``outcome``, by name.
        outcome: The outcome that was scored.
    """
    print(title)
    width = max(len(metric.title) for metric in outcome.fold_metrics.values()) + 2
    for name, metric in outcome.fold_metrics.items():
        print(f"  {metric.title:{width}}{metric.format(scores[name])}")
    print(f"  {get_wording(outcome).describe_metrics()}")
