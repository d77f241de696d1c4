"""Shapley values of a table's columns, by permutation sampling."""

import numpy as np
import torch
from torch import Tensor

from elmtorch.classifier import Classifier
from elmtorch.explain.base import validate_tabular_model
from elmtorch.explain.incremental import compute_perturbed_outputs
from elmtorch.utils.errors import InputError
from elmtorch.utils.parallel import map_in_threads

MAX_PERMUTATION_COUNT = 32  # for each row; more barely change the estimate
TARGET_EVALUATION_COUNT = 4000  # for each row; a wide table gets fewer permutations to stay near it


@torch.no_grad()
def contributions(
    classifier: Classifier, features: Tensor, typical: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute each column's Shapley value for each row, relative to a reference row.

    The explained value is the log-odds (of the positive class, or else of the most probable class), the
    regression target or the risk. A row's Shapley values sum to its explained value minus the reference
    row's. They are averaged over random permutations of the columns and their reversals, which is exact if
    at most two columns interact.

    Args:
        classifier: A model of a table.
        features: ``[rows, columns]`` rows to explain.
        typical: ``[columns]`` reference row. The default is the training rows' medians and modes.

    Returns:
        The ``[rows, columns]`` Shapley values, and the ``[rows]`` explained values of the reference row.
    """
    validate_tabular_model(classifier)
    column_indices = classifier.support.nonzero()[:, 0]
    column_count = len(column_indices)
    reference_row = classifier.calibration.get("typical") if typical is None else typical
    if reference_row is None:
        raise InputError("This model was saved without a typical patient. Fit it again, or pass typical=.")
    features = features.to(classifier.slope)
    reference_row = reference_row.to(classifier.slope)

    row_outputs = classifier.from_features(features)
    reference_output = classifier.from_features(reference_row[None])
    reference_rows = reference_row.expand_as(features)

    def compute_marginal_contributions(ranks: Tensor) -> Tensor:
        """Follow one path from the reference row to each explained row, one column at each step."""
        step_columns = column_indices[ranks.argsort()]
        outputs = compute_perturbed_outputs(
            classifier, reference_rows, features, step_columns, is_cumulative=True
        )
        # The ends are the model's own outputs, so that rounding along the path cancels in a row's sum.
        outputs[0] = reference_output
        outputs[-1] = row_outputs
        return _compute_explained_values(classifier, outputs, row_outputs).diff(dim=1)[:, ranks]

    shapley_values = torch.zeros_like(features)
    if len(features) == 0:
        return shapley_values.cpu(), features.new_zeros(0).cpu()
    all_ranks = _sample_column_ranks(column_count).to(features.device)
    marginal_contributions = map_in_threads(compute_marginal_contributions, all_ranks, features.device)
    shapley_values[:, column_indices] = torch.stack(marginal_contributions).mean(dim=0)
    reference_outputs = reference_output.expand_as(row_outputs)[None]
    reference_values = _compute_explained_values(classifier, reference_outputs, row_outputs)[:, 0]
    return shapley_values.cpu(), reference_values.cpu()


def _compute_explained_values(classifier: Classifier, outputs: Tensor, row_outputs: Tensor) -> Tensor:
    """Return ``[rows, copies]`` values for ``[copies, rows, outputs]``. Each row selects its own class."""
    compute_value = classifier.outcome.compute_explained_value
    return torch.stack(list(map(compute_value, outputs.unbind(dim=1), row_outputs[:, None], strict=True)))


def _sample_column_ranks(column_count: int) -> Tensor:
    """Return each column's rank, ``[permutations, columns]``, in random permutations and their reversals."""
    permutation_count = min(MAX_PERMUTATION_COUNT, TARGET_EVALUATION_COUNT // column_count)
    pair_count = max(permutation_count // 2, 1)
    generator = np.random.default_rng(0)
    ranks = torch.tensor(np.array([generator.permutation(column_count) for _ in range(pair_count)]))
    return torch.cat([ranks, column_count - 1 - ranks])
