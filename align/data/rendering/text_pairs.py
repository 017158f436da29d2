"""Input for an encoder that scores a question and an answer as two texts, such as OpenAssistant's DeBERTa."""

from array import array
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from align.data.rendering.templates import Template
from align.data.rendering.tokenising import Tokenising
from align.records import Example, Group, Reply, Text, as_messages

if TYPE_CHECKING:
    from align.stored.pretrained import Pretrained


def reads_text_pairs(pretrained: "Pretrained", saved: Mapping[str, Any]) -> bool:
    """For an encoder with no chat template. `saved` is its align.json, which settles it if there is one.

    No config says how a model was fed. One output is the mark of a ranking loss, unless Transformers noted that it
    was fitted to scores, as the quality classifiers of single texts are.
    """
    if saved:
        return bool(saved.get("text_pairs"))
    config = pretrained.config
    return pretrained.is_classifier and config.num_labels == 1 and config.problem_type != "regression"


class TextPairs:
    """Gives the ids of `tokenizer(question, answer)`. The prompt is the first segment, and a reply the second."""

    def __init__(self, template: Template, ids: Tokenising, opening: "array[int]", closing: "array[int]") -> None:
        self.template, self.ids, self.opening, self.closing = template, ids, opening, closing
        size = len(ids(["a"])[0])
        pair = template.tokenizer("a", "a")["input_ids"]
        self.separator = array("i", pair[len(opening) + size : len(pair) - len(closing) - size])

    def group(self, example: Example) -> Group:
        question = self._text(example, example.prompt, "user")
        first, *seconds = self.ids([question, *(self._text(example, reply, "assistant") for reply in example.replies)])
        return Group(self.opening + first + self.separator, tuple(Reply(ids + self.closing) for ids in seconds))

    def _text(self, example: Example, text: Text, role: str) -> str:
        """A lone turn is its words, and anything more is in the plain format."""
        turns = as_messages(text, role)
        tools = example.columns.get("tools") or None if role == "user" else None
        if len(turns) == 1 and "tool_calls" not in turns[0] and not tools:
            return turns[0]["content"]
        form = self.template.turn_format(replace(example, prompt=turns))
        return form.conversation(turns, tools, False, False).removesuffix(self.template.tokenizer.eos_token or "")
