from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import align
from align.agents import load_agent
from align.agents.parts.environments import Transitions
from align.agents.parts.normaliser import Normaliser
from align.agents.parts.replay import Replay
from align.options.agents import AGENTS
from tests.agents import agent, trained


class Counter(gymnasium.Env):
    """It shows 100 at a reset, then 10, 11 and so on, and pays 1 a step."""

    observation_space = gymnasium.spaces.Box(0, 1000, (1,))

    def __init__(self, ends_after=None, actions="discrete", unseeded=False):
        self.ends_after, self.taken, self.unseeded = ends_after, [], unseeded
        self.action_space = (
            gymnasium.spaces.Discrete(3, start=-1) if actions == "discrete" else gymnasium.spaces.Box(2, 6)
        )

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.array([100], np.float32), {}

    def step(self, action):
        self.taken.append(action)
        self.count += 1
        noise = np.random.default_rng().random() * self.unseeded
        return np.array([9 + self.count + noise], np.float32), 1.0, self.count == self.ends_after, False, {}


gymnasium.register("tests/Counter-v0", Counter, max_episode_steps=50)
CUT, ENDED = {"max_episode_steps": 1}, {"ends_after": 1}


@pytest.mark.parametrize(("ending", "target"), [(CUT, 10), (ENDED, 1)])
def test_a_rollout_bootstraps_from_the_final_observation_and_only_when_cut(ending, target):
    learner = agent("ppo", "tests/Counter-v0", env_options=ending, normalise=False, envs=1)
    learner.network.critic = torch.nn.Identity()  # a state is worth what it shows
    assert learner.collect(3).episodes.gae(0.9, 0.95)[1][0].tolist() == pytest.approx([target] * 3, abs=1e-4)


@pytest.mark.parametrize(("ending", "target"), [(CUT, 10), (ENDED, 1)])
def test_the_replay_does_too(ending, target):
    learner = trained("dqn", "tests/Counter-v0", env_options=ending, gamma=0.9, steps=5)
    learner.target = torch.nn.Identity()
    batch = Transitions(*map(learner.tensor, vars(learner.replay.sample(8, learner.random)).values()))
    assert learner.targets(batch).tolist() == pytest.approx([target] * 8)


def test_a_reset_is_no_transition_and_counts_in_no_episode():
    learner = agent("a2c", "tests/Counter-v0", env_options={"ends_after": 3}, normalise=False, envs=2)
    rollout = learner.collect(7)
    assert rollout.observations[:7, 0].tolist() == [100, 10, 11, 100, 10, 11, 100]
    assert (learner.envs.finished, learner.done) == ([(3.0, 3)] * 4, 14)


def test_actions_reach_the_environment_in_its_own_terms():
    assert set(trained("dqn", "tests/Counter-v0", steps=50).envs.envs[0].unwrapped.taken) == {-1, 0, 1}
    for algorithm in ("sac", "ppo"):
        learner = trained(algorithm, "tests/Counter-v0", env_options={"actions": "box"}, steps=900)
        taken = np.array([env.unwrapped.taken for env in learner.envs.envs])
        assert 2 <= taken.min() < taken.max() <= 6
        assert taken.mean() == pytest.approx(4, abs=0.15)


def test_td3_draws_target_noise_for_each_sample():
    learner, same = agent("td3", "Pendulum-v1"), torch.zeros(2000, 3)
    noise = learner.target_actions(same) - learner.target_actor(same)
    assert float(noise.std()) == pytest.approx(0.2, abs=0.02)
    assert noise.abs().max() <= 0.5 + 1e-6


@pytest.mark.parametrize("algorithm", AGENTS)
def test_a_seed_repeats_a_run_and_the_saved_agent_is_the_trained_one(algorithm):
    env = {"bandit": "Bandit", "q-learning": "FrozenLake-v1"}.get(
        algorithm, "Pendulum-v1" if AGENTS[algorithm].actions == ("continuous",) else "CartPole-v1"
    )
    options = {"env": env, "steps": 210, "eval_episodes": 2, "tuned": False} | (
        {"warm_up": 190} if "warm_up" in AGENTS[algorithm].model_fields else {}
    )
    summaries = [
        align.train_agent(algorithm, out=out, seed=seed, **options) for out, seed in zip("abc", (1, 1, 2), strict=True)
    ]
    first, same, other = (Path(out, "model/agent.safetensors").read_bytes() for out in "abc")
    assert first == same
    assert first != other or algorithm == "q-learning"  # its table may still be empty
    assert summaries[0]["steps"] <= 210
    assert align.evaluate(model="a", seed=1, episodes=2) == summaries[0]["eval"]


def test_parallel_environments_and_evaluation_get_different_seeds():
    learner = agent("ppo", "Pendulum-v1")
    assert len(np.unique(learner.envs.observations, axis=0)) == 8
    assert len(set(learner.play(25))) == 25


def test_evaluation_never_updates_a_normaliser_and_loading_restores_it(tmp_path):
    learner = trained("ppo", "CartPole-v1", steps=512)
    before = learner.seen.mean.clone()
    learner.evaluate()
    learner.export(tmp_path)
    assert before.any()
    assert torch.equal(learner.seen.mean, before)
    assert torch.equal(load_agent(tmp_path).seen.mean, before)


