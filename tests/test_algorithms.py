"""A new trainer is one class and one line of the table."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import align
from align import UserError, algorithms
from align.algorithms import Algorithm
from align.cli import main
from align.options import DPOOptions, RewardOptions, SampleOptions, resolve
from align.trainers import DPOTrainer
from tests import tiny


class HingeTrainer(DPOTrainer):
    @staticmethod
    def default_loss(chosen_logp, rejected_logp, margin_nats=50.0):
        return (margin_nats - chosen_logp + rejected_logp).relu()


HINGE = Algorithm("hinge", DPOOptions, HingeTrainer, roles=("policy",), data="preferences", verdict="preference")


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(algorithms, "TABLE", [*algorithms.TABLE, HINGE])
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(100))


def run_chain(model, stages, **given):
    Path("chain.yaml").write_text(json.dumps({"model": str(model), "data": "pairs.jsonl", "stages": stages}))
    return align.run_recipe("chain.yaml", **given)


def test_it_gets_a_command_that_trains_and_gives_a_verdict(base_model, capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    assert "hinge" in capsys.readouterr().out
    words = ["hinge", "--model", str(base_model), "--data", "pairs.jsonl", "--steps", "10", "--learning-rate", "3e-3"]
    assert main(words) == 0
    assert "Learning: the held-out loss went from" in capsys.readouterr().out
    assert json.loads(Path("runs/hinge/summary.json").read_text())["options"]["command"] == "hinge"
    assert tiny.read_rows(Path("runs/hinge/metrics.jsonl"))[0]["loss"] > 30  # its own loss, and not DPO's log 2
    assert main(["hinge", "--bta", "1"]) == 2
    assert "align hinge has no option --bta" in capsys.readouterr().err


def test_it_gets_a_python_function_and_an_estimate_of_its_own_roles(base_model):
    given = {"model": base_model, "data": "pairs.jsonl", "dry_run": True}
    dpo = align.train_dpo(**given)["parts"]
    assert dpo["frozen weights"] > 0
    assert align.train_hinge(**given)["parts"] == dpo | {"frozen weights": 0}
    assert "align.options.DPOOptions" in align.train_dpo.__doc__
    with pytest.raises(AttributeError):
        align.train_hing  # noqa: B018


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"sft": {}, "hinge": {"data": "prompts.txt"}}, "stage hinge: prompts.txt"),
        ({"sft": {}, "hinge": {"settings": "margin_nat=1"}}, "stage hinge: --settings: none of your functions"),
        ({"reward": {}, "hinge": {"model": "${reward}"}}, "stage hinge: --model cannot take the output of reward"),
        ({"hinge": {}, "ppo": {"reward": "${hinge}"}}, "stage ppo: --reward cannot take the output of hinge"),
        ({"hinge": {}, "eval": {"model": "${hinge}"}}, "stage eval: name the judge"),
    ],
)
def test_a_chain_with_it_is_checked_before_any_stage_starts(base_model, stages, message):
    Path("prompts.txt").write_text("the film is\nthe story is\n")
    with pytest.raises(UserError, match=message):
        run_chain(base_model, stages)
    assert not Path("runs").exists()


def test_it_is_a_stage_whose_model_later_stages_and_commands_take(base_model):
    stages = {"hinge": {"steps": 1}, "sample": {"model": "${hinge}", "max_new_tokens": 1}}
    assert run_chain(base_model, stages)["stages"]["sample"]["status"] == "finished"
    assert Path(resolve(SampleOptions, {"model": "runs/chain", "data": "rows"}).model) == Path("runs/chain/hinge")


def test_a_loss_cannot_ask_for_a_role_that_the_table_does_not_give(base_model):
    with pytest.raises(UserError, match="asks for chosen, but can have only chosen_logp"):
        tiny.trainer("hinge", base_model, loss=lambda chosen: -chosen)


def test_borrowing_options_leaves_their_owner_as_it_was():
    assert (HINGE.options_class.command, DPOOptions.command) == ("hinge", "dpo")
    assert algorithms.find("reward").options_class is RewardOptions


def test_help_and_a_mistaken_option_load_no_torch():
    code = (
        "import contextlib, sys, align.cli\n"
        "for words in (['--help'], ['dpo', '--help'], ['ppo', '--steps', '0']):\n"
        "    with contextlib.suppress(SystemExit): align.cli.main(words)\n"
        "print('torch' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.endswith("False\n")
