"""An existing clinical score as a model: the outcome's linear baseline, fitted on that one column."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from elmtorch.data.samples import Samples
from elmtorch.evaluation.baselines import get_baselines
from elmtorch.evaluation.model_specs import ModelSpec
from elmtorch.outcomes import Outcome, Survival
from elmtorch.utils.errors import InputError

RISK_MARGIN = 1e-3  # a risk is shrunk this far from 0 and 1, so that one rounded to 0 has finite log-odds


def build_score_models(score_names: Sequence[str], outcome_type: type[Outcome]) -> list[ModelSpec]:
    """Return a model for each score column, named after it.

    Args:
        score_names: The score columns.
        outcome_type: The outcome class, whose first baseline is its linear model.
    """
    baselines = list(get_baselines(outcome_type).values())
    if score_names and not baselines:
        raise InputError(f"scores needs a linear baseline, and outcome={outcome_type.name!r} has none.")
    if issubclass(outcome_type, Survival):
        baselines = [{"estimator": "elmtorch.evaluation.cox.ScoreCoxRegression"}]
    return [
        replace(ModelSpec.from_description(baselines[0], name), features=[name], is_score=True)
        for name in dict.fromkeys(score_names)
    ]


def include_score_columns(
    score_names: Sequence[str], features: Sequence[str | int], drop: Sequence[str | int]
) -> dict[str, Any]:
    """Return the changes to a ``Source`` with which its score columns are read.

    Args:
        score_names: The score columns.
        features: The setting ``features``, which is empty if the features are inferred.
        drop: The setting ``drop``.
    """
    changes = {}
    if score_names and features:
        changes["features"] = list(dict.fromkeys([*features, *score_names]))
    if set(score_names) & set(drop):
        changes["drop"] = [name for name in drop if name not in score_names]
    return changes


def convert_risks_to_log_odds(
    samples: Samples, train_indices: np.ndarray, test_features: Tensor
) -> tuple[Samples, Tensor]:
    """Convert a score that is a probability to log-odds, on which a risk model is linear.

    Args:
        samples: The data set, with the score as its only feature.
        train_indices: The training samples. The score is a probability if all theirs lie in [0, 1].
        test_features: The score of the test samples ``[rows, 1]``.

    Returns:
        ``samples`` and ``test_features``, which are unchanged for any other score.
    """
    training_scores = samples.features[train_indices]
    is_numeric = all(column.categories is None for column in samples.schema.columns)
    is_out_of_range = ((training_scores < 0) | (training_scores > 1)).any()
    if is_out_of_range or not is_numeric or "amount" in samples.outcome.label_types:
        return samples, test_features
    return replace(samples, features=_compute_log_odds(samples.features)), _compute_log_odds(test_features)


def list_missing_score_warnings(score_names: Sequence[str], datasets: Sequence[Samples | None]) -> list[str]:
    """Return a warning for each score that some samples lack, which biases the comparison against it.

    Args:
        score_names: The score columns.
        datasets: The development data and the external test set, if there is one.
    """
    warnings = []
    for samples in filter(None, datasets):
        for index, column in enumerate(samples.schema.columns):
            if column.source in score_names and (count := int(samples.features[:, index].isnan().sum())):
                warnings.append(
                    f"The score {column.name!r} is missing for {count:,} of the {len(samples):,} samples of "
                    f"{samples.name}. Those values were imputed, which understates the score's performance."
                )
    return warnings


def _compute_log_odds(risks: Tensor) -> Tensor:
    return torch.logit(RISK_MARGIN + (1 - 2 * RISK_MARGIN) * risks.double().clamp(0, 1))
