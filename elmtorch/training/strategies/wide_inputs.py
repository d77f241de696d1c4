"""The structure that the default model looks for in wide inputs: principal axes and relevant columns.

A random direction among thousands of columns is nearly orthogonal to every direction that matters, so a dense
random layer only imitates a linear model. The hidden nodes take these few directions instead.
"""

import torch
from torch import Tensor

from elmtorch.functional.backend import matmul
from elmtorch.functional.ridge import apply_sample_weights, decompose_gram_matrix
from elmtorch.functional.solvers import compute_gram_matrix
from elmtorch.training.preprocessed_data import PreprocessedData

MAX_INPUTS_FOR_DENSE_LAYERS = 512  # a dense layer has at most 512 directions, each with a sine and a cosine
MIN_GROUPS_PER_COMPONENT = 8  # a model file must not hold the span of its training rows
MIN_RELATIVE_EIGENVALUE = 1e-10  # the axis of a smaller one is rounding error
MAX_ESTIMATION_ROWS = 800  # the estimates below are cubic in the rows, which are in hash order

MAX_SCREENED_COLUMNS = 256
REWEIGHTING_STEP_COUNT = 4  # more steps approach the lasso, which keeps only one of correlated columns
COSINE_GAIN = 1.5  # brings the standard deviation of a standardized column's cosine to 2/3 of its own
MIN_VARIANCE = 1e-6  # a term that varies less is constant, and explains nothing


def has_wide_inputs(data: PreprocessedData) -> bool:
    """Return whether the columns outnumber the rows, or the directions of a dense layer.

    Args:
        data: The training data.
    """
    column_count = data.input_count - data.layout.sketch_width
    return column_count > min(len(data), MAX_INPUTS_FOR_DENSE_LAYERS)


def compute_principal_axes(
    columns: Tensor, group_count: int, max_components: int, omits_noise: bool = False
) -> Tensor:
    """Return ``[columns, components]`` unit axes, by increasing variance. Those without variance are 0.

    Args:
        columns: ``[rows, columns]``.
        group_count: The number of independent samples, which limits the number of components.
        max_components: Another upper bound.
        omits_noise: Whether to omit the axes that do not stand out from the noise. Such an axis fits only the
            training rows, so it discloses which rows they were.
    """
    component_count = min(group_count // MIN_GROUPS_PER_COMPONENT, max_components, columns.shape[1])
    sample = columns[:MAX_ESTIMATION_ROWS]
    centered = sample - sample.mean(dim=0)
    eigenvalues, eigenvectors = decompose_gram_matrix(compute_gram_matrix(centered.T))
    if omits_noise:
        component_count = min(component_count, _count_signal_eigenvalues(eigenvalues, columns.shape[1]))
    leading = slice(len(eigenvalues) - component_count, None)
    has_variance = eigenvalues[leading] > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    axes = centered.T @ eigenvectors[:, leading] * torch.where(has_variance, eigenvalues[leading].rsqrt(), 0)
    # A checkpoint stores nodes in these coordinates, so their signs must not depend on the eigensolver.
    largest_entries = axes.gather(0, axes.abs().argmax(dim=0, keepdim=True))
    return axes * largest_entries.sign()


def estimate_relevances(data: PreprocessedData) -> Tensor:
    """Return the ``[columns]`` relevance of each column to the targets, in [0, 1].

    The columns are screened by their own association with the targets. Ridge regressions then reweight them
    by their coefficients, which concentrates the weight on a few, as the lasso does. The cosine of each
    column takes part too, so that a U-shaped effect counts.

    Args:
        data: Training rows. They must exclude the rows whose held-out scores will use the result.
    """
    data = data[:MAX_ESTIMATION_ROWS]
    weights = data.normalized_weights
    targets = apply_sample_weights(data.centered_targets, weights)
    columns = data.features[:, data.layout.columns]
    linear, sines, cosines = (
        apply_sample_weights(term - weights @ term, weights)
        for term in (columns, columns.sin(), COSINE_GAIN * columns.cos())
    )
    monotonic_gains = _compute_gains(linear, targets).maximum(_compute_gains(sines, targets))
    gains = monotonic_gains + _compute_gains(cosines, targets) / 2  # U-shaped effects are rarer
    indices = gains.argsort(descending=True, stable=True)[:MAX_SCREENED_COLUMNS]
    terms = torch.stack([linear[:, indices], cosines[:, indices]], dim=2)
    return torch.zeros_like(gains).index_copy_(0, indices, _reweight_columns(terms, targets))


def _count_signal_eigenvalues(eigenvalues: Tensor, column_count: int) -> int:
    """Count the ascending ``[rows]`` eigenvalues above the threshold of Gavish and Donoho (2014, Eq. 5)."""
    rank, larger_size = sorted([len(eigenvalues), column_count])
    aspect_ratio = rank / larger_size
    singular_value_ratio = 0.56 * aspect_ratio**3 - 0.95 * aspect_ratio**2 + 1.82 * aspect_ratio + 1.43
    median_eigenvalue = eigenvalues[-(rank + 1) // 2]
    return int((eigenvalues > singular_value_ratio**2 * median_eigenvalue).sum())


def _compute_gains(terms: Tensor, targets: Tensor) -> Tensor:
    """Return the variance of the targets that each of the centered, weighted terms explains alone."""
    return matmul(targets.T, terms).square().sum(dim=0) / (terms.square().sum(dim=0) + MIN_VARIANCE)


def _reweight_columns(terms: Tensor, targets: Tensor) -> Tensor:
    """Return the norm of each column's coefficients, for ``[rows, columns, terms]``. The largest is 1."""
    norms = torch.ones_like(terms[0, :, 0])
    for _ in range(REWEIGHTING_STEP_COUNT):
        scales = norms.sqrt()
        basis = (terms * scales[:, None]).flatten(1)
        gram = compute_gram_matrix(basis.T)
        gram.diagonal().add_(gram.diagonal().mean() + 1e-30)
        dual_coefficients = torch.cholesky_solve(targets, torch.linalg.cholesky(gram))
        coefficients = matmul(basis.T, dual_coefficients).reshape(len(scales), -1)
        norms = scales * coefficients.norm(dim=1)
        norms = norms / norms.max().clamp(min=1e-30)
    return norms
