"""A policy against the model that it started as, on held-out prompts."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from align import lm, rl
from align.data import Prompt, Renderer
from align.records import Metrics
from align.rewards import PairwiseJudge, Rewards
from align.rollouts.sampling import Replies, draw_replies
from align.rollouts.text_metrics import diversity, length_controlled, repetition
from align.system.terminal import progress

MOST_REPLIES = 4  # to one prompt: more tell little that is new


@dataclass(frozen=True)
class Judged:
    replies: Replies
    scores: dict[str, Tensor]  # by judge, and by each part of a reward that has several

    def lengths(self) -> Tensor:
        return torch.tensor([len(response.tokens) for response in self.replies.responses], dtype=torch.float64)


class PolicyComparison:
    """Every model gets the same random numbers, so a reply changes only where training changed the model.

    `judges` has a `reward`, a `judge`, or both. There are at most `size` replies from each model.
    """

    def __init__(
        self,
        reference: lm.Model,
        renderer: Renderer,
        judges: Mapping[str, Rewards | PairwiseJudge],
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
        scores: dict[str, list[float]] = {}
        for name, judge in self.judges.items():
            if isinstance(judge, Rewards):
                found = judge(replies.responses)
                scores |= {name: found.totals} | found.parts
        return Judged(replies, {name: torch.tensor(each, dtype=torch.float64) for name, each in scores.items()})

    def kl(self, policy: lm.Model, replies: Replies) -> float:
        """Nats a reply."""
        logp = replies.exact_logp(policy)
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
            for name, judge in self.judges.items():  # a judge's word on this comes last, and so counts
                if isinstance(judge, Rewards) and judge.sole_scorer and judge.sole_scorer.labelled:
                    metrics[f"favourable_{when}"] = float((side.scores[name] > 0).double().mean())
            rewards = side.scores["reward"].tolist() if "reward" in side.scores else [None] * len(texts)
            metrics["samples"] += [{"held_out": when} | row for row in side.replies.rows(rewards)]
        for name, judge in self.judges.items():
            prefix = "" if name == "reward" else f"{name}_"
            if isinstance(judge, Rewards):
                gains = after.scores[name] - before.scores[name]
                metrics[f"{prefix}gain_error"] = rl.standard_error(gains, self.clusters)
            else:
                pairs = list(zip(after.replies.responses, before.replies.responses, strict=True))
                gains = torch.tensor(judge(pairs), dtype=torch.float64) - 0.5
            wins = (gains.sign() + 1) / 2
            metrics[f"{prefix}win_rate"] = float(wins.mean())
            metrics[f"{prefix}win_rate_interval"] = rl.share_interval(wins, self.clusters)
            metrics[f"{prefix}length_controlled_win_rate"] = length_controlled(wins, after.lengths() - before.lengths())
        return metrics
