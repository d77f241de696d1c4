"""Output files of commands: a run locks its path, records what it writes, and replaces only such files."""

from elmtorch.utils.outputs.inputs import find_input_paths
from elmtorch.utils.outputs.output import Output, open_output_directory, open_output_file

__all__ = ["Output", "find_input_paths", "open_output_directory", "open_output_file"]
