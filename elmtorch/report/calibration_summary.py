"""The sentence on a validated model's mean risk, whose error a verdict on the ranking does not show."""

from math import isnan

from elmtorch.evaluation.results import Results


def describe_mean_risk(results: Results) -> list[str]:
    """Compare the best model's mean predicted risk with the observed one, in at most one sentence.

    Args:
        results: The results on one data set. There is a sentence only for a validation of fitted models, with
            two classes or with a survival horizon.
    """
    study = results.by_patient or results
    if results.development is None:
        return []
    name = results.ranked_names[0]
    if "observed_expected_ratio" in study.metrics:
        expected, observed = (study.interval(name, key).mean for key in ("expected_risk", "observed_risk"))
        _, low, high = study.interval(name, "observed_expected_ratio")
        is_miscalibrated = low > 1 or high < 1
    elif (positive_index := study.samples.schema.positive) is not None:
        out_of_fold = study.answered(name)
        expected = out_of_fold.predictions["probabilities"][:, positive_index].mean()
        observed = (out_of_fold.labels == positive_index).mean()
        _, low, high = study.interval(name, "calibration_intercept")
        is_miscalibrated = low > 0 or high < 0
    else:
        return []
    if isnan(observed):  # follow-up ended before the horizon
        return []
    sentence = (
        f"{name} predicted a mean risk of {expected:.1%} in {results.samples.name}, and {observed:.1%} was "
        "observed"
    )
    if not is_miscalibrated:
        return [f"{sentence}."]
    return [f"{sentence}: its risks are too {'high' if expected > observed else 'low'} for this population."]
