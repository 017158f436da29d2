"""TRL's conventions, `async` functions, and functions that misbehave."""

import asyncio
import json
import math
import statistics
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import align
from align import UserError
from align.cli import main
from align.records import Example, Response
from align.report.figures import figures
from align.rewards import FunctionReward, Rewards
from tests import tiny
from tests.rewards.test_rewards import scores

TASKS = [{"prompt": [{"role": "user", "content": f"film {n}"}], "task": ("sums", "words")[n % 2]} for n in range(12)]


def sums(completions, task, **kwargs):
    return [len(said[0]["content"]) if kind == "sums" else None for said, kind in zip(completions, task, strict=True)]


def words(completions, task, **kwargs):
    return [100.0 if kind == "words" else None for kind in task]


def rewards(*functions, examples, **settings):
    found = Rewards([FunctionReward(function, settings) for function in functions])
    found.check(examples)
    return found


@pytest.mark.parametrize("prompt", ["hi", [{"role": "user", "content": "hi"}]], ids=["text", "conversation"])
def test_asking_for_completions_selects_trls_arguments(prompt):
    seen = {}

    def spy(completions, Level, **kwargs):
        seen.update(kwargs, completions=completions, Level=Level)
        return [0, 0]

    examples = [Example(prompt, columns={"level": 1, "response": "gold"}), Example(prompt, columns={"extra": 2})]
    rewards(spy, examples=examples)([Response(examples[0], "yes", ids=(5, 1)), Response(examples[1], "no", ids=(6,))])
    said = [text if prompt == "hi" else [{"role": "assistant", "content": text}] for text in ("yes", "no")]
    assert (seen["prompts"], seen["completions"], seen["completion_ids"]) == ([prompt] * 2, said, [[5, 1], [6]])
    assert (seen["Level"], seen["extra"], seen["response"]) == ([1, None], [None, 2], ["gold", None])


def test_a_function_may_ask_for_ids_alone_and_log_metrics(base_model):
    def brevity(completion_ids, trainer_state, log_metric, log_extra, **kwargs):
        log_metric("steps", trainer_state.max_steps)
        log_extra("ids", completion_ids)
        return [-len(ids) for ids in completion_ids]

    metrics = tiny.trainer("grpo", base_model, reward=brevity, steps=7).step()
    assert (metrics["reward"], metrics["reward/brevity/steps"]) == (-metrics["length"], 7)
    with pytest.raises(UserError, match="completion_ids, which only a sampled reply has"):
        scores(brevity)


def test_each_task_has_its_own_reward(chat_model):
    summary = align.train_grpo(**tiny.online(chat_model, data=TASKS, reward=[sums, words], steps=1))
    (line,) = tiny.read_rows(Path("runs/grpo/metrics.jsonl"))
    assert line["reward/words"] == 100
    assert 0 < line["reward/sums"] < line["reward"] < 100
    assert math.isfinite(summary["eval"]["reward_after"])


@given(st.lists(st.lists(st.none() | st.floats(-99, 99), min_size=1, max_size=4), min_size=1, max_size=3))
def test_a_reply_without_a_score_has_no_advantage_and_moves_no_mean(groups):
    examples = [Example("a") for _ in groups]
    responses = [Response(example, "b") for example, group in zip(examples, groups, strict=True) for _ in group]
    returned = [score for group in groups for score in group]
    found = rewards(lambda completions: returned, lambda completions: [None] * len(returned), examples=examples)(
        responses
    )
    assert found.earned() == returned
    numbers = [score for score in returned if score is not None]
    means = [statistics.fmean(part) for part in found.parts.values()]
    assert means == pytest.approx([statistics.fmean(numbers)] if numbers else [], abs=1e-9)
    remaining = iter(found.totals)
    for group in groups:
        totals = [next(remaining) for _ in group]
        advantages = [total - statistics.fmean(totals) for total in totals]
        assert all(abs(each) < 1e-9 for each, score in zip(advantages, group, strict=True) if score is None)


def test_commands_give_no_score_and_make_no_pair_where_no_reward_applies(chat_model):
    def all_but_the_first(completions):
        return [None if row % 3 == 0 else -row for row in range(len(completions))]

    given = {"model": chat_model, "data": TASKS[:1], "max_new_tokens": 4, "reward": all_but_the_first}
    assert scores(all_but_the_first) == [None, -1]
    assert [row["score"] for row in align.sample(**given, best_of=3)] == [-1]
    assert [(row["chosen_score"], row["rejected_score"]) for row in align.make_pairs(**given, group_size=3)] == [
        (-1, -2)
    ]


