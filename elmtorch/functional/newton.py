"""The damped Newton method, for convex problems with few parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

type Point = Any  # a float, or a NumPy array of parameters


class NewtonResult(NamedTuple):
    """The result of ``minimize_newton``.

    Attributes:
        point: The last accepted point.
        remaining_step: The step that was too small to take, or None if the method did not converge.
    """

    point: Point
    remaining_step: Point | None


def minimize_newton[State](
    evaluate_loss: Callable[[Point], tuple[float, State]],
    compute_step: Callable[[Point, State], tuple[Point, bool]],
    start: Point,
    max_iterations: int,
    step_tolerance: float = 0.0,
) -> NewtonResult:
    """Minimize a loss by Newton steps, halving each step until it does not increase the loss.

    Args:
        evaluate_loss: Maps a point to its loss, and to any intermediate values that ``compute_step`` reuses.
        compute_step: Maps a point and those values to the step to subtract from the point, and to whether
            the point has converged.
        start: The initial point.
        max_iterations: The largest number of steps.
        step_tolerance: If positive, also stop once a step, halved or not, is at most this fraction of the
            point in every coordinate.
    """
    point = start
    loss, state = evaluate_loss(point)
    for _ in range(max_iterations):
        step, has_converged = compute_step(point, state)
        if has_converged:
            return NewtonResult(point, step)
        while True:
            if step_tolerance and np.less_equal(abs(step), step_tolerance * abs(point)).all():
                return NewtonResult(point, step)
            trial_point = point - step
            trial_loss, state = evaluate_loss(trial_point)
            if not trial_loss > loss:  # unlike <=, this also ends the loop on NaN
                break
            step = step / 2
        point = trial_point
        loss = trial_loss
    return NewtonResult(point, None)
