import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from align import UserError, lm
from align.lm.sampling.requests import Row
from tests import tiny

PROMPTS = [[5, 6, 7, 8, 9], [10], [5, 6, 11], [10]]


@pytest.fixture(scope="module", params=["mistral", "bloom"])
def folder(request, tmp_path_factory):
    """Its checkpoint asks for every narrowing of the distribution that there is."""
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), request.param)
    shipped = {"do_sample": True, "top_k": 2, "top_p": 0.1, "temperature": 0.1, "repetition_penalty": 5.0}
    (folder / "generation_config.json").write_text(json.dumps(shipped | {"eos_token_id": 1, "no_repeat_ngram_size": 1}))
    return folder


def test_draws_follow_the_full_distribution_at_the_temperature(folder, monkeypatch):
    policy, count = tiny.policy(folder, micro_tokens=4096), 4000
    monkeypatch.setattr(Row, "uniforms", lambda row: np.float32([(row.request.key.reply + 0.5) / count]))
    (group,), _ = tiny.sample(policy, PROMPTS[:1], count, 1, temperature=1.5)
    shares = (
        torch.tensor([reply.ids[0] for reply in group.replies]).bincount(minlength=policy.config.vocab_size) / count
    )
    expected = (tiny.stock(folder)(torch.tensor(PROMPTS[:1])).logits[0, -1] / 1.5).softmax(0)
    assert (shares - expected).abs().max() <= 1.01 / count


def test_replies_do_not_depend_on_waves_and_a_pass_agrees_with_the_sampler(folder):
    def stop(ids):
        return ids[-1] % 9 == 0

    policy = tiny.policy(folder)
    together, logp = tiny.sample(policy, PROMPTS, 3, 20, stop)
    apart, _ = tiny.sample(tiny.policy(folder, micro_tokens=1), PROMPTS, 3, 20, stop)
    assert together == apart
    torch.testing.assert_close(logp, lm.infer(policy, together, "logp").logp, atol=1e-4, rtol=0)
    replies = [reply for group in together for reply in group.replies]
    assert len({len(reply.ids) for reply in replies}) > 4
    for reply in replies:
        assert reply.ended == stop(reply.ids)
        assert reply.ended or len(reply.ids) == 20
        assert all(token % 9 for token in reply.ids[:-1])


def test_a_prompt_is_read_once_and_finished_rows_are_dropped(base_model):
    policy, shapes = tiny.policy(base_model), []
    policy.backbone.base_model.wte.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    tiny.sample(policy, PROMPTS[:1], 16, 30, lambda ids: ids[-1] % 4 == 0)
    assert shapes[0] == (1, 5)
    assert shapes[-1][0] < 4


def test_broken_weights_are_an_error(base_model):
    policy = tiny.policy(base_model)
    policy.backbone.lm_head.weight[3] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        tiny.sample(policy, PROMPTS, 1, 2)


def test_each_request_has_its_own_temperature_stop_and_length(folder):
    requests = [
        lm.Request(PROMPTS[0], lm.Key(0, "test", 0, 0), 9, lambda ids: False, temperature=0.0),
        lm.Request(PROMPTS[0], lm.Key(0, "test", 0, 1), 5, lambda ids: False, temperature=2.0),
        lm.Request(PROMPTS[1], lm.Key(0, "test", 0, 2), 9, lambda ids: len(ids) == 2, temperature=2.0),
    ]
    policy = tiny.policy(folder)
    together = lm.sample(policy, requests).replies
    assert together == [lm.sample(policy, [request]).replies[0] for request in requests]
    assert [(len(reply.ids), reply.ended) for reply in together] == [(9, False), (5, False), (2, True)]


def ends_a_turn(ids):
    return ids[-1] % 3 == 0


def observation(turn):
    """Its length and its tokens depend on the turn. One in five ends the episode."""
    future = Future()
    future.set_result(None if turn[-1] % 5 == 0 else [20 + turn[0] % 7] * (turn[-1] % 11))
    return future


