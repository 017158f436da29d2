"""One example as text: as it was read, or as a model reads it."""

from collections.abc import Sequence
from itertools import groupby

from align.data.layouts.verdicts import TIE
from align.data.rendering.renderer import Renderer
from align.records import Example, Group, Message

SHOWN = 700  # characters of each text, or of each stretch of it that is trained or not


def _titled(example: Example, prompt: str, replies: Sequence[str], heading: str) -> str:
    titles = [f"reply {number}" for number in range(1, len(replies) + 1)]
    if len(example.preferences) == 1 and example.preferences[0].probability > TIE:
        titles[example.preferences[0].chosen] = "chosen"
        titles[example.preferences[0].rejected] = "rejected"
    parts = [heading]
    for title, text in zip(["prompt", *titles], [prompt, *replies], strict=True):
        parts += [f"--- {title}", text]
    return "\n".join(parts)


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN else f"{text[: SHOWN // 2]} [...] {text[-SHOWN // 2 :]}"


def preview_as_read(example: Example) -> str:
    prompt, *replies = (
        _shortened(text if isinstance(text, str) else "\n".join(map(_turn_as_read, text)))
        for text in (example.prompt, *example.replies)
    )
    return _titled(example, prompt, replies, f"Row {example.row}, as read:")


def _turn_as_read(turn: Message) -> str:
    speaker = f"{turn['role']} (not trained)" if "weight" in turn else turn["role"]
    return f"{speaker}: {turn['content']}{turn.get('tool_calls', '')}"


def preview_as_rendered(example: Example, group: Group, renderer: Renderer) -> str:
    replies = []
    for reply in group.replies:
        runs = groupby(zip(reply.ids, reply.trained or [1] * len(reply.ids), strict=True), key=lambda pair: pair[1])
        texts = [(trained, _shortened(renderer.text([token for token, _ in run]))) for trained, run in runs]
        replies.append("".join(f"«{text}»" if trained else text for trained, text in texts))
    heading = f"Row {example.row}, as {renderer.name} reads it, with «trained tokens» marked:"
    return _titled(example, _shortened(renderer.text(group.prompt)), replies, heading)
