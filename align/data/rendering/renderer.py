"""The only owner of the tokenizer, the chat template and truncation."""

import copy
import json
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from align.data.layouts.rows import under_system
from align.data.rendering.chat_template import THINKING_ON, reads_the_clock
from align.data.rendering.decoding import Decoder, in_common_marks
from align.data.rendering.reasoning import final_answer
from align.data.rendering.spans import trained_tokens
from align.data.rendering.templates import ExampleText, ReplyText, Template
from align.data.rendering.text_pairs import TextPairs, reads_text_pairs
from align.data.rendering.tokenising import Tokenising
from align.data.skipped import BadRow, Unusable
from align.errors import UserError, refuse_newer_format
from align.options.shared import TemplateOptions
from align.records import Example, Group, Ids, Reply, Response, as_messages
from align.system import processes
from align.system.prefixes import shared_length

if TYPE_CHECKING:  # importing Transformers takes seconds, and `align data` may not need it
    from align.stored.pretrained import Pretrained

FORMAT = 1
SETTINGS_FILE = "align.json"
PAD = "<|align_pad|>"
CHUNK = 256  # examples in a call to the tokenizer

Rendered = Group | BadRow | Unusable


class Renderer:
    """Options that are not given come from the model's folder, where a run of ours saved them.

    A renderer `for_scorer` shows only final answers, and closes each text as a classifier's tokenizer would.
    """

    def __init__(
        self, pretrained: "Pretrained", options: TemplateOptions | None = None, for_scorer: bool = False
    ) -> None:
        options, saved = options or TemplateOptions(), _saved_settings(pretrained)
        self.name, self.for_scorer, self.tokenizer = pretrained.name, for_scorer, pretrained.tokenizer()
        self.system = saved.get("system") if options.system is None else options.system
        self.template_options = saved.get("template_options", {}) | options.template_options
        self.ids, self._decoder = Tokenising(self.tokenizer), Decoder(self.tokenizer)
        self.text, self.pieces = self._decoder.text, self._decoder.pieces
        self.context = pretrained.usable_context(self.tokenizer)
        if options.max_length and options.max_length > self.context:
            raise UserError(
                f"--max-length {options.max_length} is beyond {self.name}'s context of {self.context} tokens."
            )
        self.stop_ids = pretrained.stop_ids() | {self.tokenizer.eos_token_id} - {None}
        added = self.tokenizer.added_tokens_decoder
        day = (saved.get("template_date") if for_scorer else None) or options.template_date
        stop_tokens = {added[i].content for i in self.stop_ids if i in added}
        self.template = Template(
            self.tokenizer, self.template_options, date.fromisoformat(day) if day else None, stop_tokens, for_scorer
        )
        ends_of_turn = self.template.stop_tokens()
        self.stop_ids |= {i for i, token in added.items() if token.content in ends_of_turn}
        self.stop_strings: list[str] = getattr(options, "stop", [])
        self._opening, self._closing = (array("i", ids) for ids in self._special_ids())
        self._anchors = [
            added[i].content for i in self.stop_ids if i in added and not (added[i].lstrip or added[i].normalized)
        ]
        as_pairs = bool(self._closing) and reads_text_pairs(pretrained, saved)  # only an encoder's texts are closed
        self.text_pairs = TextPairs(self.template, self.ids, self._opening, self._closing) if as_pairs else None
        self._tail_sizes = {"": 0}
        self._thinking: Counter[bool] = Counter()  # the examples rendered so far, by whether a reply reasons

    def _special_ids(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts around a text. A chat template writes its own."""
        if self.tokenizer.chat_template:
            return [], []
        bare, dressed = (self.tokenizer("a", add_special_tokens=dress)["input_ids"] for dress in (False, True))
        start = next((i for i in range(len(dressed)) if dressed[i : i + len(bare)] == bare), 0)
        return dressed[:start], dressed[start + len(bare) :] if self.for_scorer else []

    def with_system(self, example: Example) -> Example:
        return under_system(example, self.system)

    def refusal(self, example: Example) -> BadRow | None:
        """Why the template cannot render this prompt with a reply, if it cannot."""
        texts = self._render(self.with_system(replace(example, replies=("a",))))
        return texts if isinstance(texts, BadRow) else None

    def prompts(self, examples: Sequence[Example], limit: int, room: int) -> Iterator[Rendered]:
        """Prompts to sample from, as groups with no replies. Each leaves `room` tokens of the `limit` for a reply."""
        for group in self._shortened([replace(example, replies=()) for example in examples], limit - room):
            if isinstance(group, Group) and len(group.prompt) > limit - room:
                yield self._too_long(len(group.prompt), limit, room)
            else:
                yield group

    def groups(self, examples: Sequence[Example], limit: int, keep_all: bool = False) -> Iterator[Rendered]:
        """Prompts with their replies. What is still too long without its old turns loses the ends of its replies.

        With `keep_all`, a prompt that leaves the replies under half of the limit loses its own beginning.
        """
        for group in self._shortened(examples, limit):
            if not isinstance(group, Group) or group.length <= limit:
                yield group
                continue
            prompt, longest = list(group.prompt), group.length - len(group.prompt)
            if keep_all and (excess := len(prompt) - max(limit - longest, limit // 2)) > 0:
                del prompt[len(self._opening) : len(self._opening) + excess]
            if (room := limit - len(prompt) - len(self._closing)) < 1:
                yield self._too_long(len(prompt), limit, 1)
            else:
                yield Group(prompt, tuple(self._cut(reply, room) for reply in group.replies))

    def _cut(self, reply: Reply, room: int) -> Reply:
        if len(reply.ids) <= room + len(self._closing):
            return reply
        trained = None if reply.trained is None else [*reply.trained[:room], *[0] * len(self._closing)]
        return Reply(array("i", [*reply.ids[:room], *self._closing]), ended=False, trained=trained)

    def _too_long(self, size: int, limit: int, room: int) -> BadRow | Unusable:
        reply = f" and --max-new-tokens {room}" if room > 1 else " and a reply"
        if size + room > self.context:
            return BadRow(f"its prompt{reply} do not fit in {self.name}'s context of {self.context} tokens")
        return Unusable(f"its prompt{reply} do not fit in --max-length {limit}")

    def _shortened(self, examples: Sequence[Example], limit: int) -> Iterator[Group | BadRow]:
        for start in range(0, len(examples), CHUNK):
            chunk = [self.with_system(example) for example in examples[start : start + CHUNK]]
            for example, group in zip(chunk, self._encode(chunk), strict=True):
                if isinstance(group, Group) and group.length > limit:
                    yield self._drop_old_turns(example, limit, group.length) or group
                else:
                    yield group

    def _drop_old_turns(self, example: Example, limit: int, length: int) -> Group | BadRow | None:
        """As few as will make it fit. The system message and the last question always stay."""
        turns = as_messages(example.prompt, "user")
        system = [turn for turn in turns[:1] if turn["role"] == "system"]
        starts = [place for place, turn in enumerate(turns) if turn["role"] == "user" and place > len(system)]
        tried: dict[int, Group | BadRow] = {}

        def fits(start: int) -> bool:
            if start not in tried:
                (tried[start],) = self._encode([replace(example, prompt=system + turns[start:])])
            return isinstance(group := tried[start], BadRow) or group.length <= limit

        if not starts:
            return None
        near = length < 1.2 * limit and fits(starts[0])  # most need to lose only one exchange
        return tried[starts[0 if near else min(bisect_left(starts, True, key=fits), len(starts) - 1)]]

    def _encode(self, examples: Sequence[Example]) -> Iterator[Group | BadRow]:
        """Whole texts are tokenised, so tokens merge across a prompt's end just as they would for anyone else."""
        if self.for_scorer:
            examples = [replace(e, replies=tuple(map(final_answer, e.replies))) for e in examples]
        if self.text_pairs:
            yield from map(self.text_pairs.group, examples)
            return
        rendered = [self._render(example) for example in examples]
        parts = [[] if isinstance(texts, BadRow) else self._to_tokenise(texts) for texts in rendered]
        encoded = iter(self.ids([text for each in parts for text in each]))
        for example, texts, each in zip(examples, rendered, parts, strict=True):
            if isinstance(texts, BadRow):
                yield texts
                continue
            self._thinking[texts.thinking] += 1
            head, *tails = islice(encoded, len(each))
            shared = len(tails[0])
            if any(tail[:shared] != tails[0] for tail in tails):  # a token spans the prompt's end
                shared = shared_length(tails)
            prompt = head + tails[0][:shared]
            if (prompt or tails[-1])[: len(self._opening)] != self._opening:  # BOS appears once
                prompt = self._opening + prompt
            if not prompt and not (self.for_scorer and all(tails[1:])):  # something must come before the first token
                prompt.append(
                    next(i for i in (self.tokenizer.bos_token_id, *sorted(self.stop_ids), 0) if i is not None)
                )
            sides = zip(texts.replies, tails[1:], strict=True)
            yield Group(prompt, tuple([self._reply(example, reply, tail[shared:]) for reply, tail in sides]))

    def _render(self, example: Example) -> ExampleText | BadRow:
        try:
            return self.template.render(example)
        except BadRow as problem:
            return problem

    def _to_tokenise(self, rendered: ExampleText) -> list[str]:
        """The text up to the prompt's last stop token, then the rest of the prompt, alone and with each reply.

        No token spans a special one, so most of a long prompt is tokenised once.
        """
        texts = [rendered.prompt, *(reply.text for reply in rendered.replies)]
        cut = max([0, *map(texts[0].rfind, self._anchors)])
        opening = texts[0][: cut + max(map(len, self._anchors), default=0)]
        if not all(text.startswith(opening) for text in texts):
            cut = 0
        return [texts[0][:cut], *[text[cut:] for text in texts]]

    def _reply(self, example: Example, reply: ReplyText, ids: "array[int]") -> Reply:
        if self.for_scorer or (reply.tail is not None and not self.template.is_chat(example)):
            return Reply(ids + self._closing)
        if reply.tail is None:
            return Reply(ids, trained=trained_tokens(self.tokenizer, reply, len(ids)))
        if reply.tail not in self._tail_sizes:  # it follows a stop token, and may tokenise otherwise alone
            stop = self.tokenizer.eos_token or ""
            with_tail, alone = self.ids([stop + reply.tail, stop])
            self._tail_sizes[reply.tail] = len(with_tail) - len(alone)
        tail = self._tail_sizes[reply.tail]
        return Reply(ids, trained=array("b", b"\1" * (len(ids) - tail) + b"\0" * tail))

    def stop(self, ids: Ids) -> bool:
        if ids[-1] in self.stop_ids or not self.stop_strings:
            return ids[-1] in self.stop_ids
        tail = self.text(ids[-1 - max(len(string.encode()) for string in self.stop_strings) :])  # a token has a byte
        return any(string in tail for string in self.stop_strings)

    def response(self, example: Example, prompt: Ids, reply: Reply) -> Response:
        """A sampled reply as a reward sees it. Its pieces join to its text, and then its stop token or stop string."""
        by_token = reply.ended and reply.ids[-1] in self.stop_ids
        end = len(reply.ids) - by_token
        pieces, stop = self.pieces(reply.ids[:end]), self.pieces(reply.ids[end:])
        if pieces and self.template.is_chat(example):
            form = self.template.turn_format(example)
            after_result = as_messages(example.prompt, "user")[-1]["role"] == "tool"
            marks = form.reasoning_marks, form.answer_marks(after_result)
            pieces = in_common_marks(pieces, self.text(prompt[-16:]), *marks, ended=by_token)
        text = "".join(pieces)
        size = min((text.index(string) for string in self.stop_strings if string in text), default=len(text))
        return Response(example, text[:size], pieces + stop, reply.ids)

    def decode(self, example: Example, prompt: Ids, reply: Reply) -> str:
        return str(self.response(example, prompt, reply).reply)

    def same_tokens(self, other: "Renderer") -> bool:
        mine, theirs = ({**each.tokenizer.get_vocab(), PAD: None} for each in (self, other))
        return mine == theirs

    def save(self, folder: Path) -> int | None:
        """Write the tokenizer and these settings. A scorer's gets a pad token that no input holds, and returns its id.

        Stock classifiers read the last token that is not padding, and many tokenizers pad with their stop token.
        """
        tokenizer = self.tokenizer
        needs_pad = self.for_scorer and not self._closing
        template = None if self._closing else self.template.with_plain_tools  # a template would not close a text
        if needs_pad or template:
            tokenizer = copy.deepcopy(tokenizer)
        if needs_pad:
            tokenizer.add_special_tokens({"pad_token": PAD})
            tokenizer.padding_side = "right"
        if template:
            tokenizer.chat_template = self.text(self._opening) + template
        if processes.is_main():
            tokenizer.save_pretrained(folder)
            (folder / SETTINGS_FILE).write_text(json.dumps(self._settings(), indent=2) + "\n", encoding="utf-8")
        return tokenizer.pad_token_id if self.for_scorer else None

    def _settings(self) -> dict[str, Any]:
        """A model that was trained mostly on reasoning is sampled with its template's thinking on."""
        source, options = str(self.template.given), self.template_options
        if self._thinking[True] > self._thinking[False]:
            options = {name: on for name, on in THINKING_ON.items() if name in source} | options
        settings = {"format": FORMAT, "system": self.system, "template_options": options}
        if self.for_scorer and reads_the_clock(source):
            settings["template_date"] = self.template.day.isoformat()
        if self.text_pairs:
            settings["text_pairs"] = True
        return settings


def _saved_settings(pretrained: "Pretrained") -> dict[str, Any]:
    settings = pretrained.json(SETTINGS_FILE)
    refuse_newer_format(pretrained.name, settings.get("format", FORMAT), FORMAT)
    return settings
