"""Least squares from batches of rows, in memory that does not grow with the number of rows.

``GramAccumulator`` is the faster of two accumulators with the same interface. ``QRAccumulator`` is accurate
for an ill-conditioned basis too. Both solve for all members of an ensemble at once.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from elmtorch.functional.backend import matmul, to_tensor
from elmtorch.functional.precision import BASIS_PROBE_ROW_COUNT, is_float32_accurate
from elmtorch.functional.ridge import apply_sample_weights, decompose_gram_matrix, mix_ridge_solutions
from elmtorch.functional.solvers import compute_cholesky_factor, compute_gram_matrix, solve_pinv
from elmtorch.utils.parallel import get_thread_budget, map_in_threads

BATCH_ROW_COUNT = 2048  # the basis of this many rows stays in the CPU cache
BLOCK_ROW_COUNT = 64 * BATCH_ROW_COUNT  # the conditioning of float32 sums is checked once for each block
MIN_FLOAT32_ROW_COUNT = 4 * BATCH_ROW_COUNT  # for fewer rows, the checks cost more than float32 saves
MAX_PENDING_BATCHES_PER_THREAD = 4  # bounds the memory of partial sums

# Weighted sums over rows, of the basis H and of the targets Y with a last column of ones:
#   "gram"    H' H      [members, nodes, nodes]
#   "cross"   H' [Y 1]  [members, nodes, outputs + 1]
#   "totals"  1' [Y 1]  [outputs + 1]
type GramSums = dict[str, Tensor]


class BasisBatch(NamedTuple):
    """Rows whose basis is computed on demand.

    Attributes:
        compute_bases: Maps inputs to bases ``[members, rows, nodes]`` of the same dtype.
        x: Float64 inputs ``[rows, inputs]``.
        targets: ``[rows, outputs]``.
        weights: Sample weights ``[rows]``, or None for equal weights.
    """

    compute_bases: Callable[[Tensor], Tensor]
    x: Tensor
    targets: Tensor
    weights: Tensor | None = None

    def select_rows(self, rows: slice) -> Self:
        """Return a view of some rows.

        Args:
            rows: The rows to select.
        """
        weights = None if self.weights is None else self.weights[rows]
        return self._replace(x=self.x[rows], targets=self.targets[rows], weights=weights)

    def iter_batches(self, batch_size: int) -> Iterator[Self]:
        """Yield views of consecutive rows.

        Args:
            batch_size: The number of rows in each batch but the last.
        """
        for start in range(0, len(self.x), batch_size):
            yield self.select_rows(slice(start, start + batch_size))


class GramAccumulator:
    """Accumulates the normal equations.

    Large blocks of rows are multiplied in float32 until the Gram matrix of one block is ill-conditioned.
    While it is well conditioned, its rounding error is relatively small in every direction, and therefore
    so is the error of the total.

    Args:
        batches: The rows to start with.
    """

    def __init__(self, batches: Iterable[BasisBatch] = ()) -> None:
        self._sums: GramSums = {}
        self._is_float32_allowed = True
        for batch in batches:
            self.add(batch)

    @property
    def total_weight(self) -> Tensor:
        """The sum of the sample weights."""
        return self._sums["totals"][-1]

    @property
    def target_mean(self) -> Tensor:
        """The weighted mean ``[outputs]`` of the targets."""
        return self._sums["totals"][:-1] / self.total_weight

    def add(self, batch: BasisBatch) -> None:
        """Add rows.

        Args:
            batch: Any number of rows.
        """
        for block in batch.iter_batches(BLOCK_ROW_COUNT):
            block_sums = None
            if self._is_float32_allowed and len(block.x) >= MIN_FLOAT32_ROW_COUNT:
                block_sums = _try_float32_sums(block)
                self._is_float32_allowed = block_sums is not None
            _add_sums(self._sums, block_sums or _compute_sums(block))

    def merge(self, other: Self) -> None:
        """Add the rows of another accumulator.

        Args:
            other: An accumulator of the same bases, on any device.
        """
        _add_sums(self._sums, other._sums)

    def is_well_conditioned(self, ridge: float) -> bool:
        """Return whether ``solve`` is accurate for every member.

        Args:
            ridge: The L2 penalty.
        """
        _, is_well_conditioned = compute_cholesky_factor(self._sums["gram"].clone(), ridge)
        return bool(is_well_conditioned.all())

    def solve(self, ridge: float = 0.0) -> Tensor:
        """Solve for readouts ``[members, nodes, outputs]`` without an intercept.

        Args:
            ridge: The L2 penalty.
        """
        lower, _ = compute_cholesky_factor(self._sums["gram"].clone(), ridge)
        return torch.cholesky_solve(self._sums["cross"][..., :-1], to_tensor(lower))

    def solve_ridge_mixture(self, ridges: Tensor, mixture_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Solve for each member as ``RidgePath.solve_readout`` does.

        Args:
            ridges: The penalties ``[members, ridges]``.
            mixture_weights: The weight ``[members, ridges]`` of each penalty's readout.

        Returns:
            The readouts ``[members, nodes, outputs]``, and the intercept ``[outputs]`` of their sum.
        """
        target_mean = self.target_mean
        basis_sum = self._sums["cross"][..., -1:]
        basis_mean = basis_sum.mT / self.total_weight
        centered_cross = self._sums["cross"][..., :-1] - basis_sum * target_mean
        centered_gram = self._sums["gram"] - basis_sum * basis_mean
        readouts = None
        if ridges.numel() == 1:  # for one penalty, Cholesky is ten times faster than an eigendecomposition
            lower, is_well_conditioned = compute_cholesky_factor(centered_gram.clone(), ridges.item())
            if is_well_conditioned.all():
                readouts = mixture_weights * torch.cholesky_solve(centered_cross, to_tensor(lower))
        if readouts is None:
            eigenvalues, eigenvectors = decompose_gram_matrix(centered_gram)
            readouts = mix_ridge_solutions(eigenvalues, eigenvectors, centered_cross, ridges, mixture_weights)
        return readouts, target_mean - (basis_mean @ readouts).sum(dim=(0, 1))


