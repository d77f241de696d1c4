"""Any scikit-learn classifier as a multi-label model, with one copy for each label."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.dummy import DummyClassifier

from elmtorch.metrics.classification import count_groups_per_class
from elmtorch.metrics.multilabel import UNKNOWN
from elmtorch.rows import Rows

MIN_GROUPS_PER_VALUE = 2  # with one, some inner fold would be trained without that value


class BinaryRelevance:
    """One binary classifier for each label, fitted on the rows where that label is known.

    Args:
        fit_classifier: Returns a classifier that is fitted on rows whose targets are 0 and 1.
        rows: The training rows, with ``[rows, labels]`` indicators as targets.
    """

    def __init__(self, fit_classifier: Callable[[Rows], Any], rows: Rows) -> None:
        self.classifiers = []
        for column in rows.targets.T:
            label_rows = replace(rows, targets=column.long())[column != UNKNOWN]
            group_counts = count_groups_per_class(label_rows.targets.numpy(), np.asarray(label_rows.groups))
            if len(group_counts) == 2 and min(group_counts.values()) >= MIN_GROUPS_PER_VALUE:
                self.classifiers.append(fit_classifier(label_rows))
            else:  # the prevalence, with one more row of each value
                targets = torch.cat([label_rows.targets, torch.arange(2)]).numpy()
                self.classifiers.append(DummyClassifier().fit(targets[:, None], targets))

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Return the ``[rows, labels]`` probabilities of ``X`` ``[rows, columns]``."""
        return np.column_stack([classifier.predict_proba(X)[:, 1] for classifier in self.classifiers])
