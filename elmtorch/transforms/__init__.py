"""Image transforms and fitted preprocessing steps, as torch modules.

``torch.save`` pickles a transform by module path, class name and attribute names, so these must not change.
"""

from elmtorch.transforms.backbone import Backbone
from elmtorch.transforms.clahe import CLAHE
from elmtorch.transforms.dwt import DWT
from elmtorch.transforms.encoding import Encode, Impute
from elmtorch.transforms.extractor import ImageSettings, build_extractor
from elmtorch.transforms.narrowing import Narrow
from elmtorch.transforms.pca import PCA
from elmtorch.transforms.pixels import Grey, Resize
from elmtorch.transforms.scaling import Tame, UnitRange, ZScore
from elmtorch.transforms.scattering import Scattering

__all__ = [
    "CLAHE",
    "DWT",
    "PCA",
    "Backbone",
    "Encode",
    "Grey",
    "ImageSettings",
    "Impute",
    "Narrow",
    "Resize",
    "Scattering",
    "Tame",
    "UnitRange",
    "ZScore",
    "build_extractor",
]
