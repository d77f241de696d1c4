"""Detection of data leakage through image size, which often reveals the source of an image."""

import numpy as np

from elmtorch.splits import assign_folds

FOLD_COUNT = 5
MAX_LEAVES_PER_CLASS = 4
# The balanced accuracy must exceed chance by both margins: one for significance, one for relevance.
MIN_STANDARD_ERRORS = 2.5
MIN_ACCURACY_GAIN = 0.05


def check_size_leakage(sizes: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> list[str]:
    """Return a warning if a small decision tree predicts the class of held-out groups from image size.

    Args:
        sizes: ``[samples, 2]`` widths and heights.
        labels: ``[samples]`` class indices.
        groups: ``[samples]`` group indices.
    """
    classes = np.unique(labels)
    if (sizes == sizes[0]).all() or len(classes) < 2 or len(np.unique(groups)) < FOLD_COUNT:
        return []
    predictions = _cross_validate_tree(sizes, labels, groups, MAX_LEAVES_PER_CLASS * len(classes))
    balanced_accuracy = np.mean([np.mean(predictions[labels == label] == label) for label in classes])
    chance_accuracy = 1 / len(classes)
    group_counts = np.array([len(np.unique(groups[labels == label])) for label in classes])
    recall_variances = chance_accuracy * (1 - chance_accuracy) / group_counts
    standard_error = np.sqrt(recall_variances.sum()) / len(classes)
    if balanced_accuracy - chance_accuracy < max(MIN_STANDARD_ERRORS * standard_error, MIN_ACCURACY_GAIN):
        return []
    return [
        f"Image size alone predicts the class (balanced accuracy {balanced_accuracy:.2f}, chance "
        f"{chance_accuracy:.2f}). The classes may come from different sources, and a model may learn the "
        "source instead of the finding."
    ]


def _cross_validate_tree(
    sizes: np.ndarray, labels: np.ndarray, groups: np.ndarray, max_leaves: int
) -> np.ndarray:
    """Return out-of-fold predictions from the width, height, aspect ratio and area."""
    from sklearn.tree import DecisionTreeClassifier

    features = np.column_stack([sizes, sizes[:, 0] / sizes[:, 1], sizes.prod(axis=1)])
    folds = assign_folds(labels, groups, FOLD_COUNT, np.random.default_rng(0))
    predictions = np.empty_like(labels)
    for fold in np.unique(folds):
        is_test = folds == fold
        tree = DecisionTreeClassifier(max_leaf_nodes=max_leaves, class_weight="balanced", random_state=0)
        tree.fit(features[~is_test], labels[~is_test])
        predictions[is_test] = tree.predict(features[is_test])
    return predictions
