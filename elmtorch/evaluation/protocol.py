"""Descriptions of how a study split its samples, and of the samples that it excluded."""

import numpy as np
import pandas as pd

from elmtorch.evaluation.records import StudyRecord

# Keys of "left_out" in results.json.
_AFTER_CUTOFF_REASON = "Taken after the cut, from a patient who was seen before it"
_LEAKING_REASON = "Has a near-duplicate or the same patient in the published test subset"


def describe_protocol(study: StudyRecord) -> str:
    """Return a phrase for the splits of ``study``, such as "5-fold cross-validation, 5 repeats"."""
    if study.development is not None:
        return "external validation" if study.development.is_external else "validation on held-out samples"
    context = study.samples.context
    if context.sites is not None:
        return f"leaving out each of {len(study.splits)} sites in turn"
    if context.dates is not None:
        cutoff = _format_earliest_date(context.dates[study.splits[0].test])
        return f"training before {cutoff} and testing the patients first seen from then on"
    if study.samples.has_fixed_split:
        return "training and testing on the published split"
    splitting = study.splitting
    stratified = "stratified " if study.outcome.is_stratified else ""
    plural_suffix = "" if splitting.repeats == 1 else "s"
    if splitting.holdout is not None:
        return f"{splitting.repeats} {stratified}split{plural_suffix} holding out {splitting.holdout:.0%}"
    return f"{stratified}{splitting.folds}-fold cross-validation, {splitting.repeats} repeat{plural_suffix}"


def count_excluded_samples(study: StudyRecord) -> dict[str, int]:
    """Return the number of samples that ``study`` neither trained nor tested on, by reason."""
    counts = dict(study.samples.excluded_row_counts)
    if study.samples.context.dates is not None:
        split = study.splits[0]
        counts[_AFTER_CUTOFF_REASON] = len(study.samples) - len(np.union1d(split.train, split.test))
    if study.samples.has_fixed_split and study.development is None:
        split = study.splits[0]
        validation_mask = study.samples.validation_mask
        validation_count = 0 if validation_mask is None else int(validation_mask.sum())
        counts["In the published validation subset"] = validation_count
        counts[_LEAKING_REASON] = len(study.samples) - len(split.train) - len(split.test) - validation_count
    return {reason: count for reason, count in counts.items() if count}


def _format_earliest_date(dates: np.ndarray) -> str:
    """Format the minimum of ``dates``, which are timestamps or numbers such as years."""
    if dates.dtype.kind == "f":
        return f"{dates.min():.10g}"
    return str(pd.Timestamp(dates.min())).removesuffix(" 00:00:00")
