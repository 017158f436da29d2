"""A trained policy against the model that it started as, on held-out prompts."""

from collections.abc import Sequence

import torch

from align import lm
from align.data import Prompt, Renderer
from align.evaluation.replies import draw_replies
from align.options import PPOOptions
from align.records import Metrics
from align.rewards import Reward
from align.terminal import progress

MOST_REPLIES = 4  # to one prompt: more tell little that is new


def compare_policies(
    policy: lm.Model,
    reference: lm.Model,
    renderer: Renderer,
    reward: Reward,
    prompts: Sequence[Prompt],
    options: PPOOptions,
) -> Metrics:
    """Both models get the same random numbers, so a reply changes only where training changed the model."""
    prompts = prompts[: options.eval_size]
    shape = min(options.eval_size // len(prompts), MOST_REPLIES), options.max_new_tokens
    metrics: Metrics = {"prompts": len(prompts), "replies": len(prompts) * shape[0], "samples": []}
    scores = {}
    with progress("evaluate", 3, transient=True) as advance:
        for done, (when, model) in enumerate({"before": reference, "after": policy}.items(), 1):
            replies = draw_replies(model, renderer, prompts, shape, (options.seed, "evaluation", 0))
            raw = reward(replies.responses)
            scores[when] = torch.tensor(raw, dtype=torch.float64)
            metrics[f"reward_{when}"] = float(scores[when].mean())
            metrics[f"length_{when}"] = sum(len(response.tokens) for response in replies.responses) / len(raw)
            metrics["samples"] += [{"held_out": when} | row for row in replies.rows(raw)]
            advance(done, "")
        logp = replies.logp if policy.samples_exactly else lm.infer(policy, replies.groups, "logp").logp
        kl = (logp - lm.infer(reference, replies.groups, "logp").logp).sum(1)
    gains = scores["after"] - scores["before"]
    by_prompt = gains.view(len(prompts), -1).mean(1)
    error = float(by_prompt.std() / len(prompts) ** 0.5) if len(prompts) > 1 else None
    return metrics | {"gain_error": error, "kl": float(kl.mean()), "win_rate": float((gains.sign().mean() + 1) / 2)}
