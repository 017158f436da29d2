"""A reward model, or any other sequence classifier, as a reward. It reads text in its own template and tokenizer."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from align import lm
from align.data import Renderer, SkippedRows
from align.errors import UserError, suggest
from align.options.shared import TemplateOptions
from align.records import Example, Group, Reply, Response, by_prompt
from align.stored.pretrained import Pretrained
from align.system.hardware import Hardware
from align.system.terminal import say


class ModelReward:
    def __init__(
        self,
        pretrained: Pretrained,
        label: str | None,
        hardware: Hardware,
        trunk: lm.Trunk | None = None,
        template_date: str | None = None,
    ) -> None:
        """With a policy's `trunk`, a reward model that was trained as an adapter on those weights shares them."""
        self.pretrained = pretrained
        self.config = pretrained.config.get_text_config()
        self.name = Path(pretrained.name).name
        self.labelled = pretrained.config.num_labels > 1
        shared = None if trunk is None else lm.scorer_on(trunk, pretrained)
        self.model = shared or lm.load_scorer(pretrained, hardware)
        self.renderer = Renderer(pretrained, TemplateOptions(template_date=template_date), for_scorer=True)
        self.model.text_pairs = self.renderer.text_pairs is not None
        self.label = _label_index(pretrained, label) if self.labelled else 0
        self._told_of_cuts = False

    def check(self, examples: Iterable[Example]) -> None:
        """Refuse, before any long work, the prompts that its chat template cannot render."""
        if self.renderer.tokenizer.chat_template:
            skipped = SkippedRows()
            for example in examples:
                if problem := self.renderer.refusal(example):
                    skipped.add(problem, example.file, example.row)
            skipped.check(hint=f"{self.renderer.name} cannot score them.")

    def __call__(self, responses: Sequence[Response]) -> list[float]:
        groups = list(self._groups(responses))
        if not self._told_of_cuts and not all(reply.ended for group in groups for reply in group.replies):
            self._told_of_cuts = True
            say(f"{self.renderer.name} reads {self.renderer.context} tokens, so it scores some replies by their start.")
        return self.of_groups(groups).tolist()

    def of_groups(self, groups: Sequence[Group]) -> torch.Tensor:
        groups = [replace(group, replies=tuple(map(self._without_trailing_pads, group.replies))) for group in groups]
        order = sorted(range(len(groups)), key=lambda i: groups[i].length)  # less padding
        logits = lm.infer(self.model, [groups[i] for i in order], "scores").scores
        if not logits.isfinite().all():
            raise UserError(f"{self.renderer.name} gives scores that are not finite.")
        parts = self._reward(logits).cpu().split([len(groups[i].replies) for i in order])
        return torch.cat([part for _, part in sorted(zip(order, parts, strict=True))])

    def _groups(self, responses: Sequence[Response]) -> Iterator[Group]:
        """Replies share their prompt unless it must be shortened. Then each goes alone, and its score is its own."""
        runs = by_prompt(responses)
        examples = [replace(run[0].example, replies=tuple(response.reply for response in run)) for run in runs]
        context = self.renderer.context
        for example, whole in zip(examples, self.renderer.groups(examples, sys.maxsize), strict=True):
            fits = isinstance(whole, Group) and whole.length <= context
            apart = (replace(example, replies=(reply,)) for reply in example.replies)
            groups = [whole] if fits else self.renderer.groups(list(apart), context, keep_all=True)
            for group in groups:
                if not isinstance(group, Group):
                    raise UserError(f"{example.place}: {group}.")
                yield group

    def _without_trailing_pads(self, reply: Reply) -> Reply:
        """Cut a reply where a stock decoder's classifier reads it: at its last token that is not the pad token.

        The pad token is often also the stop token. An encoder, and align's own head, read the whole reply.
        """
        if self.model.head is None or self.pretrained.scores_with_own_head:
            return reply
        pad = getattr(self.config, "pad_token_id", None)
        end = len(reply.ids)
        while end and reply.ids[end - 1] == pad:
            end -= 1
        return replace(reply, ids=reply.ids[:end])

    def _reward(self, logits: torch.Tensor) -> torch.Tensor:
        """The one output, or the log-odds of the label."""
        if logits.shape[1] == 1 or self.config.problem_type in ("multi_label_classification", "regression"):
            return logits[:, self.label]
        others = [index for index in range(logits.shape[1]) if index != self.label]
        return logits[:, self.label] - logits[:, others].logsumexp(-1)


def _label_index(pretrained: Pretrained, label: str | None) -> int:
    names = {str(name).lower(): int(index) for index, name in pretrained.config.id2label.items()}
    listed = ", ".join(map(str, pretrained.config.id2label.values()))
    if label is None:
        if len(names) > 2:
            raise UserError(f"{pretrained.name} has the labels {listed}. Pick the good one with --reward-label.")
        return len(names) - 1
    known = {str(index): index for index in names.values()} | names
    if label.lower() not in known:
        raise UserError(f"{pretrained.name} has no label {label}. It has {listed}.{suggest(label.lower(), names)}")
    return known[label.lower()]
