"""Assembly of the calculator page from a model's graph, form and results."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from typing import Any

import torch
from jinja2 import Environment, StrictUndefined
from torch import Tensor
from torch.fx import GraphModule

from elmtorch import __version__
from elmtorch.classifier import Classifier
from elmtorch.dictionary import DataDictionary
from elmtorch.io.calculator.form import describe_form
from elmtorch.io.calculator.graph import serialize_graph
from elmtorch.io.calculator.privacy import describe_disclosures
from elmtorch.io.calculator.results import describe_results
from elmtorch.io.example_inputs import create_example_inputs

SELF_TEST_ROW_COUNT = 8  # synthetic rows, which the page evaluates each time it opens
MAX_SELF_TEST_DIFFERENCE = 1e-6  # relative, for an output that exceeds 1 in absolute value
SCRIPT_NAMES = "interpreter.js", "flags.js", "calculator.js"


def render_calculator(classifier: Classifier, graph_module: GraphModule) -> bytes:
    """Return the calculator as one self-contained HTML page.

    Args:
        classifier: A model of a table with named columns, on the CPU.
        graph_module: The model's ``ExportWrapper``, as ``trace_row_graph`` returns it.
    """
    schema = classifier.schema
    rows = create_example_inputs(classifier)[0][0][:SELF_TEST_ROW_COUNT]
    outputs = classifier.answer_known(rows)
    expected = torch.cat([output.double().reshape(len(rows), -1) for output in outputs.values()], dim=1)
    target_names = [entry.name for entry in schema.dictionary.get_entries("target")]
    model = {
        "graph": serialize_graph(graph_module, len(schema.columns)),
        "form": describe_form(classifier),
        "results": describe_results(schema.outcome, outputs, _describe_time(schema.dictionary)),
        "selfTest": {
            "rows": _format_numbers(rows),
            "expected": _format_numbers(expected),
            "maxDifference": MAX_SELF_TEST_DIFFERENCE,
        },
    }
    script = "\n".join(map(_read_resource, SCRIPT_NAMES))
    style = _read_resource("calculator.css")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    page = environment.from_string(_read_resource("calculator.html")).render(
        model=model,
        target_name=", ".join(target_names),
        threshold=None if classifier.threshold.isnan() else classifier.threshold.item(),
        positive_name=None if schema.positive is None else schema.classes[schema.positive],
        disclosures=describe_disclosures(classifier),
        version=__version__,
        script=script,
        script_hash=_compute_csp_hash(script),
        style=style,
        style_hash=_compute_csp_hash(style),
    )
    return page.encode()


def _describe_time(dictionary: DataDictionary) -> str:
    """Return the text that precedes a follow-up time. A time between two dates is in days."""
    entry = dictionary.get_entry("time")
    if entry is None:
        return "time"
    return f"{entry.name} =" if entry.start is None else "day"


def _format_numbers(matrix: Tensor) -> list[list[Any]]:
    """Return the values as text that JavaScript's ``Number`` parses, since JSON has no NaN or infinity."""
    return [[repr(value).replace("inf", "Infinity") for value in row] for row in matrix.tolist()]


def _read_resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _compute_csp_hash(source: str) -> str:
    """Return the expression with which a content security policy allows an inline script or style."""
    return f"sha256-{b64encode(sha256(source.encode()).digest()).decode()}"
