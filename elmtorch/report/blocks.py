"""The document model: a report is a list of chapters, whose sections hold text, charts and tables."""

import re
from dataclasses import dataclass
from typing import Literal

from elmtorch.report.figures.base import Chart
from elmtorch.report.tables import ReportTable


@dataclass
class TextBlock:
    """A titled block of text.

    Attributes:
        style: The CSS class. A "verdict" shows its first line as a headline, "warnings" and "facts" are
            bulleted lists, and "prose" has a paragraph for each line.
        title: The heading.
        lines: The text.
    """

    style: Literal["verdict", "warnings", "facts", "prose"]
    title: str
    lines: list[str]


Attachment = Chart | ReportTable  # a block that is also saved as files
Block = TextBlock | Attachment


@dataclass
class Chapter:
    """The report on one data set, or the overview of several.

    Attributes:
        title: The heading.
        subtitle: The line below the heading.
        summary: The blocks above the navigation links.
        sections: The blocks of each section, by section title.
        number: Its position in the report, from 1.
    """

    title: str
    subtitle: str
    summary: list[TextBlock]
    sections: dict[str, list[Block]]
    number: int = 1

    def get_anchor(self, section_title: str = "") -> str:
        """Return the element ID of the section ``section_title``, or by default of the chapter."""
        return "-".join(["part", str(self.number), *re.findall(r"\w+", section_title.lower())])

    @property
    def attachments(self) -> list[Attachment]:
        """The charts and tables of all sections, in page order."""
        blocks = [block for section in self.sections.values() for block in section]
        return [block for block in blocks if not isinstance(block, TextBlock)]
