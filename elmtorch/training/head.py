"""Replacement of a network's last layer by an ELM.

``torch.save`` pickles ``Head`` by its module path, so the class must stay in this module.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from elmtorch.rows import Rows
from elmtorch.training.config import Recipe
from elmtorch.training.trainer import fit
from elmtorch.utils.batch_keys import GROUP_KEYS, INPUT_KEYS, LABEL_KEYS, get_batch_value
from elmtorch.utils.devices import get_fit_device
from elmtorch.utils.errors import InputError, validate_choice

MIN_PROBABILITY = 1e-300  # keeps the logarithm finite in float64
MAX_LABELS_IN_MESSAGE = 20


class Head(nn.Module):
    """A fitted classifier that returns log-probabilities, which are valid logits.

    Args:
        classifier: The module from features to class probabilities.
        is_single_logit: Return the ``[batch, 1]`` log-odds of class 1 instead of two log-probabilities.
    """

    is_single_logit = False  # heads pickled before format 4 have no such attribute

    def __init__(self, classifier: nn.Module, is_single_logit: bool = False) -> None:
        super().__init__()
        self.classifier = classifier
        self.is_single_logit = is_single_logit

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits, with the dtype and device of ``features``.

        Args:
            features: ``[batch, features]``, the input of the replaced layer.
        """
        inputs = features if torch.compiler.is_compiling() else _to_base_tensor(features)
        probabilities = self.classifier(inputs.to(get_fit_device(features.device)))
        logits = probabilities.clamp(min=MIN_PROBABILITY).log()
        if self.is_single_logit:
            logits = logits[:, 1:] - logits[:, :1]
        return logits.to(features.dtype).to(features.device)


class _LayerTrace(NamedTuple):
    """What a pass over the training data shows of the layer to replace.

    Attributes:
        rows: The layer's inputs, with their labels and groups.
        last_output: The layer's output for the last batch.
        has_single_output: Whether the layer returns one value for each sample.
        is_model_output: Whether the model returns the layer's output unchanged.
    """

    rows: Rows
    last_output: Any
    has_single_output: bool
    is_model_output: bool


def fit_head(model: nn.Module, loader: Iterable, layer: str | None = None, **settings: Any) -> nn.Module:
    """Replace a layer of ``model`` by an ELM fitted on that layer's input, and return ``model``.

    The other layers are unchanged, and the model is left in evaluation mode. The new layer returns
    log-probabilities or, if it replaces a layer with one output and there are two classes, the logit of
    class 1.

    Args:
        model: Any network.
        loader: Yields ``(inputs, labels)`` or ``(inputs, labels, patients)`` batches, or dicts with "image",
            "label" and optionally "patient". Labels are class indices from 0, of any dtype.
        layer: Name of the layer to replace. By default the one that computes the model's output: an
            ``nn.Linear``, the ``nn.Identity`` of a headless model, or an earlier head.
        settings: Fields of ``Recipe``.
    """
    recipe = _create_recipe(settings)
    if layer is not None and layer not in _get_submodules(model):
        # The message lists only the direct children, because a network has hundreds of submodules.
        validate_choice("layer", layer, dict(model.named_children()))
    device = next(model.parameters(), torch.empty(0)).device
    batches = map(_validate_batch, loader)
    first_batch = next(batches, None)
    if first_batch is None:
        raise InputError("loader yields no batches.")
    model.eval()
    layer = layer or _find_output_layer(model, first_batch[0].to(device))
    replaced_layer = model.get_submodule(layer)
    trace = _trace_layer(model, replaced_layer, chain([first_batch], batches), device)

    class_count = _count_classes(trace.rows.targets)
    if trace.has_single_output and class_count > 2 and not trace.is_model_output:
        raise InputError(
            f"The model post-processes the single logit of layer {layer!r}, which requires labels 0 and 1; "
            f"got {class_count} classes."
        )
    classifier = fit(recipe, trace.rows.to(get_fit_device(device)))
    head = Head(classifier, is_single_logit=trace.has_single_output and class_count <= 2)
    model.set_submodule(layer, _append_output_steps(head, replaced_layer, trace.last_output))
    return model


def _create_recipe(settings: dict[str, Any]) -> Recipe:
    for name in settings:
        validate_choice("setting", name, Recipe.__dataclass_fields__)
    recipe = Recipe(**{"scaling": "standard", **settings})
    if recipe.sensitivity is not None:
        raise InputError(
            f"sensitivity must be None, because a head returns log-probabilities and has no threshold; "
            f"got {recipe.sensitivity}."
        )
    return recipe


def _validate_batch(batch: Any) -> Sequence[Any]:
    """Return the batch as a sequence of inputs, labels and, if present, patients."""
    if isinstance(batch, Mapping):
        values = (get_batch_value(batch, keys) for keys in (INPUT_KEYS, LABEL_KEYS, GROUP_KEYS))
        batch = list(takewhile(lambda value: value is not None, values))
    if not isinstance(batch, list | tuple) or len(batch) < 2 or not torch.as_tensor(batch[1]).ndim:
        raise InputError(
            'loader must be a DataLoader whose batches are (inputs, labels), or have "image" and "label".'
        )
    return batch


