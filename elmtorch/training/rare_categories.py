"""Pooling of categories that are so rare that their name could identify a patient."""

from dataclasses import replace

import torch
from torch import Tensor

from elmtorch.rows import Rows
from elmtorch.schema import POOLED_CATEGORY, Schema

MIN_PATIENTS_PER_CATEGORY = 5  # the smallest cell that health statistics commonly publish


def pool_rare_categories(schema: Schema, rows: Rows) -> Schema:
    """Return a schema in which each rare category is named ``POOLED``. The category codes do not change.

    Args:
        schema: The schema of the data.
        rows: The training rows. A category's frequency is its number of groups.
    """
    if rows.groups is None:
        group_indices = torch.arange(len(rows), device=rows.features.device)
    else:  # a group ID can be a hash, which would overflow when combined with a code
        _, group_indices = rows.groups.unique(return_inverse=True)
    columns = list(schema.columns)
    for index, column in enumerate(columns):
        if column.categories is None:
            continue
        group_counts = _count_groups(rows.features[:, index], group_indices, len(column.categories))
        categories = [
            name if group_count >= MIN_PATIENTS_PER_CATEGORY else POOLED_CATEGORY
            for name, group_count in zip(column.categories, group_counts, strict=True)
        ]
        columns[index] = replace(column, categories=categories)
    return replace(schema, columns=columns)


def merge_pooled_codes(features: Tensor, schema: Schema) -> Tensor:
    """Return the features as ``schema`` encodes them: with one code for all pooled categories of a column.

    Args:
        features: ``[rows, columns]``, encoded before the categories were pooled.
        schema: A result of ``pool_rare_categories``.
    """
    pooled_codes = {
        index: column.pooled_codes for index, column in enumerate(schema.columns) if column.pooled_codes
    }
    if not pooled_codes:
        return features
    features = features.clone()
    for index, codes in pooled_codes.items():
        is_pooled = torch.isin(features[:, index], features.new_tensor(codes))
        features[is_pooled, index] = codes[0]
    return features


def _count_groups(codes: Tensor, group_indices: Tensor, category_count: int) -> list[int]:
    """Return the number of distinct groups that have each category. A NaN code is a missing value."""
    pair_ids = group_indices * category_count + codes.nan_to_num().long()
    distinct_pair_ids = pair_ids[~codes.isnan()].unique()
    return (distinct_pair_ids % category_count).bincount(minlength=category_count).tolist()
