"""Cross-validate CatBoost with its defaults, on one thread. practice.py runs this in the peers' environment.

Usage: python catboost_folds.py FOLDS.npz PREDICTIONS.npz
"""

import sys
import time

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor


def main(input_path, output_path):
    arrays = np.load(input_path)
    labels = arrays["labels"]
    categorical_indices = arrays["categorical_indices"].tolist()
    table = pd.DataFrame(arrays["features"]).fillna(dict.fromkeys(categorical_indices, -1))
    table = table.astype(dict.fromkeys(categorical_indices, int))

    is_classification = labels.dtype.kind == "i"
    model_class = CatBoostClassifier if is_classification else CatBoostRegressor
    outputs = np.zeros((len(labels), labels.max() + 1 if is_classification else 1))
    fit_seconds = []
    for fold in np.unique(arrays["folds"]):
        is_test = arrays["folds"] == fold
        model = model_class(
            verbose=0, thread_count=1, allow_writing_files=False, cat_features=categorical_indices
        )
        start = time.perf_counter()
        model.fit(table[~is_test], labels[~is_test])
        fit_seconds.append(time.perf_counter() - start)
        if is_classification:
            outputs[np.ix_(is_test, model.classes_)] = model.predict_proba(table[is_test])
        else:
            outputs[is_test, 0] = model.predict(table[is_test])
    np.savez(output_path, outputs=outputs, seconds=fit_seconds)


if __name__ == "__main__":
    main(*sys.argv[1:3])
