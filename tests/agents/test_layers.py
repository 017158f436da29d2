import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from align.agents.parts.layers import Layers
from tests.agents import agent

layer = st.tuples(st.sampled_from([1, 3, 20, 300]), st.sampled_from([nn.ReLU, nn.Tanh, nn.Sigmoid, None]))


@given(
    inputs=st.sampled_from([2, 40]),
    plan=st.lists(layer, min_size=1, max_size=3),
    batch=st.sampled_from([(), (1,), (64,), (2, 5)]),
    held=st.booleans(),
)
def test_layers_and_their_gradients_agree_with_torchs(inputs, plan, batch, held):
    torch.manual_seed(0)
    parts, x = [], torch.randn(*batch, inputs, requires_grad=True)
    for width, activation in plan:
        parts += [nn.Linear(inputs, width), *([activation()] if activation else [])]
        inputs = width
    ours, stock = Layers(Layers(*parts[:-1]), parts[-1]), copy.deepcopy(nn.Sequential(*parts))
    found, expected = ours(x, held), stock(x)
    torch.testing.assert_close(found, expected)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), expected)
    gradients = torch.autograd.grad(found.sin().mean(), [x, *ours.parameters()], allow_unused=True)
    right = torch.autograd.grad(expected.sin().mean(), [x, *stock.parameters()])
    torch.testing.assert_close(gradients, (right[0], *[None] * len(right[1:])) if held else right)


def test_a_second_derivative_is_refused_unless_it_was_asked_for():
    layers, x = Layers(nn.Linear(1, 1), nn.Tanh()), torch.ones(1, 1, requires_grad=True)
    with pytest.raises(RuntimeError, match="twice"):
        torch.autograd.grad(layers(x).sum(), x, create_graph=True)
    layers.twice = True
    (slope,) = torch.autograd.grad(layers(x).sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], -2 * layers[0].weight * layers(x) * slope)


def test_second_derivatives_agree_with_torchs_at_sizes_that_onednn_takes():
    torch.manual_seed(0)
    parts, x = [nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)], torch.randn(600, 64)
    ours, stock = Layers(*parts), copy.deepcopy(nn.Sequential(*parts))
    ours.twice = True

    def curvature(network):
        slopes = torch.autograd.grad(network(x).square().mean(), list(network.parameters()), create_graph=True)
        return torch.autograd.grad(sum(slope.sum() for slope in slopes), list(network.parameters()))

    torch.testing.assert_close(curvature(ours), curvature(stock))


def test_a_step_leaves_the_callers_threads_as_they_were():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        agent("a2c", "CartPole-v1").step()
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_a_round_of_updates_gets_that_many_batches_which_differ():
    learner, batches = agent("dqn", "CartPole-v1", warm_up=5, train_every=6, updates=70, batch_size=1000, steps=6), []
    learner.update = lambda batch: batches.append(batch.observations) or 0.0
    learner.step()
    assert [len(batch) for batch in batches] == [1000] * 70
    assert len({batch.numpy().tobytes() for batch in batches}) == 70
