"""Networks that consist of a basis expansion and a linear readout.

``torch.save`` pickles a network by module path, class name and attribute names, so these must not change.
"""

from elmtorch.networks.base import NETWORKS, InitializationData, Network, ParameterBounds, create_network
from elmtorch.networks.bpnn import BPNN
from elmtorch.networks.deep_elm import DeepELM
from elmtorch.networks.elm import ELM, RVFL, ELMEnsemble
from elmtorch.networks.ensemble import Ensemble
from elmtorch.networks.flann import FLANN
from elmtorch.networks.forest import Forest
from elmtorch.networks.kernel_elm import KernelELM
from elmtorch.networks.links import AdditiveSines, DirectLinks, OnColumns, OnProjections
from elmtorch.networks.rbfn import RBFN

__all__ = [
    "BPNN",
    "ELM",
    "FLANN",
    "NETWORKS",
    "RBFN",
    "RVFL",
    "AdditiveSines",
    "DeepELM",
    "DirectLinks",
    "ELMEnsemble",
    "Ensemble",
    "Forest",
    "InitializationData",
    "KernelELM",
    "Network",
    "OnColumns",
    "OnProjections",
    "ParameterBounds",
    "create_network",
]
