"""The base class of all networks, and their registries."""

import inspect
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from elmtorch.functional.backend import matmul, to_numpy_if_eligible
from elmtorch.utils.errors import InputError

# By parameter name, the lower and upper bound of a swarm's search space.
type ParameterBounds = dict[str, tuple[float | Tensor, float | Tensor]]

NETWORKS: dict[str, type[Network]] = {}  # keyed by the value of ``Recipe.network``
_NETWORKS_BY_STORED_NAME: dict[str, type[Network]] = {}

MIN_RELEVANCE = 1e-4  # gives a constant column bounds of non-zero width
INTERCEPT_HALF_WIDTH = 0.25  # half the distance from a probability of 0.5 to 1


class InitializationData(NamedTuple):
    """The preprocessed training data from which a network is sized and initialized.

    Attributes:
        features: ``[rows, inputs]``.
        targets: ``[rows, outputs]``.
        normalized_weights: ``[rows]`` sample weights that sum to 1.
        generator: The source of the initial weights.
    """

    features: Tensor
    targets: Tensor
    normalized_weights: Tensor
    generator: torch.Generator

    @property
    def inputs(self) -> int:
        """The number of feature columns."""
        return self.features.shape[1]

    @property
    def outputs(self) -> int:
        """The number of target columns."""
        return self.targets.shape[1]

    def compute_mean(self, values: Tensor) -> Tensor:
        """Return the weighted mean of each column.

        Args:
            values: ``[rows, columns]``.
        """
        return self.normalized_weights @ values

    def compute_relevance(self, values: Tensor) -> Tensor:
        """Return each column's squared covariance with the targets plus its null variance, scaled to mean 1.

        A swarm leaves noise in a weight in proportion to the width of its bounds, so irrelevant columns
        get narrow bounds.

        Args:
            values: ``[rows, columns]``.
        """
        centered_values = values - self.compute_mean(values)
        centered_targets = self.targets - self.compute_mean(self.targets)
        covariances = (self.normalized_weights * centered_values.T) @ centered_targets
        target_variance = self.compute_mean(centered_targets.square()).mean()
        null_variances = self.compute_mean(centered_values.square()) * target_variance / len(values)
        relevance = covariances.square().mean(dim=1) + null_variances
        return (relevance / relevance.mean()).nan_to_num(1.0).clamp(min=MIN_RELEVANCE)


