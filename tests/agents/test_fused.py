import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from align.agents.parts.fused import FusedSequential, TwiceDifferentiableSequential, forward_frozen
from tests.agents import agent, trained

layer = st.tuples(st.sampled_from([1, 3, 20, 300]), st.sampled_from([nn.ReLU, nn.Tanh, nn.Sigmoid, None]))


@given(
    inputs=st.sampled_from([2, 40]),
    plan=st.lists(layer, min_size=1, max_size=3),
    batch=st.sampled_from([(), (1,), (64,), (2, 5)]),
    frozen=st.booleans(),
)
def test_layers_and_their_gradients_agree_with_torchs(inputs, plan, batch, frozen):
    torch.manual_seed(0)
    parts, x = [], torch.randn(*batch, inputs, requires_grad=True)
    for width, activation in plan:
        parts += [nn.Linear(inputs, width), *([activation()] if activation else [])]
        inputs = width
    ours, stock = FusedSequential(nn.Sequential(*parts[:-1]), parts[-1]), copy.deepcopy(nn.Sequential(*parts))
    found = forward_frozen(ours, x) if frozen else ours(x)
    expected = stock(x)
    torch.testing.assert_close(found, expected)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), expected)
    gradients = torch.autograd.grad(found.sin().mean(), [x, *ours.parameters()], allow_unused=True)
    right = torch.autograd.grad(expected.sin().mean(), [x, *stock.parameters()])
    torch.testing.assert_close(gradients, (right[0], *[None] * len(right[1:])) if frozen else right)


def test_a_second_derivative_is_refused_unless_it_was_asked_for():
    layers, x = FusedSequential(nn.Linear(1, 1), nn.Tanh()), torch.ones(1, 1, requires_grad=True)
    with pytest.raises(RuntimeError, match="twice"):
        torch.autograd.grad(layers(x).sum(), x, create_graph=True)
    layers = TwiceDifferentiableSequential(*layers)
    (slope,) = torch.autograd.grad(layers(x).sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], -2 * layers[0].weight * layers(x) * slope)


def test_second_derivatives_agree_with_torchs_at_sizes_that_onednn_takes():
    torch.manual_seed(0)
    parts, x = [nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)], torch.randn(600, 64)
    ours, stock = TwiceDifferentiableSequential(*parts), copy.deepcopy(nn.Sequential(*parts))

    def curvature(network):
        slopes = torch.autograd.grad(network(x).square().mean(), list(network.parameters()), create_graph=True)
        return torch.autograd.grad(sum(slope.sum() for slope in slopes), list(network.parameters()))

    torch.testing.assert_close(curvature(ours), curvature(stock))


@pytest.mark.parametrize("algorithm", ["dqn", "reinforce", "actor-critic", "a2c", "trpo", "ppo", "ddpg", "td3", "sac"])
def test_an_agent_learns_the_same_on_plain_torch_modules(algorithm, monkeypatch):
    env = "Pendulum-v1" if algorithm in ("ddpg", "td3", "sac") else "CartPole-v1"
    options = {"steps": 64, "hidden": [16, 16], "tuned": False}
    if algorithm in ("dqn", "ddpg", "td3", "sac"):
        options["warm_up"] = 50
    if algorithm == "trpo":
        options["cg_steps"] = 3  # more would amplify rounding
    untrained = agent(algorithm, env, **options)
    fused = trained(algorithm, env, **options)
    monkeypatch.setattr("align.agents.parts.agent.fuse", lambda *_: None)
    plain = trained(algorithm, env, **options)

    assert any(isinstance(module, FusedSequential) for module in fused.modules())
    assert not any(isinstance(module, FusedSequential) for module in plain.modules())
    assert not all(map(torch.allclose, fused.parameters(), untrained.parameters()))
    torch.testing.assert_close(fused.weights(), plain.weights(), atol=1e-5, rtol=1e-4)
