"""The commands that turn rows into rows: sample, pairs and score. Each returns its rows, and writes them to --to."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from typing import Any

from align import data, lm
from align.commands.output import check_output, write_rows
from align.data.export import text_fields
from align.errors import UserError
from align.options import PairsOptions, SampleOptions, ScoreOptions, resolve
from align.options.shared import SamplingOptions
from align.records import Response
from align.rewards import PairwiseJudge, Rewards, load_any_judges, load_judges
from align.rollouts.sampling import draw_replies
from align.stored.pretrained import Pretrained
from align.system.hardware import Hardware
from align.system.terminal import progress, say

CHUNK = 256  # replies between reports of progress

Rows = list[dict[str, Any]]


def sample(**given: Any) -> Rows:
    """Return rows of `prompt` and `response`, with each prompt's other columns. See `align.options.SampleOptions`."""
    options = resolve(SampleOptions, given)
    check_output(options)
    sampler = _Sampler(options, distinct_prompts=False)
    rows = []
    reward = load_judges(options, sampler.hardware, sampler.examples).get("reward")
    for responses in sampler.chunks(options.group_size * options.best_of):
        scores = reward(responses).earned() if reward else [None] * len(responses)
        ranking = [-math.inf if score is None else score for score in scores]
        for start in range(0, len(responses), options.best_of):
            best = max(range(start, start + options.best_of), key=ranking.__getitem__)
            row: dict[str, Any] = {"prompt": responses[best].example.prompt, "response": responses[best].reply}
            if reward:
                row["score"] = scores[best]
            rows.append(sampler.with_columns(row, responses[best]))
    write_rows(options, rows)
    return rows


def make_pairs(**given: Any) -> Rows:
    """Return labelled rows of `prompt`, `chosen` and `rejected`. See `align.options.PairsOptions`."""
    options = resolve(PairsOptions, given)
    check_output(options)
    sampler = _Sampler(options, distinct_prompts=True)
    rows = []
    ties = 0
    (judge,) = load_any_judges(options, sampler.hardware, sampler.examples).values()
    for responses in sampler.chunks(options.group_size):
        starts = range(0, len(responses), options.group_size)
        pairs = [pair for start in starts for pair in combinations(range(start, start + options.group_size), 2)]
        for chosen, rejected, label in _labelled(judge, responses, pairs):
            if label is None or chosen.reply == rejected.reply:
                ties += 1
                continue
            row = text_fields(
                chosen.example.prompt, sampler.conversational, chosen=chosen.reply, rejected=rejected.reply
            )
            rows.append(sampler.with_columns(row | label, chosen, "probability", "margin"))
    if not rows:
        raise UserError("The judge told no two replies to a prompt apart, so there are no pairs.")
    if ties:
        say(f"Left out {ties:,} of {ties + len(rows):,} pairs, whose replies tied or had no score.")
    write_rows(options, rows)
    return rows


def _labelled(
    judge: Rewards | PairwiseJudge, responses: Sequence[Response], pairs: Sequence[tuple[int, int]]
) -> Iterator[tuple[Response, Response, dict[str, float] | None]]:
    """Yield each pair's winner and loser, and the columns that say by how much, or None if it is undecided."""
    if isinstance(judge, PairwiseJudge):
        sides = [(responses[first], responses[second]) for first, second in pairs]
        for (first, second), chance in zip(sides, judge(sides), strict=True):
            label = None if chance == 0.5 else {"probability": max(chance, 1 - chance)}
            winner, loser = (first, second) if chance > 0.5 else (second, first)
            yield winner, loser, label
        return
    judged = judge(responses)
    scores = judged.totals
    for pair in pairs:
        low, high = sorted(pair, key=scores.__getitem__)
        label = {"chosen_score": scores[high], "rejected_score": scores[low]}
        if judge.sole_scorer:  # its scores are log-odds, so they say how sure the label is
            label["probability"] = 1 / (1 + math.exp(scores[low] - scores[high]))
        is_decided = scores[high] > scores[low] and judged.unscored.isdisjoint(pair)
        yield responses[high], responses[low], label if is_decided else None


def score(**given: Any) -> Rows:
    """Return the rows with `score`, `chosen_score` and `rejected_score`, or `scores`.

    See `align.options.ScoreOptions`.
    """
    options = resolve(ScoreOptions, given)
    check_output(options)
    skipped = data.SkippedRows(options.skip_bad_rows)
    found = data.read(options.data, options, "replies", skipped)
    skipped.report()
    reward = load_judges(options, Hardware.of(options), found.examples)["reward"]
    for function in reward.functions:
        name = "completion_ids" if function.names & {"completions", "completion_ids"} else "tokens"
        if function.needs(name):
            raise UserError(f"--reward asks for {name}, which only a sampled reply has.")
    responses = [Response(example, reply) for example in found.examples for reply in example.replies]
    scores = []
    with progress("score", len(responses)) as advance:
        for start in range(0, len(responses), CHUNK):
            scores += reward(responses[start : start + CHUNK]).earned()
            advance(len(scores), "")
    rows = []
    remaining = iter(scores)
    for example, original in zip(found.examples, found.originals, strict=True):
        own = list(islice(remaining, len(example.replies)))
        rows.append({**original, **_score_columns(found.layouts[example.file].kind, own)})
    write_rows(options, rows)
    return rows


def _score_columns(layout_kind: str, scores: list[float | None]) -> dict[str, Any]:
    if layout_kind in ("ranked", "scored list"):
        return {"scores": scores}
    names = {"pair": ("chosen_score", "rejected_score"), "verdict": ("first_score", "second_score")}
    return dict(zip(names.get(layout_kind, ["score"]), scores, strict=True))


class _Sampler:
    """The prompts of --data, and replies to them from --model."""

    def __init__(self, options: SamplingOptions, distinct_prompts: bool) -> None:
        self.options = options
        self.hardware = Hardware.of(options)
        self.pretrained = Pretrained.find(options.model, options.trust_remote_code)
        self.renderer = data.Renderer(self.pretrained, options)
        skipped = data.SkippedRows(options.skip_bad_rows)
        found = data.read(options.data, options, "prompts", skipped)
        self._layouts = found.layouts
        examples = data.distinct_prompts(found.examples, skipped) if distinct_prompts else found.examples
        self.prompts = data.prompts(examples, self.renderer, options, skipped)
        data.require_rows(self.prompts, options.data, skipped)
        self.examples = [prompt.example for prompt in self.prompts]
        self.conversational = any(not isinstance(example.prompt, str) for example in self.examples)

    def with_columns(self, row: dict[str, Any], response: Response, *taken: str) -> dict[str, Any]:
        """Add the prompt's other columns, apart from a mark or a score that was given to its earlier reply."""
        used = self._layouts[response.example.file].columns()
        left_out = (*row, *taken, used.get("label"), used.get("score"))
        return row | {name: value for name, value in response.example.columns.items() if name not in left_out}

    def chunks(self, replies: int) -> Iterator[list[Response]]:
        """Yield this many replies to each prompt, a few prompts at a time."""
        options = self.options
        policy = lm.load_policy(self.pretrained, self.hardware)
        policy.temperature = options.temperature
        size = max(1, CHUNK // replies)
        shape = (replies, options.max_new_tokens)
        with progress(options.command, len(self.prompts)) as advance:
            for start in range(0, len(self.prompts), size):
                prompts = self.prompts[start : start + size]
                yield draw_replies(policy, self.renderer, prompts, shape, (options.seed, "sample", 0), start).responses
                advance(start + len(prompts), "")
