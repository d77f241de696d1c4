"""Export of a model as a ``torch.export`` graph, an ONNX graph or a calculator, from raw input."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from io import BytesIO
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from elmtorch import __version__
from elmtorch.classifier import Classifier
from elmtorch.io.calculator.privacy import describe_disclosures, validate_calculator_model
from elmtorch.io.example_inputs import GraphInputs, create_example_inputs
from elmtorch.io.model_file import validate_output_path, warn_about_privacy_risk
from elmtorch.transforms.pixels import find_out_of_range_images
from elmtorch.utils.errors import InputError, validate_choice
from elmtorch.utils.filesystem import atomic_write
from elmtorch.utils.process_state import catch_warnings

GRAPH_SUFFIXES = ".pt2", ".onnx"
CALCULATOR_SUFFIX = ".html"
EXPORT_SUFFIXES = *GRAPH_SUFFIXES, CALCULATOR_SUFFIX
METADATA_KEY = "elmtorch"
MAX_TABLE_DIFFERENCE = 1e-4  # table models run in float64, so a larger difference is not ordinary rounding
# Pixels are processed in float32, where runtimes differ in the last bit; CLAHE can amplify that to a level.
MAX_IMAGE_DIFFERENCE = 1e-2
MAX_CALCULATOR_DIFFERENCE = 1e-7  # a tenth of what the page accepts, as a browser rounds differently
CALCULATOR_ROW_COUNT = 32  # of the synthetic rows; its graph takes one row at a time

type GraphRunner = Callable[..., Sequence[Tensor]]


class ExportWrapper(nn.Module):
    """The module that is exported: a classifier with all its predictions as a tuple of outputs.

    Args:
        classifier: The model.
    """

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, raw: Tensor, rows: Tensor | None = None) -> tuple[Tensor, ...]:
        return tuple(self.compute_named_outputs(raw, rows).values())

    def compute_named_outputs(self, raw: Tensor, rows: Tensor | None = None) -> dict[str, Tensor]:
        """Return the outputs of the graph by name.

        Args:
            raw: As in ``Classifier.forward``.
            rows: As in ``Classifier.forward``.
        """
        features = self.classifier.features(raw, rows)
        is_outlier = self.classifier.is_unfamiliar(features)
        if self.classifier.requires_unit_pixels:
            # A graph cannot raise, so an image outside [0, 1] gets the outputs of an empty row.
            is_invalid = find_out_of_range_images(raw)
            features = torch.where(is_invalid[:, None], torch.nan, features)
            if is_outlier is not None:
                is_outlier = is_outlier | is_invalid
        outputs = self.classifier.answer_known(features)
        if is_outlier is not None:
            outputs["unfamiliar"] = is_outlier
        return outputs


def export_model(
    classifier: Classifier, path: str | Path, overwrite: bool = False, example: Tensor | None = None
) -> float:
    """Write a ``.pt2`` or ``.onnx`` graph, or an ``.html`` calculator, after verifying it against the model.

    Args:
        classifier: The model.
        path: The output file. Its suffix selects the format.
        overwrite: Replace the file if it exists.
        example: A batch of raw inputs to verify on, instead of synthetic ones. It fixes the image size.

    Returns:
        The largest difference between the outputs of the file and of the model. For an output that exceeds 1
        in absolute value, it is relative to the largest value.
    """
    path = Path(path)
    validate_choice("export format", path.suffix, EXPORT_SUFFIXES)
    validate_output_path(path, overwrite)
    is_calculator = path.suffix == CALCULATOR_SUFFIX
    if is_calculator:
        validate_calculator_model(classifier)
    wrapper = ExportWrapper(deepcopy(classifier).cpu()).eval()
    batches = create_example_inputs(wrapper.classifier, example)
    if is_calculator and example is None:
        batches = [(batches[0][0][:CALCULATOR_ROW_COUNT],)]
    with _silence_exporters(), torch.no_grad():
        contents, run_graph = _serialize_graph(wrapper, batches, path.suffix)
        difference = max(
            _compute_max_difference(actual, expected)
            for batch in batches
            for actual, expected in zip(run_graph(*batch), wrapper(*batch), strict=True)
            if expected.is_floating_point()
        )
    max_difference = MAX_TABLE_DIFFERENCE if classifier.extractor is None else MAX_IMAGE_DIFFERENCE
    if not difference <= (MAX_CALCULATOR_DIFFERENCE if is_calculator else max_difference):
        raise InputError(
            f"The exported model differs from this one by {difference:.1e}, so {path} was not written. "
            "An unregularised ELM can amplify rounding errors this much; fit it with a ridge."
        )
    with atomic_write(path) as file:
        file.write(contents)
    warn_about_privacy_risk(classifier, path)
    if is_calculator and (disclosures := describe_disclosures(wrapper.classifier)):
        warnings.warn(f"{' '.join(disclosures)} Anyone who has {path} can read its weights.", stacklevel=2)
    return difference


def format_metadata(classifier: Classifier) -> str:
    """Return the JSON that an exported file stores under ``METADATA_KEY``.

    Args:
        classifier: The model.
    """
    metadata = classifier.schema.to_dict() | {
        "threshold": None if classifier.threshold.isnan() else classifier.threshold.item(),
        "settings": classifier.settings,
        "elmtorch_version": __version__,
    }
    if (profile := classifier.profile) is not None:
        # The graph has no flag output for a table, so the caller gets the ranges to check against.
        ranges = zip(classifier.schema.columns, profile.minimum, profile.maximum, strict=True)
        metadata["training_ranges"] = {
            column.name: [minimum, maximum] for column, minimum, maximum in ranges if minimum < maximum
        }
    return json.dumps(metadata)


def _serialize_graph(
    wrapper: ExportWrapper, batches: list[GraphInputs], suffix: str
) -> tuple[bytes, GraphRunner]:
    """Return the contents of the exported file, and a function that runs the graph loaded from them."""
    if suffix == CALCULATOR_SUFFIX:
        return _serialize_calculator(wrapper)
    classifier = wrapper.classifier
    output_names = list(wrapper.compute_named_outputs(*batches[-1]))
    program = _trace_graph(wrapper, batches)
    metadata = {METADATA_KEY: format_metadata(classifier)}
    if suffix == ".onnx":
        from elmtorch.io.onnx import convert_to_onnx, create_onnx_runner

        input_names = [] if classifier.extractor is None else ["pixels"]
        if classifier.extractor is None or classifier.schema.is_fused:
            input_names.append("rows")
        contents = convert_to_onnx(program, input_names, output_names, metadata)
        return contents, create_onnx_runner(contents)
    buffer = BytesIO()
    torch.export.save(program, buffer, extra_files=metadata)
    buffer.seek(0)
    return buffer.getvalue(), torch.export.load(buffer).module()


def _serialize_calculator(wrapper: ExportWrapper) -> tuple[bytes, GraphRunner]:
    """Return the page, and a function that runs the page's graph in torch, one row at a time."""
    from elmtorch.io.calculator.graph import trace_row_graph
    from elmtorch.io.calculator.page import render_calculator

    graph_module = trace_row_graph(lambda row: wrapper(row), len(wrapper.classifier.schema.columns))

    def run_graph(rows: Tensor) -> list[Tensor]:
        outputs_by_row = map(graph_module, rows.double().split(1))
        return [torch.cat(outputs) for outputs in zip(*outputs_by_row, strict=True)]

    return render_calculator(wrapper.classifier, graph_module), run_graph


