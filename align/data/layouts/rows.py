"""From one row, in a known layout, to an example."""

from typing import Any

from align.data.layouts import verdicts
from align.data.layouts.conversations import (
    as_list,
    as_text,
    is_transcript,
    parse_cell,
    prompt_turns,
    shared_prompt,
    transcript_turns,
    with_system,
)
from align.data.layouts.layout import Layout, RequiredContent, Row
from align.data.layouts.lists import list_in, scored_list
from align.data.layouts.marks import as_mark, mark
from align.data.layouts.tools import are_tools, as_tools, shows_padding, with_declared_integers, without_padding
from align.data.skipped import BadRow
from align.records import Example, Message, Preference, Text, as_messages, last_said

_USED = ("prompt", "history", "system", "chosen", "rejected", "first", "second", "ranked", "replies")


def to_example(layout: Layout, row: Row, required: RequiredContent, file: str, number: int) -> Example:
    """Return the example that a row holds. Raise `BadRow` if the row is broken."""
    fields = layout.fields
    judged = required in ("preferences", "anything")  # whether verdicts, scores and marks are to be read
    tools = _tools(row, fields.get("prompt", ""))
    if tools and shows_padding(tools):
        row = without_padding(row)
        tools = without_padding(tools, in_tools=True)
    prompt = _prompt(layout, row) if "prompt" in fields else None
    replies: list[Text] = []
    scores: list[float] = []
    preferences: tuple[Preference, ...] = ()
    try:  # even where only prompts are needed, the replies may hold more of the prompt
        if layout.kind == "scored list":
            replies, scores, preferences = scored_list(layout, row)
        else:
            replies, preferences = _replies(layout, row, judged)
    except BadRow:
        if required != "prompts" or prompt is None:
            raise
    prompt, replies = _split_prompt_from_replies(prompt, replies, layout)
    if isinstance(prompt, str) and not prompt.strip() and not layout.no_prompts:
        raise BadRow(f"{fields['prompt']} is empty")
    system = row.get(fields["system"])
    if isinstance(system, str):
        prompt = with_system(prompt, system)
    used = {fields[role] for role in _USED if role in fields}
    columns = {name: value for name, value in row.items() if name not in used}
    if tools:
        columns["tools"] = tools
        prompt = with_declared_integers(prompt, tools)
        replies = [with_declared_integers(reply, tools) for reply in replies]
    if judged and replies and layout.kind == "scored":  # compared once all of its prompt's rows are read
        scores = [verdicts.as_number(row.get(fields["score"]), fields["score"])]
    marks = _marks(layout, row) if judged and len(replies) == 1 else ()
    return Example(prompt, tuple(replies), preferences, columns, file, number, layout.exact, tuple(scores), marks)


def _prompt(layout: Layout, row: Row) -> Text:
    fields = layout.fields
    value = row.get(fields["prompt"])
    if turns := _arena_turns(layout, value):
        value = turns[0]
    prompt = prompt_turns(as_text(value, fields["prompt"]))
    extra = row.get(fields.get("input", ""))  # as Alpaca has
    if isinstance(prompt, str) and extra not in (None, ""):
        more = as_text(extra, fields["input"])
        if not isinstance(more, str):
            raise BadRow(f"{fields['input']} is not text")
        prompt = f"{prompt}\n\n{more}" if more.strip() else prompt
    if history := row.get(fields.get("history", "")):
        prompt = [*_history(history, fields["history"]), *as_messages(prompt, "user")]
    return prompt


def _history(value: Any, column: str) -> list[Message]:
    """Return a prompt's earlier turns, from messages or from Alpaca's [question, answer] pairs."""
    if (items := as_list(value)) is None:
        raise BadRow(f"{column} is not a list of earlier turns")
    if not all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
        return as_messages(as_text(items, column), "user")
    roles = ("user", "assistant")
    return [
        turn
        for pair in items
        for role, said in zip(roles, pair, strict=True)
        for turn in as_messages(as_text(said, column), role)
    ]


def _arena_turns(layout: Layout, value: Any) -> list[str] | None:
    """Return one speaker's turns if this is Chatbot Arena's table, which keeps them as a JSON list in one cell."""
    turns = as_list(value) if layout.fields.get("first_score") == "winner_model_a" else None
    if turns and not all(isinstance(turn, str) for turn in turns):
        raise BadRow("one of its turns is missing")
    return turns