class Network(nn.Module):
    """A module that maps ``[..., in_features]`` to ``[..., out_features]`` as ``readout(basis(x))``.

    A subclass implements ``basis_with``. To be selectable in a ``Recipe``, it also implements ``build`` and
    is declared with a name, as in ``class RBFN(Network, name="rbfn")``. The class keyword ``stored_name``
    sets its identifier in model files, which defaults to the class name.

    Attributes:
        arguments: The constructor arguments, as builtin types, from which a model file is rebuilt.
        title: The name of the network in the methods text.
        solves_readout: Whether the readout is solved in closed form, rather than by gradient descent.
        has_random_layer: Whether the basis is random and independent of the data. The readout can then be
            solved from a stream, and averaged over several draws.
        shapes_own_layers: Whether training may choose its layers, and stack them with other layer types.
        has_fixed_basis: Whether training updates only the readout.
        needs_unit_range: Whether the inputs must lie in [-1, 1].
        supports_batches: Whether ``basis_with`` accepts inputs with leading dimensions, and ignores inputs
            that are padded with zeros. It is a class keyword, and is not inherited.
    """

    stored_name: ClassVar[str]
    title: ClassVar[str]
    solves_readout: ClassVar[bool] = False
    has_random_layer: ClassVar[bool] = False
    shapes_own_layers: ClassVar[bool] = False
    has_fixed_basis: ClassVar[bool] = False
    needs_unit_range: ClassVar[bool] = False
    supports_batches: ClassVar[bool] = False

    def __init_subclass__(
        cls, name: str | None = None, stored_name: str | None = None, supports_batches: bool = False
    ) -> None:
        super().__init_subclass__()
        cls.supports_batches = supports_batches
        cls.stored_name = stored_name or cls.__name__
        _NETWORKS_BY_STORED_NAME[cls.stored_name] = cls
        if name is not None:
            NETWORKS[name] = cls

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int,
        dtype: torch.dtype | None = None,
        **arguments: Any,
    ) -> None:
        """Create a readout of zeros.

        Args:
            in_features: The number of inputs.
            out_features: The number of outputs.
            width: The number of basis functions.
            dtype: The dtype of the readout.
            arguments: The subclass's other constructor arguments, as builtin types.
        """
        super().__init__()
        if min(in_features, out_features, width) < 1:
            raise InputError(
                f"{type(self).__name__} needs at least one input, one output and one node; got "
                f"in_features={in_features}, out_features={out_features} and {width} nodes."
            )
        self.in_features = in_features
        self.out_features = out_features
        self.arguments = {"in_features": in_features, "out_features": out_features, **arguments}
        self.readout = _create_zero_linear(width, out_features, dtype)

    @classmethod
    def build(cls, data: InitializationData, *args: Any, **settings: Any) -> tuple[Network, ParameterBounds]:
        """Return an initialized network, and the bounds within which a swarm may move its parameters.

        Args:
            data: The training data.
            settings: The ``Recipe`` fields that the network accepts. A subclass names each as a parameter.
        """
        raise NotImplementedError

    @classmethod
    def list_setting_names(cls) -> list[str]:
        """Return the names of the ``Recipe`` fields that ``build`` accepts."""
        return list(inspect.signature(cls.build).parameters)[1:]

    @classmethod
    def validate_settings(cls, has_swarm: bool, **settings: Any) -> None:
        """Raise ``InputError`` if the network cannot be trained with these settings.

        Args:
            has_swarm: Whether a swarm trains the network.
            settings: The fields of the ``Recipe``.
        """

    @classmethod
    def create_ensemble(cls, networks: Sequence[Network]) -> Network:
        """Return one network whose output is the mean output of ``networks``.

        Args:
            networks: Fitted networks with the same ``in_features`` and ``out_features``.
        """
        # Ensemble subclasses Network, so this module cannot import it.
        return _NETWORKS_BY_STORED_NAME["Ensemble"].create_ensemble(networks)

    @property
    def batch_key(self) -> Hashable | None:
        """A value that is equal for networks that differ only in their parameters and number of inputs.

        It is None unless the class ``supports_batches``.
        """
        arguments = self.arguments | {"in_features": None}
        return f"{self.stored_name}({arguments})" if self.supports_batches else None

    def forward(self, x: Tensor) -> Tensor:
        """Return the ``[..., out_features]`` scores, in the dtype of ``x`` if that is floating-point.

        Args:
            x: ``[..., in_features]``.
        """
        rows = x.reshape(-1, x.shape[-1]).to(self.readout.weight.dtype)
        scores = self._compute_scores(rows).reshape(*x.shape[:-1], self.out_features)
        return scores.to(x.dtype) if x.is_floating_point() else scores

    def _compute_scores(self, rows: Tensor) -> Tensor:
        backend_rows, _ = to_numpy_if_eligible(rows, self.readout.weight)
        if backend_rows is rows:  # the torch path, which autograd and torch.export need
            return self.readout(self.basis(rows))
        return self.weighted_basis(rows, self.readout.weight) + self.readout.bias

    def basis(self, x: Tensor) -> Tensor:
        """Return the ``[rows, width]`` input of the readout, computed in the dtype of ``x``.

        Args:
            x: ``[rows, in_features]``.
        """
        parameters = {
            name: parameter if parameter.dtype == x.dtype else parameter.to(x)
            for name, parameter in self.named_parameters(recurse=False)
        }
        return self.basis_with(x, **parameters)

    def basis_with(self, x: Tensor, *args: Any, **parameters: Any) -> Tensor:
        """Return the ``[..., rows, width]`` basis for the given parameter values.

        Args:
            x: ``[rows, in_features]``.
            parameters: A value for each parameter outside the readout. A swarm adds a leading population
                dimension to each.
        """
        raise NotImplementedError

    def member_bases(self, x: Tensor) -> Tensor:
        """Return the basis as ``[members, rows, nodes]``. Each member's readout is solved separately.

        Args:
            x: ``[rows, in_features]``.
        """
        member_count = self.arguments.get("members", 1)
        return self.basis(x).unflatten(1, (member_count, -1)).transpose(0, 1)

    def weighted_basis(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return ``basis(x) @ weight.T``.

        Args:
            x: ``[rows, in_features]``.
            weight: ``[outputs, width]``.
        """
        return matmul(self.basis(x), weight.T)

    @torch.no_grad()
    def set_readout(self, weights: Tensor, intercept: Tensor | None = None) -> None:
        """Copy a solver's result into the readout.

        Args:
            weights: ``[..., nodes, outputs]``, where any leading dimension indexes the members.
            intercept: ``[outputs]``. By default 0.
        """
        self.readout.weight.copy_(weights.flatten(0, -2).T)
        self.readout.bias.copy_(torch.zeros(()) if intercept is None else intercept)

    def average_readouts(self, members: Sequence[Network]) -> None:
        """Set the readout so that the output is the mean output of ``members``.

        Args:
            members: Networks whose concatenated bases equal this network's basis.
        """
        weights = torch.cat([member.readout.weight.T for member in members]) / len(members)
        intercept = torch.stack([member.readout.bias for member in members]).mean(0)
        self.set_readout(weights, intercept)

    def readout_boxes(self, start: InitializationData, spread: Tensor | float) -> ParameterBounds:
        """Initialize the intercept to the target mean, and return the search bounds of the readout.

        Args:
            start: The training data.
            spread: The weights' half-width times ``sqrt(width)``, as a scalar or ``[width]``. Choose it so
                that a random readout gives scores as large as the targets.
        """
        half_width = spread / math.sqrt(self.readout.in_features)
        target_mean = start.compute_mean(start.targets)
        self.readout.bias.data.copy_(target_mean)
        return {
            "readout.weight": (-half_width, half_width),
            "readout.bias": (target_mean - INTERCEPT_HALF_WIDTH, target_mean + INTERCEPT_HALF_WIDTH),
        }

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.arguments.items())


def create_network(stored_name: str, arguments: Mapping[str, Any]) -> Network:
    """Return an unfitted network from its description in a model file.

    Args:
        stored_name: The ``stored_name`` of its class.
        arguments: Its constructor arguments.
    """
    return _NETWORKS_BY_STORED_NAME[stored_name](**arguments)


def sample_uniform(
    *shape: int, generator: torch.Generator | None, dtype: torch.dtype | None = None
) -> Tensor:
    """Return a tensor of uniform samples from [-1, 1].

    Args:
        shape: The size of each dimension.
        generator: The random number generator. None uses the global one.
        dtype: The dtype of the result.
    """
    return torch.empty(shape, dtype=dtype).uniform_(-1, 1, generator=generator)


def _create_zero_linear(in_features: int, out_features: int, dtype: torch.dtype | None) -> nn.Linear:
    # The constructor would advance the global generator, and on the meta device it imports SymPy.
    layer = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(layer)
    layer.in_features = in_features
    layer.out_features = out_features
    layer.weight = nn.Parameter(torch.zeros(out_features, in_features, dtype=dtype))
    layer.bias = nn.Parameter(torch.zeros(out_features, dtype=dtype))
    return layer
