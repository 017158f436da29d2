"""Rendering examples for SFT."""

from array import array
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from align.data.rendering.encoding import Encoder
from align.data.rendering.renderer import Renderer
from align.data.rendering.templates import ReplyText, Template, is_trained
from align.options.shared import TemplateOptions
from align.records import Example, Reply, as_messages

if TYPE_CHECKING:
    from align.stored.pretrained import Pretrained


class DemonstrationRenderer(Renderer):
    """Renders replies to imitate. With `all_turns`, the assistant's earlier turns are trained too."""

    def __init__(self, pretrained: "Pretrained", options: TemplateOptions, all_turns: bool) -> None:
        self.all_turns = all_turns
        super().__init__(pretrained, options)

    def _new_encoder(self) -> Encoder:
        return _DemonstrationEncoder(self.template, self.stop_ids, self.all_turns)


class _DemonstrationEncoder(Encoder):
    def __init__(self, template: Template, stop_ids: Collection[int], all_turns: bool) -> None:
        super().__init__(template, stop_ids, for_scorer=False)
        self.all_turns = all_turns

    def as_trained(self, example: Example) -> Example:
        """With `all_turns`, move the start of the reply back to the assistant's first trained turn."""
        if not self.all_turns:
            return example
        turns = as_messages(example.prompt, "user")
        for index in range(1, len(turns)):
            if is_trained(turns[index]) and turns[index - 1]["role"] in ("user", "tool"):
                replies = tuple(turns[index:] + as_messages(reply, "assistant") for reply in example.replies)
                return replace(example, prompt=turns[:index], replies=replies)
        return example

    def _reply(self, example: Example, reply: ReplyText, ids: "array[int]") -> Reply:
        """End a plain continuation with the stop token, so that the model learns to stop."""
        stop = self.tokenizer.eos_token_id
        if self.template.is_chat(example) or reply.tail is None or stop is None or stop in ids[-1:]:
            return super()._reply(example, reply, ids)
        return Reply(array("i", [*ids, stop]))
