"""The sections of the report.

Each ``build_*_section`` function returns a section's blocks, in which None stands for a block that does not
apply. The blocks that depend on the outcome come from a subclass of ``Sections``.
"""

from elmtorch.outcomes import Classes, Multilabel, Ordinal, Outcome, Regression, Survival
from elmtorch.report.sections.base import Sections
from elmtorch.report.sections.classes import ClassificationSections
from elmtorch.report.sections.multilabel import MultilabelSections
from elmtorch.report.sections.ordinal import OrdinalSections
from elmtorch.report.sections.regression import RegressionSections
from elmtorch.report.sections.survival import SurvivalSections

SECTIONS: dict[type, type[Sections]] = {
    Outcome: Sections,
    Classes: ClassificationSections,
    Multilabel: MultilabelSections,
    Ordinal: OrdinalSections,
    Regression: RegressionSections,
    Survival: SurvivalSections,
}


def get_outcome_sections(outcome: Outcome) -> Sections:
    """Return the ``Sections`` that is registered for an outcome's class, or for its nearest base class.

    Args:
        outcome: The outcome of the data set.
    """
    outcome_class = next(base for base in type(outcome).__mro__ if base in SECTIONS)
    return SECTIONS[outcome_class]()