def _add_sums(total: GramSums, addend: GramSums) -> None:
    """Add ``addend`` to ``total``, in place and in float64."""
    for name, value in addend.items():
        if name in total:
            total[name].add_(value.to(total[name].device))
        else:
            total[name] = value.double()


def _compute_sums(block: BasisBatch, shift: Tensor | None = None) -> GramSums:
    """Sum ``_compute_batch_sums`` over a block, in an order that is independent of the number of threads."""
    sums: GramSums = {}
    batches = list(block.iter_batches(2 * BATCH_ROW_COUNT))
    max_pending_count = MAX_PENDING_BATCHES_PER_THREAD * max(get_thread_budget(), 1)
    for start in range(0, len(batches), max_pending_count):
        pending_batches = batches[start : start + max_pending_count]
        for batch_sums in map_in_threads(
            partial(_compute_batch_sums, shift), pending_batches, block.x.device
        ):
            _add_sums(sums, batch_sums)
    return sums


def _compute_batch_sums(shift: Tensor | None, batch: BasisBatch) -> GramSums:
    """Return the sums of the float64 bases or, given ``shift``, of ``bases - shift`` in its dtype."""
    if shift is None:
        bases = batch.compute_bases(batch.x)
    else:
        bases = batch.compute_bases(batch.x.to(shift)).sub_(shift)
    targets = torch.nn.functional.pad(batch.targets, (0, 1), value=1.0)
    if batch.weights is not None:
        targets = apply_sample_weights(targets, batch.weights)
        bases = apply_sample_weights(bases, batch.weights.to(bases))
    cross = matmul(targets.T.to(bases), bases).mT
    return {"gram": compute_gram_matrix(bases), "cross": cross, "totals": targets[:, -1] @ targets}


