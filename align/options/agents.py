"""Each classic agent's options. The defaults are for an environment that has no tuned recipe."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, PositiveInt

from align.errors import UserError, suggest
from align.options.shared import ClippedGAEOptions, Commas, LearnerOptions, Place, TypedSettings

OUR_ENVIRONMENTS = ("Bandit", "GridWorld", "PixelGridWorld")

Actions = Literal["discrete", "continuous"]
Widths = Annotated[list[PositiveInt], Commas, Field(min_length=1)]


def environment_id(name: str) -> str:
    """Our own environments may be named without their namespace and version, in any letter case."""
    short = name.lower().removeprefix("align/").removesuffix("-v0")
    return next((f"align/{ours}-v0" for ours in OUR_ENVIRONMENTS if ours.lower() == short), name)


class AgentOptions(LearnerOptions):
    """Train a classic agent on a Gymnasium environment."""

    command = "agent"
    actions: ClassVar[tuple[Actions, ...]] = ("discrete", "continuous")  # the kinds that it can take

    algorithm: str
    """bandit, q-learning, dqn, reinforce, actor-critic, a2c, trpo, ppo, ddpg, td3 or sac. Each has its own --help."""
    env: Annotated[str, AfterValidator(environment_id)]
    """A Gymnasium id such as CartPole-v1, or our Bandit, GridWorld or PixelGridWorld."""
    env_options: TypedSettings = {}
    """Keywords for the environment, as name=value,name=value or a JSON object."""
    tuned: bool = True
    """Start from the shipped recipe for this algorithm and environment, unless --env-options change it."""
    out: Place = Path("runs/agent")
    """The run folder. The same command again resumes the run in it."""
    device: str = "cpu"
    """cpu, cuda or cuda:N. Small networks are fastest on the CPU."""
    steps: int = Field(100_000, ge=1)
    """Environment steps, over all environments."""
    gamma: float = Field(0.99, ge=0, le=1)
    """Discount factor γ, for each step."""
    eval_episodes: int = Field(100, ge=1)
    """Episodes in an evaluation."""
    stop_at: float | None = None
    """Stop once an evaluation reaches this mean return, or none. The final evaluation is on other episodes."""

    @classmethod
    def title(cls) -> str:
        return " ".join([cls.command, *(name for name, kind in AGENTS.items() if kind is cls)])


class BanditOptions(AgentOptions):
    """ε-greedy on the mean reward of each arm."""

    actions = ("discrete",)

    steps: int = Field(2000, ge=1)
    """Pulls."""
    epsilon: float = Field(0.1, ge=0, le=1)
    """Exploration rate ε: the probability of a random arm."""


class EpsilonGreedyOptions(AgentOptions):
    actions = ("discrete",)

    epsilon: float = Field(0.05, ge=0, le=1)
    """Final exploration rate ε: the probability of a random action, once it has decayed from 1."""
    explore: float = Field(0.2, gt=0, le=1)
    """Exploration fraction: the share of the run over which ε decays."""


class QLearningOptions(EpsilonGreedyOptions):
    """Q-learning in a table."""

    explore: float = Field(0.5, gt=0, le=1)
    """Exploration fraction: the share of the run over which ε decays."""
    learning_rate: float = Field(0.5, gt=0, le=1)
    """Initial learning rate. It decays to zero."""


class NetworkOptions(AgentOptions):
    learning_rate: float = Field(1e-3, gt=0)
    """Adam's learning rate."""
    decay: bool = True
    """Anneal the learning rate to zero over the run."""
    max_grad_norm: float | None = Field(None, gt=0)
    """Gradient clipping: the largest norm of a gradient, or none."""
    hidden: Widths = [64, 64]
    """The widths of the hidden layers. Pixels go through a convolutional network first."""


class OnPolicy(NetworkOptions):
    envs: int = Field(8, ge=1)
    """Parallel environments."""
    normalise: bool = True
    """Standardise observations, and scale rewards, by their running statistics."""
    max_grad_norm: float | None = Field(0.5, gt=0)
    """Gradient clipping: the largest norm of a gradient, or none."""
    entropy_coef: float = Field(0.0, ge=0)
    """Entropy bonus coefficient."""


class ReinforceOptions(OnPolicy):
    """REINFORCE: the policy gradient from whole episodes."""

    learning_rate: float = Field(5e-3, gt=0)
    """Adam's learning rate."""
    max_grad_norm: float | None = Field(None, gt=0)
    """Gradient clipping: the largest norm of a gradient, or none."""
    baseline: bool = True
    """Subtract a learned value from each return."""


class ActorCriticOptions(OnPolicy):
    """One-step actor-critic: the TD error is the advantage."""


