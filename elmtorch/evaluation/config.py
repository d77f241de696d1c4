"""The settings of a study."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from elmtorch.data.samples import Samples
from elmtorch.evaluation.comparison import Comparison
from elmtorch.outcomes import Outcome, Survival
from elmtorch.splits import Splitting
from elmtorch.utils.devices import validate_device
from elmtorch.utils.errors import InputError


@dataclass(kw_only=True)
class Analysis:
    """Optional analyses of a study. Choose them before you see the results.

    Args:
        reference: The name of one model to test against each other model, which has more power than testing
            all pairs.
        thresholds: With two classes, additional decision thresholds on the positive class's probability at
            which to report sensitivity, specificity, PPV, NPV and net benefit. With a horizon, the risks to
            mark on the decision curves.
        prevalence: Report PPV and NPV at each operating point for a population with this fraction of
            positives.
        learning_curve: Also fit the first model on 25%, 50% and 75% of the training patients, to show
            whether more data would help.
        scores: Columns that hold an existing clinical score. Each is compared as a model, calibrated in each
            training fold. Another model uses the column only if its features list it.
        horizon: For survival, a time at which to score the predicted risk: by its AUC, the ratio of observed
            to expected risk, a calibration plot and a decision curve.
    """

    reference: str | None = None
    thresholds: list[float] | None = None
    prevalence: float | None = None
    learning_curve: bool = False
    scores: list[str] | None = None
    horizon: float | None = None

    def validate(self, outcome: Outcome) -> None:
        """Raise ``InputError`` if a setting is out of range or does not apply to ``outcome``."""
        if not all(0 < threshold < 1 for threshold in self.thresholds or []):
            raise InputError(f"thresholds must be between 0 and 1; got {self.thresholds}.")
        if self.prevalence is not None and not 0 < self.prevalence < 1:
            raise InputError(f"prevalence must be between 0 and 1; got {self.prevalence}.")
        if (self.thresholds and self.horizon is None) or self.prevalence is not None:
            outcome.require_positive_class("An operating point")

    def apply_horizon(self, samples: Samples) -> Samples:
        """Return ``samples`` with an outcome that is also scored at ``horizon``, if that is set."""
        if self.horizon is None:
            return samples
        if not isinstance(samples.outcome, Survival):
            raise InputError(
                f"horizon applies to survival, and not to {samples.outcome.name}; got {self.horizon}."
            )
        try:
            outcome = samples.outcome.replace_horizon(self.horizon, samples.labels)
        except InputError as error:
            raise InputError(f"In {samples.name}: {error}") from None
        return replace(samples, schema=replace(samples.schema, outcome=outcome))


@dataclass(kw_only=True)
class ExecutorConfig:
    """Where the folds run. The results do not depend on ``jobs`` or ``dask``.

    Args:
        jobs: The number of folds to run in parallel, each on one core; -1 uses all cores. By default, all
            cores are used once the remaining work outweighs the cost of starting workers.
        dask: The Dask scheduler address, to use a cluster.
        device: The device on which networks are trained, such as "cpu" or "cuda".
        progress: Show the number of finished folds and the remaining time.
    """

    jobs: int | None = None
    dask: str | None = None
    device: str = "cpu"
    progress: bool = True

    def __post_init__(self) -> None:
        if self.jobs is not None and not (isinstance(self.jobs, int) and (self.jobs > 0 or self.jobs == -1)):
            raise InputError(f"jobs must be a positive integer, or -1 for all cores; got {self.jobs!r}.")
        self.device = str(self.device)
        if self.dask is None:  # a cluster may have devices that this machine lacks
            validate_device(self.device)


@dataclass(kw_only=True)
class StudyData:
    """The data of a study. It is loaded lazily, so that an output conflict is raised before a slow read.

    Attributes:
        dataset_count: The number of data sets that ``load_datasets`` returns.
        load_datasets: Returns the data sets, which must have distinct names.
        load_external: Given the training data set, returns the external test set, read with the training
            schema. None without an external test set.
        input_paths: The files and directories that the study reads. No output may replace them.
        listed_features: The setting ``features`` of the data. The models use a score only if it is listed.
    """

    dataset_count: int
    load_datasets: Callable[[], list[Samples]]
    load_external: Callable[[Samples], Samples] | None = None
    input_paths: Sequence[Path] = ()
    listed_features: Sequence[str | int] = ()


@dataclass(kw_only=True)
class StudyConfig:
    """Everything that ``run_study`` needs.

    Attributes:
        data: The data sets and the external test set.
        comparison: The models to compare.
        splitting: How each data set is split.
        analysis: The optional analyses.
        executor: Where the folds run.
        output_directory: The directory for the report, the results and the fold cache. An interrupted study
            resumes from it. None writes nothing.
        overwrite: Replace a finished study in ``output_directory``.
    """

    data: StudyData
    comparison: Comparison = field(default_factory=Comparison)
    splitting: Splitting = field(default_factory=Splitting)
    analysis: Analysis = field(default_factory=Analysis)
    executor: ExecutorConfig = field(default_factory=ExecutorConfig)
    output_directory: str | Path | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        self.comparison.build_model_specs()  # raises for an invalid model setting before any data is read
