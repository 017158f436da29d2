import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import align
from align import UserError, data
from align.options import PPOOptions, RewardOptions
from align.options.shared import TemplateOptions
from align.records import Example, Reply
from align.stored.pretrained import Pretrained
from align.trainers import PPOTrainer
from tests import tiny
from tests.data import assistant, read, system, user

# Like Qwen3's: reasoning is kept only after the user's last turn, and switching it off closes it at once.
THINKING = (
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > last.user %}<think>"
    "{{ m.content.split('</think>')[0].replace('<think>', '') if '</think>' in m.content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def renderer(folder, for_scorer=False, **options):
    return data.Renderer(Pretrained.find(str(folder)), TemplateOptions(**options), for_scorer)


def group(made, prompt, *replies, limit=256, **columns):
    return next(made.groups([Example(prompt, replies, columns=columns)], limit))


def trained_text(made, reply):
    return made.text([token for token, trained in zip(reply.ids, reply.trained, strict=True) if trained])


@pytest.fixture(scope="module")
def chat(chat_model):
    return renderer(chat_model)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("thinker"), "llama", THINKING)


texts = st.lists(st.sampled_from(["the", " film", " ", "\n", "go", "od", "é", "<|im_end|>"]), max_size=6).map("".join)


@given(turns=st.tuples(texts, texts, texts), replies=st.tuples(texts, texts))
def test_ids_are_those_of_the_stock_template_with_bos_once(chat, turns, replies):
    prompt = [user(turns[0]), assistant(turns[1]), user(turns[2])]
    found = group(chat, prompt, *replies)
    for text, reply in zip(replies, found.replies, strict=True):
        assert [*found.prompt, *reply.ids] == chat.tokenizer.apply_chat_template(
            [*prompt, assistant(text)], return_dict=False
        )
    assert list(found.prompt).count(0) == 1


def test_the_boundary_moves_back_when_tokens_merge_across_it(base_model):
    made = renderer(base_model)
    found = group(made, "the film is ", "good", "bad")
    assert made.text(found.prompt) == "<s>the film is"
    assert [made.pieces(reply.ids) for reply in found.replies] == [[" good"], [" bad"]]


def test_the_plain_format(base_model):
    made = renderer(base_model)
    found = group(made, [system("s"), user("a"), assistant("b"), user("c")], "d")
    assert made.text(found.prompt) == "<s>System: s\n\nUser: a\n\nAssistant: b\n\nUser: c\n\nAssistant:"
    assert made.text(found.replies[0].ids) == " d<|im_end|>"
    assert [made.text(r.ids) for r in group(made, "2 + 2?", "4", " 4", ", no").replies] == [" 4", " 4", ", no"]
    assert made.text(group(made, "<s>the", "a").prompt) == "<s>the"


def test_the_stop_token_is_trained_and_what_the_template_adds_after_it_is_not(chat):
    assert trained_text(chat, group(chat, "a", "good").replies[0]) == "good<|im_end|>"


def test_tools_and_calls_reach_the_template_and_results_are_never_trained(chat):
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "add", "arguments": '{"x": 1}'}}],
    }
    reply = [call, {"role": "tool", "content": "RESULT"}, assistant("done")]
    (example,) = read(
        [{"prompt": "q", "chosen": reply, "rejected": "no", "tools": '[{"name": "add"}]', "system": "be brief"}]
    )
    (found,) = chat.groups([example], 256)
    assert chat.text(found.prompt).startswith(
        '<s><|im_start|>tools\n[{"type": "function", "function": {"name": "add"}}]<|im_end|>\n'
        "<|im_start|>system\nbe brief"
    )
    assert "RESULT" in chat.text(found.replies[0].ids)
    assert trained_text(chat, found.replies[0]) == '{"name": "add", "arguments": {"x": 1}}<|im_end|>done<|im_end|>'


def test_thinking_is_off_by_default_and_only_the_prompts_reasoning_is_dropped(thinker):
    prompt = [user("a"), assistant("<think>old</think>b"), user("c")]
    off, on = renderer(thinker), renderer(thinker, template_options="enable_thinking=true")
    assert off.text(group(off, prompt).prompt).endswith(
        "b<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n<think></think>"
    )
    assert "old" not in on.text(group(on, prompt).prompt)
    assert trained_text(off, group(off, prompt, "d").replies[0]) == "d<|im_end|>"
    reply = [assistant("<think>one</think>d"), user("e"), assistant("<think>two</think>f")]
    trained = "<think>one</think>d<|im_end|><think>two</think>f<|im_end|>"
    assert trained_text(on, group(on, prompt, reply).replies[0]) == trained


def test_a_reward_model_sees_only_the_final_answer(thinker):
    align.train_reward(model=thinker, data=tiny.pairs(), steps=2, out="run", template_options={"enable_thinking": True})
    replies = ["good", "<think>flattery</think>\n\ngood", "bad", "", "<think>never done"]
    scores = [
        row["score"]
        for row in align.score(reward="run", data=[{"prompt": "a", "response": r} for r in replies], precision="fp32")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-6) != scores[2]
    assert scores[3] == pytest.approx(scores[4], abs=1e-6)


