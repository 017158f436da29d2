"""A policy against the model that it started as, on held-out prompts."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from align import lm, rl
from align.data import Prompt, Renderer
from align.evaluation.replies import Replies, draw_replies
from align.evaluation.text import diversity, length_controlled, repetition
from align.records import Metrics
from align.rewards import Reward
from align.terminal import progress

MOST_REPLIES = 4  # to one prompt: more tell little that is new


@dataclass(frozen=True)
class Judged:
    replies: Replies
    scores: dict[str, Tensor]  # by judge

    def lengths(self) -> Tensor:
        return torch.tensor([len(response.tokens) for response in self.replies.responses], dtype=torch.float64)


class Contest:
    """Every model gets the same random numbers, so a reply changes only where training changed the model.

    `judges` has the `reward`, and may have a second `judge`. There are at most `size` replies from each model.
    """

    def __init__(
        self,
        reference: lm.Model,
        renderer: Renderer,
        judges: dict[str, Reward],
        prompts: Sequence[Prompt],
        size: int,
        max_new_tokens: int,
        key: tuple[int, str, int],
    ) -> None:
        self.reference, self.renderer, self.judges, self.key = reference, renderer, judges, key
        self.prompts = prompts[:size]
        self.shape = min(size // len(self.prompts), MOST_REPLIES), max_new_tokens
        self.clusters = torch.arange(len(self.prompts)).repeat_interleave(self.shape[0])

    def play(self, model: lm.Model) -> Judged:
        replies = draw_replies(model, self.renderer, self.prompts, self.shape, self.key)
        scores = {
            name: torch.tensor(judge(replies.responses), dtype=torch.float64) for name, judge in self.judges.items()
        }
        return Judged(replies, scores)

    def kl(self, policy: lm.Model, replies: Replies) -> float:
        """Nats a reply."""
        logp = replies.logp if policy.samples_exactly else lm.infer(policy, replies.groups, "logp").logp
        return float((logp - lm.infer(self.reference, replies.groups, "logp").logp).sum(1).mean())

    def compare(self, policy: lm.Model) -> Metrics:
        with progress("evaluate", 3, transient=True) as advance:
            before = self.play(self.reference)
            advance(1, "")
            after = self.play(policy)
            advance(2, "")
            kl = self.kl(policy, after.replies)
        metrics: Metrics = {"prompts": len(self.prompts), "replies": len(self.clusters), "kl": kl, "samples": []}
        for when, side in {"before": before, "after": after}.items():
            texts = [str(response.reply) for response in side.replies.responses]
            metrics |= {f"{name}_{when}": float(scores.mean()) for name, scores in side.scores.items()}
            metrics[f"length_{when}"] = float(side.lengths().mean())
            metrics[f"cut_off_{when}"] = 1 - statistics.fmean(side.replies.ended())
            metrics[f"repetition_{when}"], metrics[f"diversity_{when}"] = repetition(texts), diversity(texts)
            metrics["samples"] += [
                {"held_out": when} | row for row in side.replies.rows(side.scores["reward"].tolist())
            ]
        for name in self.judges:
            gains, prefix = after.scores[name] - before.scores[name], "" if name == "reward" else f"{name}_"
            wins = (gains.sign() + 1) / 2
            metrics[f"{prefix}gain_error"] = rl.standard_error(gains, self.clusters)
            metrics[f"{prefix}win_rate"] = float(wins.mean())
            metrics[f"{prefix}win_rate_interval"] = rl.share_interval(wins, self.clusters)
            metrics[f"{prefix}length_controlled_win_rate"] = length_controlled(wins, after.lengths() - before.lengths())
        return metrics
