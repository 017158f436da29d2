"""`align chat`: a conversation on standard input and output, with each reply printed as it is sampled."""

import sys
from collections.abc import Iterator
from typing import Any

from align import data, lm
from align.data.rendering.decoding import BROKEN
from align.errors import UserError
from align.options import ChatOptions, resolve
from align.records import Example, Ids, Message, Reply
from align.rollouts.sampling import draw_replies
from align.stored.pretrained import Pretrained
from align.system.hardware import Hardware
from align.system.terminal import printable, say


def chat(**given: Any) -> list[Message]:
    """Talk to a model, and return the conversation. See `align.options.ChatOptions`."""
    options = resolve(ChatOptions, given)
    pretrained = Pretrained.find(options.model, options.trust_remote_code)
    renderer = data.Renderer(pretrained, options)
    data.prompts([], renderer, options, data.SkippedRows())  # refuses a reply that leaves no room
    policy = lm.load_policy(pretrained, Hardware.of(options))
    turns: list[Message] = []
    policy.temperature = options.temperature
    for number, line in enumerate(_lines()):
        if line == "/new":
            turns = []
            continue
        asked = [*turns, {"role": "user", "content": line}]
        skipped = data.SkippedRows()
        # A model with no chat template continues each line, as it did in training on plain prompts.
        example = Example(asked if renderer.tokenizer.chat_template else line)
        prompts = data.prompts([example], renderer, options, skipped)
        if not prompts:
            say(f"That was not sent: {next(iter(skipped.reasons())).removeprefix('broken: ')}.")
            continue
        turns = [*asked, {"role": "assistant", "content": _stream(policy, renderer, prompts[0], options, number)}]
    return turns


def _lines() -> Iterator[str]:
    while True:
        try:
            line = input("\n> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise UserError(f"The input is not {sys.stdin.encoding} text.") from error
        if line == "/quit":
            return
        if line:
            yield line


def _stream(policy: lm.Model, renderer: data.Renderer, prompt: data.Prompt, options: ChatOptions, number: int) -> str:
    """Sample a reply, print it as it comes, and return it."""
    shown = 0
    held_back = max(map(len, options.stop), default=1) - 1  # what may yet become a stop string

    def show(text: str) -> None:
        nonlocal shown
        print(printable(text[shown:]), end="", flush=True)
        shown = max(shown, len(text))

    def stop(ids: Ids) -> bool:
        ended = renderer.stop(ids)
        text = renderer.decode(prompt.example, prompt.ids, Reply(ids, ended))
        show(text.rstrip(BROKEN)[: max(0, len(text) - held_back)])  # a character may take several tokens
        return ended

    key = options.seed, "chat", number
    reply = str(
        draw_replies(policy, renderer, [prompt], (1, options.max_new_tokens), key, stop=stop).responses[0].reply
    )
    show(reply + "\n")
    return reply
