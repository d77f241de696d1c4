"""Validation of a ``Recipe``, and its resolution into a ``TrainingPlan``."""

import pytest

from elmtorch import InputError, Recipe
from elmtorch.training.plan import resolve_plan


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"swarm": "sas"}, "Did you mean 'ssa'"),
        ({"hidden": 0}, "hidden must be .*; got 0"),
        ({"ridge": -1}, "ridge must be .*; got -1"),
        ({"validation": "test"}, "Unknown validation"),
        ({"validation": 1.5}, "validation must be"),
        ({"pca": 20}, "pca must be a fraction"),
        ({"swarm": "de", "population": 3}, "population must be at least 4 for swarm='de'; got 3"),
        ({"network": "bpnn", "swarm": "de", "validation": "loo"}, "closed-form readout"),
    ],
)
def test_recipe_with_invalid_setting_names_it(settings, message):
    with pytest.raises(InputError, match=message):
        Recipe(**settings)


@pytest.mark.parametrize(
    ("settings", "strategy", "readout", "calibration_source"),
    [
        ({}, "stacking", "ridge", "leave_one_out"),
        ({"calibration": "none"}, "stacking", "ridge", "none"),
        ({"calibration": "none", "sensitivity": 0.9}, "stacking", "ridge", "leave_one_out"),
        ({"hidden": 50}, "closed_form", "ridge", "leave_one_out"),
        ({"ridge": 0}, "closed_form", "pseudo_inverse", "leave_one_out"),
        ({"network": "kernel_elm"}, "closed_form", "ridge", "leave_one_out"),
        ({"network": "bpnn"}, "gradient_descent", "iterative", "cross_fitting"),
        ({"network": "bpnn", "swarm": "ssa"}, "swarm_search", "iterative", "cross_fitting"),
        ({"swarm": "ssa"}, "distillation", "ridge", "teacher"),
        ({"swarm": "ssa", "sensitivity": 0.9}, "distillation", "ridge", "cross_fitting"),
        ({"swarm": "ssa", "fitness": "mse"}, "swarm_search", "ridge", "cross_fitting"),
        (
            {"swarm": "ssa", "fitness": "error", "ridge": 0},
            "swarm_search",
            "pseudo_inverse",
            "untuned_network",
        ),
    ],
)
def test_resolve_plan_selects_documented_algorithm(settings, strategy, readout, calibration_source):
    plan = resolve_plan(Recipe(**settings))
    assert plan.strategy == strategy
    assert plan.readout == readout
    assert plan.calibration_source == calibration_source