class RolloutOptions(OnPolicy):
    horizon: int = Field(128, ge=1)
    """Steps of each environment in a rollout."""
    lam: float = Field(0.95, ge=0, le=1)
    """GAE's λ."""


class JointLossOptions(RolloutOptions):
    value_coef: float = Field(0.5, ge=0)
    """Value loss coefficient."""
    shared_trunk: bool = False
    """Let actor and critic share their hidden layers."""


class A2COptions(JointLossOptions):
    """Advantage actor-critic: one update on each short rollout."""

    horizon: int = Field(8, ge=1)
    """Steps of each environment in a rollout."""


class TRPOOptions(RolloutOptions):
    """Trust region policy optimisation."""

    max_kl: float = Field(0.01, gt=0)
    """Trust region: the largest KL of one update, in nats a step. It is annealed with the learning rate."""
    damping: float = Field(0.1, ge=0)
    """Added to the Fisher matrix's diagonal."""
    cg_steps: int = Field(15, ge=1)
    """Conjugate-gradient iterations."""
    epochs: int = Field(10, ge=1)
    """The critic's epochs on each rollout."""
    minibatches: int = Field(4, ge=1)
    """The critic's minibatches in each epoch."""


class PPOAgentOptions(JointLossOptions, ClippedGAEOptions):
    """Proximal policy optimisation."""

    epochs: int = Field(10, ge=1)
    """Epochs of updates on each rollout."""
    minibatches: int = Field(4, ge=1)
    """Minibatches in each epoch, with an optimiser step for each."""
    clip_decay: bool = False
    """Anneal --clip to zero over the run."""


class OffPolicy(NetworkOptions):
    hidden: Widths = [256, 256]
    """The widths of the hidden layers. Pixels go through a convolutional network first."""
    batch_size: int = Field(128, ge=1)
    """Transitions in an update."""
    replay_size: int = Field(100_000, ge=8)
    """Capacity of the replay buffer, in observations or frames."""
    warm_up: int = Field(1000, ge=0)
    """Steps of random actions before the first update."""
    train_every: int = Field(1, ge=1)
    """Steps between rounds of updates."""
    updates: int = Field(1, ge=1)
    """Updates in each round."""


class DQNOptions(EpsilonGreedyOptions, OffPolicy):
    """Deep Q-learning, with a replay buffer and a target network."""

    batch_size: int = Field(64, ge=1)
    """Transitions in an update."""
    learning_rate: float = Field(5e-4, gt=0)
    """Adam's learning rate."""
    max_grad_norm: float | None = Field(10.0, gt=0)
    """Gradient clipping: the largest norm of a gradient, or none."""
    train_every: int = Field(4, ge=1)
    """Steps between rounds of updates."""
    target_every: int = Field(500, ge=1)
    """Steps between copies to the target network."""
    double: bool = False
    """Double DQN: pick the next action with the online network, and value it with the target network."""
    dueling: bool = False
    """Dueling network: split Q into a state's value and each action's advantage."""


class Continuous(OffPolicy):
    actions = ("continuous",)

    tau: float = Field(0.005, gt=0, le=1)
    """Polyak averaging coefficient τ: how far target networks move toward the online ones at an update."""


class DDPGOptions(Continuous):
    """Deep deterministic policy gradient."""

    noise: float = Field(0.1, ge=0)
    """Standard deviation of the exploration noise, where actions span -1 to 1."""


class TD3Options(DDPGOptions):
    """Twin delayed DDPG."""

    target_noise: float = Field(0.2, ge=0)
    """Target policy smoothing: the standard deviation of the noise on the target's actions."""
    target_noise_clip: float = Field(0.5, ge=0)
    """The bound at which that noise is clipped."""
    policy_delay: int = Field(2, ge=1)
    """Critic updates for each of the actor's."""


class SACOptions(Continuous):
    """Soft actor-critic, with its temperature tuned as it learns."""

    temperature: float = Field(1.0, gt=0)
    """Initial entropy temperature α."""


AGENTS: dict[str, type[AgentOptions]] = {
    "bandit": BanditOptions,
    "q-learning": QLearningOptions,
    "dqn": DQNOptions,
    "reinforce": ReinforceOptions,
    "actor-critic": ActorCriticOptions,
    "a2c": A2COptions,
    "trpo": TRPOOptions,
    "ppo": PPOAgentOptions,
    "ddpg": DDPGOptions,
    "td3": TD3Options,
    "sac": SACOptions,
}


def agent_kind(algorithm: Any) -> type[AgentOptions]:
    name = str(algorithm).lower()
    if name not in AGENTS:
        problem = f"There is no agent {algorithm}.{suggest(name, AGENTS)}" if algorithm else "Name an algorithm."
        raise UserError(f"{problem} The agents are {', '.join(AGENTS)}.")
    return AGENTS[name]
