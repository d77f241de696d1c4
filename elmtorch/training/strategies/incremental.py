"""Incremental updates of a closed-form model's readouts, from sufficient statistics."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor

from elmtorch.classifier import Classifier
from elmtorch.functional.incremental import (
    BATCH_ROW_COUNT,
    BLOCK_ROW_COUNT,
    BasisBatch,
    GramAccumulator,
    QRAccumulator,
    accumulate_batches,
)
from elmtorch.networks import ELM, Forest, Network
from elmtorch.rows import Rows
from elmtorch.training.calibration import calibrate_classifier
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.preprocessing import Preprocessor
from elmtorch.training.strategies.closed_form import Solution
from elmtorch.training.strategies.readouts import StackMember
from elmtorch.training.strategies.score_buffer import ScoreBuffer
from elmtorch.training.strategies.trees import LeafSums
from elmtorch.training.validation import validate_rows
from elmtorch.utils.devices import enter_fit_mode
from elmtorch.utils.parallel import map_in_threads

MAX_BLOCK_VALUES = 2**23  # bounds the preprocessed features that are in memory at once
MAX_NODES_PER_ROW_FOR_GRAM = 2  # for a wider layer, a QR factor is much smaller than the Gram matrix


class IncrementalLearner:
    """Keeps the preprocessing, hidden layers and stacking weights of a solution, and updates its readouts.

    It stores sufficient statistics instead of the rows.

    Args:
        preprocessor: The fitted preprocessor.
        solution: The model that was fitted on ``sample``.
        sample: The data that the hyperparameters were selected on.
        held_out: That data with held-out scores as features, or None if the model is not calibrated.
        get_batches: Returns all training rows so far, each time it is called.
        all_reduce: Merges this process's statistics with those of other processes.
    """

    @torch.no_grad()
    def __init__(
        self,
        preprocessor: Preprocessor,
        solution: Solution,
        sample: PreprocessedData,
        held_out: PreprocessedData | None,
        get_batches: Callable[[], Iterable[Rows]],
        all_reduce: Callable,
    ) -> None:
        self._preprocessor = preprocessor
        self._recipe = preprocessor.plan.recipe
        self._solution = deepcopy(solution)
        self._solution.held_out_scores = solution.held_out_scores[:0].clone()  # store no per-row values
        self._score_buffer = None
        if held_out is not None:
            self._score_buffer = ScoreBuffer(held_out, sample, self._recipe.random_state)
        self._known_groups = sample.features.new_zeros(0, dtype=torch.long)
        self._repeated_row_fraction = 1 - sample.group_count / len(sample)
        self._sample_total_weight = sample.get_weights().sum()

        self._statistics: list[Any]
        if preprocessor.plan.readout == "pseudo_inverse":
            network = solution.build_network()
            if isinstance(network, ELM):  # an ELM solves the readouts of all its members as one batch
                self._solution.members = [StackMember(network)]
            self._statistics = []
            for member in self._solution.members:
                get_basis_batches = partial(self._iter_basis_batches, member.network, get_batches)
                self._statistics.append(accumulate_batches(get_basis_batches, all_reduce=all_reduce))
        else:
            self._statistics = [
                _create_statistics(member.network, len(sample)) for member in solution.members
            ]
            self._accumulate_batches(get_batches())
            self._statistics = [all_reduce(statistics) for statistics in self._statistics]

    @enter_fit_mode()
    @torch.no_grad()
    def update(self, rows: Rows) -> None:
        """Solve the readouts on additional rows and all previous ones.

        Args:
            rows: The additional rows, before preprocessing.
        """
        rows = validate_rows(rows)
        weights = rows.get_weights()
        previous_network = self._solution.build_network()
        previous_weight = self._total_weight
        if rows.groups is None:
            is_new_group = torch.ones_like(weights, dtype=torch.bool)
        else:
            is_new_group = ~torch.isin(rows.groups, self._known_groups)
        if self._score_buffer is not None and is_new_group.any():
            # New groups are held out until this update, so their scores keep the calibration current.
            self._score_buffer.add_rows(rows[is_new_group], self._preprocessor.transform, previous_network)
        self._preprocessor.update_statistics(rows)
        self._accumulate_batches([rows])
        # New groups justify a relatively weaker ridge. More rows of known groups do not.
        ridge_factor = 1 + weights[~is_new_group].sum() / (previous_weight + weights[is_new_group].sum())
        self._solve_readouts(ridge_factor, previous_network)

    @torch.no_grad()
    def refit_on_all_rows(self) -> None:
        """Replace the readouts of the sample by those of all rows."""
        # As in ``update``, the ridge grows only with the rows that repeat a group.
        ridge_factor = (self._total_weight / self._sample_total_weight) ** self._repeated_row_fraction
        self._solve_readouts(ridge_factor, self._solution.build_network())

    @enter_fit_mode()
    def classifier(self) -> Classifier:
        """Return the current model, calibrated as the recipe specifies."""
        classifier = self._preprocessor.build_classifier(self._solution.build_network())
        if self._score_buffer is not None:
            calibrate_classifier(classifier, self._recipe, self._score_buffer.get_held_out_scores())
        return classifier

    @property
    def _total_weight(self) -> Tensor:
        return self._statistics[0].total_weight

    def _accumulate_batches(self, batches: Iterable[Rows]) -> None:
        for block in self._iter_blocks(batches):
            jobs = [
                partial(_accumulate_block, member, statistics, block)
                for member, statistics in zip(self._solution.members, self._statistics, strict=True)
            ]
            map_in_threads(call, jobs, block.features.device)

    def _solve_readouts(self, ridge_factor: Tensor, previous_network: Network) -> None:
        """Solve each readout from its statistics. Only automatically selected ridges are rescaled."""
        for member, statistics in zip(self._solution.members, self._statistics, strict=True):
            network = member.network
            if member.ridges is None:  # a pseudo-inverse for each of the network's averaged members
                network.set_readout(statistics.solve() / network.arguments.get("members", 1))
                continue
            if self._recipe.ridge is None:
                member.ridges = member.ridges * ridge_factor
            if isinstance(network, Forest):
                self._solution.target_mean = statistics.fit_leaf_values(network, member.ridges)
            else:
                assert member.ridge_weights is not None
                readout, bias = statistics.solve_ridge_mixture(
                    member.ridges[None], member.ridge_weights[None]
                )
                network.set_readout(readout, bias)
                self._solution.target_mean = statistics.target_mean
        if self._score_buffer is not None:
            self._score_buffer.correct_drift(previous_network, self._solution.build_network())

    def _iter_blocks(self, batches: Iterable[Rows]) -> Iterator[PreprocessedData]:
        """Yield the rows as preprocessed blocks of bounded size, and record their groups."""
        block_size = max(min(BLOCK_ROW_COUNT, MAX_BLOCK_VALUES // self._solution.input_count), 1)
        for rows in batches:
            if rows.groups is not None:
                self._known_groups = torch.cat([self._known_groups, rows.groups]).unique()
            for block in rows.iter_batches(block_size):
                chunks = map_in_threads(
                    self._preprocessor.transform, block.iter_batches(BATCH_ROW_COUNT), block.features.device
                )
                yield PreprocessedData.concatenate(chunks)

    def _iter_basis_batches(
        self, network: Network, get_batches: Callable[[], Iterable[Rows]]
    ) -> Iterator[BasisBatch]:
        for block in self._iter_blocks(get_batches()):
            yield BasisBatch(network.member_bases, block.features, block.targets, block.weights)


def _create_statistics(network: Network, row_count: int) -> LeafSums | QRAccumulator | GramAccumulator:
    if isinstance(network, Forest):
        return LeafSums()
    if network.readout.in_features > MAX_NODES_PER_ROW_FOR_GRAM * row_count:
        return QRAccumulator()
    return GramAccumulator()


def _accumulate_block(member: StackMember, statistics: Any, block: PreprocessedData) -> None:
    network = member.network
    if member.input_indices is not None:
        block = replace(block, features=block.features[:, member.input_indices])
    if isinstance(network, Forest):
        for chunk in block.iter_batches(BATCH_ROW_COUNT):
            statistics.add(network, network.find_leaves(chunk.features), chunk.targets, chunk.get_weights())
    else:
        statistics.add(BasisBatch(network.member_bases, block.features, block.targets, block.weights))