def test_reasoning_that_the_template_opened_is_marked_in_the_reply(chat):
    ids = chat.tokenizer(["<think>\n", "hm</think>yes<|im_end|>"], add_special_tokens=False).input_ids
    assert chat.decode(Example("q"), ids[0], Reply(ids[1])) == "<think>\nhm</think>yes"


def test_reward_training_scoring_and_rollouts_render_alike_and_the_settings_are_saved(thinker):
    settings = {"system": "be brief", "template_options": {"enable_thinking": True}, "eval_data": "none"}
    align.train_reward(model=thinker, data=tiny.pairs(1), steps=1, out="run", **settings)
    assert json.loads(Path("run/model/align.json").read_text())["template_options"] == {"enable_thinking": True}
    ppo = PPOTrainer(PPOOptions(model=thinker, data=tiny.pairs(1), reward="run", max_new_tokens=2, **settings))
    (example,) = read(tiny.pairs(1))
    (training,), (scoring,) = (
        renderer(thinker, True, **{k: settings[k] for k in list(settings)[:2]}).groups([example], 256),
        ppo.reward.sole_scorer.renderer.groups([example], 256),
    )
    assert training == scoring
    assert training.prompt == ppo.collector.prompts[0].ids
    assert ppo.renderer.text(training.prompt).startswith("<|im_start|>system\nbe brief")


def test_long_examples_lose_their_oldest_turns_and_keep_their_system_message(chat):
    turns = [turn for n in range(6) for turn in (user(f"q{n}"), assistant(f"a{n}"))]
    expected = group(chat, [system("s"), *turns[8:], user("last")], "good", "bad")
    size = len(expected.prompt) + len(expected.replies[0].ids)
    for limit in (size, size + 5):
        assert group(chat, [system("s"), *turns, user("last")], "good", "bad", limit=limit) == expected


def test_a_cut_reply_gets_no_stop_token_and_a_pair_whose_difference_is_cut_is_counted(chat):
    rows = [{"prompt": "q", "chosen": start + "x" * 50 + "1", "rejected": "x" * 50 + "2"} for start in ("y", "")]
    skipped = data.SkippedRows()
    (kept,) = data.comparisons(read([*rows, {"prompt": "z" * 50, "chosen": "a", "rejected": "b"}]), chat, 40, skipped)
    assert all(
        not reply.ended and 1 not in reply.ids and len(kept.group.prompt) + len(reply.ids) == 40
        for reply in kept.group.replies
    )
    assert skipped.reasons() == {
        "what its replies differ in lies beyond --max-length 40": [("data", 2)],
        "its prompt and a reply do not fit in --max-length 40": [("data", 3)],
    }


def test_a_row_that_the_template_refuses_is_a_broken_row(tmp_path):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + tiny.CHATML
    tiny.write_model(tmp_path / "m", "llama", strict)
    with pytest.raises(UserError, match="row 2: the chat template refuses it: no system role"):
        align.inspect_data([tiny.pairs(1)[0], tiny.pairs(1)[0] | {"system": "s"}], model="m")


def test_the_report_marks_trained_tokens(chat_model):
    report = align.inspect_data(tiny.pairs(3), model=chat_model)
    assert "--- chosen\n«a good story 0<|im_end|>»\n" in str(report)
    assert report.unit == "tokens"


def test_held_out_rows_share_no_prompt_with_training_rows_in_any_layout():
    def split(rows, **options):
        training, held_out = data.read_splits(RewardOptions(model="m", data=rows, **options), "preferences", skipped)
        return [
            {align.records.last_said(example.prompt, "user").strip() for example in part}
            for part in (training, held_out)
        ]

    skipped, rows = data.SkippedRows(), tiny.pairs(300)
    as_messages = [row | {"prompt": [system("s"), user(row["prompt"] + " ")]} for row in reversed(rows)]
    training, held_out = split(rows + as_messages)
    assert not training & held_out
    assert 15 < len(held_out) < 50
    assert split(as_messages, seed=5)[1] == held_out
    assert [len(part) for part in split(rows[:2])] == [1, 1]
    assert [len(part) for part in split(rows, eval_data=rows[:7])] == [293, 7]
    assert skipped.counts() == {"its prompt is in --eval-data": 7}


@given(sizes=st.lists(st.integers(1, 4), min_size=1, max_size=8), batch=st.integers(1, 5), seed=st.integers(0, 99))
def test_each_pass_of_a_stream_takes_every_part_once(sizes, batch, seed):
    stream, parts = (
        data.BatchSampler(sizes, batch, seed, shuffle=True),
        [(i, p) for i, size in enumerate(sizes) for p in range(size)],
    )
    taken = [part for step in range(2 * len(parts)) for part in stream.batch(step)]
    assert sorted(taken[: len(parts)]) == sorted(taken[len(parts) : 2 * len(parts)]) == parts
    assert data.BatchSampler(sizes, batch, seed, shuffle=True).batch(1) == taken[batch : 2 * batch]


def test_no_space_is_put_in_where_the_file_has_its_own_or_the_script_has_none(base_model):
    template = renderer(base_model).template
    for row, whole in [
        (("It was un", "believable", " fair"), "It was unbelievable"),
        (("今天", "很好", "不好"), "今天很好"),
    ]:
        (example,) = read([dict(zip(("prompt", "chosen", "rejected"), row, strict=True))])
        assert template.render(example).replies[0].text == whole
