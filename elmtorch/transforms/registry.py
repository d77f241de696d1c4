"""The names under which a model file stores its preprocessing steps."""

from torch import nn

from elmtorch.transforms.encoding import Encode, Impute
from elmtorch.transforms.narrowing import Narrow
from elmtorch.transforms.pca import PCA
from elmtorch.transforms.scaling import Tame, UnitRange, ZScore

_TRANSFORMS_BY_STORED_NAME: dict[str, type[nn.Module]] = {
    "Encode": Encode,
    "Impute": Impute,
    "Narrow": Narrow,
    "PCA": PCA,
    "Tame": Tame,
    "UnitRange": UnitRange,
    "ZScore": ZScore,
}
_STORED_NAMES = {transform_class: name for name, transform_class in _TRANSFORMS_BY_STORED_NAME.items()}


def get_stored_name(transform: nn.Module) -> str:
    """Return the name of a preprocessing step in a model's description.

    Args:
        transform: The step. A user's own module is described by its class name: its model can be exported,
            but not rebuilt from a model file.
    """
    return _STORED_NAMES.get(type(transform), type(transform).__name__)


def create_transform(stored_name: str) -> nn.Module:
    """Return an unfitted preprocessing step, ready for ``load_state_dict``.

    Args:
        stored_name: The result of ``get_stored_name``.
    """
    return _TRANSFORMS_BY_STORED_NAME[stored_name]()
