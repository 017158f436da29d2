"""From a field's value to text or messages, and from two whole conversations to the prompt that they share."""

import ast
import json
import re
from dataclasses import replace
from typing import Any

from align.data.layouts.tools import as_calls
from align.data.limits import check_row
from align.data.skipped import BadRow
from align.records import Example, Message, Text, as_messages
from align.system.prefixes import shared_length

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "bot": "assistant", "model": "assistant",
    "chatgpt": "assistant",    "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool",
}  # fmt: skip

_CLEAN_ROLES = ("user", "assistant", "system")

# The keys by which trainers say whether a turn is trained, and the values that they take.
_WEIGHT_KEYS = ("weight", "loss", "loss_scale", "train", "training", "masked", "train_detail")
_WEIGHTS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_REASONING_PARTS = ("thinking", "reasoning")
_BESIDE_CONTENT = {"tool_calls", "reasoning_content", *_REASONING_PARTS}  # a message with these needs no text

_HH_START = re.compile(r"\s*Human:")
_HH_TURN = re.compile(r"\n\n(Human|Assistant): ?")
_HELPSTEER_TURN = re.compile(r"\n<extra_id_1>(User|Assistant)\n")
_OPENS_A_RECORD = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|messages)["']\s*:""", re.IGNORECASE)
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_SPEECH = re.compile(r"""["'](content|value|tool_calls)["']\s*:""", re.IGNORECASE)


def _is_clean(value: Any) -> bool:
    """Return whether a turn is already in the form that we want, as nearly all are."""
    return (
        type(value) is dict
        and len(value) == 2
        and type(value.get("content")) is str
        and value.get("role") in _CLEAN_ROLES
    )


def is_turn(value: Any) -> bool:
    names = {str(name).lower() for name in value} if isinstance(value, dict) else set()
    return bool(names & {"role", "from"} and names & {"content", "value", "function_call", *_BESIDE_CONTENT})


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_HH_START.match(value))


def is_conversation(cell: str) -> bool:
    return is_transcript(cell) or _spells_turns(cell)


def _spells_turns(cell: str) -> bool:
    """Return whether a cell holds messages written out, and not just some reply that is JSON."""
    return bool(
        _OPENS_A_RECORD.match(cell) and cell.rstrip()[-1] in "]}" and _SPEAKER.search(cell) and _SPEECH.search(cell)
    )


def parse_cell(cell: str) -> Any:
    """Return the value in a table's cell, written as JSON or as pandas does it, or None if it is neither."""
    printed = re.sub(r"""(['"]\})\s+(\{')""", r"\1, \2", cell.strip())  # numpy prints no commas
    for parse, text in ((json.loads, cell), (ast.literal_eval, printed)):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        check_row(value)
        return value
    return None


def as_list(value: Any) -> list[Any] | None:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_cell(value)
    return list(value) if isinstance(value, list | tuple) else None


def as_text(value: Any, column: str) -> Text:
    """Return a field's value as a string or a list of messages. Raise `BadRow` if it is neither."""
    if isinstance(value, str):
        if not _spells_turns(value):
            return value
        value = parse_cell(value)
        if value is None:
            raise BadRow(f"{column} looks like messages, but is not valid JSON")
    if type(value) is list and value and all(map(_is_clean, value)):
        return value
    if value is None:
        raise BadRow(f"it has no {column}")
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, dict):
        value = next((turns for name, turns in value.items() if name.lower() == "messages"), [value])
    if not isinstance(value, list | tuple) or not value or not all(map(is_turn, value)):
        raise BadRow(f"{column} is neither text nor messages with a role and content")
    return [_message(turn, column) for turn in value]


def _message(turn: dict[str, Any], column: str) -> Message:
    # Parquet and `datasets` fill in every key that any message has, with None.
    turn = {str(name).lower(): value for name, value in turn.items() if value is not None}
    speaker = str(turn.pop("role", None) or turn.pop("from", None)).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f"{column} has a message with the unknown role {speaker:.30}")
    role = _ROLES[speaker]
    content = turn.pop("content", turn.pop("value", None))
    old_call = turn.pop("function_call", None)
    calls = turn.pop("tool_calls", None) or old_call
    if speaker == "function_call" and not calls:  # ShareGPT keeps the call in the text
        if not content:
            raise BadRow(f"{column} has a function_call that is empty")
        calls = content
        content = None
    if isinstance(calls, str) and calls.strip():
        calls = parse_cell(calls)
        if calls is None:
            raise BadRow(f"{column} has a tool call that is not JSON")
    if calls:
        turn["tool_calls"] = as_calls(calls, column)
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        content, reasoning = _text_and_reasoning(content, column)
        if reasoning and reasoning != turn.get("reasoning_content"):
            turn["reasoning_content"] = str(turn.get("reasoning_content", "")) + reasoning
    if content is None and turn.keys() & _BESIDE_CONTENT:
        content = ""
    if not isinstance(content, str | int | float):
        raise BadRow(f"{column} has a message whose content is not text")
    weights = {key: turn.pop(key) for key in _WEIGHT_KEYS if key in turn} if turn else {}
    if weights and role == "assistant" and not _is_trained(weights, column):
        turn["weight"] = 0
    return {"role": role, "content": content if isinstance(content, str) else json.dumps(content), **turn}


