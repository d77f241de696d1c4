"""Permutation importance of a table's columns."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from elmtorch.classifier import Classifier
from elmtorch.explain.incremental import compute_perturbed_outputs
from elmtorch.utils.errors import InputError
from elmtorch.utils.parallel import map_in_threads

if TYPE_CHECKING:
    import pandas as pd

MAX_LOSS_ROW_COUNT = 2**16  # scored at once; a survival loss holds a curve for each row


@torch.no_grad()
def column_importance(
    classifier: Classifier, features: Tensor, labels: np.ndarray | Tensor, repeats: int = 10, seed: int = 0
) -> pd.DataFrame:
    """Measure the increase in loss when each original column is permuted across the rows.

    The loss is the log loss, the squared error or the integrated Brier score, depending on the outcome.

    Args:
        classifier: A model of a table.
        features: ``[rows, columns]`` held-out rows. On training rows, a column that the model overfits
            appears important. A categorical column is one column of codes.
        labels: The rows' labels, encoded as in ``Samples``.
        repeats: Number of permutations of each column.
        seed: Seed of the permutations.

    Returns:
        A table of ``column``, ``importance`` (the mean increase) and ``spread`` (its standard deviation over
        the permutations), in descending order of importance.
    """
    import pandas as pd

    if classifier.extractor is not None and not classifier.schema.is_fused:
        raise InputError("This model takes images, which have no columns. Explain it with a heat map.")
    if repeats < 2 or len(features) < 2:
        raise InputError(
            "Importance needs at least 2 labelled rows and at least 2 repeats; "
            f"got {len(features)} row(s) and repeats={repeats}."
        )
    if len(labels) != len(features):
        raise InputError(
            f"features and labels must have equal lengths; got {len(features)} rows but {len(labels)} labels."
        )
    features = features.to(classifier.support.device)
    labels = np.array(labels.tolist())
    names = [column.name for column in classifier.schema.columns]
    names = names or [f"x{index}" for index in range(features.shape[1])]

    generator = np.random.default_rng(seed)
    permutations = torch.tensor(np.array([generator.permutation(len(features)) for _ in range(repeats)]))
    column_indices = classifier.support[: len(names)].nonzero()[:, 0]

    def compute_loss_increases(permutation: Tensor) -> np.ndarray:
        outputs = compute_perturbed_outputs(
            classifier, features, features[permutation], column_indices, is_cumulative=False
        )
        batches = outputs.split(max(1, MAX_LOSS_ROW_COUNT // len(features)))
        losses = np.concatenate([_compute_mean_losses(classifier, batch, labels) for batch in batches])
        return losses[1:] - losses[0]

    loss_increases = np.zeros((len(names), repeats))
    increases_by_repeat = map_in_threads(compute_loss_increases, permutations, features.device)
    loss_increases[column_indices.tolist()] = np.stack(increases_by_repeat, axis=1)

    table = pd.DataFrame({"column": names})
    table["importance"] = loss_increases.mean(axis=1)
    table["spread"] = loss_increases.std(axis=1, ddof=1)
    return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)


def _compute_mean_losses(classifier: Classifier, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
    """Return the mean loss of each copy's ``[copies, rows, outputs]`` outputs, which share ``labels``."""
    answers = classifier.outcome.answer(outputs.flatten(0, 1), classifier.calibration)
    predictions = {name: values.numpy(force=True) for name, values in answers.items()}
    losses = classifier.outcome.losses(np.concatenate([labels] * len(outputs)), predictions)
    return losses.reshape(len(outputs), -1).mean(axis=1)
