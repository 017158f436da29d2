"""A survey of a dataset: what a user should know before spending an hour on it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np

from align.data.demonstrations import demonstrations, to_imitate
from align.data.layouts.conversations import with_default_system
from align.data.layouts.gathering import digest
from align.data.layouts.layout import Layout
from align.data.layouts.verdicts import TIE
from align.data.prepare import nothing_to_compare, usable
from align.data.reading import read
from align.data.rendering.imitation import DemonstrationRenderer
from align.data.rendering.renderer import Renderer
from align.data.skipped import Places, SkippedRows, Unusable, name_rows, plural
from align.options import DataOptions
from align.records import Example, Group, Message, Text, as_messages

PERCENTILES = (5, 50, 95, 100)
LISTED = 20  # rows named for each finding
SHOWN = 700  # characters of each text in the example, or of each stretch of it that is trained or not


@dataclass
class DataReport:
    """Pairs are counted as they were read, before any row is left out."""

    layouts: dict[str, str]  # by file
    rows: int
    prompts: int = 0  # distinct ones
    usable: int = 0  # examples
    pairs: int = 0
    first_wins: int = 0  # the earlier of the two replies in its row; in a table of pairs, `chosen`
    second_wins: int = 0
    ties: int = 0
    soft_labels: int = 0  # wins that are less than certain
    margins: int = 0
    longer_wins: float | None = None  # of the pairs with a winner and replies of unequal length
    unit: str = "characters"
    lengths: dict[str, list[int]] = field(default_factory=dict)  # at PERCENTILES
    left_out: dict[str, Places] = field(default_factory=dict)  # by reason
    duplicates: Places = field(default_factory=list)  # rows that repeat an earlier one's prompt and replies
    contradictions: Places = field(default_factory=list)  # rows that give an earlier one's pair the other winner
    empty_replies: Places = field(default_factory=list)
    cut_replies: Places = field(default_factory=list)
    example: str = ""

    def __str__(self) -> str:
        lines = [f"{file}: {layout}" for file, layout in self.layouts.items()]
        lines.append(
            ", ".join(map(plural, (self.rows, self.prompts, self.usable), ("row", "distinct prompt", "usable example")))
        )
        if self.pairs:
            lines.append(
                f"{plural(self.pairs, 'pair')}: the first reply wins {self.first_wins:,}, "
                f"the second {self.second_wins:,}, and {self.ties:,} tie. "
                f"{self.soft_labels:,} have a soft label, and {self.margins:,} a margin."
            )
        if self.longer_wins is not None:
            lines.append(f"The longer reply wins {self.longer_wins:.1%} of the time.")
        if self.lengths:
            lines += [
                "",
                f"{'Length in ' + self.unit:22}" + "".join(f"{h:>9}" for h in ("5%", "median", "95%", "most")),
            ]
            lines += [f"  {name:20}" + "".join(f"{size:>9,}" for size in sizes) for name, sizes in self.lengths.items()]
        kept = {
            "repeating an earlier row's prompt and replies": self.duplicates,
            "contradicting an earlier row's winner": self.contradictions,
            "with an empty reply": self.empty_replies,
            "with a reply cut at its end to fit": self.cut_replies,
        }
        for title, findings in (("Left out", self.left_out), ("Worth a look", kept)):
            found = [
                f"  {plural(len(places), 'row')}, {what}: {name_rows(places, LISTED, len(self.layouts) > 1)}"
                for what, places in findings.items()
                if places
            ]
            lines += ["", f"{title}:" if found else f"{title}: nothing", *found]
        return "\n".join([*lines, "", self.example]).rstrip()


def survey(options: DataOptions) -> tuple[DataReport, list[Example]]:
    """The report, and the examples that are not left out: of demonstrations by SFT, and of preferences by DPO."""
    skipped, model = SkippedRows(options.skip_bad_rows), _Model(options) if options.model else None
    data = read(options.data, options, "anything", skipped)
    report = DataReport({file: _described(layout) for file, layout in data.layouts.items()}, data.rows)
    report.unit = "tokens" if model else "characters"
    _count(report, data.examples)
    examples: list[Example] = []
    sizes: list[tuple[int, list[int]]] = []
    for file, rows in groupby(data.examples, key=lambda example: example.file):
        candidates = [with_default_system(example, options.system) for example in rows]
        imitated = _is_for_imitation(data.layouts[file], candidates)
        if data.layouts[file].compares and not imitated:
            candidates = _with_a_difference(candidates, skipped)
        if model is None:
            kept = to_imitate(candidates, options.all_turns, skipped) if imitated else candidates
            examples += kept
            sizes += [(_characters(each.prompt), [_characters(reply) for reply in each.replies]) for each in kept]
            if kept and not report.example:
                report.example = _as_read(kept[0])
            continue
        renderer = model.for_demonstrations if imitated else model.for_preferences
        for comparison in (
            demonstrations(candidates, model.for_demonstrations, options.max_length, skipped)
            if imitated
            else usable(candidates, renderer, options.max_length, skipped)
        ):
            example, group = comparison.example, comparison.group
            examples.append(example)
            sizes.append((len(group.prompt), [len(reply.ids) for reply in group.replies]))
            report.example = report.example or _as_rendered(example, group, renderer)
            report.cut_replies += [(example.file, example.row)] * (not all(reply.ended for reply in group.replies))
    skipped.check()
    report.usable, report.left_out = len(examples), skipped.reasons()
    _measure(report, examples, sizes)
    return report, examples


class _Model:
    """The trainers' own renderers for --model. Each loads a tokenizer, so it is made only if the data needs it."""

    def __init__(self, options: DataOptions) -> None:
        from align.stored.pretrained import Pretrained

        self.options = options
        self.pretrained = Pretrained.find(str(options.model), options.trust_remote_code)

    @cached_property
    def for_preferences(self) -> Renderer:
        return Renderer(self.pretrained, self.options)

    @cached_property
    def for_demonstrations(self) -> DemonstrationRenderer:
        return DemonstrationRenderer(self.pretrained, self.options, self.options.all_turns)


