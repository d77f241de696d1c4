import io
from copy import deepcopy

import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from elmtorch import ELM, InputError, SwarmOptimizer

INPUTS = torch.linspace(-1, 1, 24).view(12, 2)
TARGETS = INPUTS @ torch.tensor([[0.5], [-0.2]])


def create_network(*middle_layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), *middle_layers, nn.Linear(3, 1))


def compute_loss(model):
    return (model(INPUTS) - TARGETS).square().mean()


def run_steps(model, optimizer, step_count):
    """Return the best fitness after each step."""
    return [optimizer.step(lambda: compute_loss(model)).item() for _ in range(step_count)]


class DataDependentBranch(nn.Module):
    def forward(self, x):
        return x if x.sum() < torch.inf else -x


class OutputOnlyLSTM(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def test_step_evaluates_a_generation_in_one_call_and_applies_the_best():
    model = create_network(nn.Tanh())
    calls = []
    optimizer = SwarmOptimizer(model, "pso", iterations=40)
    run_steps(model, optimizer, 1)
    model.register_forward_hook(lambda *_: calls.append(1))
    history = run_steps(model, optimizer, 40)
    assert len(calls) == 3 * 40  # two more calls detect a changed fitness and apply the best candidate
    assert history[-1] == pytest.approx(compute_loss(model).item(), abs=1e-7)
    assert history[-1] < 1e-3


def test_step_changes_only_the_selected_parameters_within_their_bounds():
    model = create_network()
    initial_weight = model[0].weight.clone()
    run_steps(model, SwarmOptimizer(model, params=[model[1].weight, "1.bias"], bounds=(2.0, 3.0)), 3)
    assert torch.equal(model[0].weight, initial_weight)
    assert ((model[1].weight >= 2) & (model[1].weight <= 3)).all()


def test_sequential_and_chunked_evaluation_match_batched_evaluation():
    def compute_history(layer, memory):
        model = create_network(layer)
        return run_steps(model, SwarmOptimizer(model, "de", population=8, memory=memory), 4)

    expected = compute_history(nn.Identity(), memory=2**20)
    assert compute_history(DataDependentBranch(), memory=2**20) == pytest.approx(expected)
    assert compute_history(nn.Identity(), memory=2000) == pytest.approx(expected)


@pytest.mark.parametrize("layer", [nn.Dropout(0.1), OutputOnlyLSTM(3, 3), nn.BatchNorm1d(3)])
def test_step_optimizes_a_module_that_vmap_does_not_support(layer):
    model = create_network(layer)
    history = run_steps(model, SwarmOptimizer(model, "pso", population=8), 8)
    assert history[-1] < history[0]


@pytest.mark.parametrize("swarm", ["ssa", "pso", "de", "srlpso", "random"])
def test_resumed_optimizer_matches_an_uninterrupted_one(swarm):
    expected_model = create_network()
    run_steps(expected_model, SwarmOptimizer(expected_model, swarm, iterations=8), 8)

    interrupted_model = create_network()
    optimizer = SwarmOptimizer(interrupted_model, swarm, iterations=8)
    run_steps(interrupted_model, optimizer, 3)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)

    resumed_model = create_network()
    optimizer = SwarmOptimizer(resumed_model, swarm, iterations=8, seed=9)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    run_steps(resumed_model, optimizer, 5)
    assert torch.equal(resumed_model(INPUTS), expected_model(INPUTS))


def test_optimizer_trains_a_custom_lightning_module():
    class SwarmModule(pl.LightningModule):
        automatic_optimization = False

        def __init__(self):
            super().__init__()
            self.network = create_network()

        def configure_optimizers(self):
            return SwarmOptimizer(self.network, "pso", iterations=30)

        def training_step(self, batch):
            inputs, targets = batch
            self.optimizers().step(fitness=lambda: (self.network(inputs) - targets).square().mean())

    trainer = pl.Trainer(max_epochs=-1, max_steps=30, barebones=True, accelerator="cpu")
    module = SwarmModule()
    trainer.fit(module, iter([(INPUTS, TARGETS)] * 30))
    assert trainer.global_step == 30
    assert compute_loss(module.network) < 1e-3


