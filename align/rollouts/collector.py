"""Collecting rollouts: sampled replies with their scores and log-probabilities."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from align import data, lm, rl
from align.options.training import Online
from align.records import Group, Metrics
from align.rewards import Rewards, Scores
from align.rollouts.calibration import FIRST_REPLIES, MOST_REPLIES, SPARSE_REPLIES, Calibration, are_enough
from align.rollouts.sampling import Replies, draw_replies
from align.rollouts.text_metrics import length_correlation
from align.system.terminal import say

SAMPLES_LOGGED = 2  # a step


@dataclass(frozen=True)
class Rollout:
    replies: Replies
    raw: Scores
    scores: Tensor  # [replies]: centred, scaled and penalised
    by_token: Tensor  # [replies, tokens], as are the rest: the part of each score that is earned along the way
    ref_logp: Tensor
    mask: Tensor

    @property
    def prompts(self) -> Tensor:
        """Each reply's prompt, by number."""
        return torch.arange(len(self.mask), device=self.mask.device) // len(self.replies.groups[0].replies)

    def rewards(self, kl: Tensor, beta: float) -> Tensor:
        """Each token's. They add up to the score, less β times the reply's KL."""
        return self.by_token + rl.kl_shaped_rewards(self.scores - self.by_token.sum(1), kl, self.mask, beta)

    def groups(self, rows: Sequence[int]) -> list[Group]:
        """These replies, in order, under their prompts."""
        groups, size = self.replies.groups, len(self.replies.groups[0].replies)
        return [
            replace(groups[index], replies=tuple(groups[index].replies[row % size] for row in same))
            for index, same in groupby(rows, key=lambda row: row // size)
        ]

    def metrics(self, logp: Tensor, advantages: Tensor) -> Metrics:
        kl = rl.kl_estimate(logp, self.ref_logp)
        samples = self.replies.rows(self.raw.totals)[:SAMPLES_LOGGED]
        for row, (sample, response) in enumerate(zip(samples, self.replies.responses, strict=False)):
            by_token = {"kl": kl[row, : len(response.tokens)], "advantages": advantages[row, : len(response.tokens)]}
            sample |= {"tokens": response.tokens} | {
                name: [round(x, 3) for x in t.tolist()] for name, t in by_token.items()
            }
        return {
            "reward": statistics.fmean(self.raw.totals),
            **{name: statistics.fmean(scores) for name, scores in self.raw.parts.items()},
            "kl": float(kl.sum(1).mean()),
            "reward_spread": statistics.pstdev(self.raw.totals),
            "length": float(self.mask.sum() / len(self.mask)),
            "length_correlation": length_correlation(self.replies.responses, self.raw.totals),
            "cut_off": 1 - statistics.fmean(self.replies.ended()),
            "entropy": float(-rl.masked_mean(logp, self.mask)),
            "sampler_gap": float(rl.masked_mean((logp - self.replies.logp).abs(), self.mask)),
            "samples": samples,
        }


class Collector:
    """Scores are centred and scaled once, on the starting policy's replies, so that one β suits every reward."""

    def __init__(
        self,
        policy: lm.Model,
        reference: lm.Model,
        renderer: data.Renderer,
        reward: Rewards,
        prompts: list[data.Prompt],
        options: Online,
    ) -> None:
        self.policy, self.reference, self.renderer, self.reward = policy, reference, renderer, reward
        self.prompts, self.options = prompts, options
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
        rounds, drawn = [self.reward(first.responses)], FIRST_REPLIES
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
        """One reply to each of the `count` prompts that follow those already drawn."""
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
        raw = self.reward(replies.responses)
        if not self.calibration.has_scale:  # every reply so far has earned the same, so calibration goes on
            self.calibration = Calibration.of([self.centre] * SPARSE_REPLIES + _earned([raw]))
        reference = lm.infer(self.reference, replies.groups, "logp")
        scores, width = reference.logp.new_tensor(self.scores(replies, raw.totals)), reference.mask.shape[1]
        by_token = scores.new_tensor([[*each, *[0.0] * (width - len(each))] for each in raw.by_token]) / self.scale
        return Rollout(replies, raw, scores, by_token, reference.logp, reference.mask)

    def scores(self, replies: Replies, raw: Sequence[float]) -> list[float]:
        return [
            self.score(score, cut_off=not ended and self.renderer.template.is_chat(response.example))
            for score, ended, response in zip(raw, replies.ended(), replies.responses, strict=True)
        ]

    def score(self, raw: float, cut_off: bool) -> float:
        return self.calibration.score(raw, self.options.cut_off_penalty if cut_off else 0.0)


def _earned(rounds: Sequence[Scores]) -> list[float]:
    """The totals of the replies to which some reward applied."""
    return [total for found in rounds for total in found.earned() if total is not None]