def _get_submodules(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if module is not model}


def _get_logits(model_output: Any) -> Any:
    """Unwrap an output object, such as those of Hugging Face models."""
    return getattr(model_output, "logits", model_output)


@torch.no_grad()
def _find_output_layer(model: nn.Module, inputs: Tensor) -> str:
    """Return the name of the last replaceable layer that computes the model's output for ``inputs``."""
    layer_outputs: list[tuple[str, Tensor]] = []

    def record_output(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        layer_outputs.append((name, output))

    with ExitStack() as hooks:
        for name, module in _get_submodules(model).items():
            if isinstance(module, Head | nn.Linear | nn.Identity):
                hooks.enter_context(module.register_forward_hook(partial(record_output, name)))
        model_output = _get_logits(model(inputs))
    if isinstance(model_output, Tensor):
        for name, layer_output in reversed(layer_outputs):
            if _matches_model_output(layer_output, model_output):
                return name
    raise InputError(
        "No nn.Linear or nn.Identity computes the model's output. Name the layer to replace with layer=."
    )


def _matches_model_output(logits: Tensor, model_output: Tensor) -> bool:
    """Return whether ``model_output`` is ``logits``, or an activation that is valid on a head's output."""
    if logits.ndim != 2:
        return False
    if logits.shape[1] == 1 and logits.numel() == model_output.numel():
        candidates = [logits, logits.sigmoid(), nn.functional.logsigmoid(logits)]
    elif logits.shape == model_output.shape:
        candidates = [logits, logits.softmax(1), logits.log_softmax(1)]
    else:
        return False
    return any(torch.allclose(candidate.flatten(), model_output.flatten()) for candidate in candidates)


@torch.no_grad()
def _trace_layer(
    model: nn.Module, layer: nn.Module, batches: Iterable[Sequence[Any]], device: torch.device
) -> _LayerTrace:
    """Run ``model`` on at least one batch, and record the inputs of ``layer``."""
    layer_inputs: list[Tensor] = []
    layer_outputs: list[Any] = []
    row_batches: list[Rows] = []
    patient_ids: list[str] = []

    def record_input(module: nn.Module, args: tuple[Any, ...]) -> None:
        layer_inputs.append(_to_base_tensor(args[0]).clone())

    def record_output(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        layer_outputs.append(output)

    with layer.register_forward_pre_hook(record_input), layer.register_forward_hook(record_output):
        for inputs, labels, *extra_values in batches:
            model_output = model(inputs.to(device))
            layer_output = layer_outputs.pop()
            row_batches.append(Rows(layer_inputs.pop(), _to_class_indices(labels).to(device)))
            if extra_values:
                patient_ids += [str(patient_id) for patient_id in extra_values[0]]
    rows = Rows.concatenate(row_batches)
    if patient_ids:
        group_ids = {patient_id: index for index, patient_id in enumerate(patient_ids)}
        rows.groups = torch.tensor([group_ids[patient_id] for patient_id in patient_ids], device=device)
    return _LayerTrace(
        rows,
        last_output=layer_output,
        has_single_output=isinstance(layer_output, Tensor) and layer_output.numel() == len(row_batches[-1]),
        is_model_output=_get_logits(model_output) is layer_output,
    )


def _to_class_indices(labels: Any) -> Tensor:
    values = _to_base_tensor(labels).flatten()
    indices = values.long()
    invalid_values = values[indices != values]
    if len(invalid_values):
        raise InputError(f"Labels must be integers that count from 0; got {invalid_values[0].item():g}.")
    return indices


def _count_classes(class_indices: Tensor) -> int:
    if class_indices.min() < 0 or not class_indices.bincount().all():
        distinct_labels = class_indices.unique().tolist()[:MAX_LABELS_IN_MESSAGE]
        raise InputError(f"Labels must count from 0 without gaps; got {distinct_labels}.")
    return int(class_indices.max()) + 1


def _append_output_steps(head: Head, replaced_layer: nn.Module, layer_output: Any) -> nn.Module:
    """Return ``head`` followed by the sigmoid and the squeeze, if any, that ended ``replaced_layer``."""
    if not head.is_single_logit:
        return head
    steps: list[nn.Module] = []
    children = [module for module in replaced_layer.children() if not isinstance(module, nn.Flatten)]
    if children and isinstance(children[-1], nn.Sigmoid):
        steps.append(nn.Sigmoid())
    if layer_output.ndim < 2:
        steps.append(nn.Flatten(0))
    return nn.Sequential(head, *steps).eval() if steps else head


def _to_base_tensor(values: Any) -> Tensor:
    """Drop a tensor subclass, such as MONAI's, whose overrides would otherwise apply in every solver."""
    return torch.as_tensor(values).as_subclass(Tensor)