def _is_for_imitation(layout: Layout, examples: Sequence[Example]) -> bool:
    """Whether a file has replies, but no two of them to compare."""
    return layout.kind != "prompt" and not any(example.preferences for example in examples)


def _with_a_difference(examples: Sequence[Example], skipped: SkippedRows) -> list[Example]:
    kept = []
    for example in examples:
        if reason := nothing_to_compare(example):
            skipped.add(Unusable(reason), example.file, example.row)
        else:
            kept.append(example)
    return kept


def _described(layout: Layout) -> str:
    named = [role if role == column else f"{role}={column}" for role, column in layout.columns().items()]
    return f"{layout.name} ({', '.join(named)})"


def _count(report: DataReport, examples: Sequence[Example]) -> None:
    prompts, seen, winners = set[bytes](), set[int](), set[int]()
    outcomes: Counter[str] = Counter()
    for example in examples:
        place, prompt = (example.file, example.row), digest(example.prompt, "user")
        replies = [digest(reply, "assistant") for reply in example.replies]
        prompts.add(prompt)
        if (whole := hash((prompt, *replies))) in seen:
            report.duplicates.append(place)
        seen.add(whole)
        if any(
            not any(t["content"].strip() or t.get("tool_calls") for t in as_messages(r, "assistant"))
            for r in example.replies
        ):
            report.empty_replies.append(place)
        wins = []
        for chosen, rejected, probability, margin in example.preferences:
            if probability < TIE:
                chosen, rejected = rejected, chosen
            outcomes["tie" if probability == TIE else "first" if chosen < rejected else "second"] += 1
            report.soft_labels += probability not in (0, TIE, 1)
            report.margins += margin != 0
            if probability != TIE and replies[chosen] != replies[rejected]:
                wins.append((replies[chosen], replies[rejected]))
        if any(hash((prompt, loser, winner)) in winners for winner, loser in wins):
            report.contradictions.append(place)
        winners.update(hash((prompt, *win)) for win in wins)
    report.prompts, report.pairs = len(prompts), outcomes.total()
    report.first_wins, report.second_wins, report.ties = outcomes["first"], outcomes["second"], outcomes["tie"]


def _measure(report: DataReport, examples: Sequence[Example], sizes: Sequence[tuple[int, list[int]]]) -> None:
    columns = {
        "prompts": [prompt for prompt, _ in sizes],
        "replies": [size for _, replies in sizes for size in replies],
    }
    report.lengths = {
        name: [int(size) for size in np.percentile(column, PERCENTILES, method="nearest")]
        for name, column in columns.items()
        if column
    }
    leads = [
        (replies[p.chosen] - replies[p.rejected]) * (p.probability - TIE)
        for example, (_, replies) in zip(examples, sizes, strict=True)
        for p in example.preferences
    ]
    decided = [lead > 0 for lead in leads if lead]
    report.longer_wins = sum(decided) / len(decided) if decided else None


def _characters(text: Text) -> int:
    return sum(len(turn["content"]) for turn in as_messages(text, "user"))


def _titled(example: Example, prompt: str, replies: Sequence[str], heading: str) -> str:
    titles = [f"reply {number}" for number in range(1, len(replies) + 1)]
    if len(example.preferences) == 1 and (only := example.preferences[0]).probability > TIE:
        titles[only.chosen], titles[only.rejected] = "chosen", "rejected"
    parts = [heading]
    for title, text in zip(["prompt", *titles], [prompt, *replies], strict=True):
        parts += [f"--- {title}", text]
    return "\n".join(parts)


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN else f"{text[: SHOWN // 2]} [...] {text[-SHOWN // 2 :]}"


def _as_read(example: Example) -> str:
    prompt, *replies = (
        _shortened(text if isinstance(text, str) else "\n".join(map(_turn_as_read, text)))
        for text in (example.prompt, *example.replies)
    )
    return _titled(example, prompt, replies, f"Row {example.row}, as read:")


def _turn_as_read(turn: Message) -> str:
    speaker = f"{turn['role']} (not trained)" if "weight" in turn else turn["role"]
    return f"{speaker}: {turn['content']}{turn.get('tool_calls', '')}"


def _as_rendered(example: Example, group: Group, renderer: Renderer) -> str:
    replies = []
    for reply in group.replies:
        runs = groupby(zip(reply.ids, reply.trained or [1] * len(reply.ids), strict=True), key=lambda pair: pair[1])
        texts = [(trained, _shortened(renderer.text([token for token, _ in run]))) for trained, run in runs]
        replies.append("".join(f"«{text}»" if trained else text for trained, text in texts))
    heading = f"Row {example.row}, as {renderer.name} reads it, with «trained tokens» marked:"
    return _titled(example, _shortened(renderer.text(group.prompt)), replies, heading)
