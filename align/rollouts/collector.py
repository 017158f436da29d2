"""Collecting rollouts: sampled replies with their scores and log-probabilities."""

from collections.abc import Sequence

from align import data, lm
from align.options.training import Online
from align.records import Group
from align.rewards import Rewards, Scores
from align.rollouts.calibration import FIRST_REPLIES, MOST_REPLIES, SPARSE_REPLIES, Calibration, are_enough
from align.rollouts.episodes import Rollout, credit_own_tokens
from align.rollouts.sampling import Replies, draw_replies
from align.system.terminal import say


class Collector:
    """Samples and scores each step's replies.

    Scores are centred and scaled once, on the starting policy's replies, so that one β suits every reward.
    """

    def __init__(
        self,
        policy: lm.Model,
        reference: lm.Model,
        renderer: data.Renderer,
        reward: Rewards,
        prompts: list[data.Prompt],
        options: Online,
    ) -> None:
        self.policy = policy
        self.reference = reference
        self.renderer = renderer
        self.reward = reward
        self.prompts = prompts
        self.options = options
        self.stream = data.BatchSampler([1] * len(prompts), options.batch_size, options.seed, options.shuffle)
        self.calibration = Calibration(0.0, 1.0)

    @property
    def centre(self) -> float:
        return self.calibration.centre

    @property
    def scale(self) -> float:
        return self.calibration.scale

    def calibrate(self) -> tuple[list[Group], list[float]]:
        """Sample the starting model, doubling the replies until the reward's spread and each part's are sure.

        Returns the first replies, and their scores as training will see them.
        """
        first = self._draw_for_calibration(0, FIRST_REPLIES)
        rounds = [self.reward(first.responses)]
        drawn = FIRST_REPLIES
        while drawn < MOST_REPLIES and not self._are_enough(rounds):
            say(f"The reward's spread is not sure after {drawn} replies. Sampling as many again.")
            rounds.append(self.reward(self._draw_for_calibration(drawn, drawn).responses))
            drawn *= 2
        self.calibration = Calibration.of(_earned(rounds) or [0.0])
        return first.groups, self.scores(first, rounds[0].totals)

    def _are_enough(self, rounds: Sequence[Scores]) -> bool:
        """Each part of the reward is judged too, since a dense one would hide that another is sparse."""
        names = [f"reward/{name}" for name in self.reward.names]
        parts = [[reward for found in rounds for reward in found.parts.get(name, [])] for name in names]
        return are_enough(_earned(rounds)) and all(are_enough(part) for part in parts if part)

    def _draw_for_calibration(self, drawn: int, count: int) -> Replies:
        """Sample one reply to each of the `count` prompts that follow those already drawn."""
        stream = data.BatchSampler([1] * len(self.prompts), drawn + count, self.options.seed, shuffle=True)
        return self._draw(self.reference, stream.batch(0)[drawn:], 1, "calibration", drawn)

    def _draw(
        self, model: lm.Model, batch: Sequence[tuple[int, int]], group_size: int, purpose: str, number: int
    ) -> Replies:
        prompts = [self.prompts[item] for item, _ in batch]
        shape = group_size, self.options.max_new_tokens
        return draw_replies(model, self.renderer, prompts, shape, (self.options.seed, purpose, number))

    def collect(self, step: int) -> Rollout:
        replies = self._draw(self.policy, self.stream.batch(step), self.options.group_size, "rollout", step)
        return self.rollout_of(replies)

    def rollout_of(self, replies: Replies) -> Rollout:
        """Score the replies, and find their log-probabilities under the reference model."""
        raw = self.reward(replies.responses)
        if not self.calibration.has_scale:  # every reply so far has earned the same, so calibration goes on
            self.calibration = Calibration.of([self.centre] * SPARSE_REPLIES + _earned([raw]))
        reference = lm.infer(self.reference, replies.groups, "logp")
        scores = reference.logp.new_tensor(self.scores(replies, raw.totals))
        episodes = [reply for group in replies.groups for reply in group.replies]
        width = reference.mask.shape[1]
        credited = [credit_own_tokens(each, reply, width) for each, reply in zip(raw.by_token, episodes, strict=True)]
        token_rewards = scores.new_tensor(credited) / self.scale
        return Rollout(replies, raw, scores, token_rewards, reference.logp, reference.mask)

    def scores(self, replies: Replies, raw: Sequence[float]) -> list[float]:
        """Return the scores that are trained on. Only a chat reply is penalised for running out of tokens."""
        return [
            self.score(score, cut_off=not ended and self.renderer.template.is_chat(response.example))
            for score, ended, response in zip(raw, replies.ended(), replies.responses, strict=True)
        ]

    def score(self, raw: float, cut_off: bool) -> float:
        return self.calibration.score(raw, self.options.cut_off_penalty if cut_off else 0.0)


def _earned(rounds: Sequence[Scores]) -> list[float]:
    """Return the total rewards of the replies to which some reward applied."""
    return [total for found in rounds for total in found.earned() if total is not None]
