"""The standard baseline models of each outcome type, described like entries of ``Comparison.models``."""

from typing import Any

from elmtorch.outcomes import Classes, Multilabel, Ordinal, Outcome, Regression, Survival

_LOGISTIC_PENALTIES = [10 ** (half_decade / 2) for half_decade in range(8, -5, -1)]  # 1e4 down to 1e-2
_RIDGE_PENALTIES = [10.0**exponent for exponent in range(-4, 6)]

_BASELINES: dict[type[Outcome], dict[str, dict[str, Any]]] = {
    Classes: {
        "Logistic regression": {
            "estimator": "sklearn.linear_model.LogisticRegressionCV",
            "arguments": {"scoring": "neg_log_loss", "max_iter": 1000, "alphas": _LOGISTIC_PENALTIES},
        },
        "Random forest": {"estimator": "sklearn.ensemble.RandomForestClassifier"},
    },
    Regression: {
        "Ridge regression": {
            "estimator": "sklearn.linear_model.RidgeCV",
            "arguments": {"alphas": _RIDGE_PENALTIES, "scoring": "neg_mean_squared_error"},
        },
        "Random forest": {
            "estimator": "sklearn.ensemble.RandomForestRegressor",
            "arguments": {"max_features": 1 / 3, "min_samples_leaf": 5},  # Breiman's defaults for regression
        },
    },
    Survival: {"Cox regression": {"estimator": "elmtorch.evaluation.cox.CoxRegression"}},
}
_BASELINES[Multilabel] = _BASELINES[Classes]  # fitted once for each label
_BASELINES[Ordinal] = {
    "Ordinal regression": {"estimator": "elmtorch.evaluation.ordinal_regression.OrdinalRegression"},
    "Random forest": _BASELINES[Classes]["Random forest"],
}


def get_baselines(outcome_type: type[Outcome]) -> dict[str, dict[str, Any]]:
    """Return the descriptions of an outcome type's baselines, by model name.

    Args:
        outcome_type: The outcome class. A subclass of a built-in outcome inherits its baselines.
    """
    return next((_BASELINES[base] for base in outcome_type.__mro__ if base in _BASELINES), {})
