"""The recipes behind docs/results.md, on a tiny model."""

import csv
import gzip
import json
import runpy
from itertools import combinations
from pathlib import Path

import pytest

import align
from align.options.chains import find_recipe
from tests import tiny

SPLIT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "split_helpful.py"))["main"]
SMALL = {"steps": 2, "batch_size": 2, "eval_size": 4, "max_new_tokens": 3}


def test_the_helpful_pairs_are_split_by_prompt_and_both_policies_meet_both_judges(chat_model):
    rows = [
        {side: f"\n\nHuman: {row['prompt']}\n\nAssistant: {row[side]}" for side in ("chosen", "rejected")}
        for row in tiny.pairs() * 2
    ]
    Path("helpful-base-test.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    SPLIT(".")
    parts = [[str(row["prompt"]) for row in tiny.read_rows(file)] for file in Path("runs/helpful-data").iterdir()]
    assert (len(parts), len(set().union(*parts))) == (3, 60)
    assert not any(set(one) & set(other) for one, other in combinations(parts, 2))

    stages = align.run_recipe("results/helpful", model=chat_model, max_length=128, **SMALL)["stages"]
    for name in ("judge_dpo", "judge_ppo"):
        assert {"win_rate_interval", "judge_win_rate_interval", "kl"} <= set(stages[name]["eval"])


def test_splitting_a_folder_without_the_files_says_so():
    with pytest.raises(SystemExit, match=r"no helpful-\*"):
        SPLIT(".")


def test_the_sums_are_right_and_none_is_another_turned_round(chat_model):
    rows = list(csv.DictReader(find_recipe("results/sums").with_suffix(".csv").read_text().splitlines()))
    terms = [sorted(map(int, row["question"].removeprefix("What is ").rstrip("?").split("+"))) for row in rows]
    assert [sum(pair) for pair in terms] == [int(row["answer"]) for row in rows]
    assert len(set(map(tuple, terms))) == len(rows) == 820
    assert align.run_recipe("results/sums", model=chat_model, **SMALL)["eval"]["reward_before"] < 0.5