def test_async_functions_wait_together_on_one_lasting_loop_even_in_a_notebook():
    barrier, loops = asyncio.Barrier(3), set()  # two replies of one function, and the other's batch

    async def single(response):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(barrier.wait(), 10)
        return len(response)

    class Batched:
        async def __call__(self, completions):
            return [100 * await single(completions[0])] * 2

    async def notebook():
        return scores([single, Batched()])

    assert scores([single, Batched()]) == asyncio.run(notebook()) == [505, 531]
    assert len(loops) == 1


def test_a_failing_async_function_names_its_row_without_waiting_for_the_rest():
    async def judge(response):
        await asyncio.sleep(3600 if response == " good" else 0)
        return 1 / 0

    with pytest.raises(UserError, match=r"judge raised ZeroDivisionError.*row 2\."):
        scores(judge)


@pytest.mark.parametrize(
    "blind",
    [
        lambda completion: 1,
        lambda completion, **kwargs: 1,
        lambda prompt, messages: 1,
        lambda prompts: [1],
        lambda *a: 1,
    ],
)
def test_a_function_that_never_sees_the_reply_cannot_start_a_run(base_model, blind):
    data = [{"prompt": f"film {n}", "completion": "good"} for n in range(9)]
    with pytest.raises(UserError, match=r"never sees the reply.*Ask for response"):
        align.train_grpo(**tiny.online(base_model, data=data, reward=blind))
    assert not Path("runs").exists()


def test_a_function_can_change_only_its_own_copies():
    def vandal(messages, tests, tokens, options):
        seen = len(messages[0]["content"]) + len(tests[0]["cases"]) + len(tokens) + options["weights"].sum()
        messages[0]["content"] += "!"
        tests[0]["cases"].pop()
        tokens.clear()
        options["weights"] *= 2
        return seen

    def batch_vandal(prompts, completions, tests):
        return [len(prompt.pop()) + len(each[0].pop("cases")) for prompt, each in zip(prompts, tests, strict=True)]

    example = Example([{"role": "user", "content": "hi"}], columns={"tests": [{"cases": [1, 2]}]})
    reward = rewards(batch_vandal, vandal, vandal, examples=[example], options={"weights": np.ones(1)})
    assert reward([Response(example, "a", ["a"])] * 2).totals == [4 + 6 + 6] * 2
    assert example == Example([{"role": "user", "content": "hi"}], columns={"tests": [{"cases": [1, 2]}]})


@pytest.mark.parametrize(
    ("option", "code"),
    [
        ("reward", "sys.exit(0)"),
        ("reward", "def f(response): sys.exit(0)"),
        ("reward", "async def f(response): sys.exit(0)"),
        ("reward", "async def g(): sys.exit(0)\nasync def f(response): await asyncio.gather(g())"),
        ("loss", "def f(logp): sys.exit(0)"),
        ("advantage", "def f(rewards): sys.exit(0)"),
    ],
)
def test_sys_exit_is_a_failure_like_any_other(base_model, option, code):
    Path("mine.py").write_text(f"import asyncio, sys\n{code}")
    with pytest.raises(UserError, match=r"called sys.exit\(0\)"):
        align.train_grpo(**tiny.online(base_model, **{option: "mine.py:f"}))


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_what_a_function_prints_stays_out_of_the_results(capfd, kind):
    Path("loud.py").write_text(
        f"import os\nprint('loading')\n{kind} f(response):\n"
        "    print('scoring')\n    os.system('echo child')\n    return 1"
    )
    tiny.write_rows(Path("rows.jsonl"), [{"prompt": "a", "response": "b"}])
    assert main(["score", "--reward", "loud.py:f", "--data", "rows.jsonl"]) == 0
    output, notes = capfd.readouterr()
    assert json.loads(output) == {"prompt": "a", "response": "b", "score": 1}
    assert notes.split() == ["loading", "scoring", "child"]


def test_trls_kwargs_have_a_column_under_its_own_name():
    rows = [{"prompt": "a", "response": "b", "Ground Truth": 3}]
    assert scores(lambda completions, **kwargs: kwargs["Ground Truth"], rows) == [3]


def test_a_reward_may_apply_to_none_of_the_starting_replies(base_model):
    applies = []

    def late(completions):
        return [1.0 if applies else None for _ in completions]

    trainer = tiny.trainer("grpo", base_model, reward=[tiny.letters, late], judge=tiny.letters, eval_fraction=0.5)
    assert "reward/late" not in trainer.validate()
    applies.append(True)
    assert trainer.validate()["reward/late"] == 1
    results = trainer.evaluate()
    del results["reward/late_before"]
    assert {"letters", "late"} & {name for name, _, _ in figures(results)} == {"letters"}
