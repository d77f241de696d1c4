"""Tests that the command lines in the documentation and in config file comments are valid."""

import re
import shlex
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[2]
BASH_BLOCK_PATTERN = re.compile(r"^```bash\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND_LINE_PATTERN = re.compile(r"^[# ]*elmtorch (.*)", re.MULTILINE)


def list_documented_command_lines():
    snippets = [path.read_text(encoding="utf-8") for path in PROJECT_ROOT.glob("configs/*.yaml")]
    pages = [PROJECT_ROOT / "README.md", PROJECT_ROOT / "data/README.md", *PROJECT_ROOT.glob("docs/*.md")]
    for page in pages:
        snippets += BASH_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))
    text = "\n".join(snippets).replace("\\\n", "")  # join continuation lines
    return sorted(set(COMMAND_LINE_PATTERN.findall(text)))


@pytest.mark.parametrize("command_line", list_documented_command_lines())
def test_documented_command_parses_without_unused_flags(run_cli, command_line):
    result = run_cli([*shlex.split(command_line, comments=True), "--print_config"])
    assert result.stdout
    assert result.stderr == ""