def test_automatic_optimization_raises_error_that_names_the_change():
    class AutomaticModule(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = create_network()

        def configure_optimizers(self):
            return SwarmOptimizer(self.network, "pso")

        def training_step(self, batch):
            return compute_loss(self.network)

    trainer = pl.Trainer(max_steps=1, barebones=True, accelerator="cpu")
    with pytest.raises(InputError, match=r"set self\.automatic_optimization = False, .*step\(fitness="):
        trainer.fit(AutomaticModule(), iter([(INPUTS, TARGETS)]))


def test_constructor_rejects_parameters_in_place_of_a_module():
    with pytest.raises(InputError, match="module itself"):
        SwarmOptimizer(create_network().parameters())


def test_constructor_rejects_reversed_bounds():
    with pytest.raises(InputError, match=r"lower < upper; got \(1, -1\)"):
        SwarmOptimizer(create_network(), bounds=(1, -1))


def test_step_rejects_a_closure_that_returns_several_numbers():
    model = create_network()
    with pytest.raises(InputError, match="one number"):
        SwarmOptimizer(model).step(lambda: model(INPUTS))


@pytest.mark.parametrize("swarm", ["ssa", "pso", "de"])
def test_step_tracks_a_changing_fitness(swarm):
    line = nn.Linear(1, 1, bias=False)
    optimizer = SwarmOptimizer(line, swarm, iterations=60)
    for step in range(60):
        target = -0.5 if step < 2 else 0.5
        offset = 0 if step < 2 else 1
        loss = optimizer.step(lambda target=target, offset=offset: offset + (line.weight - target).abs())
    assert line.weight.item() == pytest.approx(0.5, abs=0.02)
    assert loss.item() == pytest.approx(1, abs=0.02)


def test_load_state_dict_rejects_the_state_of_another_swarm():
    state = SwarmOptimizer(create_network(), "pso").state_dict()
    with pytest.raises(InputError, match="PSO search"):
        SwarmOptimizer(create_network(), "de").load_state_dict(state)


@settings(max_examples=10)
@given(frozen_indices=st.sets(st.integers(0, 3), max_size=3), passes_params=st.booleans())
def test_step_moves_exactly_the_trainable_parameters(frozen_indices, passes_params):
    model = create_network()
    for index, parameter in enumerate(model.parameters()):
        parameter.requires_grad_(index not in frozen_indices)
    initial = deepcopy(model)
    params = model.parameters() if passes_params else None
    run_steps(model, SwarmOptimizer(model, "pso", params=params, bounds=(2.0, 3.0), population=4), 2)
    for parameter, initial_value in zip(model.parameters(), initial.parameters(), strict=True):
        assert torch.equal(parameter, initial_value) != parameter.requires_grad


def test_step_skips_a_parameter_frozen_during_the_search():
    model = create_network()
    optimizer = SwarmOptimizer(model, "pso", iterations=10)
    run_steps(model, optimizer, 1)
    expected = model[0].weight.requires_grad_(False).clone()
    history = run_steps(model, optimizer, 9)
    assert torch.equal(model[0].weight, expected)
    assert history[-1] == pytest.approx(compute_loss(model).item(), abs=1e-6)


def test_constructor_rejects_a_fully_frozen_module():
    with pytest.raises(InputError, match="set params to their names"):
        SwarmOptimizer(create_network().requires_grad_(False))


def test_load_state_dict_rejects_a_search_over_other_parameters():
    state = SwarmOptimizer(create_network()).state_dict()
    with pytest.raises(InputError, match="over 13 values, but params holds 3"):
        SwarmOptimizer(create_network(), params=["0.bias"]).load_state_dict(state)


def test_batch_norm_statistics_are_those_of_the_best_candidate():
    model = create_network(nn.BatchNorm1d(3))
    optimizer = SwarmOptimizer(model, "pso", population=6)
    for _ in range(5):
        run_steps(model, optimizer, 1)
        torch.testing.assert_close(model[1].running_mean, model[0](INPUTS).mean(dim=0))
        torch.testing.assert_close(model[1].running_var, model[0](INPUTS).var(dim=0))
    assert model[1].momentum == 0.1


def test_batch_norm_statistics_average_the_batches_of_one_best_candidate():
    model = create_network(nn.BatchNorm1d(3))
    optimizer = SwarmOptimizer(model, "pso", population=4)
    for batch in INPUTS.split(4):
        optimizer.step(lambda batch=batch: 0 * model(batch).sum())
    torch.testing.assert_close(model[1].running_mean, model[0](INPUTS).mean(dim=0))


def test_batch_norm_in_evaluation_mode_keeps_its_statistics():
    model = create_network(nn.BatchNorm1d(3)).eval()
    run_steps(model, SwarmOptimizer(model, "pso", population=4), 2)
    assert model[1].running_mean.tolist() == [0, 0, 0]


class ElmSearch(pl.LightningModule):
    """The published algorithm: the swarm optimizes the hidden layer, and the closure solves the readout."""

    automatic_optimization = False

    def __init__(self, params):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(40, 3, generator=generator, dtype=torch.float64)
        self.targets = self.inputs[:, :1] * self.inputs[:, 1:2]
        self.elm = ELM(3, 1, hidden=4, generator=generator)
        self.params = params
        self.losses = []

    def configure_optimizers(self):
        return SwarmOptimizer(self.elm, "pso", params=self.params, population=5, iterations=4)

    def compute_loss(self):
        return (self.elm(self.inputs) - self.targets).square().mean()

    def solve_and_compute_loss(self):
        self.elm.fit(self.inputs, self.targets)
        return self.compute_loss()

    def training_step(self, batch):
        """Pass the closure to ``step`` under the keyword that ``batch`` names."""
        self.losses.append(self.optimizers().step(**{batch: self.solve_and_compute_loss}).item())


@pytest.mark.parametrize("names", [["weight", "bias"], ["weight", "bias", "readout.weight"]])
def test_step_leaves_the_readout_of_the_best_elm(names):
    search = ElmSearch(names)
    optimizer = search.configure_optimizers()
    losses = []
    for _ in range(4):
        losses.append(optimizer.step(search.solve_and_compute_loss).item())
        expected = torch.linalg.lstsq(search.elm.basis(search.inputs), search.targets).solution
        torch.testing.assert_close(search.elm.readout.weight.T, expected, rtol=1e-4, atol=1e-6)
        assert search.compute_loss().item() == pytest.approx(losses[-1])
    assert losses[-1] < losses[0]
    optimizer.load_state_dict(optimizer.state_dict())
    assert search.compute_loss().item() == pytest.approx(losses[-1])


def test_constructor_selects_frozen_tensors_if_params_has_no_others():
    elm = ELM(3, 1)
    assert list(SwarmOptimizer(elm, params=[elm.weight, elm.bias]).population.tensors) == ["weight", "bias"]


@pytest.mark.parametrize("keyword", ["fitness", "closure"])
def test_lightning_fit_leaves_the_readout_of_the_best_elm(keyword):
    search = ElmSearch(["weight", "bias"])
    pl.Trainer(max_epochs=-1, max_steps=4, barebones=True, accelerator="cpu").fit(search, iter([keyword] * 4))
    assert search.losses[-1] < search.losses[0]
    assert search.compute_loss().item() == pytest.approx(search.losses[-1])


def test_step_rejects_a_closure_that_overwrites_every_tuned_parameter():
    search = ElmSearch(None)
    with pytest.raises(InputError, match=r"no effect.*\['weight', 'bias'\]"):
        search.configure_optimizers().step(search.solve_and_compute_loss)
