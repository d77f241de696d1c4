"""Partial dependence. Friedman (2001), Annals of Statistics 29, 1189-1232."""

import torch
from torch import Tensor

from elmtorch.classifier import Classifier
from elmtorch.explain.base import MAX_BATCH_VALUE_COUNT, validate_tabular_model

MAX_GRID_SIZE = 21  # for a numeric column; enough for a smooth curve
TAIL_FRACTION = 0.025  # left out of the grid at each end, so that outliers do not stretch it
MAX_ROW_COUNT = 300  # averaged at each grid value; more barely change the mean


@torch.no_grad()
def effect(classifier: Classifier, features: Tensor, column: int) -> tuple[Tensor, Tensor]:
    """Compute the partial dependence of a model's output on one column.

    Args:
        classifier: A model of a table.
        features: ``[rows, columns]`` rows over which the output is averaged.
        column: Index of the column.

    Returns:
        The ``[grid]`` values of the column, and the ``[grid, outputs]`` mean output at each value.
    """
    validate_tabular_model(classifier)
    features = features.to(classifier.slope)
    values = features[:, column]
    values = values[~values.isnan()]
    grid = values.unique()
    if len(grid) > MAX_GRID_SIZE and classifier.schema.columns[column].categories is None:
        levels = torch.linspace(TAIL_FRACTION, 1 - TAIL_FRACTION, MAX_GRID_SIZE)
        grid = values.quantile(levels.to(values)).unique()

    stride = len(features) // MAX_ROW_COUNT + 1
    rows = features[::stride]

    def compute_mean_outputs(grid_values: Tensor) -> Tensor:
        tables = rows.repeat(len(grid_values), 1, 1)
        tables[..., column] = grid_values[:, None]
        outputs = classifier.from_features(tables.flatten(0, 1))
        return outputs.view(len(grid_values), len(rows), outputs.shape[1]).mean(dim=1)

    batches = grid.split(max(MAX_BATCH_VALUE_COUNT // max(rows.numel(), 1), 1))
    return grid.cpu(), torch.cat([compute_mean_outputs(batch) for batch in batches]).cpu()