def test_an_episode_that_its_seed_does_not_repeat_starts_afresh():
    for unseeded, shown in ((False, 12), (True, 100)):
        first, second = (
            agent("a2c", "tests/Counter-v0", env_options={"unseeded": unseeded}, envs=1, horizon=3) for _ in "ab"
        )
        first.step()
        second.load_state_dict(first.state_dict())
        assert second.envs.observations.item() == shown


def test_running_moments_equal_those_of_all_the_data():
    moments, values = Normaliser((3,)), torch.randn(100, 3, generator=torch.Generator().manual_seed(0)) * 5 + 2
    for batch in values.split([1, 30, 69]):
        moments.observe(batch)
    torch.testing.assert_close(
        (moments.variance.float(), moments.mean.float()), torch.var_mean(values, 0, correction=0), atol=1e-3, rtol=0
    )


@given(size=st.integers(8, 40), steps=st.integers(1, 60), limit=st.integers(1, 12))
def test_the_replay_rebuilds_every_stack_from_frames_stored_once(size, steps, limit):
    learner, random = (
        agent("a2c", "PixelGridWorld", envs=1, env_options={"max_episode_steps": limit}),
        np.random.default_rng(0),
    )
    replay, real = Replay(learner.spaces, size), set()
    for _ in range(steps):
        replay.add(step := learner.interact(random.integers(4, size=1)))
        real.add(b"".join(part.tobytes() for part in vars(step).values()))
    batch = replay.sample(20, random)
    assert all(b"".join(part[row].tobytes() for part in vars(batch).values()) in real for row in range(20))


def test_a_replay_of_100_000_frames_fits_in_a_gibibyte():
    replay = agent("dqn", "PixelGridWorld", steps=100_000).replay
    assert len(replay.slots["frame"]) == 100_000
    assert sum(array.nbytes for array in replay.slots.values()) < 0.7 * 2**30


def test_dqn_trains_on_a_real_atari_game():
    learner = agent("dqn", "ALE/Pong-v5", steps=40, warm_up=30, batch_size=4)
    before = learner.q[0][0].weight.clone()
    assert learner.step()["loss"] >= 0
    assert learner.envs.observations.shape == (1, 4, 84, 84)
    assert not torch.equal(learner.q[0][0].weight, before)


def test_gridworld_is_drawn_and_an_episode_saved():
    align.train_agent("q-learning", env="gridworld", env_options={"walls": [[1, 1]]}, steps=4000, out="run")
    assert align.evaluate(model="run", gif="walk.gif", picture="values.png")["return"] == -6
    with Image.open("walk.gif") as walk, Image.open("values.png") as values:
        assert walk.n_frames == 7
        assert values.getpixel((5, 5)) != values.getpixel((3 * 96 + 5, 2 * 96 + 5))  # the worst state and the best
    with pytest.raises(align.UserError, match="exists"):
        align.evaluate(model="run", gif="walk.gif")


def test_a_users_advantage_gets_an_episode_a_row_and_is_not_imported_to_load_the_agent():
    Path("mine.py").write_text(
        "def ends(terminated, truncated, mask):\n"
        "    assert ((terminated | truncated).sum(1) == 1).all()\n    return mask.float()"
    )
    summary = align.train_agent(
        "ppo", env="CartPole-v1", steps=512, advantage="mine.py:ends", out="run", eval_episodes=1
    )
    Path("mine.py").unlink()
    assert align.evaluate(model="run", episodes=1) == summary["eval"]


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


@pytest.mark.parametrize(
    ("algorithm", "env", "parts", "modules"),
    [
        ("bandit", "Bandit", "", "means pulls"),
        ("q-learning", "GridWorld", "", "q"),
        ("dqn", "CartPole-v1", "descent replay", "q target"),
        ("reinforce", "CartPole-v1", "descent", "earned network returns seen"),
        ("actor-critic", "CartPole-v1", "descent", "earned network returns seen"),
        ("a2c", "CartPole-v1", "descent", "earned network returns seen"),
        ("trpo", "CartPole-v1", "descent", "earned network returns seen"),
        ("ppo", "CartPole-v1", "descent", "earned network reference returns seen"),
        ("ddpg", "Pendulum-v1", "actor_descent critic_descent replay", "actor critics target_actor target_critics"),
        (
            "td3",
            "Pendulum-v1",
            "actor_descent critic_descent replay",
            "actor critics target_actor target_critics updates",
        ),
        ("sac", "Pendulum-v1", "actor_descent critic_descent replay", "actor critics log_temperature target_critics"),
    ],
)
def test_a_checkpoint_has_the_keys_that_stored_runs_have(algorithm, env, parts, modules):
    state = agent(algorithm, env, tuned=False).state_dict()
    assert set(state) == {"done", "schedule", "weights", "envs", *parts.split()}
    assert {name.partition(".")[0] for name in state["weights"]} == set(modules.split())
