import gymnasium
import numpy as np
import pytest
import torch

from align.agents.parts.optimiser import Optimiser
from align.agents.trpo import conjugate_gradient
from align.envs import MDP
from tests.agents import agent, trained


class Aim(gymnasium.Env):
    """The best action is 4 plus what is seen, and the second step's reward tells how good the first action was."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Box(2, 6, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen, self.miss = self.np_random.uniform(-1, 1), None
        return np.array([self.seen, -1], np.float32), {}

    def step(self, action):
        if self.miss is None:
            self.miss = min(abs(float(action[0]) - 4 - self.seen) / 3, 1)
            return np.array([self.miss, 1], np.float32), 0.0, False, False, {}
        return np.zeros(2, np.float32), -3 * self.miss, True, False, {}


class Casino(gymnasium.Env):
    """One state and eight bets that pay 0 on average, without end. Every true value is 0."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (4,)), gymnasium.spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 4).astype(np.float32), {}

    def step(self, action):
        return self.reset()[0], self.np_random.normal(), False, False, {}


gymnasium.register("tests/Aim-v0", Aim)
gymnasium.register("tests/Casino-v0", Casino, max_episode_steps=50)


def test_the_bandit_finds_the_best_arm():
    learner = trained("bandit", "Bandit", env_options={"means": [0.2, 0.0, 1.0, 0.5, -1.0]})
    assert learner.act(0) == 2
    assert learner.pulls[2] > 0.7 * learner.steps
    assert float(learner.means[2]) == pytest.approx(1, abs=0.1)


def test_q_learnings_table_matches_value_iteration():
    learner = trained("q-learning", "GridWorld", env_options={"walls": [[1, 1]]}, steps=20_000)
    mdp = MDP.of(learner.envs.envs[0], learner.options.gamma)
    np.testing.assert_allclose(learner.q, mdp.q_values(mdp.value_iteration()), atol=0.01)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("dqn", {}),
        ("dqn", {"double": True, "dueling": True}),
        ("reinforce", {"steps": 10_000}),
        ("actor-critic", {"steps": 10_000}),
        ("a2c", {"steps": 20_000}),
        ("a2c", {"steps": 20_000, "shared_trunk": True}),
        ("trpo", {"steps": 15_000}),
        ("ppo", {}),
        ("ppo", {"shared_trunk": True}),
    ],
)
def test_it_finds_gridworlds_shortest_path(algorithm, options):
    assert trained(algorithm, "GridWorld", **options).play(2) == [-6, -6]


@pytest.mark.parametrize("algorithm", ["ddpg", "td3", "sac", "ppo", "trpo", "a2c"])
def test_it_learns_continuous_actions_from_delayed_rewards(algorithm):
    replayed = {"steps": 1500, "warm_up": 300, "hidden": [32, 32], "learning_rate": 0.01, "tau": 0.05}
    learner = trained(
        algorithm, "tests/Aim-v0", **replayed if algorithm in ("ddpg", "td3", "sac") else {"steps": 12_000}
    )
    assert learner.evaluate()["return"] > -0.2  # always aiming at the centre earns -0.5
    if algorithm == "sac":
        assert learner.log_temperature < -1


def test_q_learning_takes_states_made_of_several_numbers():
    assert trained("q-learning", "Blackjack-v1", steps=6000, learning_rate=0.2).act((20, 10, 0)) == 0  # stick


def test_ppo_balances_cartpole():
    assert trained("ppo", "CartPole-v1", stop_at=495).evaluate()["return"] >= 475


def test_double_lowers_overestimation():
    def mean_value(double):
        settings = {"steps": 3000, "warm_up": 500, "gamma": 0.95, "hidden": [32], "target_every": 200, "train_every": 1}
        learner = trained("dqn", "tests/Casino-v0", double=double, learning_rate=0.003, decay=False, **settings)
        return float(
            learner.values(torch.rand(500, 4, generator=torch.Generator().manual_seed(0)) * 2 - 1).detach().mean()
        )

    plain, double = mean_value(False), mean_value(True)
    assert 0 < double < 0.9 * plain


def test_a_baseline_lowers_the_gradients_variance():
    def variance(baseline):
        learner, gradients = agent("reinforce", "CartPole-v1", baseline=baseline, stop_at=None), []
        learner.optimiser = Optimiser(learner.network.critic.parameters(), learner.options)  # the policy stays as it is
        for _ in range(100):
            learner.step()
        torch.manual_seed(0)
        for _ in range(100):
            slopes = torch.autograd.grad(learner.loss(learner.collect(None)), list(learner.network.actor.parameters()))
            gradients.append(torch.cat([slope.flatten() for slope in slopes]))
        return float(torch.stack(gradients).var(0).sum())

    assert variance(True) < 0.7 * variance(False)


def test_trpo_keeps_within_its_trust_region():
    learner = agent("trpo", "CartPole-v1", max_kl=0.005)
    assert all(0.001 < learner.step()["update_kl"] <= 0.005 for _ in range(3))


def test_conjugate_gradient_solves_a_system():
    matrix, target = torch.tensor([[4.0, 1, 0], [1, 3, 1], [0, 1, 2]]), torch.tensor([1.0, 2, 3])
    torch.testing.assert_close(conjugate_gradient(matrix.mv, target, 10), torch.linalg.solve(matrix, target))
