"""SFT imitates only what the data wants imitated, and `align data` shows the same."""

import re
from pathlib import Path

import pytest

import align
from align import UserError
from tests import tiny
from tests.data import INPUTS, assistant, plain, read, triples, user

THUMBS = ["thumbs-kto-tag.json", "thumbs-label.jsonl", "thumbs-messages.json"]


def trained(trainer):
    """For each training example, the text of the tokens that carry a loss."""
    replies = [reply for each in trainer.training for reply in each.group.replies]
    return [
        trainer.renderer.text([token for token, own in zip(reply.ids, reply.trained, strict=True) if own])
        for reply in replies
    ]


def exported(source, **given):
    align.inspect_data(source, to="out.jsonl", overwrite=True, **given)
    return [plain(row["completion"], "assistant") for row in tiny.read_rows(Path("out.jsonl"))]


def rows_with(column, values):
    return [{"prompt": f"film {n}", "response": f"reply {n}", column: value} for n, value in enumerate(values)]


@pytest.mark.parametrize(("name", "columns"), [*((name, {}) for name in THUMBS), (THUMBS[1], "score=label")])
def test_sft_imitates_only_the_good_rows_and_the_preview_agrees(chat_model, name, columns):
    trainer = tiny.trainer("sft", chat_model, data=INPUTS / name, columns=columns, eval_data="none")
    assert trained(trainer) == ["good<|im_end|>"] * 3
    assert trainer.facts["left_out"] == {"its reply is marked bad": 9}
    report = align.inspect_data(INPUTS / name, columns=columns, model=chat_model)
    assert (report.usable, report.left_out) == (3, trainer.skipped.reasons())
    assert exported(INPUTS / name, columns=columns) == ["good"] * 3


@pytest.mark.parametrize("column", ["Label", "kto_tag", "thumbs", "feedback", "rating"])
@pytest.mark.parametrize("words", ["True FALSE", "1 0", "1.0 -1", "yes No", "Good bad", "up down", "👍 👎"])
def test_marks_as_people_type_them(column, words):
    good, bad = words.split()
    Path("t.csv").write_text(f"prompt,response,{column}\np,a,{bad}\nq,b, {good}\nr,c,{bad}\n", encoding="utf-8")
    assert [example.marks for example in read("t.csv")] == [(False,), (True,), (False,)]
    assert exported("t.csv") == ["b"]


def test_a_mark_that_is_missing_or_mistyped_is_a_broken_row():
    with pytest.raises(UserError, match=r"(?s)row 2: label is 'baad'.*label=none.*row 4: it has no label"):
        read(rows_with("label", ["good", "baad", "bad", ""]))


def test_a_bad_mark_counts_when_the_first_rows_have_none():
    rows = rows_with("label", [None] * 100 + [False, True])
    assert exported(rows)[99:] == ["reply 99", "reply 101"]


@pytest.mark.parametrize("labels", [[0, 1, 2], ["sport", "news", "no"], ["positive", "negative", "negative"]])
def test_a_label_that_is_a_class_marks_nothing(labels):
    assert len(exported(rows_with("label", labels))) == 3


def test_a_label_that_may_be_the_answer_is_not_guessed_at():
    def rows(labels):
        return [{"prompt": f"{a}?", "response": a, "label": b} for a, b in zip(["Yes", "No"], labels, strict=True)]

    assert exported(rows(["yes", "no"])) == ["Yes", "No"]
    with pytest.raises(UserError, match=r"label=label.*label=none"):
        read(rows([True, False]))
    assert exported(rows([True, False]), columns="label=none") == ["Yes", "No"]
    assert exported(rows([True, False]), columns="label=label") == ["Yes"]


def test_a_bad_mark_outweighs_a_high_score():
    rows = [row | {"score": 8.125 - n} for n, row in enumerate(rows_with("label", [False, True]))]
    assert exported(rows) == ["reply 1"]
    with pytest.raises(UserError, match="label=none"):
        read([row | {"label": int(row["label"])} for row in rows])


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        ([0, 1, 0], [1]),
        ([0.1, 0.9, 0.5], [1, 2]),
        ([1, 2, 3, 5], [2, 3]),
        ([4, 5], [0, 1]),
        ([3, 9, 6], [1, 2]),
        ([-1.2345, 0.0312], [0, 1]),  # a reward model's, as best-of sampling writes them
    ],
)
def test_a_lone_reply_with_a_low_rating_is_not_imitated(scores, kept):
    assert exported(rows_with("score", scores)) == [f"reply {n}" for n in kept]
    assert len(exported(rows_with("score", scores), columns="score=none")) == len(scores)


