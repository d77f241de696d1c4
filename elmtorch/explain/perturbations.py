"""Copies of some rows that differ in a few values, represented without storing each copy."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from elmtorch.functional.backend import matmul
from elmtorch.networks.elm import INFERENCE_BATCH_SIZE


@dataclass(frozen=True)
class Perturbations:
    """A sequence of copies of some rows. Copy 0 is the original, and each later step replaces some terms.

    Each input is a sum of terms, and a term depends on one table column. Usually an input is one term.

    Attributes:
        original: ``[rows, terms]`` values before their step.
        replacement: ``[rows, terms]`` values at their step.
        term_steps: ``[terms]`` step at which each term is replaced. 0 marks a term that never changes.
        term_inputs: ``[terms]`` index of the input to which each term is added.
        input_count: The number of inputs.
        copy_count: The number of copies, including the original.
        is_cumulative: Whether a term stays replaced in all later copies.
    """

    original: Tensor
    replacement: Tensor
    term_steps: Tensor
    term_inputs: Tensor
    input_count: int
    copy_count: int
    is_cumulative: bool

    @property
    def has_summed_terms(self) -> bool:
        """Whether some input is a sum of several terms."""
        return len(self.term_inputs) > self.input_count

    def map_terms(self, function: Callable[[Tensor], Tensor], sources: Tensor | None = None) -> Self:
        """Apply a function, each of whose outputs depends on one term and becomes one input.

        Args:
            function: Maps ``[rows, terms]`` to ``[rows, outputs]``.
            sources: ``[outputs]`` index of each output's term. By default the function is elementwise.
        """
        term_steps = self.term_steps if sources is None else self.term_steps[sources]
        return replace(
            self,
            original=function(self.original),
            replacement=function(self.replacement),
            term_steps=term_steps,
            term_inputs=torch.arange(len(term_steps), device=term_steps.device),
            input_count=len(term_steps),
        )

    def select_inputs(self, input_indices: Tensor) -> tuple[Self, Tensor]:
        """Keep some inputs, and only the copies in which they change.

        Args:
            input_indices: Distinct indices of the inputs to keep.

        Returns:
            The selection, and the ``[copies]`` index in it of each copy of this sequence.
        """
        new_indices = input_indices.new_full((self.input_count,), -1)
        new_indices[input_indices] = torch.arange(len(input_indices), device=input_indices.device)
        term_inputs, term_indices = new_indices[self.term_inputs].sort(stable=True)
        term_indices = term_indices[term_inputs >= 0]
        term_steps = self.term_steps[term_indices]
        is_kept = term_steps.new_zeros(self.copy_count).index_fill_(0, term_steps, 1)
        is_kept[0] = 0
        new_steps = is_kept.cumsum(0)
        selection = replace(
            self,
            original=self.original[:, term_indices],
            replacement=self.replacement[:, term_indices],
            term_steps=new_steps[term_steps],
            term_inputs=term_inputs[term_inputs >= 0],
            input_count=len(input_indices),
            copy_count=int(new_steps[-1]) + 1,
        )
        return selection, new_steps if self.is_cumulative else new_steps * is_kept

    def evaluate(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return ``[copies, rows, outputs]`` values of any function, which receives each copy in full.

        Args:
            function: Maps ``[rows, inputs]`` to ``[rows, outputs]``.
        """
        results = []
        for steps in self._iterate_step_ranges():
            copy_steps = torch.arange(steps.start, steps.stop, device=self.term_steps.device)[:, None, None]
            is_replaced = (
                self.term_steps <= copy_steps if self.is_cumulative else self.term_steps == copy_steps
            )
            inputs = self._sum_terms(torch.where(is_replaced, self.replacement, self.original))
            results.append(function(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2]))
        return torch.cat(results)

    def project(self, matrix: Tensor, function: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Return ``[copies, rows, outputs]`` values of ``function(inputs @ matrix)``.

        Each replaced term is a rank-one update of the product, so the inputs are not summed again.

        Args:
            matrix: ``[inputs, projections]``.
            function: Maps ``[rows, projections]`` to ``[rows, outputs]``. By default the identity.
        """
        start_projections = matmul(self._sum_terms(self.original), matrix)
        term_steps, term_order = self.term_steps.sort()
        term_inputs = self.term_inputs[term_order]
        differences = (self.replacement - self.original).T[term_order]
        results = []
        for steps in self._iterate_step_ranges():
            bounds = torch.searchsorted(term_steps, term_steps.new_tensor([max(steps.start, 1), steps.stop]))
            terms = slice(*bounds.tolist())
            updates = differences[terms, :, None] * matrix[term_inputs[terms], None, :]
            projections = start_projections.new_zeros(len(steps), *start_projections.shape)
            projections.index_add_(0, term_steps[terms] - steps.start, updates)
            if self.is_cumulative:
                projections.cumsum_(dim=0)
            projections += start_projections
            if self.is_cumulative:
                start_projections = projections[-1].clone()
            outputs = projections.flatten(0, 1) if function is None else function(projections.flatten(0, 1))
            results.append(outputs.unflatten(0, projections.shape[:2]))
        return torch.cat(results)

    def _sum_terms(self, terms: Tensor) -> Tensor:
        if not self.has_summed_terms:
            return terms
        return terms.new_zeros(*terms.shape[:-1], self.input_count).index_add_(-1, self.term_inputs, terms)

    def _iterate_step_ranges(self) -> Iterator[range]:
        """Yield blocks of consecutive copies, each with enough rows for a network's bulk path."""
        block_size = math.ceil(INFERENCE_BATCH_SIZE / len(self.original))
        for start in range(0, self.copy_count, block_size):
            yield range(start, min(start + block_size, self.copy_count))
