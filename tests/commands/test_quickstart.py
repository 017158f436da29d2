"""The quickstart on its real models, at a small size. docs/results.md has its figures at full size."""

import json
from pathlib import Path

import pytest

import align
from align.data.held_out import prompt_hash
from align.options.chains import find_recipe
from align.records import Example
from tests import tiny


def test_the_stages_chain_and_the_verdict_is_on_openings_that_none_trained_on():
    openings = find_recipe("quickstart").with_name("openings.txt").read_text().splitlines()
    assert len(set(openings)) == len(openings) > 250
    Path("openings.txt").write_text("\n".join(openings[:16]))
    small = {"data": "openings.txt", "max_new_tokens": 4, "steps": 1, "batch_size": 4}
    summary = align.run_recipe("quickstart", out="run", **small)

    assert sum(file.stat().st_size for file in Path("run").rglob("*")) < 0.8e9

    results = summary["eval"]
    assert json.loads(Path("run/summary.json").read_text())["eval"] == results
    held_out = [row for row in tiny.read_rows(Path("run/ppo/samples.jsonl")) if row.get("held_out") == "after"]
    judged = align.score(reward=summary["options"]["stages"]["pairs"]["reward"], data=held_out)
    assert results["favourable_after"] == pytest.approx(sum(row["score"] > 0 for row in judged) / len(judged))
    assert 0 <= results["favourable_before"] <= 1
    assert results["kl"] != 0
    pairs = tiny.read_rows(Path("run/pairs.jsonl"))
    trained_on = [pair for pair in pairs if prompt_hash(Example(pair["prompt"])) >= 0.2]
    assert not {pair["prompt"] for pair in trained_on} & {row["prompt"] for row in held_out}
    assert json.loads(Path("run/reward/summary.json").read_text())["data"]["pairs"] == len(trained_on) < len(pairs)
    assert "favourable" in Path("run/report.html").read_text(encoding="utf-8")
