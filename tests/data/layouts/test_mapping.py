"""--columns: paths, names for reward functions, and positions."""

import json
import shlex
from pathlib import Path

import pytest

import align
from align import UserError
from tests.data import INPUTS, assistant, read, triples, user

POSITIONS = "prompt=1,chosen=2,rejected=3"
PAIRS = [("How do I pay?", "By card, at the desk.", "No."), ("Where are you?", "In Leeds.", "Guess.")]


def advice(source, **given):
    """The words of the command that the refusal ends in."""
    with pytest.raises(UserError) as caught:
        read(source, **given)
    return shlex.split(str(caught.value).splitlines()[-1])


def table(*rows):
    Path("t.tsv").write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return "t.tsv"


def test_label_studios_export_is_read_by_the_command_that_its_refusal_gives():
    source = INPUTS / "label-studio.json"
    *command, columns = advice(source)
    assert command == ["align", "data", str(source), "--columns"]
    assert triples(source, columns=columns) == [(f"Name tree {n}.", "An oak.", "No idea.") for n in range(4)]


def test_the_advice_takes_every_annotator_and_no_prediction():
    def votes(*sides):
        return [{"result": [{"value": {"selected": side}}]} for side in sides]

    row = {"annotations": votes("left", "right", "right"), "predictions": votes("left")}
    rows = [row | {"data": {"prompt": "p", "answer1": "x", "answer2": "y"}}]
    (example,) = read(rows, columns=advice(rows)[-1])
    assert example.preferences == (pytest.approx((1, 0, 2 / 3, 0)),)


def test_any_nested_layout_gets_its_paths():
    rows = [{"id": 1, "item": {"messages": [user("p")], "pair": {"chosen": "x", "rejected": "y"}}}]
    assert triples(rows, columns=advice(rows)[-1]) == [("p", "x", "y")]


@pytest.mark.parametrize("spell", [lambda value: value, json.dumps])
def test_paths_go_into_objects_lists_and_cells_of_json(spell):
    rows = [{"Task": spell({"The Question": "p"}), "tries": spell([{"text": "y"}, {"text": "x"}]), "a.b": "z"}]
    assert triples(rows, columns="prompt=task.the question,chosen=tries.-1.text,rejected=tries[0].text") == [
        ("p", "x", "y")
    ]
    assert triples(rows, columns="prompt=a.b,chosen=2.1.text,rejected=2.0.text") == [("z", "x", "y")]


def test_a_lists_indices_do_not_say_what_a_winner_of_1_means():
    rows = [{"prompt": "p", "tries": ["w", "x", "y"], "winner": 1}]
    with pytest.raises(UserError, match="--winner-values"):
        read(rows, columns="first=tries.1,second=tries.2")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("promt=data.prompt", "no field promt. Did you mean prompt"),
        ("prompt=data.promt", "nothing at data.promt. Did you mean prompt.*data has prompt, answer1, answer2"),
        ("answer=dta.prompt", "no column dta. Did you mean data"),
    ],
)
def test_a_slip_in_columns_is_named(columns, message):
    with pytest.raises(UserError, match=message):
        read(INPUTS / "label-studio.json", columns=columns)


def test_a_name_that_is_no_field_is_pointed_out_where_no_reward_runs(capsys):
    rows = [{"prompt": "p", "response": "x", "other": "y"}]
    read(rows, "prompts", columns="best=other")
    assert not capsys.readouterr().err
    read(rows, columns="best=other")
    assert "only reward functions see best" in capsys.readouterr().err


def test_a_path_names_the_column_that_a_reward_asks_for():
    columns = "answer=reward_model.ground_truth"
    assert [e.columns["answer"] for e in read(INPUTS / "verl-rows.jsonl", "prompts", columns=columns)][:2] == ["2", "3"]
    rows = [{"prompt": "0 + 2?", "response": said, "reward_model": {"ground_truth": "2"}} for said in ("2", "3")]
    scored = align.score(data=rows, columns=columns, reward="builtin:final_number")
    assert scored == [rows[0] | {"score": 1}, rows[1] | {"score": 0}]
    assert read([{"prompt": "p", "x": {"y": 7}}], "prompts", columns="label=x.y")[0].columns["label"] == 7


@pytest.mark.parametrize(
    "header", [("Customer question", "Good reply", "Bad reply"), ("Q", "Better", "Worse"), ("0", "1", "2")]
)
def test_with_positions_a_header_is_not_a_pair(header):
    assert triples(table(header, *PAIRS, header), columns=POSITIONS) == PAIRS


def test_a_header_is_known_by_the_numbers_under_it():
    source = table(("Frage", "Gut", "Schlecht", "Nr"), *((*pair, "7") for pair in PAIRS))
    assert triples(source, columns=POSITIONS) == PAIRS


@pytest.mark.parametrize(
    "rows", [PAIRS, [("film 1", "good", "bad"), ("film 2", "good", "bad")], [("Two and two?", "four", "five"), *PAIRS]]
)
def test_with_positions_a_first_row_of_data_is_kept(rows):
    assert triples(table(*rows), columns=POSITIONS) == rows


@pytest.mark.parametrize("first", [("Frage", "Gut", "Schlecht"), ("Hi", "Hello", "Go away")])
def test_a_first_row_that_could_be_either_is_not_guessed_at(first):
    source = table(first, *PAIRS)
    with pytest.raises(UserError, match=r"row 1: there is no telling whether .* is a header or data"):
        read(source, columns=POSITIONS)
    assert triples(source, columns=advice(source, columns=POSITIONS)[-1]) == PAIRS
    assert triples(table(("prompt", "chosen", "rejected"), first, *PAIRS), columns=POSITIONS) == [first, *PAIRS]


@pytest.mark.parametrize("columns", [{}, "chosen=messages"])
def test_the_last_message_beats_a_rejected_response(columns):
    assert triples(INPUTS / "rejected-response.jsonl", columns=columns) == [
        (f"Name tree {n}.", "An oak.", "No idea.") for n in range(4)
    ]


def test_other_shapes_of_a_rejected_response():
    talk = [user("p"), assistant("x")]
    assert triples([{"query": "p", "response": "x", "rejected_response": "y"}]) == [("p", "x", "y")]
    assert triples([{"messages": talk, "rejected_messages": [user("p"), assistant("y")]}]) == [("p", "x", "y")]
    with pytest.raises(UserError, match="row 2: messages does not end with the assistant's reply"):
        read([{"messages": messages, "rejected_response": "y"} for messages in (talk, talk[:1])])
    with pytest.raises(UserError, match=r"row 1: .*unknown role wizard"):
        read([{"messages": [{"role": "wizard", "content": "p"}, assistant("x")], "rejected_response": "y"}])
    with pytest.raises(UserError, match="no chosen column"):
        read([{"prompt": "p", "response": "x", "rejected": True}])


def test_replies_rated_by_aspect_are_ordered_by_their_mean():
    assert {triple[1:] for triple in triples(INPUTS / "ratings-by-aspect.jsonl")} == {("Best", "Worst")}
    ratings = {"uneven": ["5", "1", "1"], "partly rated": ["N/A", "3", "N/A"], "unrated": ["N/A"] * 3}
    completions = [
        {"response": text, "annotations": {f"aspect {n}": {"Rating": rating} for n, rating in enumerate(each)}}
        for text, each in ratings.items()
    ]
    assert triples([{"instruction": "p", "completions": completions}]) == [("p", "partly rated", "uneven")]
