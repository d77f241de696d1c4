"""Detection of distribution shift between the training rows and new rows."""

from elmtorch.shift.check import ColumnShift, InputCheck, RowFlag, ShiftError, check_features
from elmtorch.shift.fitting import fit_profile, update_profile
from elmtorch.shift.legacy import recover_profile
from elmtorch.shift.profile import Profile

__all__ = [
    "ColumnShift",
    "InputCheck",
    "Profile",
    "RowFlag",
    "ShiftError",
    "check_features",
    "fit_profile",
    "recover_profile",
    "update_profile",
]
