"""The commands that turn rows into rows: sample, pairs and score. Each returns its rows, and writes them to --to."""

import math
from collections.abc import Iterator
from itertools import combinations, islice
from typing import Any

from align import data, lm
from align.commands.output import check_output, write_rows
from align.data.export import text_fields
from align.errors import UserError
from align.evaluation import draw_replies
from align.functions import refuse_unused
from align.hardware import Hardware
from align.options import PairsOptions, SampleOptions, ScoreOptions, resolve
from align.options.shared import Sampling
from align.pretrained import Pretrained
from align.records import Example, Response
from align.rewards import ModelReward, Reward, load_reward
from align.terminal import progress, say

CHUNK = 256  # replies between reports of progress

Rows = list[dict[str, Any]]


def sample(**given: Any) -> Rows:
    """Rows of `prompt` and `response`, with the other columns of each prompt. See `align.options.SampleOptions`."""
    options = resolve(SampleOptions, given)
    check_output(options)
    sampler = _Sampler(options, once_each=False)
    rows = [
        {"prompt": r.example.prompt, "response": r.reply} | _other_columns(r, "response")
        for responses in sampler.chunks()
        for r in responses
    ]
    write_rows(options, rows)
    return rows


def make_pairs(**given: Any) -> Rows:
    """Rows of `prompt`, `chosen` and `rejected`, labelled by `reward`. See `align.options.PairsOptions`."""
    options = resolve(PairsOptions, given)
    check_output(options)
    sampler = _Sampler(options, once_each=True)
    reward = _checked_reward(options, [prompt.example for prompt in sampler.prompts])
    rows, ties = [], 0
    for responses in sampler.chunks():
        scored = iter(zip(reward(responses), responses, strict=True))
        while group := list(islice(scored, options.group_size)):
            for pair in combinations(group, 2):
                (low, rejected), (high, chosen) = sorted(pair, key=lambda item: item[0])
                if high == low or chosen.reply == rejected.reply:
                    ties += 1
                    continue
                row = text_fields(
                    chosen.example.prompt, sampler.conversational, chosen=chosen.reply, rejected=rejected.reply
                )
                row |= {"chosen_score": high, "rejected_score": low}
                if isinstance(reward, ModelReward):  # its scores are log-odds, so they say how sure the label is
                    row["probability"] = 1 / (1 + math.exp(low - high))
                rows.append(row | _other_columns(chosen, *row, "probability", "margin"))
    if not rows:
        raise UserError("The judge told no two replies to a prompt apart, so there are no pairs.")
    if ties:
        say(f"Left out {ties:,} of {ties + len(rows):,} pairs, whose replies tied.")
    write_rows(options, rows)
    return rows


def score(**given: Any) -> Rows:
    """The rows as they were, with `score`, `chosen_score` and `rejected_score`, or `scores`. See `ScoreOptions`."""
    options = resolve(ScoreOptions, given)
    check_output(options)
    ledger = data.Ledger(options.skip_bad_rows)
    found = data.read(options.data, options, "replies", ledger)
    ledger.settle()
    reward = _checked_reward(options, found.examples)
    if any(function.needs("tokens") for function in reward.functions):
        raise UserError("--reward asks for tokens, which only a sampled reply has.")
    responses, scores = [Response(example, reply) for example in found.examples for reply in example.replies], []
    with progress("score", len(responses)) as advance:
        for start in range(0, len(responses), CHUNK):
            scores += reward(responses[start : start + CHUNK])
            advance(len(scores), "")
    rows, remaining = [], iter(scores)
    for example, original in zip(found.examples, found.originals, strict=True):
        own = list(islice(remaining, len(example.replies)))
        kind = found.layouts[example.file].kind
        names = {"pair": ("chosen_score", "rejected_score"), "verdict": ("first_score", "second_score")}.get(
            kind, ("score",)
        )
        rows.append(
            {
                **original,
                **({"scores": own} if kind in ("ranked", "scored list") else dict(zip(names, own, strict=True))),
            }
        )
    write_rows(options, rows)
    return rows


def _checked_reward(options: PairsOptions | ScoreOptions, examples: list[Example]) -> Reward:
    reward = load_reward(options)
    refuse_unused(options.settings, reward.functions)
    reward.check(examples)
    return reward


def _other_columns(response: Response, *taken: str) -> dict[str, Any]:
    return {name: value for name, value in response.example.columns.items() if name not in taken}


class _Sampler:
    def __init__(self, options: Sampling, once_each: bool) -> None:
        self.options, self.hardware, self.pretrained = (
            options,
            Hardware.of(options),
            Pretrained.find(options.model, options.trust_remote_code),
        )
        self.renderer, ledger = data.Renderer(self.pretrained, options), data.Ledger(options.skip_bad_rows)
        examples = data.read(options.data, options, "prompts", ledger).examples
        self.prompts = data.prompts(
            data.distinct(examples, ledger) if once_each else examples, self.renderer, options, ledger
        )
        data.require(self.prompts, options.data, ledger)
        self.conversational = any(not isinstance(prompt.example.prompt, str) for prompt in self.prompts)

    def chunks(self) -> Iterator[list[Response]]:
        options, policy = self.options, lm.load_policy(self.pretrained, self.hardware)
        policy.temperature = options.temperature
        size, shape = max(1, CHUNK // options.group_size), (options.group_size, options.max_new_tokens)
        with progress(options.command, len(self.prompts)) as advance:
            for start in range(0, len(self.prompts), size):
                prompts = self.prompts[start : start + size]
                yield draw_replies(policy, self.renderer, prompts, shape, (options.seed, "sample", 0), start).responses
                advance(start + len(prompts), "")
