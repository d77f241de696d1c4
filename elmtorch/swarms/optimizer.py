"""A swarm with the interface of ``torch.optim.Optimizer``."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from elmtorch.swarms.base import Swarm
from elmtorch.swarms.population import Bounds, Population
from elmtorch.swarms.registry import make_swarm
from elmtorch.utils.errors import InputError, validate_choice

DEFAULT_CPU_CHUNK_BYTES = 48 * 2**20  # small enough to stay in the cache and be reused by the allocator
DEFAULT_GPU_CHUNK_BYTES = 2 * 2**30  # leaves most of a GPU's memory to the caller
FITNESS_TOLERANCE = 1e-4  # relative; batched and single evaluations differ by float32 rounding

type LossClosure = Callable[[], Tensor]


class SwarmOptimizer(torch.optim.Optimizer):
    """Optimizes any module without gradients. After each step, the module holds the best values so far.

    The whole population passes through the module's ``forward`` in one ``vmap`` call. A module that ``vmap``
    does not support (an LSTM, dropout, data-dependent control flow) is evaluated one candidate at a time.

    Candidates are evaluated on copies of the module's parameters and buffers. A step ends with one call of
    the closure on the module itself, so any state that the closure writes, such as a readout solved by
    ``ELM.fit`` or batch normalization statistics, belongs to the best candidate.

    Args:
        module: The module to optimize.
        swarm: The name of a swarm, such as "ssa" or "cmaes", a ``Swarm``, or an external optimizer.
        params: The parameters to optimize, or their names. The default is all that have ``requires_grad``.
            A frozen parameter, such as an ELM's ``weight``, is optimized only if it is given by name or all
            of ``params`` are frozen.
        population: Number of candidates in each generation.
        iterations: Number of steps that the swarm's schedule spans.
        bounds: Lower and upper bound of every value. The default is [-1, 1], widened for each parameter to
            contain its current values.
        seed: Seed of the search.
        memory: Maximum bytes for the candidates that are evaluated together. The default is 48 MB on a CPU
            and 2 GB on other devices.

    >>> line = nn.Linear(1, 1)
    >>> x = torch.linspace(-1, 1, 9)[:, None]
    >>> optimizer = SwarmOptimizer(line, "pso", iterations=30)
    >>> for _ in range(30):
    ...     loss = optimizer.step(lambda: (line(x) - 0.5 * x).abs().mean())
    >>> round(line.weight.item(), 2)
    0.5
    """

    def __init__(
        self,
        module: nn.Module,
        swarm: str | Swarm | Callable[..., Any] = "ssa",
        *,
        params: Iterable[Tensor | str] | None = None,
        population: int = 50,
        iterations: int = 100,
        bounds: Bounds | None = None,
        seed: int = 0,
        memory: int | None = None,
    ) -> None:
        parameters = _select_parameters(module, params)
        super().__init__(parameters.values(), {})
        bounds_by_name = {name: bounds or _get_default_bounds(value) for name, value in parameters.items()}
        self.population = Population(
            parameters, bounds_by_name, make_swarm(swarm), population, iterations, seed
        )
        self._module = module
        self._max_chunk_bytes = memory
        self._has_chunk_size = False
        self._supports_vmap = True
        self._initially_trainable = {name: value for name, value in parameters.items() if value.requires_grad}

    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, fitness: LossClosure | None = None
    ) -> Tensor:
        """Run one generation and return the best fitness so far.

        Args:
            closure: Calls the module and returns the scalar to minimize. It need not call ``backward``.
            fitness: An alternative to ``closure`` for use with Lightning, which passes its own closure.
        """
        if fitness is None and _is_automatic_optimization_closure(closure):
            raise InputError(
                "SwarmOptimizer needs manual optimization: set self.automatic_optimization = False, and call "
                "self.optimizers().step(fitness=lambda: loss) in training_step, computing the loss in the "
                "lambda."
            )
        if fitness is not None and closure is not None:
            closure()
        compute_loss = fitness or closure
        if compute_loss is None:
            raise InputError("step needs closure or fitness: a function that returns the module's loss.")
        if not self._has_chunk_size:
            self._configure_chunk_size(compute_loss)

        state = self.population.state
        is_first_step = state.generation == 0
        fitness_function = partial(self._evaluate_candidates, compute_loss)
        # On a new batch, a best fitness that was obtained on an easier batch might never be beaten.
        if not is_first_step and self._has_fitness_changed(compute_loss):
            self.population.reevaluate_bests(fitness_function)
        previous_best = state.best
        best_fitness = self.population.step(fitness_function)
        is_new_best = is_first_step or not torch.equal(previous_best, state.best)
        self._apply_best_candidate(compute_loss, is_new_best)
        return best_fitness

    def state_dict(self) -> dict[str, Any]:
        # These are top-level keys because torch casts per-parameter state to float when it loads.
        return super().state_dict() | {
            "population": self.population.state_dict(),
            "swarm": self.population.swarm.checkpoint_name,
            # A parameter differs from the best position if the closure wrote to it, or if it was frozen.
            "values": {name: value.detach().clone() for name, value in self.population.tensors.items()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        swarm_name = self.population.swarm.checkpoint_name
        if state_dict["swarm"] != swarm_name:
            raise InputError(
                f"state_dict is from a {state_dict['swarm']} search, but this optimizer uses {swarm_name}."
            )
        saved_value_count = len(state_dict["population"]["search"]["best"])
        value_count = len(self.population.state.best)
        if saved_value_count != value_count:
            raise InputError(
                f"state_dict is from a search over {saved_value_count} values, but params holds "
                f"{value_count}. Set params to the names of the parameters that it optimized."
            )
        super().load_state_dict(state_dict)
        self.population.load_state_dict(state_dict["population"])
        saved_values = state_dict.get("values", {}).values()
        for parameter, value in zip(self.population.tensors.values(), saved_values, strict=False):
            parameter.detach().copy_(value)

    @torch.no_grad()
    def _configure_chunk_size(self, compute_loss: LossClosure) -> None:
        """Set the chunk size from the bytes of one candidate's parameters, layer inputs and layer outputs."""
        byte_counts = [value.nbytes for value in self.population.tensors.values()]

        def record_byte_counts(_: nn.Module, inputs: tuple, output: object) -> None:
            byte_counts.extend(value.nbytes for value in (*inputs, output) if isinstance(value, Tensor))

        with nn.modules.module.register_module_forward_hook(record_byte_counts):
            _make_functional_loss(self._module, compute_loss)({})
        is_cpu = self.population.state.best.is_cpu
        max_bytes = self._max_chunk_bytes or (DEFAULT_CPU_CHUNK_BYTES if is_cpu else DEFAULT_GPU_CHUNK_BYTES)
        self.population.chunk_size = max(max_bytes // sum(byte_counts), 1)
        self._has_chunk_size = True

    @torch.no_grad()
    def _has_fitness_changed(self, compute_loss: LossClosure) -> bool:
        """Return whether the loss of the module, which holds the best candidate, differs from its record."""
        loss = _make_functional_loss(self._module, compute_loss)({})
        best_fitness = self.population.state.best_fitness
        return not math.isclose(loss.item(), best_fitness.item(), rel_tol=FITNESS_TOLERANCE)

    def _evaluate_candidates(self, compute_loss: LossClosure, candidates: dict[str, Tensor]) -> Tensor:
        """Return the ``[candidates]`` losses of stacked parameter values."""
        functional_loss = _make_functional_loss(self._module, compute_loss)
        frozen_parameters = self._get_newly_frozen_parameters()

        def evaluate_candidate(candidate: dict[str, Tensor]) -> Tensor:
            return functional_loss(candidate | frozen_parameters)

        if self._supports_vmap:
            try:
                return torch.vmap(evaluate_candidate)(candidates)
            except RuntimeError:  # an error in the closure itself is raised again by the loop below
                self._supports_vmap = False
        losses = [
            evaluate_candidate(dict(zip(candidates, values, strict=True)))
            for values in zip(*candidates.values(), strict=True)
        ]
        return torch.stack(losses).to(self.population.state.best.device)

    def _get_newly_frozen_parameters(self) -> dict[str, Tensor]:
        """Return the optimized parameters that have been frozen since this optimizer was created."""
        return {name: value for name, value in self._initially_trainable.items() if not value.requires_grad}

    @torch.no_grad()
    def _apply_best_candidate(self, compute_loss: LossClosure, is_new_best: bool) -> None:
        """Load the best values, and let the closure write the state that depends on them."""
        self.population.apply_best_candidate(excluded_names=self._get_newly_frozen_parameters())
        parameters = self.population.tensors
        versions = {name: value._version for name, value in parameters.items()}
        with _average_batch_statistics(self._module, restart=is_new_best):
            compute_loss()
        state = self.population.state
        is_overwritten = all(value._version > versions[name] for name, value in parameters.items())
        if state.generation == 1 and is_overwritten and (state.fitness == state.best_fitness).all():
            other_names = [name for name, _ in self._module.named_parameters() if name not in parameters]
            raise InputError(
                f"The closure overwrites every optimized parameter, {list(parameters)}, so the search has no "
                f"effect. Set params to names from {other_names}."
            )


class _ClosureModule(nn.Module):
    """Makes a closure the ``forward`` of a parent of its module, so that ``functional_call`` can run it."""

    def __init__(self, module: nn.Module, compute_loss: LossClosure) -> None:
        super().__init__()
        self.module = module
        self.compute_loss = compute_loss

    def forward(self) -> Tensor:
        loss = torch.as_tensor(self.compute_loss())
        if loss.numel() != 1:
            raise InputError(f"The closure must return one number; got a tensor of shape {list(loss.shape)}.")
        return loss.reshape(())


def _is_automatic_optimization_closure(closure: object) -> bool:
    """Return whether this is Lightning's closure, which logs and calls ``backward`` for every candidate."""
    # Lightning binds the module to the closure. Importing it for an isinstance check would take seconds.
    if not isinstance(closure, partial) or getattr(closure.func, "__name__", None) != "_wrap_closure":
        return False
    return any(getattr(argument, "automatic_optimization", False) for argument in closure.args)


def _make_functional_loss(
    module: nn.Module, compute_loss: LossClosure
) -> Callable[[dict[str, Tensor]], Tensor]:
    """Convert a closure that uses ``module`` to a function of replacement values for its parameters."""
    closure_module = _ClosureModule(module, compute_loss)

    def compute_functional_loss(replacements: dict[str, Tensor]) -> Tensor:
        tensors = dict(chain(module.named_parameters(), module.named_buffers())) | replacements
        # With copies, the closure can modify neither the module nor the swarm's positions.
        copies = {f"module.{name}": tensor.clone() for name, tensor in tensors.items()}
        return functional_call(closure_module, copies)

    return compute_functional_loss


@contextmanager
def _average_batch_statistics(module: nn.Module, restart: bool) -> Iterator[None]:
    """Make running statistics the unweighted mean of the batches since the last ``restart``.

    The best position changes abruptly, so an exponential average would mix statistics of unrelated weights.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm) and layer.training]
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.momentum = None
        if restart and layer.num_batches_tracked is not None:
            layer.num_batches_tracked.zero_()
    try:
        yield
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum


def _get_default_bounds(parameter: Tensor) -> Bounds:
    half_width = max(1.0, parameter.detach().abs().max().item())
    return -half_width, half_width


def _select_parameters(module: nn.Module, params: Iterable[Tensor | str] | None) -> dict[str, Tensor]:
    """Return the parameters that ``params`` selects, by name."""
    if not isinstance(module, nn.Module):
        raise InputError(
            f"module must be an nn.Module; got {type(module).__name__}. Pass the module itself, and select "
            "its parameters with params."
        )
    parameters: dict[str, Tensor] = dict(module.named_parameters())
    name_by_id = {id(parameter): name for name, parameter in parameters.items()}
    items = list(parameters.values() if params is None else params)
    names = []
    for item in items:
        name = item if isinstance(item, str) else name_by_id.get(id(item), "outside the module")
        validate_choice("parameter", name, parameters)
        names.append(name)
    # As in torch.optim, params=module.parameters() leaves frozen layers unchanged.
    skips_frozen = params is None or any(parameters[name].requires_grad for name in names)
    selected_parameters = {
        name: parameters[name]
        for name, item in zip(names, items, strict=True)
        if isinstance(item, str) or item.requires_grad or not skips_frozen
    }
    if not selected_parameters:
        raise InputError(
            "There are no parameters to optimize. To optimize frozen ones, set params to their names; "
            f"the module has {list(parameters)}."
        )
    return selected_parameters
