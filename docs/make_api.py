"""Generate api.md from the docstrings of the names in PUBLIC_NAMES and PUBLIC_METHODS."""

import annotationlib
import inspect
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from pkgutil import resolve_name

from docstring_parser import DocstringStyle, parse

PUBLIC_NAMES = {
    "elmtorch": "Recipe ELMClassifier ELMRegressor ELMSurvival KernelELMClassifier FLANNClassifier "
    "ELMOrdinal ELMMultilabel RBFNClassifier BPNNClassifier RVFLClassifier DeepELMClassifier "
    "ELM RVFL DeepELM ELMEnsemble KernelELM FLANN RBFN BPNN SwarmOptimizer fit_head "
    "cross_validate compare load InputError",
    "elmtorch.evaluation": "evaluate Analysis Results",
    "elmtorch.report": "write_report",
    "elmtorch.predictor": "Predictor",
    "elmtorch.classifier": "Classifier",
    "elmtorch.training": "fit fit_stream Training",
    "elmtorch.data": "Source load_samples as_samples",
    "elmtorch.lightning": "ClassifierModule FoldDataModule",
    "elmtorch.swarms": "SSA PSO DE SRLPSO GWO WOA HHO GA LSHADE CMAES RandomSearch",
    "elmtorch.transforms": "ImageSettings Grey Resize CLAHE DWT Scattering Backbone "
    "Encode Impute Tame ZScore UnitRange PCA Narrow",
}
PUBLIC_METHODS = {
    "ELMClassifier": "fit partial_fit predict_proba save",
    "ELMRegressor": "predict_interval",
    "ELMSurvival": "predict predict_survival predict_incidence",
    "ELMOrdinal": "predict_cumulative score",
    "ELMMultilabel": "predict predict_proba score",
    "ELM": "fit basis weighted_basis member_bases set_readout readout_boxes average_readouts keeping",
    "DeepELM": "fit",
    "KernelELM": "fit",
    "FLANN": "fit",
    "RBFN": "fit",
    "BPNN": "fit",
    "SwarmOptimizer": "step",
    "Results": "table interval difference lead_interval answered",
    "Predictor": "predict predict_proba predict_survival predict_incidence answer read pixels export "
    "validate recalibrate save importance contributions effect heat_map formula",
    "Classifier": "forward features from_features scores at decide answer answer_arrays answer_known "
    "check_inputs is_unfamiliar describe",
    "Training": "step state_dict classifier untrained online",
}


def parse_docstring(api_object):
    return parse(api_object.__doc__ or "", DocstringStyle.GOOGLE)


def to_markdown_line(text):
    return " ".join(text.split()).replace("``", "`")


def format_description(api_object):
    docstring = parse_docstring(api_object)
    description = "\n\n".join(filter(None, [docstring.short_description, docstring.long_description]))
    return description.partition(">>>")[0].strip().replace("``", "`")


def format_signature(name, function):
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(
            function, annotation_format=annotationlib.Format.FORWARDREF
        ).parameters.values()
        if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def get_parameter_descriptions(name, api_object):
    """Return the description of each parameter, with those that a class inherits."""
    owners = [api_object]
    if inspect.isclass(api_object):
        owners = [base for base in reversed(api_object.__mro__) if base.__module__.startswith("elmtorch")]
    # The estimators' shared parameters are listed once, under Recipe and ELMClassifier.
    if hasattr(api_object, "get_params"):
        owners = [base for base in owners if "estimators" in base.__module__ and name == "ELMClassifier"]
    return {
        parameter.arg_name: to_markdown_line(parameter.description).replace("|", r"\|")
        for owner in owners
        for parameter in parse_docstring(owner).params
    }


def format_parameter_table(name, api_object):
    descriptions = get_parameter_descriptions(name, api_object)
    if not descriptions:
        return []
    defaults = {field.name: field.default for field in fields(api_object)} if is_dataclass(api_object) else {}
    lines = ["| Parameter | Description |", "|---|---|"]
    for parameter, description in descriptions.items():
        default = defaults.get(parameter, MISSING)
        label = parameter if default is MISSING else f"{parameter} = {default!r}"
        lines.append(f"| `{label}` | {description} |")
    return [*lines, ""]


def format_method(name, method):
    lines = [f"- {format_signature(name, method)}: {to_markdown_line(format_description(method))}"]
    for parameter in parse_docstring(method).params:
        lines.append(f"  - `{parameter.arg_name}`: {to_markdown_line(parameter.description)}")
    return lines


def format_section(module_name, name):
    api_object = resolve_name(f"{module_name}:{name}")
    lines = [f"### {name}", "", format_description(api_object), ""]
    if not is_dataclass(api_object) and name != "InputError":
        lines += [format_signature(name, api_object), ""]
    lines += format_parameter_table(name, api_object)
    if name in PUBLIC_METHODS:
        for method_name in PUBLIC_METHODS[name].split():
            lines += format_method(method_name, getattr(api_object, method_name))
        lines.append("")
    return lines


def format_page():
    lines = ["# API reference", "", "Generated from the docstrings by `python docs/make_api.py`.", ""]
    for module_name, names in PUBLIC_NAMES.items():
        lines += [f"## `{module_name}`", ""]
        for name in names.split():
            lines += format_section(module_name, name)
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(format_page(), encoding="utf-8")
