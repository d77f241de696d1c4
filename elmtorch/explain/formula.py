"""Translation of a small model to Python source code."""

from torch import Tensor

from elmtorch.classifier import Classifier
from elmtorch.networks import ELM, DirectLinks
from elmtorch.outcomes import Multilabel, Ordinal
from elmtorch.schema import Column
from elmtorch.transforms import Encode, Impute, Tame, ZScore
from elmtorch.utils.errors import InputError

MAX_WEIGHT_COUNT = 2500  # a longer formula is not readable
WEIGHT_DIGIT_COUNT = 7  # significant digits
CENTER_DIGIT_COUNT = 12  # a column's center may be many times its standard deviation

_ACTIVATION_TEMPLATES = {
    "sigmoid": "1 / (1 + exp(-({})))",
    "sine": "sin({})",
    "tribas": "max(1 - abs({}), 0)",
    "radbas": "exp(-({}) ** 2)",
    "hardlim": "float({} >= 0)",
    "tanh": "tanh({})",
    "relu": "max({}, 0)",
}


def generate_formula(classifier: Classifier) -> str:
    """Return Python code that computes a model's prediction and imports only ``math``.

    The code reads one row from the mapping ``x``, by column name. It is valid for rows that have no missing
    values and lie within the training range.

    Args:
        classifier: A model of a table, with one small hidden layer.
    """
    network = classifier.network
    has_simple_preprocessing = all(
        isinstance(step, Encode | Tame | Impute | ZScore) for step in classifier.preprocessing
    )
    is_tabular = classifier.extractor is None
    if not (is_tabular and has_simple_preprocessing and isinstance(network, ELM | DirectLinks)):
        raise InputError('Only a model with one small hidden layer has a formula. Fit one with swarm="ssa".')
    weight_count = sum(parameter.numel() for parameter in network.parameters())
    if weight_count > MAX_WEIGHT_COUNT:
        raise InputError(
            f"A formula supports at most {MAX_WEIGHT_COUNT:,} weights; the model has {weight_count:,}."
        )

    inputs = {f"z{number}": expression for number, expression in enumerate(_format_inputs(classifier), 1)}
    nodes = {}
    basis_names = list(inputs)
    if isinstance(network, ELM):
        nodes = _format_hidden_nodes(network, list(inputs))
        basis_names = [*nodes, *inputs] if network.has_direct_links else list(nodes)
    assignments = [f"{name} = {expression}" for name, expression in (inputs | nodes).items()]
    output_lines = _format_output_lines(classifier, basis_names)
    return "\n".join(["from math import asinh, exp, sin, tanh", *assignments, *output_lines])


def _format_inputs(classifier: Classifier) -> list[str]:
    """Return an expression in ``x`` for each input of the network."""
    columns = classifier.schema.columns
    keys = [column.name for column in columns] or range(len(classifier.support))
    expressions = [f"x[{key!r}]" for key in keys]
    for step in classifier.preprocessing:
        if isinstance(step, Encode):
            expressions = _format_encoding(step, expressions, columns)
        elif isinstance(step, Impute):
            expressions += ["0"] * len(step.marked)  # the indicators of missing values
        else:
            assert isinstance(step, Tame | ZScore)
            expressions = _format_scaling(step, expressions)
    return expressions


def _format_encoding(step: Encode, inputs: list[str], columns: list[Column]) -> list[str]:
    expressions = []
    for index, code in zip(step.sources.tolist(), step.codes.tolist(), strict=True):
        if code < 0:  # a numeric column
            expressions.append(inputs[index])
        elif not code.is_integer():  # a placeholder that matches no category
            expressions.append("0")
        else:
            categories = columns[index].categories or []
            expressions.append(f"({inputs[index]} == {categories[int(code)]!r})")
    return expressions


def _format_scaling(step: Tame | ZScore, inputs: list[str]) -> list[str]:
    expressions = []
    for value, center, gain in zip(inputs, step.centre.tolist(), step.gain.tolist(), strict=True):
        scaled = f"({value} {_format_addend(-center, CENTER_DIGIT_COUNT)}) * {gain:.{WEIGHT_DIGIT_COUNT}g}"
        expressions.append(f"asinh({scaled})" if isinstance(step, Tame) else scaled)
    return expressions


def _format_hidden_nodes(network: ELM, input_names: list[str]) -> dict[str, str]:
    """Return the expression of each hidden node, by variable name."""
    template = _ACTIVATION_TEMPLATES[network.activation]
    nodes = {}
    for number, (weights, bias) in enumerate(zip(network.weight, network.bias, strict=True), 1):
        nodes[f"h{number}"] = template.format(_format_affine_sum(bias, weights, input_names))
    return nodes


def _format_output_lines(classifier: Classifier, basis_names: list[str]) -> list[str]:
    """Return the statements of the readout, with the calibration folded into its weights."""
    schema = classifier.schema
    readout = classifier.network.readout
    weights = classifier.slope[:, None] * readout.weight
    biases = classifier.slope * readout.bias + classifier.offset
    if isinstance(schema.outcome, Ordinal):
        named_biases = zip(schema.classes[1:], biases.tolist(), strict=True)
        return [
            f"score = {_format_affine_sum(biases.new_zeros(()), weights[0], basis_names)}",
            "at_least = {}",
            *(
                f"at_least[{name!r}] = 1 / (1 + exp(-(score {_format_addend(bias, WEIGHT_DIGIT_COUNT)})))"
                for name, bias in named_biases
            ),
        ]
    if schema.positive is not None:
        signs = biases.new_tensor([-1, 1] if schema.positive == 1 else [1, -1])
        return [
            f"score = {_format_affine_sum(signs @ biases, signs @ weights, basis_names)}",
            f"probability = 1 / (1 + exp(-score))  # of {schema.classes[schema.positive]!r}",
        ]

    scores = [_format_affine_sum(bias, row, basis_names) for bias, row in zip(biases, weights, strict=True)]
    for index, floor in enumerate(classifier.calibration.get("prediction_floor", [])):
        if floor == 0:
            scores[index] = f"max({scores[index]}, 0)"
    if isinstance(schema.outcome, Multilabel):
        named_scores = zip(schema.classes, scores, strict=True)
        return [
            "probability = {}",
            *(f"probability[{name!r}] = 1 / (1 + exp(-({score})))" for name, score in named_scores),
        ]
    if not schema.classes:
        return [f"answer = {', '.join(scores)}"]
    return [
        "odds = {}",
        *(f"odds[{name!r}] = exp({score})" for name, score in zip(schema.classes, scores, strict=True)),
        "probability = {name: odds[name] / sum(odds.values()) for name in odds}",
    ]


def _format_affine_sum(bias: Tensor, weights: Tensor, names: list[str]) -> str:
    """Return ``bias + weight * name + ...``, without the terms whose weight is zero."""
    terms = [f"{bias.item():.{WEIGHT_DIGIT_COUNT}g}"]
    for weight, name in zip(weights.tolist(), names, strict=True):
        if weight != 0:
            terms.append(f"{_format_addend(weight, WEIGHT_DIGIT_COUNT)} * {name}")
    return " ".join(terms)


def _format_addend(value: float, digit_count: int) -> str:
    """Return ``value`` with its sign as a binary operator, as in "- 0.5"."""
    operator = "-" if value < 0 else "+"
    return f"{operator} {abs(value):.{digit_count}g}"
