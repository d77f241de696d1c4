"""Training of the closed-form ELM from a stream of batches, in one process or several."""

import io
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import distributed, nn

from elmtorch.classifier import Classifier
from elmtorch.functional.incremental import BATCH_ROW_COUNT
from elmtorch.rows import Rows
from elmtorch.schema import Schema
from elmtorch.training.config import Recipe
from elmtorch.training.plan import resolve_plan
from elmtorch.training.sampling import RowSampler
from elmtorch.training.trainer import Training
from elmtorch.training.validation import validate_rows
from elmtorch.utils.errors import InputError

MIN_COALESCED_ROWS = (
    8 * BATCH_ROW_COUNT
)  # each batch costs a pass over the sample or the sufficient statistics


def check_streamable(recipe: Recipe, schema: Schema | None = None) -> None:
    """Raise ``InputError`` unless the model can be fitted from batches or on several devices.

    Args:
        recipe: The network and its training settings.
        schema: The schema of the data, if its outcome is to be checked too.
    """
    if schema is not None and not schema.outcome.is_additive:
        raise InputError(f"A model of {schema.outcome.name} needs all its rows at once, on one device.")
    if not resolve_plan(recipe).supports_streaming:
        raise InputError(
            f"{recipe.name} needs all its rows at once, on one device. Only an ELM with swarm=None can be "
            "fitted from a stream of batches or on several devices."
        )


def fit_stream(
    recipe: Recipe, batches: Iterable[Rows], schema: Schema | None = None, extractor: nn.Module | None = None
) -> Classifier:
    """Train the model that ``fit`` gives on all the rows, in memory that does not grow with their number.

    Under ``torch.distributed``, each process passes its shard, and all of them return the same model.

    Args:
        recipe: An ELM without a swarm, and its training settings.
        batches: The training rows. They are iterated twice, or three times for an ill-conditioned
            unregularized ELM.
        schema: The columns and the outcome. Without it, integer targets are classes and floating-point
            targets are regression targets.
        extractor: The frozen module that computed the features from images. It becomes part of the model.
    """
    return StreamedTraining(recipe, batches, schema, extractor).run()


class StreamedTraining(Training):
    """A fit that selects its hyperparameters on a sample of a stream, and solves its readout on all rows.

    The arguments are those of ``fit_stream``.
    """

    def __init__(
        self,
        recipe: Recipe,
        batches: Iterable[Rows],
        schema: Schema | None = None,
        extractor: nn.Module | None = None,
    ) -> None:
        check_streamable(recipe, schema)
        if isinstance(batches, Iterator):
            raise InputError(
                f"batches is iterated twice, so it must be a list or a DataLoader, not a generator or "
                f"another iterator; got {type(batches).__name__}."
            )
        local_sampler = RowSampler(_coalesce_batches(batches))
        local_rows = local_sampler.retained_rows
        device = torch.device("cpu") if local_rows is None else local_rows.features.device
        self._all_reduce = partial(_merge_across_processes, device=device)
        sampler = self._all_reduce(local_sampler)
        if not sampler.row_count:
            raise InputError("batches contains no rows.")
        super().__init__(recipe, sampler.get_sample(), schema, extractor)
        self._batches = batches

    def step(self) -> float:
        """Solve the readout on the whole stream, and return the leave-one-out loss of the sample."""
        self.classifier()
        return super().step()

    def classifier(self, calibrate: bool = True) -> Classifier:
        """Return the model, solving its readout on the first call.

        Args:
            calibrate: Ignored. The model is calibrated as the recipe specifies.
        """
        return self.online(lambda: _coalesce_batches(self._batches), self._all_reduce).classifier()


def _coalesce_batches(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Yield validated batches of at least ``MIN_COALESCED_ROWS`` rows, and then the remainder."""
    pending_batches: list[Rows] = []
    pending_row_count = 0
    for batch in batches:
        pending_batches.append(batch)
        pending_row_count += len(batch)
        if pending_row_count >= MIN_COALESCED_ROWS:
            yield validate_rows(Rows.concatenate(pending_batches))
            pending_batches = []
            pending_row_count = 0
    if pending_row_count:
        yield validate_rows(Rows.concatenate(pending_batches))


def _merge_across_processes(accumulator: Any, device: torch.device) -> Any:
    """Return the accumulators of all processes, merged in rank order on ``device``."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return accumulator
    # Unlike pickle, torch.load can map a tensor to a device other than the sender's.
    buffer = io.BytesIO()
    torch.save(accumulator, buffer)
    payloads: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(payloads, buffer.getvalue())
    merged = type(accumulator)()
    for payload in payloads:
        merged.merge(torch.load(io.BytesIO(payload), device, weights_only=False))
    return merged
