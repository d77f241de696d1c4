"""Conversion to ONNX. The fitted steps stay in float64, using only operators that ONNX Runtime has for it."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from elmtorch.utils.imports import import_optional_dependency

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime otherwise sends telemetry on import
onnx = import_optional_dependency("onnx", "onnx")
onnxruntime = import_optional_dependency("onnxruntime", "onnx")
onnxscript = import_optional_dependency("onnxscript", "onnx")

OPSET_VERSION = 20
ERROR_LOG_LEVEL = 3  # ONNX Runtime's severity of errors; it hides warnings
IMAGE_AXIS_NAMES = "batch", "channels", "height", "width"
VOLUME_AXIS_NAMES = "batch", "slices", "channels", "height", "width"


def convert_to_onnx(
    program: ExportedProgram, input_names: list[str], output_names: list[str], metadata: dict[str, str]
) -> bytes:
    """Return a serialized ONNX model, with a name for each dynamic axis.

    Args:
        program: The traced graph.
        input_names: The name of each input.
        output_names: The name of each output.
        metadata: The model's metadata properties.
    """
    user_inputs = program.graph_signature.user_inputs
    input_shapes = [node.meta["val"].shape for node in program.graph.nodes if node.name in user_inputs]
    axis_names = VOLUME_AXIS_NAMES if len(input_shapes[0]) > len(IMAGE_AXIS_NAMES) else IMAGE_AXIS_NAMES
    dynamic_shapes = tuple(
        {axis: axis_names[axis] for axis, size in enumerate(shape) if not isinstance(size, int)}
        for shape in input_shapes
    )
    onnx_program: Any = torch.onnx.export(
        program,
        input_names=input_names,
        output_names=output_names,
        dynamic_shapes=dynamic_shapes,
        opset_version=OPSET_VERSION,
        verbose=False,
    )
    _replace_matmul_with_gemm(onnx_program.model.graph)
    model = onnx_program.model_proto
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def create_onnx_runner(contents: bytes) -> Callable[..., list[Tensor]]:
    """Return a function that runs an ONNX model on CPU tensors.

    Args:
        contents: The serialized model.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ERROR_LOG_LEVEL
    session = onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
    input_names = [graph_input.name for graph_input in session.get_inputs()]

    def run_session(*inputs: Tensor) -> list[Tensor]:
        arrays = {name: tensor.numpy() for name, tensor in zip(input_names, inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, arrays)]

    return run_session


def _replace_matmul_with_gemm(graph: Any) -> None:
    """Stop ONNX Runtime 1.23 from fusing Transpose and MatMul into an operator with no float64 kernel."""
    for node in graph:
        if node.op_type == "MatMul" and all(map(_is_float64_matrix, node.inputs)):
            node.op_type = "Gemm"


def _is_float64_matrix(value: Any) -> bool:
    return value.dtype == onnxscript.ir.DataType.DOUBLE and len(value.shape or ()) == 2
