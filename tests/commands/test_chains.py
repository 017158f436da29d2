import json
import os
import re
import signal
import weakref
from pathlib import Path

import pytest
import yaml

import align
from align.cli import main
from align.options.chains import shipped_chains
from tests import tiny
from tests.runs.test_loop import results, snapshot
from tests.runs.test_survival import forked, wait_for_line

RECIPE = """
model: {model}
data: pairs.jsonl
steps: 3
max_new_tokens: 4
eval_fraction: 0.3
stages:
  sft:
  judge_model:
    command: reward
    model: ${{sft}}
  ppo:
    model: ${{sft}}
    reward: ${{judge_model}}
    learning_rate: 1e-3
  eval:
    model: ${{ppo}}
"""


@pytest.fixture
def recipe(chat_model):
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs())
    Path("mine.yaml").write_text(RECIPE.format(model=chat_model))
    return Path("mine.yaml")


def test_stages_chain_finished_ones_are_skipped_and_the_saved_recipe_repeats_the_run(recipe, capsys):
    assert main(["run", "mine.yaml", "--ppo.steps", "2", "--no-shuffle", "--seed=1"]) == 0
    assert "win rate" in capsys.readouterr().out
    summary = json.loads(Path("runs/mine/summary.json").read_text())
    assert [stage.get("steps") for stage in summary["stages"].values()] == [3, 3, 2, None]
    assert summary["eval"] == json.loads(Path("runs/mine/eval.json").read_text())
    ppo = yaml.safe_load(Path("runs/mine/ppo/recipe.yaml").read_text())
    assert (Path(ppo["reward"]), ppo["shuffle"], ppo["seed"]) == (Path("runs/mine/judge_model"), False, 1)

    written = {path: path.stat().st_mtime_ns for path in Path("runs/mine").glob("*/**/*")}
    judged = Path("runs/mine/eval.json").stat().st_mtime_ns
    assert align.run_recipe("runs/mine") == summary
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert Path("runs/mine/eval.json").stat().st_mtime_ns == judged
    assert align.run_recipe("runs/mine/recipe.yaml", out="again")["eval"] == summary["eval"]
    assert main(["run", "runs/mine/ppo/recipe.yaml", "--out", "alone"]) == 0
    assert results(Path("alone")) == results(Path("runs/mine/ppo"))
    assert align.make_report("runs/mine").is_file()


def test_a_changed_stage_is_refused_until_restarted_and_what_follows_it_runs_again(recipe, capsys):
    before = align.run_recipe(recipe)["eval"]
    assert main(["run", "mine.yaml", "--ppo.learning-rate", "0.01"]) == 2
    assert "--ppo.restart" in capsys.readouterr().err
    assert align.run_recipe(recipe, **{"ppo.learning_rate": 0.01, "ppo.restart": True})["eval"] != before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_changes_nothing(recipe):
    given = {"checkpoint_minutes": 0, "ppo.steps": 12}
    wait_for_line(child := forked(lambda: align.run_recipe(recipe, **given)), Path("runs/mine/ppo"), 3)
    child.kill()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert align.run_recipe(recipe, **given)["eval"] == align.run_recipe(recipe, out="whole", **given)["eval"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "learning_rate",
            "lerning_rate",
            "stage ppo: align ppo has no option lerning_rate. Did you mean learning_rate?",
        ),
        ("steps: 3", "stesp: 3", "no stage takes --stesp. Did you mean --steps?"),
        ("stages:", "stage:", "Did you mean stages?"),
        ("  eval:", "  evl:", "Did you mean eval?"),
        ("${judge_model}", "${judge_modle}", "not an earlier stage. Did you mean judge_model?"),
        ("${judge_model}", "${eval}", "not an earlier stage"),
        ("${judge_model}", "${sft}", "--reward cannot take the output of sft"),
        ("${judge_model}", "missing.py:f", "stage ppo: missing.py: no such file"),
        ("${judge_model}", "./nowhere", "stage ppo: ./nowhere: no such folder"),
        ("${judge_model}", "builtin:final_number", "asks for answer"),
        ("learning_rate: 1e-3", "data: none.jsonl", "stage ppo: none.jsonl: no such file"),
        ("learning_rate: 1e-3", "max_new_tokens: 999", "leaves no room"),
        ("learning_rate: 1e-3", "out: elsewhere", "cannot have its own out"),
        ("  sft:", "  model:\n    command: sft", "cannot be named model"),
        ("model: ${ppo}", "model: ${sft}", "stage eval: name the judge"),
        ("learning_rate: 1e-3", "eval_data: none", "needs --data of its own"),
        ("learning_rate: 1e-3", "judge: ${sft}", "is not a reward model"),
        ("  sft:", "  sft:\n    model: runs/mine/sft", "is part of --out"),
        ("  sft:", "  sft: yes", "each stage is a line"),
    ],
)
def test_a_mistake_in_any_stage_stops_the_first_from_starting(recipe, capsys, old, new, message):
    recipe.write_text(recipe.read_text().replace(old, new))
    before = snapshot(".")
    assert main(["run", "mine.yaml"]) == 2
    assert message in capsys.readouterr().err
    assert snapshot(".") == before


def test_a_chain_cannot_discard_its_own_input(recipe, chat_model):
    align.train_sft(model=chat_model, data="pairs.jsonl", steps=1, out="run")
    with pytest.raises(align.UserError, match="--model run is part of --out"):
        align.run_recipe(recipe, model="run", out="run", restart=True)


def test_settings_go_to_the_stages_with_functions_and_no_stage_outlives_its_turn(recipe, monkeypatch):
    recipe.write_text(
        recipe.read_text().replace("  ppo:", "  ppo:\n    command: rloo").replace("${judge_model}", "builtin:length")
    )
    made, init = [], align.lm.Optimiser.__init__
    monkeypatch.setattr(
        align.lm.Optimiser, "__init__", lambda self, *rest: made.append(weakref.ref(self)) or init(self, *rest)
    )
    assert align.run_recipe(recipe, settings="target_length=5")["eval"]["reward_after"] <= 0
    assert [each() for each in made] == [None] * 3


def test_a_dry_run_sizes_every_stage_that_trains_and_writes_nothing(recipe, capsys):
    assert main(["run", "mine.yaml", "--dry-run"]) == 0
    assert capsys.readouterr().out.count("in all") == 3
    assert not Path("runs").exists()
    tiny.write_real_shape(Path("large"), "7B", weights=False)
    assert (
        main(["run", "helpful-lora-24gb", "--model=large", "--data=pairs.jsonl", "--precision=bf16", "--dry-run"]) == 0
    )
    frozen = re.findall(r"frozen weights +(\S+) GiB", capsys.readouterr().out)
    assert frozen == ["13.2", "14.2"]  # one shared copy, of which a reward model needs no output layer


@pytest.mark.parametrize("name", [name for name in shipped_chains() if name != "quickstart"])
def test_every_shipped_recipe_runs_on_local_files(name, tmp_path):
    model = tiny.write_model(tmp_path / "start", "llama", tiny.CHATML, max_position_embeddings=1024)
    rows = [row | {"answer": f"#### {n}"} for n, row in enumerate(tiny.pairs())]
    given = {"model": model, "data": tiny.write_rows(Path("rows.jsonl"), rows), "steps": 2, "batch_size": 2}
    given |= {"eval_size": 4} | ({} if name == "helpful-dpo" else {"max_new_tokens": 3})
    summary = align.run_recipe(name, out="run", **given)
    assert summary["status"] == "finished"
    assert summary["eval"]
    assert tiny.stock(summary.get("model", "run/model"))