def _replies(layout: Layout, row: Row, judged: bool) -> tuple[list[Text], tuple[Preference, ...]]:
    fields = layout.fields

    def reply(role: str) -> Text:
        value = row.get(fields[role])
        if not (said := _arena_turns(layout, value)):
            return as_text(value, fields[role])
        asked = _arena_turns(layout, row.get(fields.get("prompt", ""))) or [""]
        if len(asked) != len(said):
            raise BadRow(f"{fields[role]} does not answer each turn of the prompt")
        return _history(list(zip(asked, said, strict=True)), fields[role])[1:]

    match layout.kind:
        case "pair":
            replies = [reply("chosen"), reply("rejected")]
            return replies, ((verdicts.stated_preference(layout, row),) if judged else ())
        case "verdict":
            replies = [reply("first"), reply("second")]
            return replies, ((verdicts.verdict(layout, row),) if judged else ())
        case "ranked":
            items = list_in(row, fields["ranked"])
            scores = [-rank for rank in range(len(items))]
            return [as_text(item, fields["ranked"]) for item in items], verdicts.pairs_by_score(scores)
    if "response" in fields and layout.kind != "prompt":
        return [reply("response")], ()
    return [], ()


def _marks(layout: Layout, row: Row) -> tuple[bool, ...]:
    """Return whether the row's one reply is good, or nothing if the row does not say."""
    if layout.kind in ("marked", "scored") and "label" in layout.fields:
        return (mark(row.get(layout.fields["label"]), layout.fields["label"]),)
    for name, value in row.items():
        if name in layout.late_labels and (good := as_mark(value)) is not None:
            return (good,)
    return ()


def _split_prompt_from_replies(prompt: Text | None, replies: list[Text], layout: Layout) -> tuple[Text, list[Text]]:
    """Return the prompt and the replies apart, whether the row gives the prompt, implies it or repeats it."""
    asked = "" if prompt is None else last_said(prompt, "user").strip()
    if replies and all(is_transcript(reply) and asked in reply for reply in replies):
        replies = [transcript_turns(str(reply)) for reply in replies]
    if prompt is None and layout.kind == "verdict" and all(isinstance(reply, str) for reply in replies):
        return "", replies  # two texts judged on their own, which share an opening only by chance
    conversations = [
        list(reply) for reply in replies if not isinstance(reply, str) and reply[0]["role"] in ("system", "user")
    ]
    if prompt is None and layout.kind == "pair" and len(conversations) == 1 and conversations[0] == replies[0]:
        if conversations[0][-1]["role"] != "assistant":
            raise BadRow(f"{layout.fields['chosen']} does not end with the assistant's reply")
        *earlier, last = conversations[0]
        return earlier, [[last], replies[1]]  # the rejected reply stands in for the last message
    if prompt is None or (replies and len(conversations) == len(replies)):
        implied, replies = shared_prompt(replies)
        if prompt is not None and not isinstance(prompt, str) and prompt[0]["role"] == "system":
            implied = with_system(implied, prompt[0]["content"])
        return implied, replies
    if conversations:
        raise BadRow("one reply is a whole conversation and another is not")
    if isinstance(prompt, str):
        if layout.repeats_prompt:
            replies = [reply.removeprefix(prompt) if isinstance(reply, str) else reply for reply in replies]
        return prompt, replies
    said = [last_said(reply, "assistant") for reply in replies]
    if prompt[-1]["role"] == "assistant" and (not replies or prompt[-1]["content"] in said):  # it ends in its answer
        replies = replies or [prompt[-1:]]
        prompt = prompt[:-1]
    if not prompt:
        raise BadRow("its conversation has no turn before the assistant's")
    # A transcript's reply keeps the space that follows "Assistant:", which a chat template has no use for.
    return prompt, [reply.removeprefix(" ") if isinstance(reply, str) else reply for reply in replies]


def _tools(row: Row, prompt_column: str) -> list[dict[str, Any]]:
    inside = row.get(prompt_column)
    tools = row.get("tools") or (inside.get("tools") if isinstance(inside, dict) else None)  # OpenAI's are in `input`
    if isinstance(tools, str):
        tools = parse_cell(tools) if tools.strip() else []
        if tools is None:
            raise BadRow("tools is not JSON")
    if not tools and "functions" in row:  # OpenAI's older name, which other data uses for other things
        functions = as_list(row["functions"])
        tools = functions if are_tools(functions) else None
    return as_tools(tools) if tools else []