def _try_float32_sums(block: BasisBatch) -> GramSums | None:
    """Return the sums from float32 products, or None if those are not accurate enough."""
    probe_inputs = block.x[:: len(block.x) // BASIS_PROBE_ROW_COUNT]
    float32_bases = block.compute_bases(probe_inputs.float())
    float64_bases = block.compute_bases(probe_inputs)
    node_count = float32_bases.shape[-1]
    if node_count > BATCH_ROW_COUNT or not is_float32_accurate(float32_bases, float64_bases):
        return None
    shift = float32_bases.mean(dim=1, keepdim=True)  # centering improves the conditioning
    sums: GramSums = {}
    # Checking the first rows separately detects most ill-conditioned bases at little cost.
    for rows in slice(MIN_FLOAT32_ROW_COUNT), slice(MIN_FLOAT32_ROW_COUNT, None):
        _add_sums(sums, _compute_sums(block.select_rows(rows), shift))
        _, is_well_conditioned = compute_cholesky_factor(sums["gram"].float(), 0.0)
        if not is_well_conditioned.all():
            return None
    return _undo_shift(sums, shift.double())


def _undo_shift(sums: GramSums, shift: Tensor) -> GramSums:
    """Convert the sums of ``bases - shift`` to those of ``bases``. ``shift`` is ``[members, 1, nodes]``."""
    totals = sums["totals"]
    shifted_basis_sum = sums["cross"][..., -1:]
    half_correction = (shifted_basis_sum + totals[-1] / 2 * shift.mT) * shift
    return {
        "gram": sums["gram"] + half_correction + half_correction.mT,
        "cross": sums["cross"] + shift.mT * totals,
        "totals": totals,
    }


class QRAccumulator:
    """Accumulates the triangular factor R of a QR decomposition of the columns ``[1, basis, targets]``.

    It is slower than ``GramAccumulator`` but as accurate as ``solve_pinv``, and it is smaller while there
    are fewer rows than nodes.

    Args:
        batches: The rows to start with.
    """

    def __init__(self, batches: Iterable[BasisBatch] = ()) -> None:
        self._factor = torch.empty(0)
        self._node_count = 0
        self._row_count = 0
        for batch in batches:
            self.add(batch)

    @property
    def total_weight(self) -> Tensor:
        """The sum of the sample weights."""
        return self._factor[0, 0, 0].square()

    @property
    def target_mean(self) -> Tensor:
        """The weighted mean ``[outputs]`` of the targets."""
        return self._factor[0, 0, 1 + self._node_count :] / self._factor[0, 0, 0]

    def add(self, batch: BasisBatch) -> None:
        """Add rows.

        Args:
            batch: Any number of rows.
        """
        for compute_bases, x, targets, weights in batch.iter_batches(BATCH_ROW_COUNT):
            bases = compute_bases(x)
            member_targets = targets.expand(len(bases), -1, -1)
            rows = torch.cat([torch.ones_like(bases[..., :1]), bases, member_targets], dim=-1)
            self._update_factor(apply_sample_weights(rows, weights), bases.shape[-1])
        self._row_count += len(batch.x)

    def merge(self, other: Self) -> None:
        """Add the rows of another accumulator.

        Args:
            other: An accumulator of the same bases.
        """
        if other._node_count:
            self._update_factor(other._factor, other._node_count)
            self._row_count += other._row_count

    def solve(self, ridge: float = 0.0) -> Tensor:
        """Solve for readouts ``[members, nodes, outputs]`` without an intercept.

        Args:
            ridge: The L2 penalty.
        """
        basis, targets = self._split_columns(self._factor[..., 1:])
        return solve_pinv(basis, targets, ridge, self._row_count)

    def solve_ridge_mixture(self, ridges: Tensor, mixture_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Solve for each member as ``RidgePath.solve_readout`` does.

        Args:
            ridges: The penalties ``[members, ridges]``.
            mixture_weights: The weight ``[members, ridges]`` of each penalty's readout.

        Returns:
            The readouts ``[members, nodes, outputs]``, and the intercept ``[outputs]`` of their sum.
        """
        # The first row of R is proportional to the column means. The rest factorizes the centered columns.
        basis_mean, target_mean = self._split_columns(self._factor[:, :1, 1:] / self._factor[:, :1, :1])
        basis, targets = self._split_columns(self._factor[:, 1:, 1:])
        eigenvalues, eigenvectors = decompose_gram_matrix(basis @ basis.mT)
        readouts = basis.mT @ mix_ridge_solutions(eigenvalues, eigenvectors, targets, ridges, mixture_weights)
        return readouts, target_mean[0, 0] - (basis_mean @ readouts).sum(dim=(0, 1))

    def _update_factor(self, rows: Tensor, node_count: int) -> None:
        if self._node_count:
            rows = torch.cat([self._factor.to(rows), rows], dim=-2)
        self._factor = torch.linalg.qr(rows, mode="r").R
        self._node_count = node_count

    def _split_columns(self, columns: Tensor) -> tuple[Tensor, ...]:
        """Split the last axis into the basis and the targets."""
        return columns.tensor_split([self._node_count], dim=-1)


def accumulate_batches(
    get_batches: Callable[[], Iterable[BasisBatch]],
    ridge: float = 0.0,
    all_reduce: Callable = lambda accumulator: accumulator,
) -> GramAccumulator | QRAccumulator:
    """Return the faster accumulator whose ``solve`` agrees with ``solve_pinv``.

    Args:
        get_batches: Returns the batches. It is called a second time if the Gram matrix is ill-conditioned.
        ridge: The L2 penalty that will be passed to ``solve``.
        all_reduce: Merges this process's accumulator with those of the other processes.
    """
    accumulator = all_reduce(GramAccumulator(get_batches()))
    if accumulator.is_well_conditioned(ridge):
        return accumulator
    return all_reduce(QRAccumulator(get_batches()))


def solve_batch(batch: BasisBatch, ridge: float = 0.0) -> Tensor:
    """Solve for readouts ``[members, nodes, outputs]`` without an intercept.

    Args:
        batch: All rows. Up to ``BATCH_ROW_COUNT`` rows are solved directly, by ``solve_pinv``.
        ridge: The L2 penalty.
    """
    if len(batch.x) > BATCH_ROW_COUNT:
        return accumulate_batches(lambda: [batch], ridge).solve(ridge)
    bases = apply_sample_weights(batch.compute_bases(batch.x), batch.weights)
    targets = apply_sample_weights(batch.targets, batch.weights)
    return solve_pinv(bases, targets, ridge)