def _text_and_reasoning(parts: list[Any], column: str) -> tuple[str, str]:
    """Return the text and the reasoning of a message whose content is a list of typed parts."""
    text: list[str] = []
    reasoning: list[str] = []
    for given in parts:
        part = given if isinstance(given, dict) else {}
        is_reasoning = part.get("type") in _REASONING_PARTS
        keys = (*_REASONING_PARTS, "text") if is_reasoning else ("text",)
        said = next((part[key] for key in keys if part.get(key) is not None), None)
        if is_reasoning and isinstance(said, list):  # Mistral's has parts of its own
            said = "".join(_text_and_reasoning(said, column))
        if not isinstance(said, str):
            raise BadRow(f"{column} has a message whose content is not text")
        if is_reasoning:
            reasoning.append(said)
        else:
            text.append(said)
    return "".join(text), "".join(reasoning)


def _is_trained(weights: dict[str, Any], column: str) -> bool:
    """Return whether a turn's weights say to train it. torchtune's `masked` is the opposite of the other keys."""
    if weights.pop("train_detail", None):
        raise BadRow(f"{column} has a message with train_detail, but a turn is trained whole or not at all")
    trained = True
    for key, value in weights.items():
        word = str(value).strip().lower()
        if not word:
            continue
        if word not in _WEIGHTS:
            raise BadRow(f"{column} has a message whose {key} is {word:.20}, and not 0 or 1")
        trained &= not _WEIGHTS[word] if key == "masked" else _WEIGHTS[word]
    return trained


def with_system(prompt: Text, system: str | None) -> Text:
    """Put a system message before the prompt, unless it has one of its own."""
    turns = as_messages(prompt, "user")
    if not system or not system.strip() or turns[0]["role"] == "system":
        return prompt
    return [{"role": "system", "content": system}, *turns]


def with_default_system(example: Example, system: str | None) -> Example:
    return replace(example, prompt=with_system(example.prompt, system)) if system else example


def transcript_turns(text: str) -> list[Message]:
    """Split a transcript of HH-RLHF's into its `Human:` and `Assistant:` turns."""
    return _turns(_HH_TURN.split("\n\n" + text.lstrip())[1:])


def prompt_turns(prompt: Text) -> Text:
    """Return a prompt that spells out a conversation, as HH-RLHF's and HelpSteer's do, as messages."""
    if not isinstance(prompt, str):
        return prompt
    if is_transcript(prompt):
        turns = transcript_turns(prompt)
        return turns[:-1] if turns[-1]["role"] == "assistant" and not turns[-1]["content"].strip() else turns
    return _turns(["User", *_HELPSTEER_TURN.split(prompt)]) if _HELPSTEER_TURN.search(prompt) else prompt


def _turns(parts: list[str]) -> list[Message]:
    return [{"role": _ROLES[who.lower()], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]


def shared_prompt(sides: list[Text]) -> tuple[Text, list[Text]]:
    """Return the prompt that these whole texts or conversations imply, and what is left of each."""
    if texts := [side for side in sides if isinstance(side, str)]:
        if len(texts) < len(sides):
            raise BadRow("it has no prompt, and its replies are not whole conversations")
        backwards = texts[0][: shared_length(texts)][::-1]
        end = len(re.sub(r"\A[!-\u2e7f]*\s*", "", backwards))  # back to a whole word, in scripts that have spaces
        return texts[0][:end], [text[end:] for text in texts]
    conversations = [list(side) for side in sides if not isinstance(side, str)]
    cut = None
    for place, turns in enumerate(zip(*conversations, strict=False)):
        if place and all(turn["role"] == "assistant" for turn in turns):
            cut = place
        if any(turn != turns[0] for turn in turns):
            break
    if cut is None:
        raise BadRow("its conversations share no prompt that an assistant's turn follows")
    return conversations[0][:cut], [conversation[cut:] for conversation in conversations]
