"""How well a reward model orders held-out pairs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from align import rl
from align.data import Comparison
from align.evaluation.pairs import PairBatch, PairLoss
from align.records import Group, Metrics, Text, as_messages, last_said
from align.system.terminal import progress

CHUNK = 32  # comparisons between reports of progress
BINS = 5  # of confidence, from 0.5 to 1
MISTAKES = 8


def judge_reward_model(
    score: Callable[[list[Group]], Tensor], comparisons: Sequence[Comparison], loss: PairLoss = rl.bradley_terry
) -> Metrics:
    """`score` gives one number for each reply of some groups."""
    batch, parts = PairBatch.of(comparisons, torch.device("cpu")), []
    with progress("evaluate", len(batch.groups), transient=True) as advance:
        for start in range(0, len(batch.groups), CHUNK):
            parts.append(score(batch.groups[start : start + CHUNK]).cpu())
            advance(min(start + CHUNK, len(batch.groups)), "")
    return _figures(comparisons, batch, torch.cat(parts), loss)


def _figures(comparisons: Sequence[Comparison], batch: PairBatch, scores: Tensor, loss: PairLoss) -> Metrics:
    """Ties count in the loss alone."""
    metrics: Metrics = {"pairs": len(batch.label), "accuracy": batch.accuracy(scores), "samples": []}
    losses = batch.losses(loss, scores, slice(0, len(scores)))
    prompts = torch.tensor([hash(tuple(c.group.prompt)) for c in comparisons for _ in c.preferences])
    metrics |= {"loss": float(losses.mean()), "loss_error": rl.standard_error(losses, prompts) or 0.0}
    if metrics["accuracy"] is None:
        return metrics
    lengths = torch.tensor([len(reply.ids) for group in batch.groups for reply in group.replies])
    right, shorter_wins = (batch.leads(scores).sign() + 1) / 2, batch.leads(lengths) < 0
    prompts = prompts[batch.label != 0.5]
    return metrics | {
        "accuracy_interval": rl.share_interval(right, prompts if len(prompts.unique()) > 1 else range(len(prompts))),
        "longer_reply_accuracy": batch.accuracy(lengths),
        "shorter_wins_pairs": int(shorter_wins.sum()),
        "shorter_wins_accuracy": float(right[shorter_wins].mean()) if shorter_wins.any() else None,
        **_calibration(batch.leads(scores), (batch.label[batch.label != 0.5] - 0.5).abs() + 0.5),
        "samples": _worst_mistakes(comparisons, batch, scores),
    }


def _calibration(leads: Tensor, labels: Tensor) -> Metrics:
    """When the model gives its favourite this chance of winning, how often does it win?"""
    confidence, observed = leads.abs().sigmoid(), 0.5 + leads.sign() * (labels - 0.5)
    bins = ((confidence - 0.5) * 2 * BINS).long().clamp(max=BINS - 1)
    table = [
        {
            "confidence": float(confidence[inside].mean()),
            "accuracy": float(observed[inside].mean()),
            "pairs": int(inside.sum()),
        }
        for inside in (bins == index for index in bins.unique())
    ]
    error = sum(row["pairs"] * abs(row["confidence"] - row["accuracy"]) for row in table) / len(leads)
    return {"calibration_error": error, "calibration": table}


def _worst_mistakes(comparisons: Sequence[Comparison], batch: PairBatch, scores: Tensor) -> list[Metrics]:
    texts = [text for comparison in comparisons for text in comparison.pair_texts()]
    leads = batch.all_leads(scores)
    rows = []
    for pair in leads.argsort(stable=True)[:MISTAKES].tolist():
        prompt, *sides = texts[pair]
        chosen, rejected = map(_said, sides if batch.label[pair] > 0.5 else sides[::-1])
        if leads[pair] < 0:
            rows.append(
                {
                    "mistake": float(-leads[pair]),
                    "prompt": last_said(prompt, "user"),
                    "chosen": chosen,
                    "rejected": rejected,
                }
            )
    return rows


def _said(reply: Text) -> str:
    return "\n\n".join(turn["content"] for turn in as_messages(reply, "assistant"))
