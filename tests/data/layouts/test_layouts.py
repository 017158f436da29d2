import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import align
from align import UserError
from tests import tiny
from tests.data import assistant, read, system, triples, user


def sides(flip, good, bad):
    return (bad, good) if flip else (good, bad)


def named(names, values):
    return dict(zip(names.split(), values, strict=True))


def gpt(text):
    return {"from": "gpt", "value": text}


# Each writes a prompt, the better reply and the worse. Where a layout has sides, `f` puts the better one second.
LAYOUTS = {
    "strings": lambda p, g, b, f: {"prompt": p, "chosen": g, "rejected": b},
    "question": lambda p, g, b, f: {"question": p, "chosen": g, "rejected": b},
    "messages": lambda p, g, b, f: {"prompt": [user(p)], "chosen": [assistant(g)], "rejected": [assistant(b)]},
    "implied": lambda p, g, b, f: {"chosen": [user(p), assistant(g)], "rejected": [user(p), assistant(b)]},
    "repeated": lambda p, g, b, f: {
        "prompt": p,
        "chosen": [user(p), assistant(g)],
        "rejected": [user(p), assistant(b)],
    },
    "repeated text": lambda p, g, b, f: {"prompt": p, "chosen": p + g, "rejected": p + b},
    "hh": lambda p, g, b, f: named("chosen rejected", [f"\n\nHuman: {p}\n\nAssistant: {r}" for r in (g, b)]),
    "hh prompt": lambda p, g, b, f: {"prompt": f"\n\nHuman: {p}\n\nAssistant:", "chosen": f" {g}", "rejected": f" {b}"},
    "sharegpt": lambda p, g, b, f: {
        "conversations": [{"from": "human", "value": p}],
        "chosen": gpt(g),
        "rejected": gpt(b),
    },
    "alpaca": lambda p, g, b, f: {"instruction": p, "input": "", "output": "x", "chosen": g, "rejected": b},
    "openai": lambda p, g, b, f: named(
        "input preferred_output non_preferred_output", [{"messages": [user(p)]}, [assistant(g)], [assistant(b)]]
    ),
    "shp": lambda p, g, b, f: named(
        "history human_ref_A human_ref_B labels score_A score_B", [p, *sides(f, g, b), int(not f), 1, 1]
    ),
    "helpsteer2": lambda p, g, b, f: named(
        "prompt response_1 response_2 preference_strength", [p, *sides(f, g, b), 2 if f else -1]
    ),
    "helpsteer3": lambda p, g, b, f: named(
        "context response1 response2 overall_preference", [[user(p)], *sides(f, g, b), 1 if f else -3]
    ),
    "arena": lambda p, g, b, f: named(
        "conversation_a conversation_b winner", [*([user(p), assistant(r)] for r in sides(f, g, b)), "model_" + "ab"[f]]
    ),
    "arena table": lambda p, g, b, f: named(
        "prompt response_a response_b winner_model_a winner_model_b winner_tie",
        [*(json.dumps([t]) for t in (p, *sides(f, g, b))), int(not f), int(f), 0],
    ),
    "winner": lambda p, g, b, f: named("prompt response_a response_b winner", [p, *sides(f, g, b), "AB"[f]]),
    "pandalm": lambda p, g, b, f: named(
        "instruction response1 response2 annotator1 annotator2 annotator3", [p, *sides(f, g, b), 1 + f, 0, 1 + f]
    ),
    "ranked": lambda p, g, b, f: {"instruction": p, "output": [g, b], "history": []},
    "ranks": lambda p, g, b, f: {"prompt": p, "responses": list(sides(f, g, b)), "ranks": list(sides(f, 1, 2))},
    "scores": lambda p, g, b, f: {"prompt": p, "responses": list(sides(f, g, b)), "scores": list(sides(f, 9, 2.5))},
    "records": lambda p, g, b, f: {
        "instruction": p,
        "completions": list(sides(f, {"response": g, "overall_score": 8}, {"response": b, "overall_score": 3})),
    },
}
texts = st.text(st.characters(codec="utf-8"), max_size=15).filter(lambda text: "\n\n" not in text)
examples = st.tuples(texts.map("P{}.".format), texts.map("G{}.".format), texts.map("B{}.".format))


@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    rows=st.lists(st.tuples(examples, st.booleans()), min_size=1, max_size=4),
    case=st.sampled_from([str, str.upper, str.title]),
)
def test_random_examples_come_back_from_each_layout(layout, rows, case):
    written = [{case(name): value for name, value in LAYOUTS[layout](*texts, flip).items()} for texts, flip in rows]
    assert triples(written) == [texts for texts, _ in rows]
    assert [triple[0] for triple in triples(written)] == [
        e.prompt if isinstance(e.prompt, str) else e.prompt[0]["content"] for e in read(written, "prompts")
    ]