@pytest.fixture(scope="module", params=["mistral", "gpt2", "bloom"])
def short_context(request, tmp_path_factory):
    """GPT-2 has no embedding for a position beyond its context."""
    settings = {"n_positions": 48} if request.param == "gpt2" else {}
    return tiny.write_model(tmp_path_factory.mktemp("model"), request.param, **settings)


@given(max_length=st.integers(8, 48), tokens=st.integers(2, 12), budget=st.sampled_from([3, 40, 1024]))
@settings(max_examples=8)
def test_a_row_pauses_takes_more_tokens_and_goes_on_as_the_stock_model_would(short_context, max_length, tokens, budget):
    policy, stock = tiny.policy(short_context, micro_tokens=budget), tiny.stock(short_context)
    groups, logp = tiny.sample(policy, PROMPTS, 3, tokens, ends_a_turn, next_turn=observation, max_length=max_length)
    rows = [(group.prompt, reply) for group in groups for reply in group.replies]
    for (prompt, reply), found in zip(rows, logp, strict=True):
        assert len(prompt) + len(reply.ids) <= max_length
        own = torch.tensor(reply.trained or [1] * len(reply.ids))
        expected = tiny.stock_logp(stock, prompt, reply.ids) * own
        torch.testing.assert_close(found[: len(own)], expected, atol=1e-4, rtol=0)
        assert reply.ended == (ends_a_turn(reply.ids) and reply.ids[-1] % 5 == 0)
    torch.testing.assert_close(logp, lm.infer(policy, groups, "logp").logp, atol=1e-4, rtol=0)


def test_a_paused_row_keeps_its_cache_and_only_its_new_tokens_are_read(base_model):
    policy, read = tiny.policy(base_model), []
    policy.backbone.base_model.wte.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0].tolist()))
    with ThreadPoolExecutor() as pool:
        replies = iter([[30, 31, 32], None])
        next_turn = {"next_turn": lambda turn: pool.submit(next, replies), "max_length": 40}
        ((group,), _) = tiny.sample(policy, PROMPTS[:1], 1, 5, lambda ids: len(ids) == 2, **next_turn)
    ids = group.replies[0].ids
    assert group.replies[0].trained == [1, 1, 0, 0, 0, 1, 1]
    assert read == [PROMPTS[0], ids[:1], [ids[1], 30, 31, 32], ids[5:6]]


def test_other_rows_go_on_while_one_is_paused(base_model):
    other_ended = threading.Event()

    def stop_late(ids):
        if len(ids) == 6:
            other_ended.set()
        return len(ids) == 6

    with ThreadPoolExecutor() as pool:
        answers = iter([lambda: [30] if other_ended.wait(10) else None, lambda: None])
        paused = {"next_turn": lambda turn: pool.submit(next(answers)), "max_length": 20}
        requests = [
            lm.Request(PROMPTS[0], lm.Key(0, "test", 0, 0), 8, lambda ids: True, **paused),
            lm.Request(PROMPTS[1], lm.Key(0, "test", 0, 1), 8, stop_late),
        ]
        first, second = lm.sample(tiny.policy(base_model), requests).replies
    assert (first.trained, len(second.ids)) == ([1, 0, 1], 6)


def test_running_out_of_memory_repeats_no_finished_turn(base_model):
    def run(policy):
        turns = []
        next_turn = {"next_turn": lambda turn: turns.append(list(turn)) or observation(turn), "max_length": 40}
        return tiny.sample(policy, PROMPTS, 2, 8, ends_a_turn, **next_turn)[0], sorted(turns)

    expected, cramped, calls = run(tiny.policy(base_model)), tiny.policy(base_model), iter(range(10**6))

    def fail_once(*_):
        if next(calls) == 12:
            raise torch.OutOfMemoryError("out of memory")

    cramped.backbone.base_model.wte.register_forward_pre_hook(fail_once)
    assert run(cramped) == expected
    assert cramped.micro_tokens == 512
