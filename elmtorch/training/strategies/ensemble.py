"""An ensemble of independent searches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from elmtorch.networks import Network
from elmtorch.training.batching import StrategyRun, advance_runs
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.training.strategies.base import TrainingStrategy, average_networks


class EnsembleStrategy(TrainingStrategy):
    """Steps several strategies in lockstep, and averages their networks.

    Args:
        members: Strategies with the same data and the same number of steps.
    """

    def __init__(self, members: Sequence[TrainingStrategy]) -> None:
        self._members = members
        self.max_steps = members[0].max_steps

    def step(self) -> Tensor:
        return torch.stack([member.step() for member in self._members]).mean()

    @classmethod
    def step_batch(cls, strategies: Sequence[Self], max_step_count: int) -> Tensor:
        (ensemble,) = strategies  # its members form the batches
        runs = [StrategyRun(member) for member in ensemble._members]
        advance_runs(runs, max_step_count)
        # A member that is at its minimum repeats its fitness.
        step_count = max(len(run.history) for run in runs)
        for run in runs:
            if missing_count := step_count - len(run.history):
                run.history += [run.strategy.step().item()] * missing_count
        return torch.tensor([run.history for run in runs], dtype=torch.float64).mean(0)

    def get_best_network(self) -> Network:
        return average_networks([member.get_best_network() for member in self._members])

    def get_initial_network(self) -> Network:
        return self._members[0].get_initial_network()

    def get_held_out_scores(self) -> PreprocessedData:
        member_data = [member.get_held_out_scores() for member in self._members]
        mean_scores = torch.stack([data.features for data in member_data]).mean(0)
        return replace(member_data[0], features=mean_scores)

    @property
    def is_at_minimum(self) -> bool:
        return all(member.is_at_minimum for member in self._members)

    def has_improved(self, history: Sequence[float]) -> bool:
        return any(member.has_improved(history) for member in self._members)

    def count_evaluations(self, step_count: int) -> int:
        return sum(member.count_evaluations(step_count) for member in self._members)

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self._members]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for member, member_state in zip(self._members, state["members"], strict=True):
            member.load_state_dict(member_state)
