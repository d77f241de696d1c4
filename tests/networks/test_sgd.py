"""``MomentumSGD`` against ``torch.optim.SGD``."""

from copy import deepcopy

import pytest
import torch

from elmtorch.networks.sgd import MomentumSGD


def take_steps(module, optimizer, step_count):
    inputs = torch.linspace(-1, 1, 12).view(4, 3)
    for _ in range(step_count):
        optimizer.zero_grad()
        (module(inputs) - 1).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("torch_step_count", [0, 2])
def test_steps_equal_those_of_torch_and_continue_from_its_state(momentum, torch_step_count):
    expected = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 1))
    expected[0].bias.requires_grad_(False)
    torch_optimizer = torch.optim.SGD(expected.parameters(), 0.1, momentum)
    take_steps(expected, torch_optimizer, torch_step_count)
    actual = deepcopy(expected)
    optimizer = MomentumSGD(actual.parameters(), 0.1, momentum)
    optimizer.load_state_dict(deepcopy(torch_optimizer.state_dict()))

    take_steps(expected, torch_optimizer, 3)
    take_steps(actual, optimizer, 3)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
