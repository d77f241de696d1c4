"""Conversion of a module to a JSON graph of ATen operators, which ``interpreter.js`` evaluates."""

import math
import re
from base64 import b64encode
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from elmtorch.utils.errors import InputError

# By torch dtype, its name in the graph and the little-endian NumPy dtype of a serialized constant.
DTYPES = {
    torch.float64: ("float64", "<f8"),
    torch.float32: ("float32", "<f4"),
    torch.int64: ("int", "<i4"),
    torch.int32: ("int", "<i4"),
    torch.bool: ("bool", "u1"),
}


def trace_row_graph(forward: Callable[[Tensor], tuple[Tensor, ...]], column_count: int) -> GraphModule:
    """Trace a function of one row as a graph with static shapes and no in-place operators.

    Args:
        forward: Maps ``[1, columns]`` float64 values to a tuple of tensors.
        column_count: The number of input columns.
    """
    graph_module = make_fx(torch.func.functionalize(forward))(_create_zero_row(column_count))
    graph_module.graph.eliminate_dead_code()
    graph_module.recompile()
    return graph_module


def serialize_graph(graph_module: GraphModule, column_count: int) -> dict[str, Any]:
    """Return the graph as builtin types, with every node that does not depend on the input folded.

    A buffer is therefore stored only as far as a prediction uses it: a baseline hazard at the predicted
    times, for example, and not at each patient's event time.

    Args:
        graph_module: The result of ``trace_row_graph``.
        column_count: The number of input columns.

    Returns:
        ``nodes`` in evaluation order, the first of which is the input, and the node indices of ``outputs``.
    """
    interpreter = Interpreter(graph_module, garbage_collect_values=False)
    interpreter.run(_create_zero_row(column_count))
    values: dict[Node, Any] = interpreter.env
    input_node, *inner_nodes, output_node = graph_module.graph.nodes
    nodes = [_describe_tensor(values[input_node])]
    index_by_node = {input_node: 0}
    variable_nodes = {input_node}

    def serialize_argument(argument: Any) -> Any:
        if isinstance(argument, Node):
            if argument not in index_by_node:
                index_by_node[argument] = len(nodes)
                nodes.append(_serialize_constant(values[argument]))
            return {"node": index_by_node[argument]}
        if isinstance(argument, list | tuple):
            return list(map(serialize_argument, argument))
        if isinstance(argument, float) and not math.isfinite(argument):
            return {"number": str(argument).replace("inf", "Infinity").replace("nan", "NaN")}
        # A dtype, layout or device has no effect beyond the dtype of the result, which each node states.
        return argument if isinstance(argument, int | float | str) else None

    supported_operators = list_supported_operators()
    for node in inner_nodes:
        if variable_nodes.isdisjoint(node.all_input_nodes):
            continue
        operator = _get_operator_name(node, values[node], supported_operators)
        arguments = serialize_argument(_bind_arguments(node))
        variable_nodes.add(node)
        index_by_node[node] = len(nodes)
        nodes.append(_describe_tensor(values[node]) | {"operator": operator, "arguments": arguments})
    outputs = [serialize_argument(node)["node"] for node in output_node.args[0]]
    return {"nodes": nodes, "outputs": outputs}


def list_supported_operators() -> set[str]:
    """Return the keys of ``OPERATORS`` in ``interpreter.js``."""
    source = files(__package__).joinpath("interpreter.js").read_text(encoding="utf-8")
    table = source.partition("const OPERATORS = {")[2].partition("\n};")[0]
    return set(re.findall(r"^  (\w+):", table, re.MULTILINE))


def _create_zero_row(column_count: int) -> Tensor:
    return torch.zeros(1, column_count, dtype=torch.float64)


def _get_operator_name(node: Node, result: Any, supported_operators: set[str]) -> str:
    """Return a name such as "add" for ``aten.add.Tensor``. Raise if the interpreter lacks the operator."""
    name = str(node.target).removeprefix("aten.").partition(".")[0]
    is_tensor = isinstance(result, Tensor)
    if is_tensor and result.dtype == torch.bool:
        name = name.replace("bitwise_", "logical_")
    # These overloads share their name with an implemented operator, but compute something else.
    is_other_overload = str(node.target).endswith(("_mode", "view.dtype"))
    if name not in supported_operators or is_other_overload or not is_tensor:
        raise InputError(
            f"The model uses the operator {node.target}, which the calculator does not implement. "
            "Export it as a .pt2 or .onnx file instead."
        )
    return name


def _bind_arguments(node: Node) -> list[Any]:
    """Return every argument in the order of the operator's schema, with defaults for the omitted ones."""
    target: Any = node.target
    omitted_parameters = target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(spec.name, spec.default_value) for spec in omitted_parameters)]


def _describe_tensor(tensor: Tensor) -> dict[str, Any]:
    if tensor.dtype not in DTYPES:
        raise InputError(f"The model computes in {tensor.dtype}, which the calculator does not implement.")
    return {"shape": list(tensor.shape), "dtype": DTYPES[tensor.dtype][0]}


def _serialize_constant(tensor: Tensor) -> dict[str, Any]:
    description = _describe_tensor(tensor)
    contents = tensor.numpy(force=True).astype(DTYPES[tensor.dtype][1]).tobytes()
    return description | {"base64": b64encode(contents).decode()}