def test_hh_transcripts_that_differ_before_the_last_turn():
    shared = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: "
    (example,) = read([{"chosen": shared + "d\n\nHuman: e\n\nAssistant: f", "rejected": shared + "dd"}])
    assert example.prompt == [user("a"), assistant("b"), user("c")]
    assert example.replies == ([assistant("d"), user("e"), assistant("f")], [assistant("dd")])


def test_plain_texts_imply_the_words_that_they_share():
    assert triples([{"chosen": "The sky is blue", "rejected": "The sky is black"}]) == [
        ("The sky is", " blue", " black")
    ]


def test_a_reply_that_happens_to_begin_with_its_prompt_is_whole():
    rows = [
        {"prompt": "Hi", "chosen": "Hi there", "rejected": "Hi!"},
        {"prompt": "Why?", "chosen": "So", "rejected": "No"},
    ]
    assert triples(rows)[0] == ("Hi", "Hi there", "Hi!")


def test_alpacas_input_history_and_system():
    row = {"instruction": "Add", "input": "1 2", "history": [["a", "b"]], "system": "s", "chosen": 3, "rejected": True}
    assert triples([row]) == [([system("s"), user("a"), assistant("b"), user("Add\n\n1 2")], "3", "true")]


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        ({"winner": "tie (bothbad)"}, (0, 1, 0.5, 0)),
        ({"winner": "Response 2", "margin": "0,5"}, (1, 0, 1, 0.5)),
        ({"preference_strength": 3}, (1, 0, 1, 3)),
        ({"preference_strength": "0"}, (0, 1, 0.5, 0)),
        ({"annotator1": 2, "annotator2": 1, "annotator3": 2}, (1, 0, 2 / 3, 0)),
        ({"annotator1": 0, "annotator2": 1, "annotator3": 0}, (0, 1, 0.5, 0)),
        ({"score_1": 2, "score_2": 7}, (1, 0, 1, 0)),
    ],
)
def test_ties_split_votes_and_margins(verdict, expected):
    (example,) = read([{"prompt": "p", "response_1": "a", "response_2": "b"} | verdict])
    assert example.preferences == (pytest.approx(expected),)


@pytest.mark.parametrize("columns", ["response_a response_b", "response1 response2", "response_0 response_1"])
def test_a_winner_of_0_and_1_is_never_guessed_even_when_bad_rows_may_be_skipped(columns):
    rows = [named(f"prompt {columns} winner", ["p", "x", "y", winner]) for winner in (1, 0)]
    with pytest.raises(UserError, match="--winner-values"):
        read(rows, skip_bad_rows=True)
    assert triples(rows, winner_values="0,1") == [("p", "y", "x"), ("p", "x", "y")]
    assert len(read(rows, "prompts")) == 2


def test_any_other_layout_is_named_with_columns():
    rows = [{"Q": "p", "Old": "x", "New": "y", "Best": best} for best in ("new", "OLD", "meh")]
    with pytest.raises(UserError, match=r"no layout fits.*--columns"):
        read(rows)
    columns = "prompt=Q,first=Old,second=3,winner=Best"
    with pytest.raises(UserError, match="row 3: best is 'meh'"):
        read(rows, columns=columns)
    assert [e.preferences[0][:3] for e in read(rows, columns=columns, winner_values="old,new,meh")] == [
        (1, 0, 1),
        (0, 1, 1),
        (0, 1, 0.5),
    ]
    with pytest.raises(UserError, match="no column Newer"):
        read(rows, columns="first=Newer")


def test_scored_rows_are_compared_within_their_prompt():
    rows = [named("prompt response helpfulness", row) for row in [("p", "a", 1), ("q", "b", 4), ("p", "c", 3)]]
    assert triples(rows) == [("p", "c", "a")]
    assert align.inspect_data(rows).left_out == {"its prompt has only one reply": [("data", 2)]}


def test_demonstrations_keep_their_answer_for_reward_functions():
    (example,) = read([{"question": "q", "answer": "#### 4"}], "prompts")
    assert (example.prompt, example.columns) == ("q", {"answer": "#### 4"})
    (example,) = read([{"messages": [user("a"), assistant("b")]}])
    assert (example.prompt, example.replies) == ([user("a")], ([assistant("b")],))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": 1, "prompt": 8, "text": "p", "result_x": "a", "result_y": "b"}, "no winner column.*join"),
        ({"id": 1, "prompt": 8, "winner": "left"}, "not the two replies.*join"),
        (
            {"question": "q", "prediction 1": "a", "prediction 2": "b", "prediction 3": "c", "preference": [1, 2, 0]},
            "3 verdicts a row",
        ),
        ({"Frage": "Wie geht es?", "chosen": "Gut", "rejected": "Nein"}, "--columns prompt=frage"),
        ({"prompt": "p", "completion": "a", "kto_tag": "meh"}, "neither good nor bad"),
        ({"prompt": "p", "response1": "a", "response2": "b", "annotator1": 0}, "--winner-values"),
        ({"prompt": "p", "response": "a", "score": "1,200"}, "thousands or decimals"),
        ({"instruction": "i", "input": "j", "context": "k"}, "may all be part of the prompt"),
        ({"prompt": '[{"role": "user", "content": "\\ud83d"}]'}, "surrogate"),
        ({"prompt": "p", "responses": ["a", "b"]}, "--columns ranked=responses"),
        ({"prompt": "p", "chosen": "a", "rejectd": "b"}, "no rejected column"),
        ({"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]}, "share no prompt"),
        ({"prompt": [{"role": "wizard", "content": "a"}]}, "unknown role wizard"),
        ({"prompt": "p", "chosen": "a", "rejected": "b", "probability": 80}, "between 0 and 1"),
    ],
)
def test_what_is_missing_is_named(row, message):
    with pytest.raises(UserError, match=message):
        read([row])


