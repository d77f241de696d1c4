"""The section "TRIPOD+AI": where the report addresses each item, and what only the author can supply.

The numbering is that of Collins et al. (2024), BMJ 385:e078378. The descriptions are paraphrases.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from elmtorch.evaluation.results import Results
from elmtorch.report.blocks import Chapter, TextBlock
from elmtorch.report.sections.base import OptionalBlocks
from elmtorch.report.tables import Link, ReportColumn, ReportTable

REPORTED = "Reported"
PARTLY_REPORTED = "Partly reported"
AUTHOR_SUPPLIES = "Author must supply"
NOT_APPLICABLE = "Not applicable"


class ChecklistItem(NamedTuple):
    """One item or subitem.

    Attributes:
        number: Its number in the statement.
        description: What a paper must report.
        sections: The titles of the sections that address it, where they exist.
        remainder: What the author must add to those sections.
        scope: The kind of study to which it is limited, if any.
    """

    number: str
    description: str
    sections: tuple[str, ...] = ()
    remainder: str = ""
    scope: Literal["development", "validation"] | None = None


_DATA = ("Data",)
_METHODS = ("Methods",)
CHECKLIST_ITEMS = [
    ChecklistItem("1", "A title that names the type of study, the population and the outcome"),
    ChecklistItem("2", "An abstract that follows the separate checklist for abstracts"),
    ChecklistItem("3a", "The clinical problem, why a model is needed, and earlier models"),
    ChecklistItem("3b", "For whom the model is meant, who will use it, and at what step of care"),
    ChecklistItem("3c", "Inequalities in health that are known in this setting"),
    ChecklistItem("4", "The aims: development, validation or both"),
    ChecklistItem("5a", "Where each data set came from, why it was chosen, and whom it represents"),
    ChecklistItem("5b", "When recruitment began and ended, and when follow-up ended"),
    ChecklistItem("6a", "The level of care, and how many centers took part and where"),
    ChecklistItem("6b", "Who was included and who was excluded"),
    ChecklistItem("6c", "Treatments that patients had, and how the analysis dealt with them"),
    ChecklistItem("7", "How the data was cleaned and checked", _DATA, "Earlier steps; differences by group"),
    ChecklistItem("8a", "The outcome and its horizon", _DATA, "How, when and why it was assessed, by group"),
    ChecklistItem("8b", "Who judged the outcome, if that took judgment"),
    ChecklistItem("8c", "Blinding of those who judged the outcome"),
    ChecklistItem(
        "9a", "How the candidate predictors were chosen", ("Data", "Features"), "The reasons", "development"
    ),
    ChecklistItem("9b", "What each predictor is", _DATA, "Units, method and time of measurement; blinding"),
    ChecklistItem("9c", "Who measured the predictors, if that took judgment"),
    ChecklistItem("10", "Why the study is large enough", ("Sample size",), "How its size was decided"),
    ChecklistItem("11", "What was done about missing values", ("Data", "Methods"), "Why data is missing"),
    ChecklistItem("12a", "Which samples served to fit and which to test", _METHODS, scope="development"),
    ChecklistItem("12b", "Coding and scaling of the predictors", _METHODS, scope="development"),
    ChecklistItem(
        "12c", "The models, their tuning and internal validation", _METHODS, "Why these models", "development"
    ),
    ChecklistItem("12d", "How variation between centers was analyzed", ("Sites",)),
    ChecklistItem(
        "12e", "The measures and plots of performance", ("Methods", "Curves"), "Why these measures"
    ),
    ChecklistItem("12f", "How the model was updated after validation, if it was", scope="validation"),
    ChecklistItem("12g", "How the validated predictions were computed", _METHODS, scope="validation"),
    ChecklistItem("13", "Any correction for class imbalance", _METHODS, "The reason, or that there was none"),
    ChecklistItem("14", "What was done about fairness", ("Subgroups",), "Why these groups; any mitigation"),
    ChecklistItem(
        "15", "What the model outputs, and any threshold", ("Results",), "Why that threshold", "development"
    ),
    ChecklistItem("16", "How setting, eligibility and measurements differ between fitting and testing"),
    ChecklistItem("17", "Approval by an ethics committee, and consent or its waiver"),
    ChecklistItem("18a", "Who paid for the study, and what part they had in it"),
    ChecklistItem("18b", "The authors' competing interests"),
    ChecklistItem("18c", "Where to find the protocol, if there is one"),
    ChecklistItem("18d", "The registry entry, if there is one"),
    ChecklistItem("18e", "Whether and how others can get the data"),
    ChecklistItem("18f", "Whether and how others can get the code", _METHODS, "Where your scripts are"),
    ChecklistItem("19", "What part patients or the public had in the study, if any"),
    ChecklistItem("20a", "The flow of patients, with outcomes", _DATA, "Exclusions before the data was read"),
    ChecklistItem("20b", "The patients' characteristics", _DATA, "Dates, treatments and other demographics"),
    ChecklistItem(
        "20c", "Validation patients beside development patients", _DATA, "The comparison", "validation"
    ),
    ChecklistItem(
        "21",
        "Patients and events in each analysis",
        ("Data", "Sites", "Subgroups"),
        "Numbers used for tuning",
    ),
    ChecklistItem(
        "22", "The model itself, in a form that others can use, and its terms", scope="development"
    ),
    ChecklistItem("23a", "Performance with intervals, also in subgroups", ("Results", "Curves", "Subgroups")),
    ChecklistItem("23b", "How performance varied between centers, if examined", ("Sites",)),
    ChecklistItem("24", "The updated model and its performance, if there is one", scope="validation"),
    ChecklistItem("25", "What the results mean, also for fairness and beside earlier studies"),
    ChecklistItem("26", "Limitations, and how they could affect the results"),
    ChecklistItem("27a", "What to do in practice with a poor or absent input", scope="development"),
    ChecklistItem("27b", "What users must do and know to apply the model", scope="development"),
    ChecklistItem("27c", "What research should follow"),
]
_SUBGROUP_ITEM_NUMBER = "23a"


def build_checklist_section(results: Results, chapters: Sequence[Chapter]) -> OptionalBlocks:
    """Build the section.

    Args:
        results: The results on one data set.
        chapters: Its chapter, and that of its external validation if it has one.
    """
    has_development = results.development is None
    chapters_by_scope = {
        None: chapters,
        "development": chapters[:1] if has_development else [],
        "validation": chapters[1:] if has_development else chapters,
    }
    statuses = []
    remainders = []
    link_lists = []
    for item in CHECKLIST_ITEMS:
        scope_chapters = chapters_by_scope[item.scope]
        links = [
            Link(title if chapter is chapters[0] else f"{title} (external)", chapter.get_anchor(title))
            for chapter in scope_chapters
            for title in item.sections
            if title in chapter.sections
        ]
        remainder = item.remainder if links else ""
        if item.number == _SUBGROUP_ITEM_NUMBER and "Subgroups" not in chapters[0].sections:
            remainder = "Key subgroups"
        if links:
            statuses.append(PARTLY_REPORTED if remainder else REPORTED)
        else:
            statuses.append(AUTHOR_SUPPLIES if scope_chapters else NOT_APPLICABLE)
        remainders.append(remainder)
        link_lists.append(links)

    columns = [
        ReportColumn("Item", [item.number for item in CHECKLIST_ITEMS]),
        ReportColumn("Topic", [item.description for item in CHECKLIST_ITEMS]),
        ReportColumn("Status", statuses),
        ReportColumn(
            "Section", [", ".join(link.text for link in links) for links in link_lists], links=link_lists
        ),
        ReportColumn("Author must add", remainders),
    ]
    sentence = (
        f"Of the {len(statuses)} subitems, this report covers {statuses.count(REPORTED)} and part of "
        f"{statuses.count(PARTLY_REPORTED)}. The author must supply {statuses.count(AUTHOR_SUPPLIES)}."
    )
    caption = (
        "Paraphrased from Collins et al. (2024), BMJ 385:e078378. A journal needs the official form, with "
        "the "
        "pages of the manuscript."
    )
    return [
        TextBlock("prose", "", [sentence]),
        ReportTable("tripod", "TRIPOD+AI checklist", columns, caption, is_collapsed=True),
    ]
