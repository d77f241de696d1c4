"""Population-based optimizers that work on ``[population, dimensions]`` tensors.

Every module of this package is imported here, so a new algorithm only needs a module of its own.
"""

from importlib import import_module
from pkgutil import iter_modules

from elmtorch.swarms.base import SWARMS, State, Swarm
from elmtorch.swarms.registry import make_swarm

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

globals().update({swarm_class.__name__: swarm_class for swarm_class in SWARMS.values()})
__all__ = ["SWARMS", "State", "Swarm", "make_swarm"]
