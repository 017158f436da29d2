"""Rendering examples for SFT."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from align.data.rendering.renderer import Renderer
from align.data.rendering.templates import ReplyText, is_trained
from align.data.skipped import BadRow
from align.options.shared import TemplateOptions
from align.records import Example, Group, Reply, as_messages

if TYPE_CHECKING:
    from align.stored.pretrained import Pretrained


class DemonstrationRenderer(Renderer):
    """The reply starts at the assistant's first trained turn, and a plain continuation ends with the stop token."""

    def __init__(self, pretrained: "Pretrained", options: TemplateOptions, all_turns: bool) -> None:
        super().__init__(pretrained, options)
        self.all_turns = all_turns

    def _encode(self, examples: Sequence[Example]) -> Iterator[Group | BadRow]:
        return super()._encode(list(map(_from_the_first_answer, examples)) if self.all_turns else examples)

    def _reply(self, example: Example, reply: ReplyText, ids: "array[int]") -> Reply:
        stop = self.tokenizer.eos_token_id
        if self.template.is_chat(example) or reply.tail is None or stop is None or stop in ids[-1:]:
            return super()._reply(example, reply, ids)
        return Reply(array("i", [*ids, stop]))


def _from_the_first_answer(example: Example) -> Example:
    turns = as_messages(example.prompt, "user")
    for place in range(1, len(turns)):
        if is_trained(turns[place]) and turns[place - 1]["role"] in ("user", "tool"):
            rest = tuple(turns[place:] + as_messages(reply, "assistant") for reply in example.replies)
            return replace(example, prompt=turns[:place], replies=rest)
    return example
