"""Sampling replies to prompts, as ids for the engine and as text for rewards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import torch

from align import lm
from align.data import Prompt, Renderer
from align.records import Group, Ids, Response, last_said


@dataclass(frozen=True)
class Replies:
    groups: list[Group]
    responses: list[Response]  # group after group
    logp: torch.Tensor  # as the sampler saw them

    def ended(self) -> list[bool]:
        return [reply.ended for group in self.groups for reply in group.replies]

    def exact_logp(self, policy: lm.Model) -> torch.Tensor:
        """Return the log-probabilities as a training pass of the policy that sampled them would give them."""
        return self.logp if policy.samples_exactly else lm.infer(policy, self.groups, "logp").logp

    def rows(self, scores: Sequence[float | None]) -> list[dict[str, object]]:
        """Return a row of samples.jsonl for each reply."""
        return [
            {"prompt": last_said(r.example.prompt, "user"), "response": r.reply, "reward": score, "ended": ended}
            for r, score, ended in zip(self.responses, scores, self.ended(), strict=True)
        ]


def draw_replies(
    policy: lm.Model,
    renderer: Renderer,
    prompts: Sequence[Prompt],
    shape: tuple[int, int],
    key: tuple[int, str, int],
    first: int = 0,
    stop: Callable[[Ids], bool] | None = None,
) -> Replies:
    """Sample at the temperature of the policy's passes. `shape` is the replies to a prompt, and the most tokens in one.

    Draws are keyed by `key` (seed, purpose, step) and by each prompt's number, counted from `first`.
    """
    group_size, max_new_tokens = shape
    requests = [
        lm.Request(prompt.ids, lm.Key(*key, number, reply), max_new_tokens, stop or renderer.stop, policy.temperature)
        for number, prompt in enumerate(prompts, first)
        for reply in range(group_size)
    ]
    samples = lm.sample(policy, requests)
    replies = iter(samples.replies)
    groups = [Group(prompt.ids, tuple(islice(replies, group_size))) for prompt in prompts]
    responses = [
        renderer.response(prompt.example, prompt.ids, reply)
        for prompt, group in zip(prompts, groups, strict=True)
        for reply in group.replies
    ]
    return Replies(groups, responses, samples.logp)
