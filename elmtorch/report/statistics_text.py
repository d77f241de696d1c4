"""The sentences of the methods section from which a reader can reproduce each interval and test."""

from elmtorch.evaluation.results import Results
from elmtorch.evaluation.statistics.estimates import HALF_DEPENDENCE_SQUARED_Z, MIN_DEPENDENCE
from elmtorch.evaluation.statistics.intervals import PSEUDO_CASE_COUNT
from elmtorch.evaluation.statistics.jackknife import JACKKNIFE_BLOCK_COUNT
from elmtorch.evaluation.statistics.verdict import format_name_list
from elmtorch.evaluation.summary import compute_variance_factor
from elmtorch.report.sections import get_outcome_sections
from elmtorch.report.wording import get_wording

_SQUARED = "\N{SUPERSCRIPT TWO}"


def describe_inference(results: Results) -> list[str]:
    """Return the sentences on the scores, their intervals and the tests of the primary metric.

    Args:
        results: The results on one data set.
    """
    study = results.by_patient or results
    return [
        *_describe_aggregation(study),
        *_describe_variance(study),
        *_describe_limits(study),
        *_describe_variance_factor(study),
        *_describe_tests(study),
    ]


def _format_titles(results: Results, metric_names: list[str]) -> str:
    titles = [results.metrics[name].inline_title for name in metric_names]
    return format_name_list(titles, max_count=len(titles))


def _describe_aggregation(results: Results) -> list[str]:
    if len(results.splits) == 1:
        return ["Scores are those of the one test set."]
    if not results.is_resampled:
        title = results.primary_metric.title
        return [f"{title} is the mean over the sites, weighted by their size; other scores pool the sites."]
    if next(iter(results.models.values())).is_pooled:
        reason = get_wording(results.outcome).pooling_reason
        sentences = [f"Scores are pooled over the folds of each repeat, as some {reason}."]
    else:
        pooled_names = [name for name, metric in results.outcome.metrics.items() if metric.is_pooled]
        pooled_names += results.outcome.secondary_metrics
        sentences = ["Scores are means over the test folds."]
        if pooled_names:
            sentences.append(
                f"The folds of each repeat were pooled for {_format_titles(results, pooled_names)}."
            )
    if results.samples.context.subgroups:
        sentences.append(
            "Subgroups were scored on pooled predictions, with ranks compared within folds; the squared "
            "change in "
            f"{results.primary_metric.inline_title} from comparing them across folds was added to its "
            f"variance."
        )
    return sentences


def _describe_variance(results: Results) -> list[str]:
    outcome = results.outcome
    labels = results.samples.labels[results.splits[0].test]
    predictions = next(iter(results.models.values())).folds[0].predictions
    influence_names = {
        outcome.primary_metric_name,
        *outcome.compute_influences(labels, predictions),
        *outcome.compute_secondary_influences(labels, predictions),
    }
    pooling = (
        " on the pooled folds of a repeat, averaged over the repeats and" if results.is_resampled else ","
    )
    sentences = [
        "Each 95% interval is for the mean score of the fitted models on new patients of the same "
        "population.",
        f"A score's variance V is the sum of squares of its influence values, computed for each "
        f"sample{pooling} "
        "summed by patient (Obuchowski, 1997).",
        f"For {results.primary_metric.inline_title} this is {get_outcome_sections(outcome).variance_method}.",
    ]
    if jackknife_names := [name for name in results.metrics if name not in influence_names]:
        sentences.append(
            f"For {_format_titles(results, jackknife_names)}, V came from a delete-a-group jackknife over "
            f"{JACKKNIFE_BLOCK_COUNT} random blocks of patients (Kott, 2001)."
        )
    return sentences


def _describe_limits(results: Results) -> list[str]:
    samples = results.samples
    primary_title = results.primary_metric.inline_title
    rows = results.answered(next(iter(results.models))).sample_indices
    case_counts = results.outcome.count_effective_cases(samples.labels[rows], samples.groups[rows])
    primary_count = case_counts.get(results.outcome.primary_metric_name)
    proportions = (
        "A proportion p of n patients has Wilson's interval at the effective sample size "
        f"(p(1 - p) + {PSEUDO_CASE_COUNT}/n) / (V + {PSEUDO_CASE_COUNT}/n{_SQUARED}), which is n for "
        f"independent samples."
    )
    if primary_count is not None:
        proportions += (
            f" So has {primary_title}, with n = {primary_count:,.0f}, the size of an equally precise sample "
            "with balanced classes."
        )
    return [
        proportions,
        "Other scores have Student's t interval, on the log scale of the distance from their bound if they "
        "have "
        "one, and on the logit scale if they have two.",
        f"These intervals, and that of {primary_title}, have Bessel's correction and Satterthwaite's degrees "
        f"of freedom.",
    ]


def _describe_variance_factor(results: Results) -> list[str]:
    if len(results.splits) == 1:
        return []
    marginal_names = [name for name, metric in results.metrics.items() if metric.is_marginal]
    exception = f" (0 for {_format_titles(results, marginal_names)})" if marginal_names else ""
    half_z = HALF_DEPENDENCE_SQUARED_Z
    dependences = [
        f"{compute_variance_factor(results, model) - 1:.2f} for {name}"
        for name, model in results.compared_models.items()
    ]
    return [
        "Because each patient also trains the models that test the others, a variance was then multiplied, "
        "or an "
        f"effective size divided, by 1 + sw, where w is the fraction of the patients who enter the "
        f"score{exception}.",
        f"The dependence s = max({MIN_DEPENDENCE}, {half_z} / ({half_z} + z{_SQUARED})) was calibrated by "
        f"simulation, "
        f"with z the number of standard errors by which {results.primary_metric.inline_title} beats chance "
        f"(0 if "
        f"it does not); it was {format_name_list(dependences, max_count=len(dependences))}.",
    ]


def _describe_tests(results: Results) -> list[str]:
    title = results.primary_metric.title
    chance_test = f"{title} was tested against {results.outcome.chance_level:g} by inverting its interval"
    if len(results.compared_models) == 1:
        return [f"{chance_test}."]
    variance_rules = []
    if results.outcome.primary_metric_name in results.case_counts:
        variance_rules.append(f"a variance of at least 1/n{_SQUARED}")
    if len(results.splits) > 1:
        variance_rules.append("the larger s")
    variance_clause = f", with {' and '.join(variance_rules)}" if variance_rules else ""
    return [
        f"{chance_test}, with Holm's correction over all models.",
        "A difference between two models has Student's interval and test, from the differences of their "
        "influence "
        f"values{variance_clause}; its p-value has Holm's correction over all pairs.",
    ]
