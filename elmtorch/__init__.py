"""Extreme Learning Machines, swarm tuning and leak-free evaluation for small medical data sets."""

from elmtorch.utils.imports import make_lazy_attributes

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "utils.errors": ["InputError"],
    "networks": ["BPNN", "ELM", "FLANN", "RBFN", "RVFL", "DeepELM", "ELMEnsemble", "KernelELM"],
    "transforms": ["CLAHE", "DWT", "Grey", "Resize", "Scattering"],
    "swarms": ["CMAES", "DE", "GA", "GWO", "HHO", "LSHADE", "PSO", "SRLPSO", "SSA", "WOA", "RandomSearch"],
    "swarms.optimizer": ["SwarmOptimizer"],
    "training": ["Recipe", "fit_head"],
    "lightning": ["ClassifierModule", "FoldDataModule"],
    "predictor": ["load"],
    "evaluation": ["compare", "cross_validate"],
    "estimators.classification": [
        "BPNNClassifier",
        "DeepELMClassifier",
        "ELMClassifier",
        "FLANNClassifier",
        "KernelELMClassifier",
        "RBFNClassifier",
        "RVFLClassifier",
    ],
    "estimators.multilabel": ["DeepELMMultilabel", "ELMMultilabel", "RVFLMultilabel"],
    "estimators.ordinal": ["DeepELMOrdinal", "ELMOrdinal", "RVFLOrdinal"],
    "estimators.regression": ["DeepELMRegressor", "ELMRegressor", "RVFLRegressor"],
    "estimators.survival": ["DeepELMSurvival", "ELMSurvival", "RVFLSurvival"],
}
__getattr__, __all__ = make_lazy_attributes(__name__, _NAMES_BY_MODULE)


def __dir__() -> list[str]:
    return __all__
