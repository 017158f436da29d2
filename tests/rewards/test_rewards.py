import json
from pathlib import Path

import pytest
import torch
import transformers

import align
from align import UserError
from align.system.functions import function_file
from tests import tiny

ROWS = [{"prompt": "the film is", "response": " good"}, {"prompt": "a", "response": " very long and rather bad story"}]


def scores(reward, rows=ROWS, **options):
    return [row["score"] for row in align.score(reward=reward, data=rows, precision="fp32", **options)]


def stock_logits(folder, texts, **options):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt", **options)
    return tiny.stock(folder, transformers.AutoModelForSequenceClassification)(**batch).logits


@pytest.mark.parametrize("architecture", ["bert", "gpt2"])
def test_two_labels_give_the_log_odds_of_the_second_unless_another_is_named(architecture, tmp_path):
    tiny.write_model(tmp_path / "judge", architecture, labels=["BAD", "GOOD"])
    logits = stock_logits("judge", [row["prompt"] + row["response"] for row in ROWS])
    assert scores("judge") == pytest.approx((logits[:, 1] - logits[:, 0]).tolist(), abs=1e-4)
    assert scores("judge", reward_label="bad") == pytest.approx((logits[:, 0] - logits[:, 1]).tolist(), abs=1e-4)


def test_three_labels_need_a_name(tmp_path):
    tiny.write_model(tmp_path / "judge", "bert", labels=["bad", "fair", "good"])
    with pytest.raises(UserError, match=r"bad, fair, good.*--reward-label"):
        scores("judge")
    with pytest.raises(UserError, match="Did you mean good"):
        scores("judge", reward_label="god")
    chance = stock_logits("judge", [row["prompt"] + row["response"] for row in ROWS]).softmax(1)[:, 1]
    assert scores("judge", reward_label="fair") == pytest.approx(chance.logit().tolist(), abs=1e-4)


def test_someone_elses_decoder_keeps_its_own_template_and_pooling(tmp_path):
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    tiny.write_model(tmp_path / "judge", "llama", template, labels=["score"])
    expected = stock_logits("judge", ["[user] hi<|im_end|>[assistant] good<|im_end|>"], add_special_tokens=False)
    assert scores("judge", [{"prompt": "hi", "response": "good"}]) == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


def test_text_beyond_a_classifiers_context_is_scored_by_the_prompts_end_and_the_reply(tmp_path):
    tiny.write_model(tmp_path / "judge", "bert", labels=["score"])
    rows = [{"prompt": start + " the film is" * 50, "response": reply} for start in "xy" for reply in (" good", " bad")]
    first_good, first_bad, second_good, _ = scores("judge", rows)
    assert first_good == pytest.approx(second_good, abs=1e-5)
    assert first_good != pytest.approx(first_bad, abs=1e-5)


def test_a_plain_language_model_is_refused_and_so_is_a_classifier_without_its_head(base_model, tmp_path):
    with pytest.raises(UserError, match="not a reward model"):
        scores(base_model)
    config = tiny.write_model(tmp_path / "headless", "gpt2") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["GPT2ForSequenceClassification"]}))
    with pytest.raises(UserError, match=r"lacks weights.*score\.weight"):
        scores("headless")


def test_a_function_gets_what_it_asks_for():
    rows = [{"Question": "2 + 2?", "response": "4", "Gold Answer": "4", "level": 3}]
    assert scores(lambda response, gold_answer: response == gold_answer, rows) == [1]
    assert scores(
        lambda prompt, weight, **row: torch.tensor(len(prompt) * row["level"] * weight), rows, settings="weight=0.5"
    ) == [9]
    with pytest.raises(UserError, match=r"row 1.*asks for gold_anser.*Did you mean gold_answer"):
        scores(lambda gold_anser: 0, rows)
    with pytest.raises(UserError, match=r"raised ZeroDivisionError.*'4'.*row 1"):
        scores(lambda: 1 / 0, rows)


def test_a_function_is_named_by_file_even_with_a_drive_letter(tmp_path):
    assert function_file(r"C:\work\judge.py:length") == Path(r"C:\work\judge.py")
    assert function_file("org/model") is None
    (tmp_path / "neighbour_of_judge.py").write_text("TWO = 2")
    (tmp_path / "judge.py").write_text(
        "from __future__ import annotations\nimport dataclasses\nfrom neighbour_of_judge import TWO\n"
        "@dataclasses.dataclass\nclass A:\n    x: int\ndef length(response): return A(TWO).x * len(response)"
    )
    assert scores("judge.py:length")[0] == 10
    for name, message in [
        ("judge.py:lenght", "Did you mean length"),
        ("judge.py", "file.py:function"),
        ("no.py:f", "no such file"),
    ]:
        with pytest.raises(UserError, match=message):
            scores(name)


def test_a_reply_scores_the_same_beside_one_that_overflows_the_context(tmp_path):
    tiny.write_model(tmp_path / "judge", "bert", labels=["score"])
    prompt = "the film is good " * 10
    (pair,) = align.score(
        reward="judge", data=[{"prompt": prompt, "chosen": "good", "rejected": "bad " * 40}], precision="fp32"
    )
    assert [pair["chosen_score"]] == pytest.approx(scores("judge", [{"prompt": prompt, "response": "good"}]), abs=1e-5)


def test_a_setting_that_no_function_asks_for_is_refused():
    with pytest.raises(UserError, match=r"asks for targt\. Did you mean target"):
        scores(lambda response, target=0: target, settings="targt=50")
