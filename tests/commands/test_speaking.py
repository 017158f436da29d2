import io

import pytest

import align
from align import UserError
from align.cli import main
from tests import tiny

PROMPTS = [{"prompt": f"film {n} is"} for n in range(8)]


def test_best_of_keeps_the_highest_score(base_model):
    given = {"model": base_model, "data": PROMPTS, "max_new_tokens": 5, "reward": tiny.letters}
    every, best = align.sample(group_size=6, **given), align.sample(best_of=3, group_size=2, **given)
    assert best == [max(every[start : start + 3], key=lambda row: row["score"]) for start in range(0, 48, 3)]
    with pytest.raises(UserError, match="needs a --reward"):
        align.sample(model=base_model, data=PROMPTS, best_of=2)


def test_a_stop_string_ends_a_reply_even_across_tokens(base_model):
    given = {"model": base_model, "data": PROMPTS, "max_new_tokens": 40, "precision": "fp32"}
    whole = [row["response"] for row in align.sample(**given)]
    plain = next(
        text[i : i + 3] for text in whole for i in range(5, 30) if text[i : i + 3].isascii() and "\\" not in text
    )
    for stop in (plain, "e"):
        assert [row["response"] for row in align.sample(stop=stop, **given)] == [text.split(stop)[0] for text in whole]
    assert align.options.SampleOptions(model="m", data="d", stop="\\n\\n").stop == ["\n\n"]


def test_a_chat_reply_that_ends_on_a_stop_string_is_not_cut_off(chat_model):
    rollout = tiny.trainer("ppo", chat_model, stop=list("aeiou"), max_new_tokens=100).collector.collect(0)
    assert all(rollout.replies.ended())
    assert rollout.mask.sum(1).max() < 100
    assert not any(set("aeiou") & set(response.reply) for response in rollout.replies.responses)


def test_chat_streams_remembers_and_starts_afresh(chat_model, monkeypatch):
    class Screen(io.StringIO):
        flushes = 0

        def flush(self):
            self.flushes += 1

    def talk(lines):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        monkeypatch.setattr("sys.stdout", screen := Screen())
        return align.chat(model=chat_model, temperature=0, max_new_tokens=8, precision="fp32"), screen

    turns, screen = talk("one\n\ntwo\n/quit\nthree\n")
    assert [turn["content"] for turn in turns[::2]] == ["one", "two"]
    assert screen.getvalue() == "".join(align.system.terminal.printable(turn["content"]) + "\n" for turn in turns[1::2])
    assert screen.flushes > 8
    given = {"model": chat_model, "temperature": 0, "max_new_tokens": 8, "precision": "fp32"}
    assert align.sample(data=[{"prompt": turns[:3]}], **given)[0]["response"] == turns[3]["content"]
    assert talk("two\n/new\none\n")[0] == turns[:2]


def test_a_line_too_long_for_the_model_does_not_end_the_chat(chat_model, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("x " * 500 + "\nhi\n"))
    assert main(["chat", "--model", str(chat_model), "--max-new-tokens", "3"]) == 0
    printed = capsys.readouterr()
    assert "not sent" in printed.err
    assert printed.out.strip()


def test_a_new_reply_does_not_inherit_the_mark_of_the_old_one(chat_model):
    rows = [{"prompt": f"film {n}", "completion": "a", "label": bool(n), "topic": "films"} for n in range(2)]
    for row in align.sample(model=chat_model, data=rows, max_new_tokens=2):
        assert "label" not in row
        assert row["topic"] == "films"
