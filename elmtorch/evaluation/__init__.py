"""Cross-validation and comparison of models on shared folds.

``api`` and the command line build a ``config.StudyConfig`` and call ``study.run_study``, which:

1. expands the ``comparison`` into ``model_specs``, and lists the jobs of each data set (``fold_plan``);
2. runs the jobs that are not in the ``fold_cache`` (``executor``, ``fold_runner``);
3. collects their predictions as ``Results`` (``collection``), whose statistics come from ``summary``;
4. writes the report, ``results.json`` and ``predictions.csv`` (``serialization``).
"""

from elmtorch.utils.imports import make_lazy_attributes

# Names load on first use, so that a worker process imports only what one fold needs.
_NAMES_BY_MODULE = {
    "api": ["compare", "cross_validate", "evaluate"],
    "comparison": ["Comparison"],
    "config": ["Analysis", "ExecutorConfig", "StudyConfig", "StudyData"],
    "model_specs": ["ModelSpec"],
    "records": ["FoldResult", "ModelResults"],
    "results": ["Results"],
    "serialization": ["save_results"],
    "study": ["run_study"],
}
__getattr__, __all__ = make_lazy_attributes(__name__, _NAMES_BY_MODULE)
