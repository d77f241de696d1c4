"""A buffer of held-out scores that keeps an incrementally trained model calibrated without its rows."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from elmtorch.rows import Rows
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.seeding import create_generator

MAX_BUFFERED_SCORES = 5000  # enough for a calibration
PROBE_ROW_COUNT = 256  # enough to estimate the drift of the central quantiles of the scores


class ScoreBuffer:
    """The latest held-out scores of each stratum, so that a run of one class cannot evict the others.

    An update changes the scale of a network's scores. The change is measured on synthetic probe rows, drawn
    from each stratum's mean and covariance, and applied to the buffered scores.

    Args:
        held_out: The initial data, with ``[rows, outputs]`` held-out scores as features.
        sample: The preprocessed training data, which the probe rows imitate.
        seed: Seed of the probe rows.
    """

    def __init__(self, held_out: PreprocessedData, sample: PreprocessedData, seed: int) -> None:
        self._buffer = _create_entries(held_out, held_out.features)
        self._probe_features = _draw_probe_features(sample, create_generator(seed))
        # These two cover all rows that were ever scored, including the evicted ones.
        self._group_count = held_out.group_count
        self._stratum_weights = _sum_weights_by_stratum(self._buffer)

    def add_rows(
        self, rows: Rows, preprocess: Callable[[Rows], PreprocessedData], network: nn.Module
    ) -> None:
        """Score new rows, and evict the oldest scores of each full stratum.

        Args:
            rows: Rows of groups that ``network`` was not trained on.
            preprocess: Converts rows to the network's inputs and targets.
            network: The current network.
        """
        strata = self._buffer.outcome.get_strata(rows.targets.numpy(force=True))
        for stratum_rows in _split_by_stratum(rows, strata):
            data = preprocess(stratum_rows[-MAX_BUFFERED_SCORES:])
            scores = network(data.features)
            # An unseen class scores exactly 0. A label that equals the mean has a target of 0.
            has_known_class = (scores * data.targets).any(dim=1) | ~data.targets.any(dim=1)
            entries = _create_entries(data, scores)[has_known_class]
            if not len(entries):
                continue
            self._buffer = PreprocessedData.concatenate([self._buffer, entries])
            self._group_count += data.group_count
            for stratum, weight in _sum_weights_by_stratum(entries).items():
                self._stratum_weights[stratum] = self._stratum_weights.get(stratum, 0) + weight
        subsets = _split_by_stratum(self._buffer, self._buffer.get_strata())
        capacity = math.ceil(MAX_BUFFERED_SCORES / len(subsets))
        self._buffer = PreprocessedData.concatenate([subset[-capacity:] for subset in subsets])

    def correct_drift(self, previous_network: nn.Module, network: nn.Module) -> None:
        """Shift the buffered scores by quantile mapping between two networks' scores of the probe rows.

        Args:
            previous_network: The network that the buffered scores correspond to.
            network: The updated network.
        """
        previous_quantiles = self._compute_probe_quantiles(previous_network)
        shifts = self._compute_probe_quantiles(network) - previous_quantiles
        output_scores = self._buffer.features.T.numpy(force=True)
        corrected_scores = [
            scores + np.interp(scores, previous_quantiles[output_index], shifts[output_index])
            for output_index, scores in enumerate(output_scores)
        ]
        features = self._buffer.features.new_tensor(np.array(corrected_scores).T)
        self._buffer = replace(self._buffer, features=features)

    def get_held_out_scores(self) -> PreprocessedData:
        """Return the buffered scores, weighted to have the stratum proportions of all scored rows."""
        buffered_weights = _sum_weights_by_stratum(self._buffer)
        strata = self._buffer.get_strata().tolist()
        factors = [self._stratum_weights[stratum] / buffered_weights[stratum] for stratum in strata]
        weights = self._buffer.get_weights()
        weights = weights * weights.new_tensor(factors)
        # Calibration uses only the number of groups, so the rows are assigned to them arbitrarily.
        row_count = len(weights)
        group_count = min(self._group_count, row_count)
        groups = torch.arange(row_count, device=weights.device) * group_count // row_count
        return replace(self._buffer, weights=weights, groups=groups)

    def _compute_probe_quantiles(self, network: nn.Module) -> np.ndarray:
        """Return the ``[outputs, probes]`` scores of the probe rows, sorted for each output."""
        return network(self._probe_features).sort(dim=0).values.T.numpy(force=True)


def _create_entries(data: PreprocessedData, scores: Tensor) -> PreprocessedData:
    return replace(data, features=scores, groups=None, weights=data.get_weights())


def _split_by_stratum[RowsT: Rows](rows: RowsT, strata: np.ndarray) -> list[RowsT]:
    return [rows[strata == stratum] for stratum in np.unique(strata)]


def _sum_weights_by_stratum(data: PreprocessedData) -> dict[int, float]:
    strata = data.get_strata()
    totals = np.bincount(strata, data.get_weights().numpy(force=True))
    return {stratum: totals[stratum] for stratum in np.unique(strata).tolist()}


def _draw_probe_features(sample: PreprocessedData, generator: torch.Generator) -> Tensor:
    """Draw the same number of rows from a Gaussian with the mean and covariance of each stratum."""
    subsets = _split_by_stratum(sample, sample.get_strata())
    probes_per_stratum = math.ceil(PROBE_ROW_COUNT / len(subsets))
    probes = []
    for subset in subsets:
        draws = torch.randn(probes_per_stratum, len(subset), generator=generator).to(subset.features)
        coefficients = draws * subset.normalized_weights.sqrt()
        mean = subset.normalized_weights @ subset.features
        probes.append(mean + coefficients @ (subset.features - mean))
    return torch.cat(probes)
