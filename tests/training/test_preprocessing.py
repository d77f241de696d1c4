"""The fitted transforms, and the layout of their output."""

import numpy as np
import pytest
import torch
from sklearn import decomposition
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler
from torch import nn

from elmtorch import InputError
from elmtorch.outcomes import Regression
from elmtorch.training.preprocessed_data import FeatureLayout, PreprocessedData
from elmtorch.transforms import PCA, Encode, Impute, Tame, ZScore


@pytest.fixture
def generator():
    return np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(60, 8), (20, 50)])
def test_pca_equals_scikit_learn(generator, shape):
    features = generator.normal(size=shape) * np.linspace(0.1, 3, shape[1])
    pca = PCA(0.95).fit(torch.tensor(features))
    reference = decomposition.PCA(0.95).fit(features)
    np.testing.assert_allclose(pca(torch.tensor(features + 1)), reference.transform(features + 1), atol=1e-9)
    np.testing.assert_allclose(
        pca.explained_variance[: reference.n_components_], reference.explained_variance_ratio_
    )


def test_impute_and_z_score_with_constant_columns_equal_scikit_learn(generator):
    features = np.column_stack([generator.normal(size=(30, 3)), np.full(30, 0.1), np.zeros(30)])
    features[::4, 1] = np.nan
    imputed = Impute().fit(torch.tensor(features))(torch.tensor(features))
    standardized = ZScore().fit(imputed)(imputed)
    np.testing.assert_allclose(imputed, SimpleImputer().fit_transform(features))
    np.testing.assert_allclose(standardized, StandardScaler().fit_transform(imputed), atol=1e-12)


@pytest.mark.parametrize("transform_class", [Impute, ZScore, PCA])
def test_transform_with_integer_weights_equals_repeating_rows(generator, transform_class):
    features = torch.tensor(generator.normal(size=(12, 3)))
    repeat_counts = torch.arange(12) % 3 + 1
    test_row = torch.tensor([[1.0, torch.nan if transform_class is Impute else 2.0, 3.0]])
    weighted_transform = transform_class().fit(features, repeat_counts)
    repeated_transform = transform_class().fit(features.repeat_interleave(repeat_counts, dim=0))
    torch.testing.assert_close(weighted_transform(test_row), repeated_transform(test_row))


def test_encode_creates_columns_only_for_training_categories():
    encoder = Encode(categorical=[1]).fit(torch.tensor([[7.0, 0], [8, 2], [9, 5]]))
    assert encoder(torch.tensor([[1.0, 2], [1, 3]])).tolist() == [[1, 0, 1, 0], [1, 0, 0, 0]]


def test_robust_scaling_with_outlier_keeps_variance_of_other_rows(generator):
    features = torch.tensor(np.append(generator.normal(size=199), 1e6))[:, None]
    compressed = Tame().fit(features)(features)
    standardized = ZScore().fit(compressed)(compressed)
    assert standardized[:-1].std() > 0.4


def test_transform_refits_and_loads_at_any_width():
    pca = PCA(0.9).fit(torch.randn(20, 3))
    features = torch.randn(20, 7)
    restored = nn.Sequential(PCA())
    with pytest.raises(InputError, match="Call fit"):
        restored(features)
    restored.load_state_dict(nn.Sequential(pca.fit(features)).state_dict())
    assert torch.equal(restored(features), pca(features))


def test_split_by_modality_keeps_sketch_with_image_features():
    targets = torch.zeros(1, 1)
    layout = FeatureLayout(sketch_width=2, tabular_width=3)
    data = PreprocessedData(
        torch.arange(7)[None], targets, labels=targets, outcome=Regression(), layout=layout
    )
    (image_indices, image_data), (tabular_indices, tabular_data) = data.split_by_modality()
    assert image_indices.tolist() == image_data.features[0].tolist() == [0, 1, 5, 6]
    assert tabular_indices.tolist() == tabular_data.features[0].tolist() == [2, 3, 4]
    assert image_data.layout == FeatureLayout(sketch_width=2)
    assert tabular_data.layout == FeatureLayout()
