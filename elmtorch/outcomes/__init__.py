"""The prediction tasks: classes, ordered grades, several labels, regression and survival analysis."""

from elmtorch.outcomes.base import OUTCOMES, HeldOutScores, NamedTensors, Outcome
from elmtorch.outcomes.classes import Classes
from elmtorch.outcomes.multilabel import Multilabel
from elmtorch.outcomes.ordinal import Ordinal
from elmtorch.outcomes.regression import Regression
from elmtorch.outcomes.survival import Survival

__all__ = [
    "OUTCOMES",
    "Classes",
    "HeldOutScores",
    "Multilabel",
    "NamedTensors",
    "Ordinal",
    "Outcome",
    "Regression",
    "Survival",
]
