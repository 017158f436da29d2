"""Run every chat template in a folder through a system message, several turns, tools and reasoning, as SFT reads them.

    pip install --no-deps --target trl-wheel trl
    python scripts/check_templates.py trl-wheel/trl/chat_templates [NAME to print its conversations]

A conversation is wrong if something in it does not reach the tokens once, if anything but the assistant's part is
trained, if a trained turn does not end on a stop id, or if that turn, sampled, would reach a reward changed.
The status is 1 if one is wrong or raises, or if over a quarter are refused.
"""

import re
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from align import UserError, data
from align.data.demonstrations import demonstrations
from align.data.rendering.imitation import DemonstrationRenderer
from align.options.shared import DatasetOptions, TemplateOptions
from align.records import Example, Reply
from align.stored.pretrained import Pretrained

sys.path.append(str(Path(__file__).parents[1]))

from tests import tiny

Row = dict[str, Any]

# Templates come without their tokenizers, so each gets one with its tags as added tokens.
TAG = re.compile(
    r"<[|｜][^<>\s'\"{}]*>|<[^<>\s'\"{}]*[|｜]>|<(?:start|end)_of_\w+>|</?(?:s|think|assistant|tool_call)>|\[/?[A-Z_]{4,}\]"
)
TEXT = re.compile(r"(?:Own|Given)[A-Z][a-z]+")  # the assistant's texts are Own..., and all others are Given...


def turn(role: str, content: str, **more: Any) -> Row:
    return {"role": role, "content": content, **more}


PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "GivenTool", "parameters": PARAMETERS}}]
CALL = [{"type": "function", "function": {"name": "look", "arguments": {"x": "OwnArgument"}}}]
SYSTEM, QUESTION, AGAIN = turn("system", "GivenSystem"), turn("user", "GivenQuestion"), turn("user", "GivenAgain")
ANSWER, LATER, RESULT = turn("assistant", "OwnAnswer"), turn("assistant", "OwnLater"), turn("tool", "GivenResult")
CALLING = turn("assistant", "", tool_calls=CALL)
THOUGHT, AFTERTHOUGHT = {"reasoning_content": "OwnThought"}, {"reasoning_content": "OwnAfterthought"}
CONVERSATIONS: dict[str, Row] = {
    "system": {"messages": [SYSTEM, QUESTION, ANSWER]},
    "turns": {"messages": [QUESTION, ANSWER, AGAIN, LATER]},
    "system and turns": {"messages": [SYSTEM, QUESTION, ANSWER, AGAIN, LATER]},
    "tools": {"messages": [QUESTION, CALLING, RESULT, ANSWER], "tools": TOOLS},
    "reasoning": {"messages": [QUESTION, ANSWER | THOUGHT]},
    "think tags": {"messages": [QUESTION, turn("assistant", "<think>\nOwnThought\n</think>\n\nOwnAnswer")]},
    "everything": {
        "messages": [SYSTEM, QUESTION, CALLING | THOUGHT, RESULT, ANSWER, AGAIN, LATER | AFTERTHOUGHT],
        "tools": TOOLS,
    },
}


def renderer_for(template: str, folder: Path) -> DemonstrationRenderer:
    tokenizer = tiny.tokenizer(template)
    tags = sorted(set(TAG.findall(template)))
    tokenizer.add_special_tokens({"eos_token": "<eos>", "additional_special_tokens": tags})
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(
        '{"model_type": "llama", "max_position_embeddings": 32768, "eos_token_id": null}'
    )
    return DemonstrationRenderer(Pretrained.find(str(folder)), TemplateOptions(), all_turns=True)


def fault(renderer: DemonstrationRenderer, row: Row, show: bool) -> str | None:
    """Raises `UserError` if the row is refused."""
    skipped = data.SkippedRows()
    kept = demonstrations(
        data.read([row], DatasetOptions(data=None), "anything", skipped).examples, renderer, 32768, skipped
    )
    data.require_rows(kept, "the row", skipped)
    example, prompt, (reply,) = kept[0].example, kept[0].group.prompt, kept[0].group.replies
    marked = zip([*prompt, *reply.ids], [*[0] * len(prompt), *(reply.trained or ())], strict=True)
    runs = [(trained, [token for token, _ in run]) for trained, run in groupby(marked, key=lambda pair: pair[1])]
    texts = [(trained, renderer.text(ids)) for trained, ids in runs]
    if show:
        print(repr("".join(f"«{text}»" if trained else text for trained, text in texts)))
    found = sorted((word, trained) for trained, text in texts for word in TEXT.findall(text))
    if found != sorted((word, word.startswith("Own")) for word in TEXT.findall(str(row))):
        return f"these texts reach the tokens, trained or not: {found}"
    answers = [message for message in row["messages"] if message["role"] == "assistant"]
    places = [place for place, (trained, _) in enumerate(runs) if trained]
    if len(places) != len(answers):
        return f"{len(places)} runs of tokens are trained, for {len(answers)} turns"
    for place, answer in zip(places, answers, strict=True):
        ids = runs[place][1]
        if [token in renderer.stop_ids for token in ids] != [False] * (len(ids) - 1) + [True]:
            return f"sampling would not stop at the end of {texts[place][1]!r}"
        asked = replace(example, prompt=row["messages"][: row["messages"].index(answer)])
        if place != places[0] and SYSTEM not in row["messages"] and not _is_whole_gap(renderer, asked, texts[:place]):
            return f"{texts[place - 1][1]!r} is not what the template puts between two turns"
        seen = "".join(renderer.decode(asked, runs[place - 1][1], Reply(ids)).split()).removeprefix("<think></think>")
        reasoning = f"<think>{answer['reasoning_content']}</think>" if "reasoning_content" in answer else ""
        if "tool_calls" not in answer and seen != reasoning + "".join(answer["content"].split()):
            return f"a reward would see {seen!r}"
    return None


def _is_whole_gap(renderer: DemonstrationRenderer, asked: Example, texts: list[tuple[int, str]]) -> bool:
    """Whether the last text is how the prompt ends, and nothing between the earlier turn's stop and it is missing."""
    (_, earlier), (_, gap) = texts[-2:]
    prompt, stop = (
        renderer.template.render(replace(asked, replies=())).prompt,
        renderer.text(renderer.ids([earlier])[0][-1:]),
    )
    rest = prompt.removesuffix(gap).rpartition(TEXT.findall(earlier)[-1])[2]
    return prompt.endswith(gap) and (rest.endswith(stop) or stop not in rest)


def main(folder: Path, only: str | None = None) -> int:
    counts: Counter[str] = Counter()
    files = sorted(folder.glob(f"{only or '*'}.jinja"))
    for file in files:
        with tempfile.TemporaryDirectory() as place:
            renderer = renderer_for(file.read_text(encoding="utf-8"), Path(place))
        for name, row in CONVERSATIONS.items():
            try:
                problem = fault(renderer, row, show=only is not None)
                outcome = "wrong" if problem else "right"
            except UserError as error:
                outcome, problem = "refused", str(error).splitlines()[1].strip()
            except Exception:
                outcome, problem = "raised", traceback.format_exc()
            counts[outcome] += 1
            if problem:
                print(f"{outcome}: {file.stem}, {name}: {problem}")
    outcomes = ", ".join(f"{counts[name]} {name}" for name in ("right", "refused", "wrong", "raised"))
    print(f"{len(files)} templates, {counts.total()} conversations: {outcomes}")
    return int(bool(not files or counts["wrong"] or counts["raised"] or 4 * counts["refused"] > counts.total()))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
