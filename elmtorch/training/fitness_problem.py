"""The rows and the loss on which a search ranks its candidates."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from elmtorch.functional.losses import BATCHED_LOSSES, resolve_loss_name
from elmtorch.splits import make_holdout_mask
from elmtorch.training.config import Recipe
from elmtorch.training.preprocessed_data import PreprocessedData
from elmtorch.utils.errors import InputError
from elmtorch.utils.references import is_user_defined, resolve_reference
from elmtorch.utils.stacking import stack_problems

DEFAULT_SEARCH_RIDGE = 0.03  # for sample weights of mean 1; stops a huge readout from fitting noise

type LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class FitnessProblem:
    """Everything but the network that defines a fitness. It holds only training rows.

    In a batch, each tensor has the leading dimensions ``[problems, 1]``, and padding rows have no weight.

    Attributes:
        features: ``[rows, inputs]``.
        targets: ``[rows, outputs]``, or the ``[rows, 1]`` margins of two classes if ``uses_margin``.
        solve_weights: ``[rows]`` weights with which a readout is solved, or None for equal weights.
        loss_weights: ``[rows]`` weights of the loss, which sum to 1.
        loss_function: Maps scores, targets and weights to the loss of each candidate.
        uses_margin: Whether one output replaces two. That halves the work, and gives the same error rate
            and, if the readout has an intercept, the same squared error.
        ridge: L2 penalty on a solved readout. With 0 there is no intercept, as in the original ELM.
        norm_exponent: The loss is multiplied by the norm of a solved readout to this power.
        leave_out_blocks: The groups of a leave-one-out loss, or None for another loss.
    """

    features: Tensor
    targets: Tensor
    solve_weights: Tensor | None = None
    loss_weights: Tensor
    loss_function: LossFunction
    uses_margin: bool
    ridge: float = 0.0
    norm_exponent: float = 0.0
    leave_out_blocks: list[Tensor] | None = None

    @classmethod
    def from_recipe(cls, recipe: Recipe, data: PreprocessedData, norm_exponent: float = 0.0) -> Self:
        """Return the problem that a recipe's ``fitness``, ``validation`` and ``ridge`` define.

        Args:
            recipe: The training settings.
            data: The training data.
            norm_exponent: As the attribute.
        """
        is_held_out = _draw_validation_mask(recipe, data)
        loss_function = _resolve_loss_function(recipe, data)
        if not recipe.network_class.solves_readout:
            loss_data = data if is_held_out is None else data[is_held_out]
            uses_margin = _is_binary(data) and recipe.fitness == "error"
            return cls(
                features=loss_data.features,
                targets=_compute_margin(loss_data.targets) if uses_margin else loss_data.targets,
                loss_weights=loss_data.normalized_weights,
                loss_function=loss_function,
                uses_margin=uses_margin,
            )

        ridge = DEFAULT_SEARCH_RIDGE if recipe.ridge is None else recipe.ridge
        solve_weights = data.weights
        if solve_weights is not None and recipe.ridge is None:
            solve_weights = solve_weights / solve_weights.mean()
        loss_weights = data.normalized_weights
        if is_held_out is not None:
            solve_weights = (data.get_weights() if solve_weights is None else solve_weights) * ~is_held_out
            loss_weights = loss_weights * is_held_out / loss_weights[is_held_out].sum()
            if loss_function not in BATCHED_LOSSES:
                loss_function = _restrict_to_rows(loss_function, is_held_out.nonzero()[:, 0])
        is_margin_loss = recipe.fitness == "error" or (
            ridge > 0 and resolve_loss_name(recipe.fitness) == "mse"
        )
        uses_margin = _is_binary(data) and is_margin_loss and not norm_exponent
        return cls(
            features=data.features,
            targets=_compute_margin(data.targets) if uses_margin else data.targets,
            solve_weights=solve_weights,
            loss_weights=loss_weights,
            loss_function=loss_function,
            uses_margin=uses_margin,
            ridge=ridge,
            norm_exponent=norm_exponent,
            leave_out_blocks=data.leave_out_blocks if recipe.validation in ("auto", "loo") else None,
        )

    @property
    def batch_key(self) -> Hashable | None:
        """A value that is equal for the problems that can be stacked, or None if this one cannot be."""
        if self.loss_function not in BATCHED_LOSSES or self.leave_out_blocks:
            return None
        is_leave_one_out = self.leave_out_blocks is not None
        return self.loss_function, self.uses_margin, self.ridge, self.norm_exponent, is_leave_one_out

    @staticmethod
    def stack(problems: Sequence[FitnessProblem]) -> FitnessProblem:
        """Return a batch of ``problems``, which must have the same ``batch_key`` and number of inputs."""
        if len(problems) == 1:
            return problems[0]
        solve_weights = None
        has_padding = len({len(problem.features) for problem in problems}) > 1
        if has_padding or any(problem.solve_weights is not None for problem in problems):
            solve_weights = stack_problems([problem._get_solve_weights() for problem in problems])
        return replace(
            problems[0],
            features=stack_problems([problem.features for problem in problems]),
            targets=stack_problems([problem.targets for problem in problems]),
            solve_weights=solve_weights,
            loss_weights=stack_problems([problem.loss_weights for problem in problems]),
        )

    def _get_solve_weights(self) -> Tensor:
        if self.solve_weights is None:
            return torch.ones_like(self.loss_weights)
        return self.solve_weights.to(self.loss_weights)


def _is_binary(data: PreprocessedData) -> bool:
    """Return whether the targets are the one-hot encoding of two classes."""
    return data.output_count == 2 and bool((data.targets.sum(dim=1) - 1).abs().max() < 1e-9)


def _compute_margin(targets: Tensor) -> Tensor:
    return targets.diff(dim=1) / 2


def _resolve_loss_function(recipe: Recipe, data: PreprocessedData) -> LossFunction:
    if not is_user_defined(recipe.fitness):
        return data.outcome.get_fitness_function(resolve_loss_name(recipe.fitness))
    custom_function = resolve_reference(recipe.fitness)

    def compute_custom_loss(scores: Tensor, targets: Tensor, sample_weights: Tensor) -> Tensor:
        losses = torch.as_tensor(custom_function(scores, targets, sample_weights)).to(scores)
        if losses.shape != scores.shape[:1]:
            raise InputError(
                f"fitness={recipe.fitness} must return one number for each of the {len(scores)} candidates "
                f"in scores of shape {list(scores.shape)}; got shape {list(losses.shape)}."
            )
        return losses

    return compute_custom_loss


def _restrict_to_rows(loss_function: LossFunction, indices: Tensor) -> LossFunction:
    """Return the loss on some rows, for a function that may not ignore rows without weight."""
    return lambda scores, targets, weights: loss_function(
        scores[:, indices], targets[indices], weights[indices]
    )


def _draw_validation_mask(recipe: Recipe, data: PreprocessedData) -> Tensor | None:
    """Return the ``[rows]`` mask of the rows that are held out for the loss, or None if none are."""
    if isinstance(recipe.validation, str):
        return None
    generator = np.random.default_rng(recipe.random_state)
    is_held_out = make_holdout_mask(data.get_strata(), data.get_group_ids(), recipe.validation, generator)
    if not is_held_out.any():
        raise InputError(
            f"validation={recipe.validation} holds out none of the {data.group_count} patients. "
            "Use validation='train' or 'loo'."
        )
    return torch.as_tensor(is_held_out, device=data.features.device)