def test_the_report_and_the_rows_that_it_writes():
    table = [
        ("p", "long one", "b", "a"),
        ("p", "long one", "b", "b"),
        ("q", "c", "c", "a"),
        ("r", "", "dd", "b"),
        ("s", "e", "f", "tie"),
    ]
    rows = [named("prompt response_a response_b winner", row) for row in table]
    rows[3]["prompt"] = [system("s"), user("r")]
    report = align.inspect_data(rows, to="out.jsonl")
    assert (report.rows, report.usable, report.first_wins, report.second_wins, report.ties) == (5, 4, 2, 2, 1)
    assert report.duplicates == report.contradictions == [("data", 2)]
    assert report.longer_wins == pytest.approx(2 / 3)
    assert report.lengths["replies"][-1] == 8
    assert "1 row, its replies are identical: row 3" in str(report)
    assert triples("out.jsonl") == triples([rows[0], rows[1], rows[3]])
    assert datasets.Dataset.from_list(tiny.read_rows(Path("out.jsonl")))[0] == {
        "prompt": [user("p")],
        "chosen": [assistant("long one")],
        "rejected": [assistant("b")],
    }


PAIR = {"chosen": "x", "rejected": "y"}
TALK = [user("a"), assistant("b"), user("c")]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "Who?", "context": "Ann ran."}, "Who?\n\nAnn ran."),
        ({"instruction": "Be brief", "query": "Why?"}, "Be brief\n\nWhy?"),
        ({"prompt": "Q: Why? A:", "question": "Why?"}, "Q: Why? A:"),
        ({"prompt": "c", "messages": TALK}, TALK),
        ({"prompt": "c", "messages": TALK[:2]}, TALK),
        ({"prompt": "a", "messages": [*TALK, assistant("x")]}, TALK),
        ({"instruction": "Go", "input": float("nan")}, "Go"),
        ({"prompt": np.array(TALK)}, TALK),
        ({"prompt": str(np.array(TALK))}, TALK),
        ({"conversations": [{"From": "Human", "Value": "a"}, {"From": "chatgpt", "Value": "b"}, user("c")]}, TALK),
    ],
)
def test_no_part_of_a_prompt_goes_missing(row, prompt):
    assert triples([row | PAIR]) == [(prompt, "x", "y")]


def test_every_command_takes_the_same_prompt_from_a_row():
    row = {"prompt": "a", "conversation": [{"input": "?"}]} | {
        side: [*TALK, assistant(text)] for side, text in PAIR.items()
    }
    assert read([row], "prompts")[0].prompt == read([row], "preferences")[0].prompt == TALK


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"response1": "y", "response2": "x", "winner": "response2", "annotator_1": 1}, {}),
        ({"a_text": "x", "b_text": "y", "winner": "a"}, "first=b_text,second=a_text"),
        ({"response_1": "y", "response_2": "x", "s": 2}, "first=response_2,second=response_1,strength=s"),
        ({"response1": "x", "response2": "y", "overall_preference": 1}, {}),
        ({"response_a": "y", "response_b": "x", "chosen": "B", "rejected": "A"}, {}),
        ({"completions": [{"response": r, "score": s} for r, s in (("y", 1), ("z", None), ("x", 2))]}, {}),
    ],
)
def test_the_winner_is_the_one_that_the_row_names(row, columns):
    assert triples([{"prompt": "p"} | row], columns=columns) == [("p", "x", "y")]


@pytest.mark.parametrize(
    "reply", ['[{"from": "NYC", "to": "LA"}]', '{"role": "admin", "value": 1}', "Human: hi\n\nAssistant: hello"]
)
def test_a_reply_that_looks_like_structure_stays_text(reply):
    assert triples([{"prompt": "Write one", "chosen": reply, "rejected": reply + "!"}]) == [
        ("Write one", reply, reply + "!")
    ]


def test_scored_conversations_and_prompts_implied_in_chinese():
    rows = [{"messages": [user("p"), assistant(reply)], "score": score} for reply, score in (("y", 1), ("x", 2))]
    assert triples(rows) == [("p", "x", "y")]
    assert triples([{"chosen": "天空是蓝的", "rejected": "天空是绿的"}]) == [("天空是", "蓝的", "绿的")]
