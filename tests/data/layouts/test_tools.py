"""Tools, calls and reasoning are the same however they were written or stored."""

import json
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from align import UserError
from tests import tiny
from tests.data import INPUTS, assistant, read, user

SCHEMA = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}


def wrapped(function):
    return {"type": "function", "function": function}


def calling(arguments, name="f"):
    return assistant("") | {"tool_calls": [wrapped({"name": name, "arguments": arguments})]}


def row(arguments, name="f", **properties):
    schema = {"name": name, "parameters": {"type": "object", "properties": properties}}
    return {"messages": [user("q"), calling(arguments, name)], "tools": [wrapped(schema)]}


def as_read(source):
    """As text, in which the order of keys and 3 against 3.0 both count."""
    return json.dumps([(e.prompt, e.replies, e.columns.get("tools")) for e in read(source)])


def reply(message):
    return read([{"messages": [user("q"), message]}])[0].replies[0]


def test_arrow_gives_back_the_rows_that_went_in():
    rows = [
        row({"size": 3}, "a", size={"type": "integer", "minimum": 1}),
        row({"size": 2.0}, "b", size={"type": "number", "minimum": 0.5}),
        row({"to": {"city": "Oslo"}}, "c", to={"type": "object", "properties": {"city": {"type": "string"}}}),
        row({"to": {"zips": [1]}}, "d", to={"type": "object"}),
        row({}, "e"),
    ]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, "rows.parquet")
    dataset = datasets.Dataset(table)
    saved_as_json = tiny.write_rows(Path("padded.jsonl"), table.to_pylist())
    expected = json.dumps([([user("q")], [each["messages"][1:]], each["tools"]) for each in rows])
    for source in (rows, "rows.parquet", dataset, dataset.to_iterable_dataset(), saved_as_json):
        assert as_read(source) == expected


def test_the_parquet_that_datasets_makes_of_a_file_reads_like_the_file():
    source = INPUTS / "tool-arguments.jsonl"
    dataset = datasets.load_dataset("json", data_files=str(source), cache_dir="cache")["train"]
    dataset.to_parquet("rows.parquet")
    assert as_read("rows.parquet") == as_read(dataset) == as_read(source)
    arguments = [e.replies[0][0]["tool_calls"][0]["function"]["arguments"] for e in read(source)]
    assert arguments == [{"tank": 3}, {"gate": "north"}, {}]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text("ab", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("abc", max_size=2), inner, max_size=2),
    max_leaves=4,
)


@given(st.dictionaries(st.text("xyz", max_size=2), values, max_size=3))
def test_arguments_in_json_survive_whole_with_their_nulls(arguments):
    expected = json.dumps([([user("q")], [[calling(arguments)]], row({})["tools"])])
    in_arrow = datasets.Dataset.from_list([row(json.dumps(arguments), unused={"type": "string"}) | {"tools": None}])
    assert as_read([row(arguments)]) == as_read([row(json.dumps(arguments))]) == expected
    assert read(in_arrow)[0].replies == ([calling(arguments)],)


@pytest.mark.parametrize("arguments", ["{}", "", " ", "null", None, {}])
def test_no_arguments(arguments):
    assert reply(calling(arguments)) == [calling({})]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (calling('{"x": 1'), "arguments are not JSON"),
        (calling("[1]"), "not a JSON object"),
        (calling({}, name=None), "call with no name"),
        ({"from": "function_call", "value": "f(1)"}, "call that is not JSON"),
    ],
)
def test_a_call_that_cannot_be_read_is_a_broken_row(message, cause):
    with pytest.raises(UserError, match=f"row 1: .*{cause}"):
        reply(message)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]},
        {"role": "assistant", "tool_calls": '[{"function": {"arguments": {"x": 1}, "name": "f"}}]'},
        {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": '{"x": 1}'}},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
    ],
)
@pytest.mark.parametrize(
    "tools", [{"tools": [wrapped(SCHEMA)]}, {"tools": json.dumps([SCHEMA])}, {"functions": [SCHEMA]}]
)
def test_every_spelling_gives_one_shape(message, tools):
    expected = json.dumps([([user("q")], [[calling({"x": 1})]], [wrapped(SCHEMA)])])
    assert as_read([{"messages": [user("q"), message]} | tools]) == expected


def test_a_calls_id_stays_and_other_functions_are_no_tools():
    call = wrapped({"name": "f", "arguments": {}}) | {"id": "call_1"}
    assert reply(assistant("") | {"tool_calls": [call | {"index": 0}]})[0]["tool_calls"] == [call]
    assert read([{"prompt": "p", "functions": ["sin"]}])[0].columns == {"functions": ["sin"]}


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "hm", "text": None},
        {"type": "reasoning", "text": "hm"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]},
    ],
)
def test_reasoning_parts_are_reasoning_and_not_text(part):
    assert reply(assistant([part, {"type": "text", "text": "7"}])) == [assistant("7") | {"reasoning_content": "hm"}]
    assert reply(calling({}) | {"content": [part]}) == [calling({}) | {"reasoning_content": "hm"}]


def test_reasoning_keeps_its_own_key():
    assert reply({"role": "assistant", "thinking": "hm"}) == [assistant("") | {"thinking": "hm"}]
