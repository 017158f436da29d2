"""The findings on SFT, DPO and reward models, each on a real run that earns it."""

import json
import random
import re
from importlib.resources import files

import pytest

import align
from tests import tiny

FAST = {"precision": "fp32", "eval_fraction": 0.3}


def findings(summary):
    return {finding["code"]: finding for finding in summary["verdict"]}


def demonstrations(reply, numbers=range(60)):
    return [{"prompt": f"film {n} is", "completion": reply} for n in numbers]


def test_pairs_put_in_order_by_a_tiny_shift_leave_the_replies_unchanged(chat_model):
    summary = align.train_dpo(model=chat_model, data=tiny.pairs(100), steps=8, learning_rate=1e-5, **FAST)
    assert summary["eval"]["accuracy_interval"][0] > 0.5
    (finding,) = summary["verdict"]
    assert (finding["code"], finding["level"]) == ("unchanged", "bad")
    assert "Replies hardly changed" in finding["text"]
    assert "--learning-rate" in finding["text"]


def test_a_held_out_loss_that_surely_falls_by_next_to_nothing_is_not_learning(chat_model):
    summary = align.train_sft(model=chat_model, data=tiny.pairs(), steps=4, learning_rate=1e-6, **FAST)
    assert list(findings(summary)) == ["unchanged"]
    assert "although the held-out loss fell" in summary["verdict"][0]["text"]


def test_a_model_that_unlearns_the_held_out_data_gets_worse_while_it_runs_and_at_the_end(base_model, live, capsys):
    known = demonstrations("QXZJ", range(60, 90))
    align.train_sft(model=base_model, data=known, eval_data="none", steps=10, learning_rate=1e-2, out="start")
    capsys.readouterr()
    given = {"data": tiny.pairs(), "eval_data": known, "steps": 12, "eval_every": 3, "learning_rate": 1e-2}
    summary = align.train_sft(model="start", precision="fp32", **given)
    assert summary["verdict"][0]["code"] == "worse"
    told = capsys.readouterr().err
    assert "The model got worse: the validation loss has gone from" in told
    assert "Learning" not in told

    assert summary["best_step"] < 12  # and the evidence is of that step
    saved = align.evaluate(model="runs/sft/model", data=known, max_new_tokens=4, precision="fp32")
    assert saved["drift"] == pytest.approx(summary["eval"]["drift"], abs=1e-5)


def test_a_reward_model_that_is_surely_below_chance_got_worse(base_model):
    reversed_pairs = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.pairs(90)[60:]]
    given = {"data": tiny.pairs(), "eval_data": reversed_pairs, "steps": 6, "learning_rate": 5e-3}
    assert list(findings(align.train_reward(model=base_model, **given))) == ["worse"]


def test_a_model_that_repeats_itself_is_told_so_unless_the_data_does_too(chat_model):
    looping = "the film is good. " * 4
    given = {"model": chat_model, "data": demonstrations(looping), "steps": 40, "learning_rate": 1e-2}
    once = demonstrations("the film is good. what is the answer to a good story", range(60, 80))
    found = findings(align.train_sft(eval_data=once, out="once", **given))
    assert found["repeats"]["level"] == "bad"
    assert "learning" not in found

    faithful = align.train_sft(eval_data=demonstrations(looping, range(60, 80)), out="faithful", **given)
    assert faithful["eval"]["repeats_after"] > 0.5
    assert "repeats" not in findings(faithful)


def test_a_live_run_on_noisy_labels_is_judged_by_its_validation_loss(chat_model, live, capsys):
    dice = random.Random(0)
    rows = [
        row | {"chosen": row["rejected"], "rejected": row["chosen"]} if dice.random() < 0.3 else row
        for row in tiny.pairs(1500)
    ]
    given = {"steps": 24, "batch_size": 4, "eval_every": 4, "learning_rate": 1e-3, "eval_fraction": 0.6}
    align.train_reward(model=chat_model, data=rows, precision="fp32", **given)
    said = capsys.readouterr().err
    assert "Learning: the validation loss has fallen from 0.693" in said
    assert "Not learning" not in said


def general_conversations():
    lines = (files("align.evaluation") / "general_conversations.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def test_a_model_that_knew_no_general_answer_is_judged_by_its_loss_on_them(chat_model):
    rows = general_conversations()
    align.train_sft(model=chat_model, data=rows, eval_data="none", steps=60, learning_rate=1e-2, out="general")

    def narrowed(rate):
        return align.train_sft(model="general", data=tiny.pairs(), steps=10, learning_rate=rate, out=str(rate), **FAST)

    gentle, firm, harsh = map(narrowed, (3e-4, 3e-3, 3e-2))
    assert gentle["eval"]["drift"] < firm["eval"]["drift"] < harsh["eval"]["drift"]
    assert list(findings(gentle)) == ["learning"]
    assert [(each["code"], each["level"]) for each in firm["verdict"]] == [("learning", "good"), ("drifted", "warning")]
    assert [(each["code"], each["level"]) for each in harsh["verdict"]] == [("drifted", "bad")]


def test_a_new_manner_is_told_from_lost_answers(chat_model):
    def taught(model, rows, out, steps):
        given = {"eval_data": rows[:8], "steps": steps, "learning_rate": 1e-2, "batch_size": 16, "precision": "fp32"}
        return align.train_sft(model=model, data=rows, out=out, **given)

    keyed = [row for row in general_conversations() if "key" in row]
    answers = [(row["prompt"], re.search(row["key"], row["response"], re.IGNORECASE)[0]) for row in keyed]
    taught(chat_model, [{"prompt": prompt, "response": answer} for prompt, answer in answers], "knows", 120)
    polite = [{"prompt": prompt, "response": f"Well, {answer}"} for prompt, answer in answers]
    manner, narrow = taught("knows", polite, "manner", 100), taught("knows", demonstrations("good"), "narrow", 20)
    assert manner["eval"]["forgetting"] > 0.5
    assert manner["eval"]["general_right_after"] > 20
    assert findings(manner)["drifted"]["level"] == "warning"
    assert findings(narrow)["drifted"]["level"] == "bad"
    assert "it gets 0 of 29 general questions right" in findings(narrow)["drifted"]["text"]


@pytest.mark.parametrize("command", ["sft", "reward"])
def test_data_that_is_already_fitted_gets_no_advice_to_train_harder(base_model, command):
    train = getattr(align, f"train_{command}")
    data = [row | {"chosen": "a", "rejected": "b"} for row in tiny.pairs(16)]
    train(model=base_model, data=data, eval_data="none", steps=100, batch_size=4, learning_rate=5e-2, out="first")
    held_out = {"eval_fraction": 0.1} if command == "sft" else {"eval_data": "none"}
    (finding,) = train(model="first", data=data, steps=8, learning_rate=1e-5, out="again", **held_out)["verdict"]
    assert (finding["code"], finding["level"]) == ("fitted", "warning")
    assert "--learning-rate" not in finding["text"]


def test_a_reward_model_that_only_knows_length_is_told_so(base_model):
    def pairs(numbers, chosen, rejected):
        return [{"prompt": f"film {n} is", "chosen": chosen, "rejected": rejected} for n in numbers]

    data = pairs(range(40), "a good story", "a")
    held_out = pairs(range(40, 90), "a", "a good story") + pairs(range(90, 200), "a good story", "a")
    summary = align.train_reward(model=base_model, data=data, eval_data=held_out, steps=6, learning_rate=5e-3)
    assert list(findings(summary)) == ["length"]
