"""Input for an encoder that scores a question and an answer as two texts, such as OpenAssistant's DeBERTa."""

from array import array
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from align.data.rendering.templates import Template
from align.data.rendering.tokenising import CachedTokenizer
from align.records import Example, Group, Reply, Text, as_messages

if TYPE_CHECKING:
    from align.stored.pretrained import Pretrained


def reads_text_pairs(pretrained: "Pretrained", saved: Mapping[str, Any]) -> bool:
    """Return whether an encoder with no chat template reads two texts. `saved`, its align.json, decides if it exists.

    No config says how a model was fed. One output is the mark of a ranking loss, unless Transformers noted that it
    was fitted to scores, as the quality classifiers of single texts are.
    """
    if saved:
        return bool(saved.get("text_pairs"))
    config = pretrained.config
    return pretrained.is_classifier and config.num_labels == 1 and config.problem_type != "regression"


class TextPairs:
    """Gives the ids of `tokenizer(question, answer)`. The prompt is the first segment, and a reply the second."""

    def __init__(self, template: Template, ids: CachedTokenizer, prefix: "array[int]", suffix: "array[int]") -> None:
        self.template = template
        self.ids = ids
        self.prefix = prefix
        self.suffix = suffix
        size = len(ids(["a"])[0])
        pair = template.tokenizer("a", "a")["input_ids"]
        self.separator = array("i", pair[len(prefix) + size : len(pair) - len(suffix) - size])

    def group(self, example: Example) -> Group:
        question = self._text(example, example.prompt, "user")
        first, *seconds = self.ids([question, *(self._text(example, reply, "assistant") for reply in example.replies)])
        return Group(self.prefix + first + self.separator, tuple(Reply(ids + self.suffix) for ids in seconds))

    def _text(self, example: Example, text: Text, role: str) -> str:
        """Return a lone turn's words, or anything more in the plain format for conversations."""
        turns = as_messages(text, role)
        tools = None
        if role == "user":
            tools = example.columns.get("tools") or None
        if len(turns) == 1 and "tool_calls" not in turns[0] and not tools:
            return turns[0]["content"]
        form = self.template.turn_format(replace(example, prompt=turns))
        return form.conversation(turns, tools, False, False).removesuffix(self.template.tokenizer.eos_token or "")