def _trace_graph(wrapper: ExportWrapper, batches: list[GraphInputs]) -> ExportedProgram:
    """Trace the graph. The batch axis is dynamic, and so is any axis in which ``batches`` differ."""
    # The file stores the traced input, which must not be a patient's. A batch size of 1 would be made static.
    zero_inputs = tuple(tensor.new_zeros(2, *tensor.shape[1:]) for tensor in batches[0])
    dynamic_shapes = []
    for first_input, last_input in zip(batches[0], batches[-1], strict=True):
        varying_axes = [
            axis for axis in range(1, first_input.ndim) if first_input.shape[axis] != last_input.shape[axis]
        ]
        dynamic_shapes.append(dict.fromkeys([0, *varying_axes], torch.export.Dim.DYNAMIC))
    program = torch.export.export(wrapper, zero_inputs, dynamic_shapes=dynamic_shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # contains local file paths
    return program


def _compute_max_difference(actual: Tensor, expected: Tensor) -> float:
    """Return the largest scaled difference. NaN in only one of the tensors counts as a difference of 1."""
    scale = expected.nan_to_num().abs().max().clamp(min=1)
    differences = ((actual - expected) / scale).abs().nan_to_num(1)
    is_nan_in_both = actual.isnan() & expected.isnan()
    return differences.masked_fill(is_nan_in_both, 0).max().item()


@contextmanager
def _silence_exporters() -> Iterator[None]:
    """Suppress the log messages and warnings that the exporters emit about their own internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
