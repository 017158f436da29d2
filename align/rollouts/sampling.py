"""Sampling replies to prompts, as ids for the engine and as text for rewards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from align import lm
from align.data import Prompt, Renderer
from align.records import Group, Ids, Response, last_said
from align.system.seeds import generator


@dataclass(frozen=True)
class Replies:
    groups: list[Group]
    responses: list[Response]  # group after group
    logp: torch.Tensor  # as the sampler saw them

    def ended(self) -> list[bool]:
        return [reply.ended for group in self.groups for reply in group.replies]

    def exact_logp(self, policy: lm.Model) -> torch.Tensor:
        """As a training pass of the policy that sampled them would give them."""
        return self.logp if policy.samples_exactly else lm.infer(policy, self.groups, "logp").logp

    def rows(self, scores: Sequence[float | None]) -> list[dict[str, object]]:
        """For samples.jsonl."""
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
    """`shape` is the replies to a prompt and the most tokens in one.

    Draws are keyed by `key` (seed, purpose, step) and by each prompt's number, counted from `first`.
    """
    uniforms = [generator(*key, first + number).random(shape, dtype=np.float32) for number in range(len(prompts))]
    samples = lm.sample(
        policy, [prompt.ids for prompt in prompts], torch.from_numpy(np.stack(uniforms)), stop or renderer.stop
    )
    responses = [
        renderer.response(prompt.example, prompt.ids, reply)
        for prompt, group in zip(prompts, samples.groups, strict=True)
        for reply in group.replies
    ]
    return Replies(samples.groups, responses, samples.logp)
