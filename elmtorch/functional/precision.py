"""The precision policy: every rule that decides whether a float32 result may replace a float64 one.

Readouts are solved in float64. Float32 is used only to rank the candidates of a search, to accumulate Gram
matrices, and to predict many rows at once. Each use is checked, and repeated in float64 if a check fails:

1. Some values are computed in both precisions and compared, by ``is_float32_accurate`` for a basis and by
   ``compute_bulk_outputs`` for predictions. Large inputs, or TF32 products on a GPU, fail this check.
2. Each Cholesky factor must satisfy ``MAX_PIVOT_RATIO``.
3. Each leverage must be below ``MAX_FLOAT32_LEVERAGE``.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Cholesky factorization reports success on many matrices that it cannot solve accurately. The ratio of the
# largest to the smallest pivot detects them: its square times the machine epsilon approximates the relative
# error of the readout. The error of the fitted values is much smaller.
MAX_PIVOT_RATIO = {torch.float64: 1e4, torch.float32: 100.0}
MAX_FLOAT32_LEVERAGE = 0.99  # closer to 1, rounding error dominates a leave-one-out residual
MAX_FLOAT32_BASIS_ERROR = 1e-4  # relative to the standard deviation: far below any measurement noise
MAX_FLOAT32_OUTPUT_ERROR = 4e-7  # absolute; other rows and a calibration slope then keep the error near 1e-6
MAX_FLOAT32_INPUT = 100  # an outlier beyond this loses digits, and may not be among the probe rows
BASIS_PROBE_ROW_COUNT = 128  # enough to estimate the variation of a basis across rows
OUTPUT_PROBE_ROW_COUNT = 32  # few, because the check is repeated for every batch of predictions


def is_float32_accurate(float32_basis: Tensor, float64_basis: Tensor) -> bool:
    """Return whether the error of a float32 basis is negligible relative to its variation across rows.

    Args:
        float32_basis: ``[..., rows, nodes]``, computed in float32.
        float64_basis: The same values, computed in float64.
    """
    error_norm = (float32_basis - float64_basis).norm()
    deviation_norm = (float64_basis - float64_basis.mean(dim=-2, keepdim=True)).norm()
    return bool(error_norm <= MAX_FLOAT32_BASIS_ERROR * deviation_norm)


def compute_bulk_outputs(
    float32_forward: Callable[[Tensor], Tensor], float64_forward: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    """Return ``float64_forward(x)``, computed in float32 if probe rows show that to be accurate.

    Args:
        float32_forward: Maps float32 inputs to outputs ``[rows, outputs]``.
        float64_forward: The same function in float64.
        x: Float64 inputs ``[rows, inputs]``, with at least ``OUTPUT_PROBE_ROW_COUNT`` rows.
    """
    float32_inputs = x.float()
    if float32_inputs.abs().max() < MAX_FLOAT32_INPUT:
        outputs = float32_forward(float32_inputs).double()
        probe_rows = slice(None, None, len(x) // OUTPUT_PROBE_ROW_COUNT)
        probe_errors = outputs[probe_rows] - float64_forward(x[probe_rows])
        if probe_errors.abs().max() < MAX_FLOAT32_OUTPUT_ERROR:
            return outputs
    return float64_forward(x)
