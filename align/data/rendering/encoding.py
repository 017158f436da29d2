"""From examples to token ids, whatever their length."""

from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from align.data.rendering.reasoning import final_answer
from align.data.rendering.spans import trained_tokens
from align.data.rendering.templates import ExampleText, ReplyText, Template
from align.data.rendering.text_pairs import TextPairs
from align.data.rendering.tokenising import CachedTokenizer
from align.data.skipped import BadRow
from align.records import Example, Group, Reply
from align.system.prefixes import shared_length


class Encoder:
    """Renders examples with a template, tokenises them, and marks the tokens that are to be trained."""

    def __init__(self, template: Template, stop_ids: Collection[int], for_scorer: bool) -> None:
        self.template = template
        self.tokenizer = template.tokenizer
        self.stop_ids = stop_ids
        self.for_scorer = for_scorer
        self.tokenise = CachedTokenizer(self.tokenizer)
        prefix, suffix = _special_tokens_around_a_text(self.tokenizer)
        self.prefix = array("i", prefix)  # such as BOS or [CLS]
        self.suffix = array("i", suffix if for_scorer else [])  # such as [SEP]
        self.text_pairs: TextPairs | None = None  # set for a scorer that reads a question and an answer as two texts
        added = self.tokenizer.added_tokens_decoder
        stop_tokens = [added[token_id] for token_id in stop_ids if token_id in added]
        self._split_tokens = [token.content for token in stop_tokens if not token.lstrip and not token.normalized]
        self._longest_split_token = max(map(len, self._split_tokens), default=0)
        self._tail_lengths = {"": 0}

    def encode(self, examples: Sequence[Example]) -> Iterator[Group | BadRow]:
        """Yield each example's ids, or why it has none.

        Whole texts are tokenised, so tokens merge across a prompt's end just as they would for anyone else.
        """
        examples = [self.as_trained(example) for example in examples]
        if self.text_pairs:
            yield from map(self.text_pairs.group, examples)
            return
        rendered = [self.render(example) for example in examples]
        segments = [[] if isinstance(texts, BadRow) else self._segments(texts) for texts in rendered]
        encoded = iter(self.tokenise([text for own in segments for text in own]))
        for example, texts, own in zip(examples, rendered, segments, strict=True):
            if isinstance(texts, BadRow):
                yield texts
            else:
                yield self._group(example, texts, *islice(encoded, len(own)))

    def as_trained(self, example: Example) -> Example:
        """Return the example with the replies that the model is to read. A scorer reads no reasoning."""
        if not self.for_scorer:
            return example
        answers = tuple(map(final_answer, example.replies))
        return example if answers == example.replies else replace(example, replies=answers)

    def render(self, example: Example) -> ExampleText | BadRow:
        try:
            return self.template.render(example)
        except BadRow as problem:
            return problem

    def _segments(self, rendered: ExampleText) -> list[str]:
        """Return the text up to the prompt's last stop token, then the rest of the prompt, alone and with each reply.

        No token spans a special one, so most of a long prompt is tokenised once.
        """
        prompt = rendered.prompt
        texts = [reply.text for reply in rendered.replies]
        cut = max([0, *map(prompt.rfind, self._split_tokens)])
        history = prompt[: cut + self._longest_split_token]
        if not all(text.startswith(history) for text in texts):
            cut = 0
        return [prompt[:cut], prompt[cut:], *[text[cut:] for text in texts]]

    def _group(
        self, example: Example, texts: ExampleText, history: "array[int]", rest: "array[int]", *answered: "array[int]"
    ) -> Group:
        """Join the ids of an example's `_segments` into a prompt and its replies."""
        boundary = len(rest)
        if any(ids[:boundary] != rest for ids in answered):  # a token spans the prompt's end
            boundary = shared_length([rest, *answered])
        prompt = history + rest[:boundary]
        beginning = answered[-1] if answered and not prompt else prompt
        if beginning[: len(self.prefix)] != self.prefix:  # BOS appears once
            prompt = self.prefix + prompt
        if not prompt and not (self.for_scorer and all(answered)):
            prompt.append(self._start_token())
        replies = zip(texts.replies, answered, strict=True)
        return Group(prompt, tuple([self._reply(example, reply, ids[boundary:]) for reply, ids in replies]))

    def _start_token(self) -> int:
        """Return a token to stand for an empty prompt, since something must come before a reply's first token."""
        if self.tokenizer.bos_token_id is not None:
            return self.tokenizer.bos_token_id
        return min(self.stop_ids, default=0)

    def _reply(self, example: Example, reply: ReplyText, ids: "array[int]") -> Reply:
        if self.for_scorer:
            return Reply(ids + self.suffix)
        if reply.tail is None:
            return Reply(ids, trained=trained_tokens(self.tokenizer, reply, len(ids)))
        if not self.template.is_chat(example):
            return Reply(ids)
        untrained = self._tail_length(reply.tail)
        return Reply(ids, trained=array("b", b"\1" * (len(ids) - untrained) + b"\0" * untrained))

    def _tail_length(self, tail: str) -> int:
        """Count the tokens of a text that follows a stop token. Alone, it might be tokenised in another way."""
        if tail not in self._tail_lengths:
            stop = self.tokenizer.eos_token or ""
            with_tail, alone = self.tokenise([stop + tail, stop])
            self._tail_lengths[tail] = len(with_tail) - len(alone)
        return self._tail_lengths[tail]


def _special_tokens_around_a_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer puts before and after a text. A chat template writes its own instead."""
    if tokenizer.chat_template:
        return [], []
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    framed = tokenizer("a", add_special_tokens=True)["input_ids"]
    start = next((index for index in range(len(framed)) if framed[index : index + len(bare)] == bare), 0)
    return framed[:start], framed[start + len(bare) :]
