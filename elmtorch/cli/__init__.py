"""The ``elmtorch`` command-line interface."""

from elmtorch.cli.main import main, run_program

__all__ = ["main", "run_program"]
