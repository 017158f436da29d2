import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from align import UserError
from align.envs import MDP, Bandit, GridWorld


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Bandit", {}),
        ("Bandit", {"arms": 10}),
        ("GridWorld", {}),
        ("GridWorld", {"size": 5, "walls": [[1, 1]], "slip": 0.2}),
        ("PixelGridWorld", {}),
    ],
)
def test_gymnasium_accepts_them(name, options):
    env = gymnasium.make(f"align/{name}-v0", **options)
    check_env(env.unwrapped)
    assert env.observation_space.contains(env.reset(seed=0)[0])


def test_the_best_value_is_minus_the_length_of_the_shortest_path():
    assert MDP.of(GridWorld(), 1.0).value_iteration()[0] == -6
    maze = GridWorld(5, walls=[[0, 1], [1, 1], [2, 1], [3, 1], [1, 3], [2, 3], [3, 3], [4, 3]])
    assert MDP.of(maze, 1.0).value_iteration()[0] == -16
    assert MDP.of(Bandit(means=[0.3, 2, -1]), 1.0).policy_iteration() == [1]


def test_the_exact_model_is_the_one_that_is_played():
    env, returns = GridWorld(slip=0.4, walls=[[1, 1]]), []
    mdp = MDP.of(env, 1.0)
    policy = mdp.policy_iteration()
    for seed in range(2000):
        state, total, ended = env.reset(seed=seed)[0], 0, False
        while not ended:
            state, reward, ended, *_ = env.step(policy[state])
            total += reward
        returns.append(total)
    assert np.mean(returns) == pytest.approx(mdp.values(policy)[0], abs=4 * np.std(returns) / 2000**0.5)


@given(seed=st.integers(0, 2**31), gamma=st.floats(0, 0.95))
def test_the_solvers_agree_on_random_mdps(seed, gamma):
    random = np.random.default_rng(seed)
    mdp = MDP(random.dirichlet(np.ones(6), (5, 3))[..., :5], random.normal(size=(5, 3)), np.eye(5)[0], gamma)
    best, policy = mdp.value_iteration(), random.dirichlet(np.ones(3), 5)
    np.testing.assert_allclose(mdp.values(mdp.policy_iteration()), best, atol=1e-7)
    np.testing.assert_allclose((policy * mdp.advantages(policy)).sum(1), 0, atol=1e-9)
    assert (mdp.values(policy) <= best + 1e-7).all()


def test_gymnasiums_own_tables_are_solved_too():
    assert MDP.of(gymnasium.make("FrozenLake-v1"), 1.0).value_iteration()[0] == pytest.approx(14 / 17)
    with pytest.raises(UserError, match="no table"):
        MDP.of(gymnasium.make("CartPole-v1"), 0.9)


@pytest.mark.parametrize("walls", [[[0, 0]], [[3, 3]], [[0, 1], [1, 0]], [[4, 0]], [[1]]])
def test_impossible_walls_are_refused(walls):
    with pytest.raises(ValueError, match="wall"):
        GridWorld(walls=walls)
