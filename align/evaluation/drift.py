"""How far a policy has moved from its starting model on text that has nothing to do with its task.

The text is `general_conversations.jsonl`: short questions and their answers, which a language model wrote for align.
Most have a `key`, a pattern for the words that a right answer holds. Nothing is drawn at random, so the figures have
no sampling noise.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files

from align import lm, rl
from align.data import Prompt, Renderer
from align.records import Example, Group, Metrics, last_said
from align.rollouts.metrics import by_token
from align.rollouts.sampling import Replies, draw_replies

MOVED_MOST = 3  # conversations that are shown
MOST_TOKENS = 32  # in a model's own answer


def measure_drift(policy: lm.Model, reference: lm.Model, renderer: Renderer) -> Metrics:
    """Return the drift, each model's loss on the answers, and as `samples` the conversations that moved most.

    Drift is the mean of |log π - log π_ref| over the answers' tokens. It does not say whether that is for the worse:
    a model that has learnt to be brief finds these answers likelier, whatever else it has lost. So a chat model also
    gets `forgetting`, the mean of log π_ref - log π over the answers that it used to give itself. A new manner
    of speaking raises both, so its likeliest answers are also marked right or wrong.
    """
    conversations = _general_conversations(renderer)
    if not conversations:
        return {}
    groups = [group for _, group in conversations]
    prompts = [Prompt(example, group.prompt) for example, group in conversations]
    before, after = _read(reference, groups), _read(policy, groups)
    mask = after.mask
    log_ratios = after.logp - before.logp
    metrics: Metrics = {
        "drift": float(rl.masked_mean(log_ratios.abs(), mask)),
        "general_loss_before": -float(rl.masked_mean(before.logp, mask)),
        "general_loss_after": -float(rl.masked_mean(after.logp, mask)),
    }

    former = _likeliest_answers(reference, renderer, prompts)
    answers = _likeliest_answers(policy, renderer, prompts)
    if renderer.template.is_chat(prompts[0].example):
        then, now = _read(reference, former.groups), _read(policy, former.groups)
        metrics["forgetting"] = float(rl.masked_mean(then.logp - now.logp, then.mask))
        metrics |= _right_answers(_marks(prompts, former), _marks(prompts, answers))

    drifts = log_ratios.abs().sum(1) / mask.sum(1)
    moved_most = drifts.argsort(descending=True, stable=True)[:MOVED_MOST].tolist()
    samples = []
    for row in moved_most:
        example, group = conversations[row]
        tokens = renderer.pieces(group.replies[0].ids)
        sample = {"drift": float(drifts[row]), "prompt": example.prompt, "response": example.replies[0]}
        sample |= {"before": former.responses[row].reply, "after": answers.responses[row].reply}
        sample |= {"before_ended": former.ended()[row], "after_ended": answers.ended()[row]}
        samples.append(sample | {"tokens": tokens, "kl": by_token(log_ratios[row], tokens)})
    return metrics | {"samples": samples}


def _marks(prompts: list[Prompt], answers: Replies) -> list[bool]:
    """Return whether each answer to a question that has a key is right."""
    keys = (prompt.example.columns["key"] for prompt in prompts)
    return [
        bool(re.search(rf"\b({key})\b", last_said(answer.reply, "assistant"), re.IGNORECASE))
        for key, answer in zip(keys, answers.responses, strict=True)
        if key is not None
    ]


def _right_answers(before: list[bool], after: list[bool]) -> Metrics:
    return {
        "general_questions": len(before),
        "general_right_before": sum(before),
        "general_right_after": sum(after),
        "general_lost": sum(then and not now for then, now in zip(before, after, strict=True)),
    }


def _general_conversations(renderer: Renderer) -> list[tuple[Example, Group]]:
    """Return those that the model can read, as text and as ids. Without a chat template, answer follows question."""
    lines = (files("align.evaluation") / "general_conversations.jsonl").read_text(encoding="utf-8").splitlines()
    rows = map(json.loads, lines)
    examples = [Example(row["prompt"], (row["response"],), columns={"key": row.get("key")}) for row in rows]
    rendered = zip(examples, renderer.groups(examples, renderer.context), strict=True)
    return [(example, group) for example, group in rendered if isinstance(group, Group)]


def _read(model: lm.Model, groups: list[Group]) -> lm.Outputs:
    with _at_temperature(model, 1.0):
        return lm.infer(model, groups, "logp")


def _likeliest_answers(model: lm.Model, renderer: Renderer, prompts: list[Prompt]) -> Replies:
    room = min(MOST_TOKENS, renderer.context - max(len(prompt.ids) for prompt in prompts))
    with _at_temperature(model, 0.0):
        return draw_replies(model, renderer, prompts, (1, room), (0, "drift", 0))


@contextmanager
def _at_temperature(model: lm.Model, temperature: float) -> Iterator[None]:
    own = model.temperature
    model.temperature = temperature
    try:
        yield
    finally:
        model.temperature = own
