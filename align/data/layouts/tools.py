"""Tools and calls to them, in the one shape that chat templates take, however they were written or stored."""

import json
from typing import Any

from align.data.limits import check_row
from align.data.skipped import BadRow
from align.records import Message, Text

TOOL_KEYS = ("tools", "functions", "tool_calls", "function_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


def as_calls(value: Any, column: str) -> list[dict[str, Any]]:
    """Return calls in the standard shape, from one or a list, with name and arguments under `function` or bare."""
    calls = []
    for given in value if isinstance(value, list | tuple) else [value]:
        function = _function(given)
        if function is None:
            raise BadRow(f"{column} has a tool call with no name")
        arguments = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
        call = {"type": "function", "function": {"name": function["name"], "arguments": _arguments(arguments, column)}}
        if given.get("id") is not None:
            call["id"] = given["id"]
        calls.append(call)
    return calls


def _arguments(value: Any, column: str) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value.strip() or "{}", strict=False)
        except (ValueError, RecursionError):
            raise BadRow(f"{column} has a tool call whose arguments are not JSON") from None
        check_row(value)
    if not isinstance(value, dict | None):
        raise BadRow(f"{column} has a tool call whose arguments are not a JSON object")
    return value or {}


def are_tools(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(_function, value))


def as_tools(value: Any) -> list[dict[str, Any]]:
    """Return tools in the standard shape, from a list of JSON schemas, each under `function` or bare."""
    if not are_tools(value):
        raise BadRow("tools is not a list of JSON schemas that each have a name")
    tools = []
    for given in value:
        function = {
            "parameters" if key == "input_schema" else key: item
            for key, item in (_function(given) or {}).items()
            if key != "type" and item is not None
        }
        tools.append({"type": "function", "function": _with_whole_bounds(function)})
    return tools


def _function(value: Any) -> dict[str, Any] | None:
    """Return the part of a tool or a call that names the function, or None if no part does."""
    if not isinstance(value, dict):
        return None
    function = value.get("function") or value
    is_named = isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"].strip()
    return function if is_named else None


def without_padding(value: Any, in_tools: bool = False) -> Any:
    """Remove the nulls from tools and calls. Arrow gives each object every key that any row has there, as a null."""
    if isinstance(value, list):
        return [without_padding(item, in_tools) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: without_padding(item, in_tools or str(key).lower() in TOOL_KEYS)
        for key, item in value.items()
        if item is not None or not in_tools
    }


def shows_padding(tools: list[dict[str, Any]]) -> bool:
    """Return whether a schema has a null parameter, which shows that its row was once in an Arrow table."""
    return any(None in _properties(tool["function"].get("parameters")).values() for tool in tools)


def _properties(schema: Any) -> dict[str, Any]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def with_declared_integers(text: Text, tools: list[dict[str, Any]]) -> Text:
    """Turn 3.0 back into 3 where a tool's schema says `integer`. Arrow makes it 3.0 if another row has 2.5."""
    if isinstance(text, str):
        return text
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}

    def mended(turn: Message) -> Message:
        calls = []
        for call in turn["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            calls.append(call | {"function": {"name": name, "arguments": _as_declared(arguments, schemas.get(name))}})
        return turn | {"tool_calls": calls}

    return [mended(turn) if "tool_calls" in turn else turn for turn in text]


def _as_declared(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict):
        return {key: _as_declared(item, _properties(schema).get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_declared(item, schema.get("items")) for item in value]
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and schema.get("type") == "integer" else value


def _with_whole_bounds(schema: Any) -> Any:
    """Turn 3.0 back into 3 inside a schema, for an integer's `minimum`, `default` and the like."""
    if not isinstance(schema, dict):
        return schema
    return {key: _as_declared(_with_whole_bounds(item), schema) for key, item in schema.items()}
