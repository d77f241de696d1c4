"""Influence values: the derivative of a metric by the weight of each row.

The squares of their sums within patients add up to the metric's variance. This is the infinitesimal
jackknife, which equals the binomial variance for a proportion and the sandwich variance for a coefficient.
"""

import numpy as np

# Influence values by metric name, each ``[rows]``. They are NaN where the metric is undefined.
Influences = dict[str, np.ndarray]


def compute_ratio_influence(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Compute each row's influence ``[rows]`` on ``sum(numerators) / sum(denominators)``.

    Args:
        numerators: ``[rows]``.
        denominators: ``[rows]``. If they sum to 0, the result is NaN.
    """
    total = denominators.sum()
    if not total:
        return np.full(len(numerators), np.nan)
    return (numerators - numerators.sum() / total * denominators) / total


def compute_mean_influence(values: np.ndarray) -> np.ndarray:
    """Compute each row's influence ``[rows]`` on the mean of the values that are not NaN.

    Args:
        values: ``[rows]``.
    """
    is_defined = ~np.isnan(values)
    return compute_ratio_influence(np.where(is_defined, values, 0), is_defined)


def compute_confusion_influences(is_positive: np.ndarray, is_predicted_positive: np.ndarray) -> Influences:
    """Compute the influences on sensitivity, specificity, PPV, NPV and F1.

    Args:
        is_positive: Boolean labels ``[rows]``.
        is_predicted_positive: Boolean predictions ``[rows]``.
    """
    is_true_positive = is_positive & is_predicted_positive
    is_true_negative = ~is_positive & ~is_predicted_positive
    return {
        "sensitivity": compute_ratio_influence(is_true_positive, is_positive),
        "specificity": compute_ratio_influence(is_true_negative, ~is_positive),
        "ppv": compute_ratio_influence(is_true_positive, is_predicted_positive),
        "npv": compute_ratio_influence(is_true_negative, ~is_predicted_positive),
        "f1": compute_ratio_influence(2 * is_true_positive, is_positive.astype(int) + is_predicted_positive),
    }


def compute_average_precision_influence(is_positive: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Compute each row's influence ``[rows]`` on the average precision.

    Args:
        is_positive: Boolean labels ``[rows]``.
        probabilities: The probability ``[rows]`` of the positive class.
    """
    ranks = np.unique(-probabilities, return_inverse=True)[1]
    positive_counts = np.bincount(ranks, is_positive)
    flagged_counts = np.bincount(ranks).cumsum()
    precisions = positive_counts.cumsum() / flagged_counts
    # A row also changes the precision of each positive row that is ranked at or below it.
    weights = positive_counts / flagged_counts / max(is_positive.sum(), 1)
    weight_sums = weights[::-1].cumsum()[::-1]
    precision_sums = (weights * precisions)[::-1].cumsum()[::-1]
    indirect_influence = is_positive * weight_sums[ranks] - precision_sums[ranks]
    return compute_ratio_influence(is_positive * precisions[ranks], is_positive) + indirect_influence


def average_influences(class_influences: list[Influences]) -> Influences:
    """Return the influences on each metric's mean over the classes for which it is defined.

    Args:
        class_influences: The influences for each class against the rest.
    """
    averages = {}
    for name in class_influences[0]:
        stacked = np.array([influences[name] for influences in class_influences])
        is_defined = ~np.isnan(stacked).any(axis=1)
        averages[name] = stacked[is_defined].mean(axis=0) if is_defined.any() else stacked[0]
    return averages
