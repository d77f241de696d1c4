"""Principal component analysis."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from elmtorch.functional.backend import matmul
from elmtorch.functional.solvers import compute_gram_matrix
from elmtorch.transforms.fitted import FittedTransform
from elmtorch.utils.errors import InputError

MIN_VARIANCE_FRACTION = 1e-12  # a component that explains less is rounding error
MIN_COMPONENT_NORM = 1e-300  # torch's default of 1e-12 would leave the components of tiny values unnormalised


class PCA(FittedTransform):
    """Projection onto the fewest principal components that explain a given fraction of the variance.

    Args:
        variance: The fraction of the training variance to keep, in (0, 1].

    Attributes:
        mean: ``[columns]`` training means.
        components: ``[columns, components]`` retained components.
        explained_variance: The fraction of the variance that each component explains, in descending order.
            It includes the discarded components.
    """

    mean: Tensor
    components: Tensor
    explained_variance: Tensor

    def __init__(self, variance: float = 0.95) -> None:
        if not 0 < variance <= 1:
            raise InputError(
                f"pca is the fraction of the variance to keep, and must be in (0, 1]; got {variance}."
            )
        super().__init__("mean", "components", "explained_variance")
        self.variance = variance

    def fit_statistics(self, x: Tensor, normalized_weights: Tensor) -> None:
        self.mean = normalized_weights @ x
        centered = (x - self.mean) * normalized_weights.sqrt()[:, None]
        # Both Gram matrices have the same non-zero eigenvalues, so decompose the smaller one.
        is_wide = x.shape[1] > x.shape[0]
        gram = compute_gram_matrix(centered.T if is_wide else centered)
        eigenvalues, eigenvectors = torch.linalg.eigh(gram)
        eigenvalues = eigenvalues.flip(0).clamp(min=0)
        self.explained_variance = (eigenvalues / eigenvalues.sum()).nan_to_num()
        components = eigenvectors[:, -self._count_components() :].flip(1)
        if is_wide:
            components = normalize(matmul(centered.T, components), dim=0, eps=MIN_COMPONENT_NORM)
        # An eigenvector's sign is arbitrary. A positive largest entry makes it the same on every machine.
        signs = components.gather(0, components.abs().argmax(0, keepdim=True)).sign()
        # A loaded buffer is contiguous, and the memory layout affects the rounding of a product.
        self.components = (components * signs).contiguous()

    def _count_components(self) -> int:
        required_count = int((self.explained_variance.cumsum(0) <= self.variance).sum()) + 1
        rank = int((self.explained_variance > MIN_VARIANCE_FRACTION).sum())
        return max(min(required_count, rank), 1)

    def transform(self, x: Tensor) -> Tensor:
        return matmul(x - self.mean, self.components)