def test_the_best_of_bad_replies_is_not_imitated(chat_model):
    ratings = {"p": [1, 2], "q": [1], "r": [2, 5]}
    rows = [{"prompt": p, "responses": [f"{p}{n}" for n in each], "scores": each} for p, each in ratings.items()]
    trainer = tiny.trainer("sft", chat_model, data=rows, eval_data="none")
    assert trained(trainer) == ["r5<|im_end|>"]
    assert list(trainer.facts["left_out"].values()) == [2]


def test_pairs_come_from_prompts_with_a_good_and_a_bad_reply(chat_model):
    table = [("p", "bad", False), ("q", "alone", True), ("p", "fine", True), ("p", "nice", True)]
    rows = [dict(zip(("prompt", "completion", "label"), row, strict=True)) for row in table]
    assert triples(rows, need="preferences") == [("p", "fine", "bad"), ("p", "nice", "bad")]
    trainer = tiny.trainer("dpo", chat_model, data=rows, eval_data="none")
    assert trainer.facts == {"pairs": 2, "left_out": {"its prompt does not have both a good and a bad reply": 1}}
    with pytest.raises(UserError, match=r"no prompt has one of each.*align sft"):
        read(INPUTS / THUMBS[0], "preferences")
    assert len(read(INPUTS / THUMBS[0], "prompts")) == 12


@pytest.mark.parametrize(
    ("keys", "is_trained"),
    [
        *(({key: value}, False) for key in ("weight", "loss", "train", "training") for value in (0, "0", False)),
        *(({"weight": value}, True) for value in (1, 1.0, "1", True, None)),
        ({"weight": 0.0}, False),
        ({"masked": True}, False),
        ({"masked": False}, True),
    ],
)
def test_a_turn_carries_a_weight_only_if_it_is_not_trained(keys, is_trained):
    (example,) = read([{"messages": [user("a") | keys, assistant("b") | keys]}])
    assert example.prompt == [user("a")]
    assert repr(example.replies[0]) == repr([assistant("b") | ({} if is_trained else {"weight": 0})])


@pytest.mark.parametrize("keys", [{"weight": 0.5}, {"weight": -1}, {"loss": "some"}, {"train_detail": [{"train": 0}]}])
def test_any_other_weight_is_a_broken_row(keys):
    with pytest.raises(UserError, match=f"row 1: messages has a message .*{next(iter(keys))}"):
        read([{"messages": [user("a"), assistant("b") | keys]}])


def test_a_row_with_no_turn_to_train_is_left_out(chat_model):
    def talk(first, last):
        return {
            "messages": [user("a"), assistant("b") | {"weight": first}, user("c"), assistant("d") | {"weight": last}]
        }

    rows = [talk(0, 0), talk(1, 0), talk(0, 1)]
    trainer = tiny.trainer("sft", chat_model, data=rows, eval_data="none")
    assert trainer.skipped.reasons() == {"all of the assistant's turns have weight 0": [("data", 1)]}
    assert align.inspect_data(rows, all_turns=False).left_out == {"its reply has weight 0": [("data", 1), ("data", 2)]}


TALK = [{"messages": [user("a"), assistant("first " * 150), user("c"), assistant("last")]}]


@pytest.mark.parametrize("all_turns", [True, False])
@pytest.mark.parametrize("source", [TALK, INPUTS / "turn-weights.jsonl", INPUTS / "tool-calls-sharegpt.json"])
def test_the_preview_marks_the_tokens_that_sft_trains(tmp_path, source, all_turns):
    model = tiny.write_model(tmp_path / "m", "llama", tiny.CHATML, max_position_embeddings=1024)
    text = trained(tiny.trainer("sft", model, data=source, all_turns=all_turns, eval_data="none"))[0]
    shown = align.inspect_data(source, model=model, all_turns=all_turns).example.partition("--- prompt")[2]
    pieces = "".join(re.findall("«(.*?)»", shown, re.DOTALL)).split(" [...] ")
    assert re.fullmatch(".+".join(map(re.escape, pieces)), text, re.DOTALL)


def test_the_preview_marks_the_stop_token_that_sft_adds_to_plain_text(base_model):
    report = align.inspect_data([{"prompt": "the film", "completion": " is good"}], model=base_model)
    assert report.example.endswith("« is good<|im_end|>»")
