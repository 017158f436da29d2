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
class ScoredReplies:
    """One model's replies, and what each judge made of them."""

    replies: Replies
    scores: dict[str, Tensor]  # by judge, and by each part of a reward that has several

    def lengths(self) -> Tensor:
        """Return how many tokens the model itself wrote in each reply."""
        lengths = [reply.trained_tokens for group in self.replies.groups for reply in group.replies]
        return torch.tensor(lengths, dtype=torch.float64)

    def rows(self) -> list[dict[str, object]]:
        """Return the replies as rows of samples.jsonl."""
        if "reward" in self.scores:
            return self.replies.rows(self.scores["reward"].tolist())
        return self.replies.rows([None] * len(self.replies.responses))


class PolicyComparison:
    """Samples two models on the same prompts, and compares their replies.

    Every model gets the same random numbers, so a reply changes only where training changed the model.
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
        self.reference = reference
        self.renderer = renderer
        self.judges = judges
        self.key = key
        self.prompts = prompts[:size]
        self.group_size = min(size // len(self.prompts), MOST_REPLIES)
        self.max_new_tokens = max_new_tokens
        self.clusters = torch.arange(len(self.prompts)).repeat_interleave(self.group_size)  # each reply's prompt

    def sample_and_score(self, model: lm.Model) -> ScoredReplies:
        replies = draw_replies(model, self.renderer, self.prompts, (self.group_size, self.max_new_tokens), self.key)
        scores: dict[str, list[float]] = {}
        for name, judge in self.judges.items():
            if isinstance(judge, Rewards):
                found = judge(replies.responses)
                scores |= {name: found.totals} | found.parts
        return ScoredReplies(replies, {name: torch.tensor(each, dtype=torch.float64) for name, each in scores.items()})

    def kl(self, policy: lm.Model, replies: Replies) -> float:
        """Return the policy's KL from the reference model on its own replies, in nats a reply."""
        logp = replies.exact_logp(policy)
        reference = lm.infer(self.reference, replies.groups, "logp")
        return float(rl.kl_estimate(logp, reference.logp).masked_fill(~reference.mask, 0.0).sum(1).mean())

    def compare(self, policy: lm.Model) -> Metrics:
        with progress("evaluate", 3, transient=True) as advance:
            before = self.sample_and_score(self.reference)
            advance(1, "")
            after = self.sample_and_score(policy)
            advance(2, "")
            kl = self.kl(policy, after.replies)
        metrics: Metrics = {"prompts": len(self.prompts), "replies": len(self.clusters), "kl": kl, "samples": []}
        for when, scored in {"before": before, "after": after}.items():
            metrics |= {f"{name}_{when}": value for name, value in self._describe(scored).items()}
            metrics["samples"] += [{"held_out": when} | row for row in scored.rows()]
        for name in self.judges:
            prefix = "" if name == "reward" else f"{name}_"
            metrics |= {prefix + figure: value for figure, value in self._wins(name, before, after).items()}
        return metrics

    def _describe(self, scored: ScoredReplies) -> Metrics:
        """Return the figures for one model's replies."""
        texts = [str(response.reply) for response in scored.replies.responses]
        metrics = {name: float(scores.mean()) for name, scores in scored.scores.items()}
        metrics["length"] = float(scored.lengths().mean())
        metrics["cut_off"] = 1 - statistics.fmean(scored.replies.ended())
        metrics["repetition"] = repetition(texts)
        metrics["diversity"] = diversity(texts)
        for name, judge in self.judges.items():  # --judge comes last, so its figure replaces --reward's
            if isinstance(judge, Rewards) and judge.sole_scorer and judge.sole_scorer.labelled:
                metrics["favourable"] = float((scored.scores[name] > 0).double().mean())
        return metrics

    def _wins(self, name: str, before: ScoredReplies, after: ScoredReplies) -> Metrics:
        """Return how often one judge prefers the trained model's reply, and how sure that is."""
        judge = self.judges[name]
        metrics: Metrics = {}
        if isinstance(judge, Rewards):
            gains = after.scores[name] - before.scores[name]
            metrics["gain_error"] = rl.standard_error(gains, self.clusters)
        else:
            pairs = list(zip(after.replies.responses, before.replies.responses, strict=True))
            gains = torch.tensor(judge(pairs), dtype=torch.float64) - 0.5
        wins = (gains.sign() + 1) / 2  # a tie is a half
        metrics["win_rate"] = float(wins.mean())
        metrics["win_rate_interval"] = rl.share_interval(wins, self.clusters)
        metrics["length_controlled_win_rate"] = length_controlled(wins, after.lengths() - before.lengths())
        return metrics
