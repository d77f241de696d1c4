"""Everything that is fitted before the network: label encoding, feature selection and transforms."""

from copy import copy, deepcopy
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from elmtorch.classifier import Classifier
from elmtorch.networks import Network
from elmtorch.outcomes import Classes, Outcome, Regression
from elmtorch.rows import Rows, compute_clamp_bounds, compute_column_ranges
from elmtorch.schema import Schema
from elmtorch.shift import fit_profile, update_profile
from elmtorch.training.extrapolation import fit_linear_trend
from elmtorch.training.feature_selection import select_columns
from elmtorch.training.outlier_detection import fit_outlier_detector
from elmtorch.training.plan import TrainingPlan
from elmtorch.training.preprocessed_data import FeatureLayout, PreprocessedData
from elmtorch.training.rare_categories import pool_rare_categories
from elmtorch.transforms import PCA, Encode, Impute, Narrow, Tame, UnitRange, ZScore
from elmtorch.transforms.fitted import FittedTransform
from elmtorch.utils.references import strip_references

MAX_MEDIAN_ROWS = 1001  # enough to estimate a median
MIN_MISSING_FRACTION_FOR_INDICATOR = 0.05  # an indicator of rarer missing values is mostly noise


class Preprocessor:
    """The fitted steps that surround a network. The constructor fits them; ``transform`` applies them.

    Args:
        plan: The training plan.
        rows: Training rows in hash order, so that any prefix is a random sample.
        schema: The columns and the outcome. By default the outcome is inferred from the targets' dtype.
        extractor: The frozen module that computed the features from images.
        describes_inputs: Whether to fit the data profile, the outlier detector and the baseline row.

    Attributes:
        schema: The model's schema, with rare categories pooled.
        support: ``[columns]`` mask of the selected columns.
        transforms: The fitted transforms, from raw features to network inputs.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        rows: Rows,
        schema: Schema | None,
        extractor: nn.Module | None,
        describes_inputs: bool = True,
    ) -> None:
        self.plan = plan
        self.extractor = None if extractor is None else _copy_to_device(extractor, rows.features.device)
        if schema is None:
            self.schema = Schema(outcome=_infer_outcome(rows.targets))
        else:
            self.schema = pool_rare_categories(schema, rows)
        self.schema.outcome.validate_settings(vars(plan.recipe))
        plan.recipe.import_custom_code()
        # The pooled codes of each categorical column, by column index.
        self._categorical_columns = {
            index: column.pooled_codes
            for index, column in enumerate(self.schema.columns)
            if column.categories is not None
        }
        self._outcome_buffers = self.schema.outcome.learn(rows, vars(plan.recipe))
        self._fit_transforms(rows)
        self._row_count = len(rows)
        self._feature_range = torch.stack(compute_column_ranges(rows.features.double()))
        self._profile = fit_profile(rows, self.schema) if describes_inputs and self.schema.columns else None
        self._input_buffers = self._fit_input_buffers(rows) if describes_inputs else {}
        self._trend = self._fit_trend(rows)

    @property
    def biases_leave_one_out(self) -> bool:
        """Whether a step fits the rows so closely that later leave-one-out scores are optimistic."""
        return self.plan.recipe.select_features or self.plan.recipe.prune or self._has_pca

    def transform(self, rows: Rows) -> PreprocessedData:
        """Preprocess the features and encode the targets.

        Args:
            rows: Validated rows with the training columns.
        """
        return self._encode_targets(replace(rows, features=self.transforms(rows.features.double())))

    def refit(self, rows: Rows) -> Self:
        """Return a copy with refitted transforms. The label encoding is kept, so scores share a scale.

        Args:
            rows: The training rows of an inner fold.
        """
        preprocessor = copy(self)
        preprocessor._fit_transforms(rows)
        return preprocessor

    def update_statistics(self, rows: Rows) -> None:
        """Extend the training range, the data profile and the outcome's buffers. The transforms stay fixed.

        Args:
            rows: Additional training rows.
        """
        updated_buffers = self.schema.outcome.update_buffers(rows, self._outcome_buffers)
        self._outcome_buffers = self._outcome_buffers | updated_buffers
        minima, maxima = self._feature_range
        batch_minima, batch_maxima = compute_column_ranges(rows.features.double())
        self._feature_range = torch.stack([minima.minimum(batch_minima), maxima.maximum(batch_maxima)])
        self._row_count += len(rows)
        if self._profile is not None:
            batch_fraction = len(rows) / self._row_count
            self._profile = update_profile(self._profile, rows, self.schema.columns, batch_fraction)

    def build_classifier(self, network: Network) -> Classifier:
        """Return an uncalibrated model with copies of the transforms and the network.

        Args:
            network: A network that takes the output of the transforms.
        """
        settings = deepcopy(strip_references(vars(self.plan.recipe)))
        classifier = Classifier(
            deepcopy(self.transforms),
            deepcopy(network),
            copy(self.schema),
            settings,
            self.support.clone(),
            self.extractor,
        )
        buffers = self._outcome_buffers | self._input_buffers
        if self._profile is not None:
            buffers |= self._profile.to_buffers()
        buffers["span"] = compute_clamp_bounds(self._get_stored_ranges(), self._is_numeric)
        buffers["trend"] = self._trend
        classifier.set_calibration(buffers)
        return classifier

    @property
    def _has_images(self) -> bool:
        return self.schema.images is not None or self.extractor is not None

    @property
    def _has_pca(self) -> bool:
        return any(isinstance(transform, PCA) for transform in self.transforms)

    @property
    def _is_numeric(self) -> Tensor:
        """``[columns]`` mask of the selected columns that are not categorical."""
        is_numeric = self.support.clone()
        is_numeric[list(self._categorical_columns)] = False
        return is_numeric

    def _get_stored_ranges(self) -> Tensor:
        """Return ``[2, columns]`` ranges: for a table the profile's, which are no patient's exact values."""
        ranges = self._feature_range.clone()
        if self._profile is not None:
            column_count = len(self.schema.columns)
            ranges[0, :column_count] = ranges.new_tensor(self._profile.minimum)
            ranges[1, :column_count] = ranges.new_tensor(self._profile.maximum)
        return ranges

    def _encode_targets(self, rows: Rows) -> PreprocessedData:
        outcome = self.schema.outcome
        targets, weights = outcome.encode(rows, self._outcome_buffers, vars(self.plan.recipe))
        last_transform = self.transforms[-1]
        layout = FeatureLayout(
            sketch_width=last_transform.signs.shape[1] if isinstance(last_transform, Narrow) else 0,
            tabular_width=0 if self._has_pca else self._tabular_width,  # PCA mixes the modalities
        )
        return PreprocessedData(
            rows.features, targets, rows.groups, weights, outcome=outcome, labels=rows.targets, layout=layout
        )

    def _fit_transforms(self, rows: Rows) -> None:
        self.support = torch.ones(rows.features.shape[1], dtype=torch.bool, device=rows.features.device)
        self._tabular_width = 0
        if self.plan.recipe.select_features:
            self.support = self._select_features(rows)
        if self.schema.is_fused:
            self._tabular_width = self._count_tabular_features(rows)
        transforms = self._create_column_transforms() + self._create_projection_transforms(len(rows))
        self.transforms = _fit_sequentially(transforms, rows)

    def _create_encoder(self, column_indices: list[int] | None) -> Encode:
        return Encode(self._categorical_columns, column_indices, self._categorical_columns)

    def _select_features(self, rows: Rows) -> Tensor:
        encoder = self._create_encoder(None)
        self.transforms = _fit_sequentially([encoder, Tame(), Impute(), ZScore()], rows)
        return select_columns(self.plan.recipe, self.transform(rows), encoder.sources)

    def _count_tabular_features(self, rows: Rows) -> int:
        """Return the encoded width of a fused input's table, or 0 if only one modality is selected."""
        column_count = len(self.schema.columns)
        selected_indices = self.support[:column_count].nonzero()[:, 0].tolist()
        if not selected_indices or not self.support[column_count:].any():
            return 0
        encoder = self._create_encoder(selected_indices).fit(rows.features[:, :column_count])
        return len(encoder.sources)

    def _select_scaling(self) -> str:
        recipe = self.plan.recipe
        if self._has_images and recipe.scaling == "auto":
            is_default_model = self.plan.strategy in ("stacking", "distillation") and recipe.pca is None
            return "compressed" if is_default_model else "standard"
        if self._tabular_width and self.plan.scaling != "none":
            return "standard"
        return self.plan.scaling

    def _create_column_transforms(self) -> list[FittedTransform]:
        """Return the unfitted transforms that encode, impute and scale each column."""
        recipe = self.plan.recipe
        transforms: list[FittedTransform] = []
        if self._categorical_columns or recipe.select_features:
            transforms.append(self._create_encoder(self.support.nonzero()[:, 0].tolist()))
        # Many image features would dominate a few tabular columns, unless each modality has its own layers.
        stacks_modalities = self.plan.strategy == "stacking" and recipe.pca is None
        balanced_width = 0 if stacks_modalities else self._tabular_width
        match self._select_scaling():
            case "robust":
                imputer = Impute(mark_from=MIN_MISSING_FRACTION_FOR_INDICATOR)
                transforms += [Tame(), imputer, ZScore(spare_rare=True)]
            case "standard":
                transforms += [Impute(), ZScore(balance=balanced_width)]
            case "compressed":
                # A shared scale does not inflate again a feature that only a few images have.
                transforms += [Impute(), Tame(use_moments=True), ZScore(shared=True, balance=balanced_width)]
            case "none":
                transforms.append(Impute())
        return transforms

    def _create_projection_transforms(self, row_count: int) -> list[FittedTransform]:
        """Return the unfitted transforms that reduce the columns and map them to the network's range."""
        plan = self.plan
        explained_variance = plan.recipe.pca
        if explained_variance is None and self.support.sum() > row_count:
            if plan.wide_input_reduction == "sketch":
                skipped_width = self._tabular_width if plan.strategy == "distillation" else 0
                return [Narrow(seed=plan.recipe.random_state, skip=skipped_width)]
            if plan.wide_input_reduction == "pca":
                explained_variance = 1.0  # a rotation that is lossless on the training rows
        needs_unit_range = plan.recipe.network_class.needs_unit_range
        if explained_variance is None:
            return [UnitRange(shared=False)] if needs_unit_range else []
        # The components share one scale. Otherwise the last ones, mostly noise, would count as much.
        if needs_unit_range:
            return [PCA(explained_variance), UnitRange(shared=True)]
        if plan.readout == "pseudo_inverse":
            return [PCA(explained_variance)]
        return [PCA(explained_variance), ZScore(shared=True)]

    def _fit_input_buffers(self, rows: Rows) -> dict[str, Tensor]:
        """Return the outlier detector of images, or the baseline row that explains a table's predictions."""
        if self._has_images:
            image_features = rows.features[:, len(self.schema.columns) :]
            return fit_outlier_detector(replace(rows, features=image_features))
        return {"typical": self._compute_baseline_row(rows)}

    def _compute_baseline_row(self, rows: Rows) -> Tensor:
        """Return the median of each numeric column and the mode of each categorical one."""
        features = rows.features[:MAX_MEDIAN_ROWS].double()
        baseline_row = features.nanquantile(0.5, dim=0)
        for index in self._categorical_columns:
            column = features[:, index]
            codes = column[~column.isnan()].long()
            if len(codes):
                baseline_row[index] = codes.bincount().argmax()
        return baseline_row

    def _fit_trend(self, rows: Rows) -> Tensor:
        """Return the ``[columns, outputs]`` extrapolation slopes, with no columns if there are none."""
        if self._has_images or self.plan.readout == "pseudo_inverse":
            prior = self._outcome_buffers["prior"]
            return prior.new_zeros(0, len(prior))
        return fit_linear_trend(self._encode_targets(rows), self._is_numeric)


def _copy_to_device(extractor: nn.Module, device: torch.device) -> nn.Module:
    """Return ``extractor`` if it is on ``device``, otherwise a copy, so that the caller's is not moved."""
    is_on_device = all(tensor.device == device for tensor in extractor.state_dict().values())
    return extractor if is_on_device else deepcopy(extractor).to(device)


def _fit_sequentially(transforms: list[FittedTransform], rows: Rows) -> nn.Sequential:
    features = rows.features.double()
    for transform in transforms:
        features = transform.fit(features, rows.weights)(features)
    return nn.Sequential(*transforms)


def _infer_outcome(targets: Tensor) -> Outcome:
    """Return regression for floating-point targets, and classification for integer class indices."""
    if targets.is_floating_point():
        return Regression()
    class_count = max(int(targets.max()) + 1, 2)
    class_names = [str(index) for index in range(class_count)]
    return Classes(classes=class_names, positive=1 if class_count == 2 else None)
