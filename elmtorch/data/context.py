"""The site, date and subgroups of each sample, and the splits by site and by date."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from elmtorch.splits import Split, Splitting
from elmtorch.utils.errors import InputError

DEFAULT_TEMPORAL_HOLDOUT = 0.25  # the fraction of patients that a split by date tests on


@dataclass(frozen=True, kw_only=True)
class Context:
    """Sample metadata that determines splits and subgroup scores, but is not a feature.

    Attributes:
        sites: ``[samples]`` site names.
        dates: ``[samples]`` dates, or numbers that increase with time.
        subgroups: For each subgroup column, ``[samples]`` subgroup names.
    """

    sites: np.ndarray | None = None
    dates: np.ndarray | None = None
    subgroups: dict[str, np.ndarray] = field(default_factory=dict)

    def __getitem__(self, indices: np.ndarray | list[int]) -> Self:
        return type(self)(
            sites=None if self.sites is None else self.sites[indices],
            dates=None if self.dates is None else self.dates[indices],
            subgroups={column: values[indices] for column, values in self.subgroups.items()},
        )

    @property
    def site_names(self) -> list[str]:
        """The distinct sites in the order of their splits: text first, then numbers by value."""
        if self.sites is None:
            return []
        return sorted(set(self.sites.tolist()), key=lambda name: (len(name) if name.isdecimal() else 0, name))

    def make_splits(self, splitting: Splitting, groups: np.ndarray) -> list[Split] | None:
        """Return one split per site, or one split by date, or None if there are neither sites nor dates.

        Args:
            splitting: Its ``holdout`` is the fraction of patients that a split by date tests on.
            groups: ``[samples]`` group indices.
        """
        holdout = splitting.holdout
        if self.sites is not None:
            if holdout is not None:
                raise InputError(f"Each site is held out in turn, so holdout must be unset; got {holdout}.")
            return [
                _split_by_site(self.sites, site_name, groups, fold)
                for fold, site_name in enumerate(self.site_names)
            ]
        if self.dates is not None:
            fraction = DEFAULT_TEMPORAL_HOLDOUT if holdout is None else holdout
            return [_split_by_date(self.dates, groups, fraction)]
        return None


def _split_by_site(sites: np.ndarray, site_name: str, groups: np.ndarray, fold: int) -> Split:
    """Test on one site. Its patients' samples from other sites are excluded from training."""
    is_test = sites == site_name
    train_indices = np.flatnonzero(~np.isin(groups, groups[is_test]))
    if len(train_indices) <= (~is_test).sum() / 2:
        raise InputError(
            f"Most samples of the other sites belong to patients of site {site_name!r}, so too few remain "
            "for training. If each site numbers its own patients, make the IDs unique across sites."
        )
    return Split(0, fold, train_indices, np.flatnonzero(is_test))


def _split_by_date(dates: np.ndarray, groups: np.ndarray, holdout: float) -> Split:
    """Test on the patients first seen from a cutoff date on, and train on the samples before that date."""
    if not 0 < holdout < 1:
        raise InputError(f"holdout must be a fraction between 0 and 1; got {holdout}.")
    date_ranks = np.unique(dates, return_inverse=True)[1]
    group_indices = np.unique(groups, return_inverse=True)[1]
    first_ranks = np.full(group_indices.max() + 1, date_ranks.max())
    np.minimum.at(first_ranks, group_indices, date_ranks)
    cutoffs, group_counts = np.unique(first_ranks, return_counts=True)
    if len(cutoffs) < 2:
        raise InputError("Every patient was first seen on one date, so a split by date has no test set.")
    test_fractions = 1 - group_counts.cumsum()[:-1] / len(first_ranks)
    cutoff = cutoffs[1 + np.abs(test_fractions - holdout).argmin()]
    train_indices = np.flatnonzero(date_ranks < cutoff)
    test_indices = np.flatnonzero(first_ranks[group_indices] >= cutoff)
    return Split(0, 0, train_indices, test_indices)
