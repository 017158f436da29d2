"""Several rewards, batches, tokens, the built-in checks and a chat model as the judge."""

import json
import math
from pathlib import Path

import pytest
import torch

import align
from align import UserError
from align.records import Example, Response
from align.rewards import PairwiseJudge, built_in
from align.stored.pretrained import Pretrained
from tests import tiny
from tests.runs.test_loop import results

PROMPTS = [{"prompt": f"film {n} is", "level": n} for n in range(6)]


def test_several_are_weighted_and_logged_apart(base_model):
    given = {"reward": [tiny.letters, "builtin:length"], "reward_weights": "2,-0.5", "settings": "target_length=4"}
    summary = align.train_rloo(**tiny.online(base_model, steps=1, **given))
    (line,) = tiny.read_rows(Path("runs/rloo/metrics.jsonl"))
    assert line["reward"] == pytest.approx(2 * line["reward/letters"] - 0.5 * line["reward/length"])
    assert summary["eval"]["reward/length_after"] < 0 < summary["eval"]["reward/letters_after"]
    assert "Reward: letters" in Path("runs/rloo/report.html").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="has 1 numbers, and --reward names 2"):
        align.train_rloo(**tiny.online(base_model, **given | {"reward_weights": 1}))


def test_a_token_is_paid_where_it_stands(base_model):
    def capitals(tokens):
        return [float(token.isupper()) for token in tokens]

    trainer = tiny.trainer("ppo", base_model, reward=[capitals, lambda: 5], reward_weights=[2, 1], batch_size=16)
    rollout, collector = trainer.collector.collect(0), trainer.collector
    rewards = rollout.rewards * collector.scale
    assert rollout.token_rewards.any()
    for row, response in zip(rewards.tolist(), rollout.replies.responses, strict=True):
        expected = [2 * each for each in capitals(response.tokens)]
        expected[-1] += 5 - collector.centre
        assert row[: len(expected)] == pytest.approx(expected, abs=1e-4)


def test_a_batch_function_gets_lists():
    calls, rows = [], [{"prompt": "a", "response": "b" * n, "level": n} for n in (1, 2, 3)]

    def together(prompts, responses, level):
        calls.append(prompts)
        return torch.tensor([len(response) * each for response, each in zip(responses, level, strict=True)])

    assert [row["score"] for row in align.score(reward=together, data=rows)] == [1, 4, 9]
    assert calls == [["a"] * 3]
    with pytest.raises(UserError, match=r"for 3 replies"):
        align.score(reward=lambda responses: 1.0, data=rows)
    with pytest.raises(UserError, match=r"ZeroDivisionError.*'bb' to data, row 2\."):
        align.score(reward=lambda responses: [1 / (len(each) - 2) for each in responses], data=rows)
    with pytest.raises(UserError, match=r"nan on the reply 'bbb' to data, row 3"):
        align.score(reward=lambda responses: [0, 0, math.nan], data=rows)


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        ("So 3 + 4 = 7.", "work 12\n#### 7", 1),
        ("It costs $1,200.00", "#### 1,200", 1),
        ("#### 5\nas 2 + 3 shows", 5, 1),
        ("\\boxed{-3} after 4 steps", "-3", 1),
        ("It is −3", -3, 1),
        ("10-3", -3, 0),
        ("1,2,3", 3, 1),
        (".5", 0.5, 1),
        ("17", 7, 0),
        ("7 or 8", 7, 0),
        ("", 7, 0),
    ],
)
def test_the_final_number(response, answer, right):
    assert built_in.final_number(response, answer) == right


def test_built_ins_by_name_and_their_mistakes_before_any_sampling(base_model):
    rows = [{"prompt": "a", "response": "Answer: 12", "answer": "12"}]
    names = ["builtin:final-number", "builtin:pattern", "builtin:length"]
    (row,) = align.score(reward=names, data=rows, settings={"pattern": r"^Answer: \d+$", "target_length": 20})
    assert row["score"] == 1 + 1 - 0.5
    for given, message in [
        ({"reward": "builtin:lenght"}, "Did you mean builtin:length"),
        ({"reward": "builtin:pattern"}, "asks for pattern"),
        ({"reward": "builtin:pattern", "settings": {"pattern": "("}}, "unterminated"),
        ({"reward": "builtin:pattern", "settings": "pattern=007"}, "round brackets"),
        ({"reward": "builtin:final_number", "data": [{"prompt": "a", "answer": "none"}]}, "no number.*row 1"),
    ]:
        with pytest.raises(UserError, match=message):
            align.train_grpo(**tiny.online(base_model, **given))
    assert not Path("runs").exists()


@pytest.mark.parametrize(("calls", "saved"), [(62, 2), (87, 4)], ids=["in a rollout", "in validation"])
@pytest.mark.parametrize("slip", ["1 / 0", "float('nan')"])
def test_a_function_that_fails_leaves_a_checkpoint_and_can_be_mended(base_model, slip, calls, saved):
    code = "calls = []\ndef f(response):\n    calls.append(1)\n    return len(response) if len(calls) < {} else {}\n"
    options = tiny.online(base_model, reward="judge.py:f", eval_fraction=0.5)
    Path("judge.py").write_text(code.format(calls, slip))
    with pytest.raises(UserError, match=rf"on the reply .* to data, row \d+.*\nStep {saved} is saved"):
        align.train_ppo(**options)
    assert torch.load("runs/ppo/checkpoints/last.pt")["learner"]["done"] == saved
    Path("judge.py").write_text(code.format(10**9, slip))
    assert align.train_ppo(**options)["eval"] == align.train_ppo(**options, out="whole")["eval"]
    assert results(Path("runs/ppo")) == results(Path("whole"))
    assert "to_mend" not in json.loads(Path("runs/ppo/summary.json").read_text())


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("judge"), "llama", tiny.CHATML, max_position_embeddings=1024)


def test_a_chat_judge_is_asked_in_both_orders(judge):
    asked = PairwiseJudge(Pretrained.find(str(judge)), tiny.hardware())
    good, bad, endless = (Response(Example("the film is"), text) for text in ("good", "bad", "<|im_end|>bad " * 5000))
    forward, backward, same, long = asked([(good, bad), (bad, good), (good, good), (endless, good)])
    assert forward != 0.5
    assert (forward + backward, same) == pytest.approx((1, 0.5), abs=1e-5)
    assert 0 < long < 1


def test_pairs_and_eval_take_a_chat_judge(base_model, judge):
    given = {"model": base_model, "data": PROMPTS, "max_new_tokens": 4}
    rows = align.make_pairs(judge=judge, **given)
    assert len(rows) == 6
    assert all(0.5 < row["probability"] < 1 and "level" in row for row in rows)
    figures = align.evaluate(reference=base_model, judge=judge, **given)
    assert (figures["judge_win_rate"], "reward_after" in figures) == (0.5, False)
    with pytest.raises(UserError, match="neither a classifier nor a chat model"):
        align.make_pairs(judge=base_model, **given)
    with pytest.raises(UserError, match="--reward or with --judge"):
        align.make_pairs(**given)
