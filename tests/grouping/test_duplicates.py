"""Duplicates and near-duplicates among rows and images, and the similar samples that are neither."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.stats import false_discovery_control
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from elmtorch.data import as_samples
from elmtorch.data.grouping import adjacent_slices, duplicate_images, duplicate_rows
from elmtorch.data.grouping.duplicates import find_duplicates
from elmtorch.data.grouping.neighbors import (
    estimate_intrinsic_dimension,
    find_nearest_neighbors,
    iter_tree_blocks,
    select_discoveries,
)
from elmtorch.data.grouping.thumbnails import make_thumbnail
from elmtorch.data.images.synthetic import generate_phantom
from elmtorch.groups import group_identical_rows, label_bounded_components, merge_groups
from elmtorch.transforms import ImageSettings


def group_rows(values):
    return find_duplicates(torch.tensor(np.asarray(values), dtype=torch.float32), None).groups


def group_images(images):
    thumbnails = torch.stack([make_thumbnail(torch.tensor(image.copy())[None].float()) for image in images])
    return find_duplicates(thumbnails, thumbnails).groups


def make_textures(rng, count, slice_sigma=0):
    """Return smooth random images, each correlated with the next if ``slice_sigma`` is positive."""
    textures = gaussian_filter(rng.normal(size=(count, 48, 48)), (slice_sigma, 1.2, 1.2))
    return textures / textures.std()


def test_neighbor_search_matches_scikit_learn():
    points = torch.tensor(np.random.default_rng(0).uniform(size=(1000, 3)))
    distances, neighbors = find_nearest_neighbors(points, 32)
    expected_distances, expected_neighbors = NearestNeighbors(n_neighbors=32).fit(points).kneighbors()
    np.testing.assert_allclose(distances, expected_distances, atol=1e-7)
    np.testing.assert_array_equal(neighbors, expected_neighbors)
    assert estimate_intrinsic_dimension(distances) == pytest.approx(3, rel=0.15)
    assert sorted(torch.cat(list(iter_tree_blocks(points, 300, seed=0))).tolist()) == list(range(1000))


@given(seed=st.integers(0, 2**32))
def test_discoveries_match_scipy(seed):
    p_values = np.random.default_rng(seed).uniform(size=200) ** 4
    expected = false_discovery_control(p_values) <= 0.05
    np.testing.assert_array_equal(select_discoveries(p_values, 0.05), expected)


def test_merge_groups_is_transitive():
    assert merge_groups(np.array([5, 5, 6, 6, 7]), np.array([0, 1, 1, 2, 3])).tolist() == [0, 0, 0, 0, 1]


def test_bounded_components_skip_the_edge_that_exceeds_the_size():
    pairs = np.array([[0, 1], [3, 4], [1, 2], [0, 2], [2, 3], [4, 5]]).T
    assert label_bounded_components(7, pairs, max_size=3).tolist() == [0, 0, 0, 1, 1, 1, 2]


def test_identical_rows_are_copies_unless_they_are_common():
    groups = group_identical_rows(np.array([[0.0, np.nan], [1.5, 2], [-0.0, np.nan], [2, 1.5], [3, 4]]))
    assert groups[0] == groups[2] and len(set(groups)) == 4
    binary_rows = np.random.default_rng(0).integers(2, size=(200, 3)).astype(float)
    assert len(set(group_identical_rows(binary_rows))) == 200


@settings(max_examples=20)
@given(seed=st.integers(0, 2**32), level_count=st.sampled_from([2, 40, 10**6]), density=st.floats(0, 1))
def test_probe_of_a_wide_table_does_not_change_the_groups(seed, level_count, density):
    rng = np.random.default_rng(seed)
    values = rng.integers(level_count, size=(30, 70)) * (rng.random((30, 70)) < density)
    values = np.where(rng.random((30, 70)) < 0.02, np.nan, values)[rng.integers(30, size=40)]
    with patch("elmtorch.groups.PROBE_COLUMN_COUNT", 70):
        expected = group_identical_rows(values)
    assert group_identical_rows(values).tolist() == expected.tolist()


@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_fully_imputed_rows_are_not_one_group(statistic):
    table = pd.DataFrame(np.random.default_rng(0).gamma(2, 10, (300, 8)).round(1))
    table.iloc[::5] = np.nan
    assert len(set(group_rows(table.fillna(table.agg(statistic).round(1))))) == 300


def test_many_copies_of_one_patient_are_one_group():
    values = np.random.default_rng(0).normal(size=(100, 8))
    patients = np.append(np.arange(100), np.zeros(40, int))
    assert adjusted_rand_score(patients, group_rows(values[patients])) == 1


@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
def test_row_order_does_not_change_the_clusters(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(60, 10)).repeat(3, axis=0) + rng.normal(0, 0.2, (180, 10))
    order = rng.permutation(180)
    assert adjusted_rand_score(group_rows(values)[order], group_rows(values[order])) == 1


def test_continuum_of_rows_forms_no_chain():
    rng = np.random.default_rng(0)
    severity = np.sort(rng.uniform(0, 6, (100, 1)), axis=0)
    continuum = np.sin(severity * rng.uniform(0.3, 2, 10)) + rng.normal(0, 0.02, (100, 10))
    groups = group_rows(np.concatenate([continuum, rng.normal(size=(500, 10))]).round(3))
    assert np.bincount(groups).max() <= 8 and len(set(groups[100:])) == 500


def test_rare_class_of_rows_is_not_one_group():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(400, 20))
    values[:20] += rng.normal(0, 4, 20)
    assert len(set(group_rows(values))) == 400


@pytest.mark.parametrize(("batch_size", "template_weight"), [(12, 1.5), (25, 1.5), (30, 3.2)])
def test_scanner_batch_is_not_one_group_but_its_copies_are(batch_size, template_weight):
    rng = np.random.default_rng(0)
    images = make_textures(rng, 160)
    images[:batch_size] += template_weight * make_textures(rng, 1)
    groups = group_images([*images, *np.rot90(images[:3], axes=(1, 2))])
    assert (groups[:3] == groups[160:]).all()
    assert np.bincount(groups).max() <= 8 and len(set(groups[:batch_size])) >= 0.7 * batch_size


def test_copies_are_told_apart_when_all_images_share_a_template():
    rng = np.random.default_rng(0)
    images = make_textures(rng, 20) + 3.2 * make_textures(rng, 1)
    groups = group_images([*images, *(0.05 * make_textures(rng, 40) + np.tile(images, (2, 1, 1)))])
    assert adjusted_rand_score(np.arange(60) % 20, groups) == 1


def test_series_of_similar_images_is_not_one_group():
    rng = np.random.default_rng(0)
    images = make_textures(rng, 260)
    images[:50] = 0.3 * images[:50] + make_textures(rng, 50, slice_sigma=10)
    assert np.bincount(group_images(images)).max() <= 10


@pytest.mark.parametrize("slice_sigma", [1, 2])
def test_deep_stacks_of_slices_stay_whole(slice_sigma):
    rng = np.random.default_rng(0)
    images = np.concatenate([make_textures(rng, 24, slice_sigma) for _ in range(6)])
    order = rng.permutation(len(images))
    assert adjusted_rand_score(order // 24, group_images(images[order])) == 1


def test_generic_end_slice_does_not_join_the_stacks():
    rng = np.random.default_rng(0)
    end_slice = make_textures(rng, 1)
    weights = np.array([1, 1, 1, 0.9, 0.7, 0.4, 0.1])[:, None, None]
    stacks = [make_textures(rng, 7, 1) * weights + end_slice * np.sqrt(1 - weights**2) for _ in range(20)]
    groups = group_images([*np.concatenate(stacks), *make_textures(rng, 40)])[:140].reshape(20, 7)
    assert len(set(groups[:, 0])) == 20
    assert np.mean(groups[:, :5] == groups[:, 1:6]) > 0.95


def test_oversized_stack_is_split_into_runs_of_adjacent_slices():
    rng = np.random.default_rng(0)
    groups = group_images([*make_textures(rng, 50, slice_sigma=1), *make_textures(rng, 50)])
    assert np.bincount(groups).max() <= 8
    assert np.mean(groups[:49] == groups[1:50]) > 0.75


def test_blank_images_are_not_duplicates():
    textures = make_textures(np.random.default_rng(0), 1)
    assert len(set(group_images([*np.zeros((3, 48, 48)), *textures, *textures]))) == 4
    assert len(set(group_images(np.zeros((3, 48, 48))))) == 3


def test_thumbnails_do_not_depend_on_the_extractor():
    images = np.random.default_rng(0).integers(256, size=(4, 70, 90, 3), dtype=np.uint8)
    labels = [0, 1, 0, 1]
    wavelet = as_samples(images, labels, settings=ImageSettings(size=32))
    module = as_samples(images, labels, extractor=torch.nn.AdaptiveAvgPool2d(2))
    assert torch.equal(wavelet.thumbnails, module.thumbnails)


def test_rows_are_matched_across_blocks(monkeypatch):
    monkeypatch.setattr(duplicate_rows, "BLOCK_SIZE", 128)
    rng = np.random.default_rng(0)
    patients = np.arange(240) // 4
    values = rng.normal(size=(60, 10))[patients] + rng.normal(0, 0.02, (240, 10))
    assert adjusted_rand_score(patients, group_rows(values)) > 0.9


def test_images_are_matched_across_blocks(monkeypatch):
    monkeypatch.setattr(duplicate_images, "BLOCK_SIZE", 32)
    monkeypatch.setattr(adjacent_slices, "BLOCK_SIZE", 64)
    images = [generate_phantom(index) for index in range(50)]
    groups = group_images([*images, *map(np.rot90, images)])
    assert np.mean(groups[:50] == groups[50:]) > 0.9 and len(set(groups)) >= 48


def test_real_slices_are_grouped_by_subject_without_names(real_data):
    directory = real_data / "alzheimer-mri"
    slices = pd.read_csv(directory / "subjects.csv")
    slices = slices[slices.subject.isin(slices.subject.unique()[::16])].sample(frac=1, random_state=0)
    groups = group_images([np.asarray(Image.open(directory / path)) for path in slices.path])
    assert adjusted_rand_score(slices.subject, groups) > 0.95
