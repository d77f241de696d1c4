import math

import pytest

from elmtorch.functional.newton import minimize_newton


def evaluate_hyperbola(x):
    """Undamped Newton steps on ``sqrt(1 + x^2)`` map ``x`` to ``-x^3``, and diverge for ``|x| > 1``."""
    return math.hypot(1, x), None


def compute_hyperbola_step(x, _):
    step = x * (1 + x**2)
    return step, abs(step) < 1e-6


@pytest.mark.parametrize("start", [0.5, 3.0, -40.0])
def test_damping_converges_where_full_steps_diverge(start):
    result = minimize_newton(evaluate_hyperbola, compute_hyperbola_step, start, max_iterations=50)
    assert result.point - result.remaining_step == pytest.approx(0, abs=1e-15)


def test_iteration_limit_gives_no_remaining_step():
    result = minimize_newton(evaluate_hyperbola, compute_hyperbola_step, 0.5, max_iterations=1)
    assert result == (-0.125, None)


def test_step_tolerance_ends_line_search_without_descent():
    def compute_ascent_step(x, _):
        return -1.0, False

    result = minimize_newton(evaluate_hyperbola, compute_ascent_step, 2.0, 50, step_tolerance=0.1)
    assert result == (2.0, -0.125)
