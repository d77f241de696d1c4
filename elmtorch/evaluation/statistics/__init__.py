"""Confidence intervals, hypothesis tests and verdicts, as pure functions on arrays."""

from elmtorch.evaluation.statistics.hypothesis_tests import (
    Difference,
    corrected_t_test,
    holm,
    paired_auc_test,
    signed_rank_test,
)
from elmtorch.evaluation.statistics.intervals import ALPHA, Interval, auc_interval, corrected_interval
from elmtorch.evaluation.statistics.ranking import Ranking, friedman
from elmtorch.evaluation.statistics.reference import ReferenceComparison, judge_reference
from elmtorch.evaluation.statistics.verdict import Verdict, judge_external, judge_folds, judge_influences

__all__ = [
    "ALPHA",
    "Difference",
    "Interval",
    "Ranking",
    "ReferenceComparison",
    "Verdict",
    "auc_interval",
    "corrected_interval",
    "corrected_t_test",
    "friedman",
    "holm",
    "judge_external",
    "judge_folds",
    "judge_influences",
    "judge_reference",
    "paired_auc_test",
    "signed_rank_test",
]
